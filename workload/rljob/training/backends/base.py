"""What the trainer needs from a library that shards a network across ranks and optimizes it.

A method marked as collective must be called by every rank, in the same order. In this package, a step is one optimizer
step, and not a step of the training loop.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from rljob.episodes import Row
from rljob.training.messages import BackendSettings, StateKind
from rljob.training.sequence_parallel import SequenceGroup
from rljob.weights.rendezvous import GroupRank


@dataclass(frozen=True)
class StatePiece:
    """A *piece*: consecutive elements of one parameter's flattened master weights, or of one of its moments."""

    name: str
    """The parameter's name in transformers or peft, whatever the back end has made of it."""
    shape: tuple[int, ...]
    """The shape of the whole parameter."""
    offset: int
    """The position of the piece's first element in the flattened parameter."""
    values: Tensor
    """A one-dimensional fp32 view of the optimizer's memory. Writing to it changes the state."""


class ShardedNetwork(Protocol):
    """A network that is sharded across the ranks, with its AdamW optimizer.

    A frozen network has no optimizer, and so cannot take a step. Its backward pass only reaches its inputs.
    """

    revision: int
    """Rises whenever a method changes `state_tensors`. Whoever writes to them must call such a method too."""

    def forward(self, rows: Sequence[Row]) -> Tensor:
        """Runs the network on this rank's rows. Collective."""

    def abandon_pass(self) -> None:
        """Cleans up after a forward pass that has raised on every rank. Collective."""

    def backward(self, loss: Tensor) -> None:
        """Accumulates the gradient of `loss`, averaged over the ranks but not over passes. Collective."""

    def step(self, learning_rate: float) -> None:
        """Clips the accumulated gradient, takes one optimizer step, and clears the gradient. Collective."""

    def last_step_applied(self) -> bool:
        """Returns False if the last step was skipped because its gradient was not finite."""

    def last_gradient_norm(self) -> float:
        """Returns the norm of the last step's gradient over all ranks, before clipping."""

    def reset_moments(self, step_count: int) -> None:
        """Zeroes Adam's moments, and sets the step count that its bias correction uses."""

    def apply_master_weights(self) -> None:
        """Copies the master weights into those that the network computes with, without a pass. Collective."""

    def state_tensors(self) -> Iterator[Tensor]:
        """Yields the tensors that training changes on this rank: trainable weights, master weights and moments.

        `CpuOffload` moves these to host memory. Several of them may share one storage.
        """

    def frozen_tensors(self) -> Iterator[Tensor]:
        """Yields the tensors of this rank's weights that never change."""

    def gradient_tensors(self) -> Iterator[Tensor]:
        """Yields the gradient buffers that stay allocated between steps, when zeros can replace their contents."""

    def trainable_tensors(self) -> Iterator[Tensor]:
        """Yields those of `state_tensors` that are needed to gather the trainable weights."""

    def close(self) -> None:
        """Releases whatever would keep the network in memory."""


class TrainerBackend(Protocol):
    """Sets up the process group, shards networks, and gives access to their parameters as whole tensors."""

    def start_process_group(self, member: GroupRank, gpu: bool) -> None:
        """Initializes torch.distributed's default process group, unless this process has done so. Collective."""

    def end_process_group(self) -> None:
        """Undoes `start_process_group`, so that this process can run another job."""

    def form_sequence_groups(self, size: int) -> SequenceGroup:
        """Divides the ranks into groups of `size` consecutive ones, and returns this rank's. Collective."""

    def device(self) -> torch.device:
        """Returns the device on which this rank computes."""

    def needs_weights(self, backend_settings: BackendSettings, rank: int) -> bool:
        """Returns whether that rank must load a network's weights before `wrap`. If not, it gets them from rank 0."""

    def wrap(self, network: nn.Module, backend_settings: BackendSettings, weight_decay: float) -> ShardedNetwork:
        """Moves the network to the device and shards it, in place. Collective."""

    def is_sharded(self, tensor: Tensor) -> bool:
        """Returns whether this rank holds only a shard of that parameter or buffer."""

    def local_tensors(self, parameter: Tensor) -> list[Tensor]:
        """Returns the separate tensors in which this rank holds a parameter's values. Any shard comes first."""

    def gather(self, parameters: Sequence[Tensor]) -> AbstractContextManager[object]:
        """Returns a context within which the parameters can be read whole. Collective."""

    def state_pieces(self, module: nn.Module, kind: StateKind) -> Iterator[StatePiece]:
        """Yields this rank's pieces of one kind of state of the module's trainable parameters. Not collective.

        A parameter may have any number of pieces on a rank. All ranks' pieces together cover each parameter, and two
        pieces are either disjoint or replicas of the same range. Every kind has the same ranges in the same order. The
        moments exist from the first optimizer step on.
        """

    def read_state(self, parameter: Tensor, kind: StateKind) -> Tensor:
        """Returns the whole of a trainable parameter's fp32 master weights, or of one of its moments. Collective."""

    def write_state(self, parameter: Tensor, kind: StateKind, value: Tensor) -> None:
        """Restores a tensor that `read_state` returned, under any ZeRO stage and number of ranks. Collective."""
