"""The trained policies as programs that plain torch loads, without RLJob or the user's code."""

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


class Acting(nn.Module):
    """From a batch of observations to the likeliest actions, each shaped as its space is."""

    def __init__(self, policy: ActorCritic) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, observations: Any) -> Any:
        actions = self.policy.best_actions(spaces.flatten(self.policy.observation_space, observations))
        return spaces.unflatten(self.policy.action_space, iter(actions))


def files(policies: Policies, roster: PolicyMapping, network: NetworkSpec) -> dict[str, bytes]:
    """The configuration comes last, and so shows that the rest is whole."""
    found, described = {"model.safetensors": policies.dump()}, roster.to_json()
    for name, policy in policies.items():
        try:
            program = _program(copy.deepcopy(policy).cpu().requires_grad_(False))
        except Exception as error:
            if not network.class_:
                raise
            print(f"{network.class_} cannot be traced, so the export has only its weights: {error!r}")
        else:
            described["policies"][name]["file"] = file = f"{name}.pt2" if len(policies) > 1 else "policy.pt2"
            found[file] = program
    config = {"formatVersion": FORMAT_VERSION, **described, "network": without_secrets(network.to_json())}
    return found | {"config.json": json.dumps(config, indent=2).encode()}


def why_untraceable(policies: Policies) -> str | None:
    """The error that would leave the export with only weights, in one line."""
    for policy in policies.values():
        try:
            _program(copy.deepcopy(policy).cpu().requires_grad_(False))
        except Exception as error:  # The user's module may raise anything under tracing.
            first_line = str(error).strip().partition("\n")[0]
            return f"{type(error).__name__}: {first_line[:200]}"
    return None


def _program(policy: ActorCritic) -> bytes:
    example, space = policy.example(), policy.observation_space
    sizes = spaces.unflatten(space, iter([{0: torch.export.Dim("batch")}] * len(example)))
    program = torch.export.export(Acting(policy), (spaces.unflatten(space, iter(example)),), dynamic_shapes=(sizes,))
    program.example_inputs = None  # They would be pickled.
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()
