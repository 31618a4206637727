"""Tries an environment and the network. The preflight runs this in a process that can be killed."""

import time

from rljob.gym import policy_mapping, spaces
from rljob.gym.env_adapters import EnvAdapter
from rljob.seeds import FIRST_TRAINING_SEED
from rljob.usercode.process import Misuse
from rljob_api.base import Json
from rljob_api.spec import EnvironmentSpec, NetworkSpec

TURNS, SECONDS = 10, 2


class Probe:
    def __init__(self, _: object) -> None:
        """A pool hands it the object that it was made for, and it needs none."""

    def environment(self, settings: Json, variant: int, turns: int = TURNS) -> Json:
        environment = EnvironmentSpec.model_validate(settings)
        assert environment.control
        world = EnvAdapter(environment.control)
        seen = world.reset(FIRST_TRAINING_SEED + variant, "train" if environment.weight else "eval")
        roles = {str(agent): policy_mapping.role_of(world, agent).to_json() for agent in world.agents()}
        outside, deadline = False, time.monotonic() + SECONDS
        while world.turns < turns and time.monotonic() < deadline:
            actions = {}
            for agent, arrays in seen.items():
                leaves = spaces.leaves(world.space("observation", agent))
                outside |= not all(leaf.contains(array) for leaf, array in zip(leaves, arrays, strict=True))
                (space := world.space("action", agent)).seed(variant * TURNS + world.turns)
                actions[agent] = space.sample()
            if (outcome := world.step(actions)).stop_reason:
                break
            seen = {agent: each for agent, each in outcome.observations.items() if agent not in outcome.truncated}
        world.close()
        return {"roles": roles, "outside": outside}

    def network(self, cast: Json, settings: Json) -> Json:
        import torch

        from rljob.gym.policy import Policies

        torch.set_num_threads(1)
        policies = Policies.of(policy_mapping.PolicyMapping.model_validate(cast), NetworkSpec.model_validate(settings))
        for policy in policies.values():
            outputs, values = policy(policy.example())
            if not (total := outputs.sum() + values.sum()).isfinite():
                raise Misuse("gives features that are NaN or infinite")
            total.backward()
        sizes = {
            f"{name}.{key}": list(each.shape)
            for name, policy in policies.items()
            for key, each in policy.state_dict().items()
        }
        return {
            "parameters": sum(each.numel() for policy in policies.values() for each in policy.parameters()),
            "shapes": sizes,
        }

    def tracing(self, cast: Json, settings: Json) -> str | None:
        """Why the network cannot be traced for the export, if so."""
        from rljob.gym import export
        from rljob.gym.policy import Policies

        return export.why_untraceable(
            Policies.of(policy_mapping.PolicyMapping.model_validate(cast), NetworkSpec.model_validate(settings))
        )
