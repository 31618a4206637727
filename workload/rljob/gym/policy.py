"""An agent's network: shared features, and on those an actor and a critic."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from rljob.gym import spaces
from rljob.gym.actions import ActionDistribution
from rljob.gym.features import Features, Moments, initialise
from rljob.gym.policy_mapping import PolicyMapping, PolicySpaces
from rljob_api.spec import NetworkSpec


class ActorCritic(nn.Module):
    def __init__(self, role: PolicySpaces, network: NetworkSpec) -> None:
        super().__init__()
        self.observation_space, self.action_space = spaces.from_json(role.observations), spaces.from_json(role.actions)
        self.features = Features(self.observation_space, network)
        self.actions = ActionDistribution(self.action_space)
        self.returns = Moments()
        self.eval()  # For good: with dropout or batch statistics, an action's probability could not be found again.
        for layer in self.modules():
            if isinstance(layer, nn.RNNBase):  # cuDNN gives their gradients only in training mode.
                layer.train().dropout = 0.0
        with torch.no_grad():
            width = self.features(self.example()).shape[1]
        self.actor = _layers(width, network, self.actions.width, gain=0.01)
        self.critic = _layers(width, network, 1, gain=1.0)

    def forward(self, batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return self.heads(self.features(batch))

    def heads(self, features_BF: Tensor) -> tuple[Tensor, Tensor]:
        """The actor's outputs, and the values."""
        return self.actor(features_BF), self.critic(features_BF).squeeze(1)

    def best_actions(self, batch: Sequence[Tensor]) -> list[Tensor]:
        return self.actions.in_space(self.actions.draw(self.actor(self.features(batch)), None))

    def example(self, count: int = 2) -> list[Tensor]:
        starts = (
            np.broadcast_to(getattr(leaf, "start", 0), (count, *(leaf.shape or ()))).astype(leaf.dtype)
            for leaf in spaces.leaves(self.observation_space)
        )
        return [torch.from_numpy(each) for each in starts]

    def actions_by_row(self, batches: Sequence[Tensor]) -> list[Any]:
        rows = zip(*(each.numpy() for each in batches), strict=True)
        return [spaces.unflatten(self.action_space, iter(row)) for row in rows]


class Policies(dict[str, ActorCritic]):
    @classmethod
    def of(cls, roster: PolicyMapping, network: NetworkSpec, seed: int = 0) -> "Policies":
        torch.manual_seed(seed)
        return cls({name: ActorCritic(role, network) for name, role in roster.policies.items()})

    def dump(self) -> bytes:
        state = {f"{name}.{key}": value for name, each in self.items() for key, value in each.state_dict().items()}
        return as_file(state)

    def load(self, file: bytes) -> None:
        state = safetensors.torch.load(file)
        for name, each in self.items():
            each.load_state_dict(
                {key.partition(".")[2]: value for key, value in state.items() if key.startswith(f"{name}.")}
            )


def as_file(tensors: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save(
        {name: each.detach().to("cpu", copy=True).contiguous() for name, each in tensors.items()}
    )


def _layers(width: int, network: NetworkSpec, outputs: int, gain: float) -> nn.Sequential:
    sizes, activation = [width, *network.hidden], nn.Tanh if network.activation == "tanh" else nn.ReLU
    hidden = (each for pair in itertools.pairwise(sizes) for each in (nn.Linear(*pair), activation()))
    initialise(layers := nn.Sequential(*hidden, nn.Linear(sizes[-1], outputs)))
    initialise(layers[-1], gain)
    return layers
