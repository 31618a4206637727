"""Runs the passes and optimizer steps of one network, independently of any RL algorithm.

Tensor suffix: N sampled token.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rljob.episodes import Row
from rljob.training.backends.base import TrainerBackend
from rljob.training.messages import BackendSettings
from rljob.training.micro_batches import micro_batches
from rljob.training.networks import Network
from rljob.training.prefix_tree import micro_batches_by_prefix
from rljob_api.errors import Failure
from rljob_api.reasons import Reason

# The input of a rank that has no row in a pass, since ZeRO needs every rank in every pass.
PLACEHOLDER_ROW = Row.with_sampled_suffix([0, 0], 1)
# Takes the network's output for a micro-batch and the indices of its rows. Returns its loss, and sums for metrics.
Objective = Callable[[Tensor, list[int]], tuple[Tensor, dict[str, Tensor]]]
MetricSums = defaultdict[str, float]


class Trainer:
    """Trains one network, by splitting rows into micro-batches for the ranks and accumulating their gradients.

    The methods are collective: every rank must make the same calls with the same rows.
    """

    def __init__(
        self,
        backend: TrainerBackend,
        network: Network,
        backend_settings: BackendSettings,
        max_length: int,
        weight_decay: float = 0.0,
    ) -> None:
        if backend_settings.gradient_checkpointing:
            network.recompute_activations()
        self.network = network
        self.sharded = backend.wrap(network, backend_settings, weight_decay)
        """The back end's wrapper of `network`, through which every pass and optimizer step must go."""
        self.optimizer_steps = 0
        """The number of optimizer steps so far."""
        self._micro_batch_tokens = backend_settings.micro_batch_tokens
        self._max_length = max_length

    @torch.no_grad()
    def predict(self, rows: Sequence[Row]) -> Tensor:
        """Returns, on every rank, each sampled token's log-probability under a policy or its value under a critic."""
        row_lengths = [len(row.log_mu_N) for row in rows]
        predictions_N = torch.zeros(sum(row_lengths), device=self.network.device)
        row_views = predictions_N.split(row_lengths)
        for output, indices in self._forward_passes(rows, range(len(rows))):
            if indices and self._reports_results:
                row_outputs = output[:, 0].split([row_lengths[index] for index in indices])
                for index, row_output in zip(indices, row_outputs, strict=True):
                    row_views[index].copy_(row_output)
        dist.all_reduce(predictions_N)  # Each rank has filled in only its own rows.
        return predictions_N

    def optimize(
        self, rows: Sequence[Row], selected: Sequence[int], objective: Objective, learning_rate: float
    ) -> MetricSums:
        """Takes one optimizer step on the selected rows. Fails the run if the loss or the gradient is not finite.

        Returns the sums from `accumulate`, with `gradientNorm` and with `updates`, which counts this optimizer step.
        """
        sums = self.accumulate(rows, selected, objective)
        _require_finite("loss", math.isfinite(sums["loss"]))
        self.sharded.step(learning_rate)
        _require_finite("gradient", self.sharded.last_step_applied())
        self.optimizer_steps += 1
        return sum_metrics([sums, {"gradientNorm": self.sharded.last_gradient_norm(), "updates": 1}])

    def accumulate(self, rows: Sequence[Row], selected: Sequence[int], objective: Objective) -> MetricSums:
        """Evaluates the objective on the selected rows, and accumulates its gradient unless autograd is disabled.

        Returns `loss` and the objective's other sums, added up over all ranks.
        """
        local_sums: dict[str, Any] = defaultdict(float)
        for output, indices in self._forward_passes(rows, selected):
            if indices:
                loss, sums = objective(output, indices)
            else:
                loss = 0 * output.sum()
                sums = {}
            if loss.requires_grad:
                # The back end averages gradients over the ranks, but the minibatch's loss is the sum over them.
                self.sharded.backward(loss * dist.get_world_size())
            if self._reports_results:
                for name, value in (sums | {"loss": loss}).items():
                    local_sums[name] += value.detach().double()
        sums_by_rank: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(sums_by_rank, {name: float(value) for name, value in local_sums.items()})
        return sum_metrics(sums_by_rank)

    def reset_optimizer(self, optimizer_steps: int) -> None:
        """Allocates and zeroes Adam's moments, and sets the number of optimizer steps so far.

        To do so it steps the optimizer with a learning rate of 0, which also drops any gradient and copies the master
        weights into the network.
        """
        self.sharded.backward(0 * self.sharded.forward([PLACEHOLDER_ROW]).sum())
        self.sharded.step(learning_rate=0.0)
        self.sharded.reset_moments(optimizer_steps)
        self.optimizer_steps = optimizer_steps

    @property
    def _reports_results(self) -> bool:
        """Whether this rank's results count. Ranks that share a micro-batch all have the same ones."""
        return not self.network.sequence_group or self.network.sequence_group.rank == 0

    def _forward_passes(self, rows: Sequence[Row], selected: Sequence[int]) -> Iterator[tuple[Tensor, list[int]]]:
        """Yields the output and row indices of this rank's micro-batch in each pass. A placeholder has no indices."""
        inputs = [rows[index].prefix_keys_T for index in selected]
        group_size = self.network.sequence_group.size if self.network.sequence_group else 1
        groups = dist.get_world_size() // group_size
        # A budget of one token gives each row a micro-batch of its own.
        budget = self._micro_batch_tokens * group_size if self.network.packs_rows else 1
        if self.network.shares_prefixes:
            passes = micro_batches_by_prefix(inputs, groups, budget, self._max_length)
        else:
            passes = micro_batches(list(map(len, inputs)), groups, budget)
        for by_group in passes:
            indices = [selected[position] for position in by_group[dist.get_rank() // group_size]]
            yield self.sharded.forward([rows[index] for index in indices] or [PLACEHOLDER_ROW]), indices


def sum_metrics(parts: Iterable[Mapping[str, float]]) -> MetricSums:
    """Adds up the values by name. A name that occurs nowhere reads as 0."""
    sums: MetricSums = defaultdict(float)
    for part in parts:
        for name, value in part.items():
            sums[name] += value
    return sums


def _require_finite(name: str, finite: bool) -> None:
    if not finite:
        raise Failure(
            Reason.DIVERGED,
            f"The {name} is not finite, so the run ends before it can corrupt the weights. "
            "Lower spec.algorithm.learningRate, or check the size of the rewards.",
        )
