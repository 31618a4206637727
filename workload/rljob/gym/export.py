"""Exports the trained policies as `torch.export` programs, which plain torch loads without RLJob or the user's code."""

import copy
import io
import json
from typing import Any

import torch
from torch import nn

from rljob.gym import spaces
from rljob.gym.policy import ActorCritic, Policies
from rljob.gym.policy_mapping import PolicyMapping
from rljob_api.spec import NetworkSpec
from rljob_api.spec_secrets import without_secrets

FORMAT_VERSION = 1


class GreedyPolicy(nn.Module):
    """Maps a batch of observations to the most likely actions. Both are nested as their spaces are."""

    def __init__(self, policy: ActorCritic) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, observations: Any) -> Any:
        actions = self.policy.best_actions(spaces.flatten(self.policy.observation_space, observations))
        return spaces.unflatten(self.policy.action_space, iter(actions))


def files(policies: Policies, mapping: PolicyMapping, network: NetworkSpec) -> dict[str, bytes]:
    """Returns the export's files by name. config.json comes last, so its presence shows that the export is complete.

    If a user's own network cannot be traced, the export has only its weights.
    """
    contents = {"model.safetensors": policies.dump()}
    description = mapping.to_json()
    for name, policy in policies.items():
        try:
            traced = _trace(policy)
        except Exception as error:
            if not network.class_:
                raise
            print(f"{network.class_} cannot be traced, so the export has only its weights: {error!r}")
        else:
            file_name = f"{name}.pt2" if len(policies) > 1 else "policy.pt2"
            description["policies"][name]["file"] = file_name
            contents[file_name] = traced
    config = {"formatVersion": FORMAT_VERSION, **description, "network": without_secrets(network.to_json())}
    return contents | {"config.json": json.dumps(config, indent=2).encode()}


def why_untraceable(policies: Policies) -> str | None:
    """Returns, in one line, the error that would leave the export with only weights, or None if tracing works."""
    for policy in policies.values():
        try:
            _trace(policy)
        except Exception as error:  # The user's module may raise anything under tracing.
            first_line = str(error).strip().partition("\n")[0]
            return f"{type(error).__name__}: {first_line[:200]}"
    return None


def _trace(policy: ActorCritic) -> bytes:
    """Returns the .pt2 file of a CPU copy of the policy, which accepts any batch size."""
    policy = copy.deepcopy(policy).cpu().requires_grad_(False)
    space = policy.observation_space
    example = policy.example()
    dynamic_shapes = spaces.unflatten(space, iter([{0: torch.export.Dim("batch")}] * len(example)))
    inputs = spaces.unflatten(space, iter(example))
    program = torch.export.export(GreedyPolicy(policy), (inputs,), dynamic_shapes=(dynamic_shapes,))
    program.example_inputs = None  # Otherwise they would be pickled into the file.
    file = io.BytesIO()
    torch.export.save(program, file)
    return file.getvalue()
