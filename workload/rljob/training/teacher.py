"""The teacher of on-policy distillation, as a frozen network in the trainer's ranks.

Tensor suffix: N sampled token.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rljob.algorithms import distillation
from rljob.algorithms.distribution import Distribution
from rljob.episodes import Row
from rljob.models import network
from rljob.models.files import ModelFiles
from rljob.training import probes, rehearsal
from rljob.training.backends.base import TrainerBackend
from rljob.training.image_inputs import ImageInputs
from rljob.training.messages import TrainerConfig
from rljob.training.networks import Policy
from rljob.training.trainer import Trainer


class Teacher:
    """One rank's shard of the teacher. The constructor and the methods are collective.

    The teacher is another model than the policy, so it passes its own checks for each optimization. Its rows and
    experts are never split between ranks, since its passes keep no activations and its heads may not divide evenly.
    """

    def __init__(self, files: ModelFiles, config: TrainerConfig, backend: TrainerBackend, rank: int) -> None:
        settings = dataclasses.replace(
            config.backend_settings, gradient_checkpointing=False, sequence_parallel=1, expert_parallel=None
        )
        load = network.load if backend.needs_weights(settings, rank) else network.load_uninitialized
        model = load(files, settings.bf16).requires_grad_(False)
        self._config = config
        self._vocabulary_size: int = model.get_input_embeddings().num_embeddings
        # A truncated distribution would give minus infinity to any token that the teacher finds unlikely.
        module = Policy(model, backend.device(), Distribution(), entropy_gradient=False)
        if files.reads_images:
            module.images = ImageInputs(model, files, backend.device(), is_sharded=settings.zero == 3)
        self.trainer = Trainer(backend, module, settings, config.max_length)

    def rehearse(self) -> list[str]:
        """Enables the optimizations that suit the teacher, runs its largest pass, and returns notices for the user."""
        max_length = self._config.max_length
        with probes.steady(self.trainer):
            notices = [f"spec.teacher: {text}" for text in rehearsal.enable_optimizations(self.trainer, max_length)]
        tokens = min(self._config.backend_settings.micro_batch_tokens, self._config.algorithm.episodes * max_length)
        with torch.no_grad():
            self.trainer.sharded.forward(rehearsal.largest_micro_batch(self.trainer, max_length, tokens))
        return notices

    def log_probabilities(self, rows: Sequence[Row]) -> Tensor:
        """Returns the teacher's log-probability of each sampled token, on every rank."""
        readable = [
            dataclasses.replace(
                row, tokens_T=distillation.readable_tokens(row.tokens_T, self._vocabulary_size), experts=()
            )
            for row in rows
        ]
        log_teacher_N = self.trainer.predict(readable).cpu().numpy()
        tokens_N = np.concatenate([row.tokens_T[row.sampled_T] for row in rows])
        distillation.penalise_unknown(log_teacher_N, tokens_N, self._vocabulary_size)
        return torch.from_numpy(log_teacher_N).to(self.trainer.network.device)
