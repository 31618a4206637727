"""The actor-critic network of a policy, and the collection of all of a job's policies.

A batch of observations or actions is a list with one tensor for each leaf of the space.
Tensor suffixes: B row of the batch, F feature.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from rljob.gym import spaces
from rljob.gym.actions import ActionDistribution
from rljob.gym.features import FeatureExtractor, RunningMeanStd, init_orthogonal
from rljob.gym.policy_mapping import PolicyMapping, PolicySpaces
from rljob_api.spec import NetworkSpec


class ActorCritic(nn.Module):
    """A shared feature extractor, followed by separate MLPs for the actor and the critic."""

    def __init__(self, policy_spaces: PolicySpaces, network: NetworkSpec) -> None:
        super().__init__()
        self.observation_space = spaces.from_json(policy_spaces.observations)
        self.action_space = spaces.from_json(policy_spaces.actions)
        self.features = FeatureExtractor(self.observation_space, network)
        self.actions = ActionDistribution(self.action_space)
        self.returns = RunningMeanStd()
        """Running statistics of the discounted returns, for normalizing rewards."""
        # The network stays in evaluation mode even in the learner. With dropout or batch statistics, the learner could
        # not reproduce the probability that an action was sampled with.
        self.eval()
        for layer in self.modules():
            if isinstance(layer, nn.RNNBase):  # cuDNN computes an RNN's gradients only in training mode.
                layer.train()
                layer.dropout = 0.0
        with torch.no_grad():
            feature_size = self.features(self.example()).shape[1]
        self.actor = _mlp(feature_size, network, self.actions.width, output_gain=0.01)
        self.critic = _mlp(feature_size, network, 1, output_gain=1.0)

    def forward(self, batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return self.heads(self.features(batch))

    def heads(self, features_BF: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the actor's outputs and the critic's values."""
        return self.actor(features_BF), self.critic(features_BF).squeeze(1)

    def best_actions(self, batch: Sequence[Tensor]) -> list[Tensor]:
        """Returns the most likely actions for a batch of observations."""
        outputs = self.actor(self.features(batch))
        return self.actions.in_space(self.actions.draw(outputs, generator=None))

    def example(self, count: int = 2) -> list[Tensor]:
        """Returns a batch of placeholder observations: zeros, or a discrete space's first value."""
        arrays = (
            np.broadcast_to(getattr(leaf, "start", 0), (count, *(leaf.shape or ()))).astype(leaf.dtype)
            for leaf in spaces.leaves(self.observation_space)
        )
        return [torch.from_numpy(array) for array in arrays]

    def actions_by_row(self, batch: Sequence[Tensor]) -> list[Any]:
        """Splits a batch into single actions, each in the form that the environment's `step` takes."""
        rows = zip(*(leaf.numpy() for leaf in batch), strict=True)
        return [spaces.unflatten(self.action_space, iter(row)) for row in rows]


class Policies(dict[str, ActorCritic]):
    """All of a job's policies, by name."""

    @classmethod
    def of(cls, mapping: PolicyMapping, network: NetworkSpec, seed: int = 0) -> "Policies":
        """Builds newly initialised policies. This reseeds torch's global generator."""
        torch.manual_seed(seed)
        return cls({name: ActorCritic(policy_spaces, network) for name, policy_spaces in mapping.policies.items()})

    def dump(self) -> bytes:
        """Returns all weights as one safetensors file. Each key begins with its policy's name and a dot."""
        state = {f"{name}.{key}": value for name, policy in self.items() for key, value in policy.state_dict().items()}
        return to_safetensors(state)

    def load(self, file: bytes) -> None:
        """Loads the weights from a file that `dump` returned."""
        state = safetensors.torch.load(file)
        for name, policy in self.items():
            policy.load_state_dict(
                {key.partition(".")[2]: value for key, value in state.items() if key.startswith(f"{name}.")}
            )


def to_safetensors(tensors: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save(
        {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    )


def _mlp(input_size: int, network: NetworkSpec, output_size: int, output_gain: float) -> nn.Sequential:
    sizes = [input_size, *network.hidden]
    activation = nn.Tanh if network.activation == "tanh" else nn.ReLU
    hidden: list[nn.Module] = []
    for size_in, size_out in itertools.pairwise(sizes):
        hidden += [nn.Linear(size_in, size_out), activation()]
    layers = nn.Sequential(*hidden, nn.Linear(sizes[-1], output_size))
    init_orthogonal(layers)
    init_orthogonal(layers[-1], output_gain)
    return layers
