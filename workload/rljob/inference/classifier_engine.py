"""Runs a sequence classifier in transformers, on batches of the requests that wait together.

Tensor suffixes: B sequence in the batch, T token, C class.
"""

import asyncio
import itertools
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from rljob.models import classifier
from rljob.models.files import ModelFiles

log = logging.getLogger(__name__)
# The tokens of one forward pass, with padding. A longer input gets a pass of its own.
GPU_BATCH_TOKENS = 16_384
CPU_BATCH_TOKENS = 2048
# The fraction of a pass's tokens that may be padding.
MAX_PADDING_FRACTION = 0.2
# How long the first request waits for others to share its pass.
BATCH_WAIT_SECONDS = 0.005

Logits = tuple[float, ...]


@dataclass(frozen=True)
class ClassifierConfig:
    """Everything that is needed to start a classifier."""

    model: ModelFiles
    gpu: bool = False
    bf16: bool = False
    threads: int = 1


@dataclass(frozen=True)
class ClassifierInput:
    """One tokenised sequence."""

    tokens: tuple[int, ...]
    segments: tuple[int, ...] | None = None
    """Which text of a pair each token belongs to, for a model that takes token_type_ids."""


class ClassifierEngine:
    """Returns a classifier's logits for concurrent requests. A sequence's logits do not depend on its batch."""

    def __init__(self, config: ClassifierConfig) -> None:
        self._device = torch.device("cuda" if config.gpu else "cpu")
        self._model = classifier.load(config.model, config.bf16).to(self._device)
        self._configs = (self._model.config, self._model.config.get_text_config())
        declared = (getattr(part, "pad_token_id", None) for part in reversed(self._configs))
        self._pad_token = next((token for token in declared if token is not None and token >= 0), None)
        self._batch_tokens = GPU_BATCH_TOKENS if config.gpu else CPU_BATCH_TOKENS
        self._max_padding = MAX_PADDING_FRACTION
        if not self._ignores_padding(tolerance=0.05 if config.bf16 else 1e-3):
            log.warning("Padding changes the scores of %s, so only equal lengths share a pass.", config.model.name)
            self._max_padding = 0
        self._thread = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(config.threads,))
        self._queue: list[tuple[ClassifierInput, asyncio.Future[Logits]]] = []
        self._server: asyncio.Task[None] | None = None

    async def classify(self, inputs: Sequence[ClassifierInput]) -> list[Logits]:
        """Returns the logits of each input."""
        results: list[asyncio.Future[Logits]] = [asyncio.get_running_loop().create_future() for _ in inputs]
        self._queue += zip(inputs, results, strict=True)
        if self._server is None or self._server.done():
            self._server = asyncio.create_task(self._serve())
        return await asyncio.gather(*results)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _serve(self) -> None:
        """Scores all that is queued, and then all that has arrived meanwhile, until the queue is empty."""
        await asyncio.sleep(BATCH_WAIT_SECONDS)
        while self._queue:
            queued = self._queue
            self._queue = []
            waiting: dict[ClassifierInput, list[asyncio.Future[Logits]]] = {}
            for sequence, result in queued:
                waiting.setdefault(sequence, []).append(result)
            for batch in self._batches(list(waiting)):
                work = asyncio.wrap_future(self._thread.submit(self._forward_within_memory, batch))
                await asyncio.wait([work])
                for index, sequence in enumerate(batch):
                    for result in waiting[sequence]:
                        if result.cancelled():
                            continue
                        if error := work.exception():
                            result.set_exception(error)
                        else:
                            result.set_result(work.result()[index])

    def _batches(self, inputs: list[ClassifierInput]) -> list[list[ClassifierInput]]:
        """Divides the inputs into passes of similar lengths."""
        batches: list[list[ClassifierInput]] = []
        tokens = 0
        for sequence in sorted(inputs, key=lambda sequence: len(sequence.tokens)):
            length = len(sequence.tokens)
            padded = length * (len(batches[-1]) + 1) if batches else 0
            has_room = padded <= self._batch_tokens and padded - tokens - length <= self._max_padding * padded
            if not (batches and has_room):
                batches.append([])
                tokens = 0
            batches[-1].append(sequence)
            tokens += length
        return batches

    def _forward_within_memory(self, batch: list[ClassifierInput]) -> list[Logits]:
        """Runs the batch, in halves if the GPU has no room for it."""
        try:
            return self._forward(batch)
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise
        half = len(batch) // 2
        return self._forward_within_memory(batch[:half]) + self._forward_within_memory(batch[half:])

    @torch.no_grad()
    def _forward(self, batch: list[ClassifierInput]) -> list[Logits]:
        """Runs one pass. It pads on the right whatever the tokenizer prefers, so that no token's position changes."""
        width = max(len(sequence.tokens) for sequence in batch)

        def padded(rows: list[tuple[int, ...]], value: int) -> torch.Tensor:
            return torch.tensor([row + (value,) * (width - len(row)) for row in rows], device=self._device)

        tensors_BT = {
            "input_ids": padded([sequence.tokens for sequence in batch], self._choose_pad_token(batch)),
            "attention_mask": padded([(1,) * len(sequence.tokens) for sequence in batch], 0),
        }
        if any(sequence.segments for sequence in batch):
            segments = [sequence.segments or (0,) * len(sequence.tokens) for sequence in batch]
            tensors_BT["token_type_ids"] = padded(segments, 0)
        logits_BC = self._model(**tensors_BT).logits
        return [tuple(row) for row in logits_BC.float().reshape(len(batch), -1).tolist()]

    def _choose_pad_token(self, batch: list[ClassifierInput]) -> int:
        """Returns the id to pad with, and tells the model.

        A decoder scores the last token that is not its config's pad token, as it did in training, even if that skips
        an end token. Without a pad token it scores the very last, so any id that ends no sequence can stand in.
        """
        token = self._pad_token
        if token is None:
            last_tokens = {sequence.tokens[-1] for sequence in batch}
            token = next(candidate for candidate in itertools.count() if candidate not in last_tokens)
        for config in self._configs:
            config.pad_token_id = token
        return token

    def _ignores_padding(self, tolerance: float) -> bool:
        """Returns whether a sequence gets the same logits alone as beside a longer one."""
        vocabulary = self._model.get_input_embeddings().num_embeddings
        tokens = tuple(vocabulary * (index + 1) // 50 for index in range(24))
        short = ClassifierInput(tokens[:8])
        alone_C = torch.tensor(self._forward([short])[0])
        padded_C = torch.tensor(self._forward([short, ClassifierInput(tokens)])[0])
        return torch.allclose(alone_C, padded_C, rtol=tolerance, atol=tolerance)
