"""One network under DeepSpeed. It knows rows, passes and optimizer steps, and no algorithm.

Its methods are collective: every rank must call them alike.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rljob.episodes import Row
from rljob.training.backends.deepspeed import setup
from rljob.training.messages import Sharding
from rljob.training.micro_batches import micro_batches
from rljob.training.networks import Network
from rljob.training.prefix_tree import micro_trees
from rljob_api.errors import Failure
from rljob_api.reasons import Reason

# Stands in where a rank has no row, since ZeRO needs every rank in every pass.
BLANK = Row.ending_in([0, 0], 1)
# From the network's output for some rows, and their indices, to their loss and to sums worth reporting.
Objective = Callable[[Tensor, list[int]], tuple[Tensor, dict[str, Tensor]]]
Sums = defaultdict[str, float]


class Trainer:
    def __init__(self, network: Network, sharding: Sharding, max_length: int, weight_decay: float = 0.0) -> None:
        if sharding.gradient_checkpointing:
            network.recompute_activations()
        self.network, self.updates = network, 0
        self.engine, self.optimizer = setup.wrap(network, sharding, weight_decay)
        self._budget, self._max_length = sharding.micro_batch_tokens, max_length

    @torch.no_grad()
    def measure(self, rows: Sequence[Row]) -> Tensor:
        """The network's first column for every sampled token, on every rank."""
        found_N = torch.zeros(sum(len(row.log_mu_N) for row in rows), device=self.network.device)
        places = found_N.split([len(row.log_mu_N) for row in rows])
        for output, indices in self._passes(rows, range(len(rows))):
            if indices:
                for index, own in zip(indices, output[:, 0].split([len(places[i]) for i in indices]), strict=True):
                    places[index].copy_(own)
        dist.all_reduce(found_N)
        return found_N

    def optimize(self, rows: Sequence[Row], chosen: Sequence[int], objective: Objective, rate: float) -> Sums:
        """One optimizer step on the chosen rows. Returns the objective's sums, and the gradient's norm."""
        sums = self.accumulate(rows, chosen, objective)
        _require_finite("loss", math.isfinite(sums["loss"]))
        self.step(rate)
        _require_finite("gradient", self.engine.was_step_applied())
        self.updates += 1
        return total([sums, {"gradientNorm": float(self.engine.get_global_grad_norm()), "updates": 1}])

    def accumulate(self, rows: Sequence[Row], chosen: Sequence[int], objective: Objective) -> Sums:
        """Adds to the gradient, unless gradients are turned off."""
        own: dict[str, Any] = defaultdict(float)
        for output, indices in self._passes(rows, chosen):
            loss, figures = objective(output, indices) if indices else (0 * output.sum(), {})
            if loss.requires_grad:
                # DeepSpeed averages over the ranks, and the step's loss is their sum.
                self.engine.backward(loss * dist.get_world_size(), scale_wrt_gas=False)
            for name, value in (figures | {"loss": loss}).items():
                own[name] += value.detach().double()
        shares: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(shares, {name: float(value) for name, value in own.items()})
        return total(shares)

    def step(self, rate: float) -> None:
        assert self.optimizer
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.engine.step()

    def restart(self, updates: int) -> None:
        """Drops any gradient, copies the master weights into the model, and leaves Adam's moments made and at zero."""
        assert self.optimizer
        self.engine.backward(0 * self.engine([BLANK]).sum(), scale_wrt_gas=False)
        self.step(0.0)
        for shard in self.optimizer.state.values():
            shard["step"].fill_(updates)
            shard["exp_avg"].zero_()
            shard["exp_avg_sq"].zero_()
        self.updates = updates

    def _passes(self, rows: Sequence[Row], chosen: Sequence[int]) -> Iterator[tuple[Tensor, list[int]]]:
        read, ranks = [rows[index].read_T for index in chosen], dist.get_world_size()
        if self.network.shares:
            passes = micro_trees(read, ranks, self._budget, room=self._max_length)
        else:
            passes = micro_batches(list(map(len, read)), ranks, self._budget if self.network.packs else 1)
        for shares in passes:
            indices = [chosen[place] for place in shares[dist.get_rank()]]
            yield self.engine([rows[index] for index in indices] or [BLANK]), indices


def total(parts: Iterable[Mapping[str, float]]) -> Sums:
    sums: Sums = defaultdict(float)
    for part in parts:
        for name, value in part.items():
            sums[name] += value
    return sums


def _require_finite(name: str, finite: bool) -> None:
    if not finite:
        raise Failure(
            Reason.DIVERGED,
            f"The {name} is not finite, so the run ends before it reaches the weights. "
            "Lower spec.algorithm.learningRate, or check the size of the rewards.",
        )
