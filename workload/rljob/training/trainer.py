"""One rank of the trainer. Its methods are collective: every rank must be called alike."""

import math
from collections.abc import Sequence

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from rljob.algorithms import losses
from rljob.models import network
from rljob.training import forward, state, zero
from rljob.training.messages import Part, StepStats, TrainerConfig
from rljob.training.rows import Row, micro_batches
from rljob.training.transfer import Channel, Seat
from rljob_api.errors import Failure

PART_ELEMENTS = 64 * 2**20
# Stands in where a rank has no row, since ZeRO needs every rank in every pass.
BLANK = Row(np.zeros(2, np.int32), np.array([False, True]), np.zeros(1, np.float32), np.zeros(1, np.float32))


class Trainer:
    def __init__(self, config: TrainerConfig, seat: Seat) -> None:
        torch.set_num_threads(config.threads)
        zero.join_ranks(seat, config.gpu)
        self._config, self._seat = config, seat
        self._model = network.load(config.model, config.bf16)
        self._optimizer = torch.optim.AdamW(
            state.trainable(self._model).values(), lr=config.learning_rate, weight_decay=0.0, fused=True
        )
        self._engine = zero.wrap(self._model, self._optimizer, config.zero, config.bf16)
        self._channel: Channel | None = None
        self._updates = 0

    def learn(self, rows: Sequence[Row]) -> StepStats:
        """One optimizer step on all of `rows`, of which this rank takes its share."""
        tokens = sum(len(row.log_mu_N) for row in rows)
        teaching = [row for row in rows if row.teaches]
        # With nothing to learn, a few rows still show whether the engine and the trainer agree.
        batches = micro_batches(teaching or rows[: self._seat.size], self._seat.size, self._config.micro_batch_tokens)
        sums = torch.zeros(3, dtype=torch.float64, device=self._engine.device)
        with torch.set_grad_enabled(bool(teaching)):
            for batch in batches[self._seat.rank]:
                sums += self._accumulate(batch, tokens)
        dist.all_reduce(sums)
        loss, mismatch, measured = sums.tolist()

        gradient_norm = 0.0
        if teaching:
            _require_finite("loss", loss)
            self._engine.step()
            self._updates += 1
            gradient_norm = float(self._engine.get_global_grad_norm())
            _require_finite("gradient", gradient_norm)
        return StepStats(loss, gradient_norm, mismatch / max(measured, 1), tokens, len(teaching), self._updates)

    def _accumulate(self, batch: list[Row], step_tokens: int) -> Tensor:
        """Adds a micro-batch's gradient. Returns its loss, its summed mismatch and its count of tokens."""
        rows, device = batch or [BLANK], self._engine.device
        log_pi_N = forward.log_probabilities(self._engine, rows, self._config.distribution, device)
        log_mu_N = torch.tensor(np.concatenate([row.log_mu_N for row in rows]), device=device)
        advantages_N = torch.tensor(np.concatenate([row.advantages_N for row in rows]), device=device)
        loss = self._config.loss(log_pi_N, log_mu_N, advantages_N).sum() / step_tokens
        if loss.requires_grad:
            # DeepSpeed averages over the ranks, and the step's loss is their sum.
            self._engine.backward(loss * self._seat.size, scale_wrt_gas=False)
        sums = torch.stack([loss.detach(), losses.mismatch(log_pi_N, log_mu_N).sum(), loss.new_tensor(len(log_mu_N))])
        return sums if batch else torch.zeros_like(sums)

    def open_channel(self, seat: Seat) -> None:
        if self._seat.rank == 0:
            self._channel = Channel(seat)

    def send_weights(self, as_on_hub: bool) -> None:
        weights = state.working_weights(self._model, state.everything(self._model), as_on_hub)
        if self._channel:
            self._channel.send(weights)
        for _ in weights:
            pass  # The other ranks only take part in gathering.

    def checkpoint_parts(self) -> list[Part]:
        kinds = state.KINDS if self._updates else state.KINDS[:1]
        buckets = state.buckets(state.trainable(self._model), PART_ELEMENTS)
        return [Part(kind, index, tuple(names)) for kind in kinds for index, names in enumerate(buckets)]

    def export_parts(self) -> list[Part]:
        buckets = state.buckets(state.everything(self._model), 4 * PART_ELEMENTS)
        return [Part("model", index, tuple(names)) for index, names in enumerate(buckets)]

    def dump(self, part: Part) -> bytes:
        """The part as a safetensors file on the first rank, and nothing on the others."""
        if part.kind == "model":
            weights = state.working_weights(self._model, part.names, as_on_hub=True)
            tensors = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in weights}
        else:
            parameters = state.trainable(self._model)
            tensors = {name: state.read(parameters[name], part.kind) for name in part.names}
        return safetensors.torch.save(tensors, {"format": "pt"}) if self._seat.rank == 0 else b""

    def load(self, kind: state.Kind, file: bytes) -> None:
        """Load all weights, then call `weights_loaded`, then load the optimizer's moments."""
        parameters = state.trainable(self._model)
        for name, tensor in safetensors.torch.load(file).items():
            state.write(parameters[name], kind, tensor)

    def weights_loaded(self, updates: int) -> None:
        # A step with no gradient moves no weight. It copies the master weights into the model, and makes Adam's state.
        self._accumulate([], 1)
        self._engine.step()
        for shard in self._optimizer.state.values():
            shard["step"].fill_(updates)
        self._updates = updates


def _require_finite(name: str, value: float) -> None:
    if not math.isfinite(value) or (name == "gradient" and value < 0):
        raise Failure(
            "Diverged",
            f"The {name} is not finite, so the run ends before it reaches an engine or a checkpoint. "
            "Lower spec.algorithm.learningRate, or check the size of the rewards.",
        )
