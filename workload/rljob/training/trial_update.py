"""The trainer's side of the engine check: a made-up update of the policy, and measurements before it is undone.

Tensor suffix: N sampled token.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rljob.algorithms.distribution import Distribution
from rljob.episodes import Row
from rljob.models import lora
from rljob.training import parameters
from rljob.training.backends.base import TrainerBackend
from rljob.training.messages import TrialMeasurement
from rljob.training.networks import Policy
from rljob.training.trainer import Trainer

# How much the update changes each weight, relative to its size. Rounding changes log-probabilities far less.
RELATIVE_CHANGE = 0.08
# A model's own attention code holds every score in memory. Longer rows use the trainer's unpacked attention, which
# the rehearsal has compared with it.
MAX_EAGER_TOKENS = 1024


class TrialUpdate:
    """The constructor changes every trained weight of the policy, and `measure_and_undo` restores them exactly.

    Both are collective, and must come before the first real optimizer step or restore.
    """

    def __init__(self, backend: TrainerBackend, trainer: Trainer, adapter: lora.Adapter | None) -> None:
        self._backend = backend
        self._trainer = trainer
        self._original_matrices: dict[Tensor, Tensor] = {}
        self._original_shards: dict[Tensor, Tensor] = {}
        if adapter:
            self._add_noise(adapter)
        else:
            self._rescale()

    def measure_and_undo(self, rows: Sequence[Row]) -> TrialMeasurement:
        """Returns the log-probabilities of the rows' sampled tokens at temperature 1, with the update and without."""
        policy = self._trainer.network
        assert isinstance(policy, Policy)
        with policy.scoring_with(Distribution()):
            updated_N = self._trainer.predict(rows)
            reference = []
            for row in rows:
                with policy.unoptimized(eager=len(row) <= MAX_EAGER_TOKENS):
                    reference.append(self._trainer.predict([row]))
            for parameter, value in self._original_matrices.items():
                self._backend.write_state(parameter, "weights", value)
            for shard, value in self._original_shards.items():
                shard.data.copy_(value)
            self._trainer.reset_optimizer(0)
            original_N = self._trainer.predict(rows)
        return TrialMeasurement(updated_N.tolist(), torch.cat(reference).tolist(), original_N.tolist())

    def _rescale(self) -> None:
        """Scales the weights that the network computes with. The master weights, which restore them, stay as they are.

        One factor for all shards of a tensor needs no communication.
        """
        generator = torch.Generator().manual_seed(0)
        for parameter in parameters.trainable(self._trainer.network).values():
            factor = 1 + RELATIVE_CHANGE * (1 if torch.rand((), generator=generator) < 0.5 else -1)
            tensors = self._backend.local_tensors(parameter)
            if self._backend.is_sharded(parameter) and parameter.dtype == torch.float32:
                # Such a shard is its own master weight.
                self._original_shards[tensors[0]] = tensors[0].detach().to("cpu", copy=True)
            for tensor in tensors:
                tensor.data.mul_(factor)

    def _add_noise(self, adapter: lora.Adapter) -> None:
        """Adds noise to each B matrix. A new adapter's are zero, so that scaling would change nothing."""
        settings = adapter.settings
        # The entries of A start with a variance of 1 / (3 inputs), and those of a weight have about 1 / inputs.
        deviation = RELATIVE_CHANGE * math.sqrt(3 * settings.rank) / settings.alpha
        generator = torch.Generator().manual_seed(0)
        for name, parameter in parameters.trainable(self._trainer.network).items():
            if ".lora_B." in name:
                value = self._backend.read_state(parameter, "weights").clone()
                self._original_matrices[parameter] = value
                noise = torch.randn(value.shape, generator=generator).to(value.device)
                self._backend.write_state(parameter, "weights", value + deviation * noise)
        self._trainer.reset_optimizer(0)
