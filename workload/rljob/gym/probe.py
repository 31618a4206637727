"""Checks a user's environment and network, and exports that. This runs in a `UserCodePool`, which times it out."""

import time
from pathlib import Path

from rljob.gym import policy_mapping, spaces
from rljob.gym.env_adapters import EnvAdapter
from rljob.gym.policy_mapping import PolicyMapping
from rljob.seeds import FIRST_TRAINING_SEED
from rljob.usercode.user_object import Misuse
from rljob_api.base import Json
from rljob_api.spec import EnvironmentSpec, NetworkSpec

# The check of an environment ends at whichever limit it reaches first.
MAX_PROBE_TURNS = 10
MAX_PROBE_SECONDS = 2


class GymProbe:
    """An adapter for `UserCodePool`, which calls the methods by name, with JSON as keyword arguments.

    `settings` is the JSON of the environment's or network's spec, and `mapping` is that of the job's `PolicyMapping`.
    """

    def __init__(self, _: object) -> None:
        """The pool passes every adapter the user's object that it adapts. This adapter needs none."""

    def environment(self, settings: Json, variant: int, turns: int = MAX_PROBE_TURNS) -> Json:
        """Runs the start of an episode with random actions. `variant` selects the seeds.

        Returns `roles`, each agent's spaces, and `outside`, whether any observation lay outside its space's bounds.
        """
        environment = EnvironmentSpec.model_validate(settings)
        assert environment.gym
        env = EnvAdapter(environment.gym)
        observations = env.reset(FIRST_TRAINING_SEED + variant, "train" if environment.weight else "eval")
        spaces_by_agent = {str(agent): policy_mapping.spaces_of(env, agent).to_json() for agent in env.agents()}
        out_of_bounds = False
        deadline = time.monotonic() + MAX_PROBE_SECONDS
        while env.turns < turns and time.monotonic() < deadline:
            actions = {}
            for agent, arrays in observations.items():
                leaves = spaces.leaves(env.space("observation", agent))
                if not all(leaf.contains(array) for leaf, array in zip(leaves, arrays, strict=True)):
                    out_of_bounds = True
                action_space = env.space("action", agent)
                action_space.seed(variant * MAX_PROBE_TURNS + env.turns)
                actions[agent] = action_space.sample()
            outcome = env.step(actions)
            if outcome.stop_reason:
                break
            observations = {
                agent: arrays for agent, arrays in outcome.observations.items() if agent not in outcome.truncated
            }
        env.close()
        return {"roles": spaces_by_agent, "outside": out_of_bounds}

    def network(self, mapping: Json, settings: Json) -> Json:
        """Runs a forward and a backward pass of each policy. Returns the parameter count and each weight's shape."""
        import torch

        from rljob.gym.policy import Policies

        torch.set_num_threads(1)
        policies = Policies.of(PolicyMapping.model_validate(mapping), NetworkSpec.model_validate(settings))
        for policy in policies.values():
            outputs, values = policy(policy.example())
            total = outputs.sum() + values.sum()
            if not total.isfinite():
                raise Misuse("gives features that are NaN or infinite")
            total.backward()
        shapes = {
            f"{name}.{key}": list(tensor.shape)
            for name, policy in policies.items()
            for key, tensor in policy.state_dict().items()
        }
        count = sum(parameter.numel() for policy in policies.values() for parameter in policy.parameters())
        return {"parameters": count, "shapes": shapes}

    def tracing(self, mapping: Json, settings: Json) -> str | None:
        """Returns why the network cannot be traced for the export, or None if it can."""
        from rljob.gym import export
        from rljob.gym.policy import Policies

        policies = Policies.of(PolicyMapping.model_validate(mapping), NetworkSpec.model_validate(settings))
        return export.why_untraceable(policies)

    def export(self, mapping: Json, settings: Json, weights: str, folder: str) -> list[str]:
        """Writes the export of the policies in the file `weights` into `folder`. Returns the files' names in order."""
        from rljob.gym import export
        from rljob.gym.policy import Policies

        parsed_mapping = PolicyMapping.model_validate(mapping)
        network = NetworkSpec.model_validate(settings)
        policies = Policies.of(parsed_mapping, network)
        policies.load(Path(weights).read_bytes())
        files = export.files(policies, parsed_mapping, network)
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        return list(files)
