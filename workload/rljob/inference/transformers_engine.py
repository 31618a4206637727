"""An inference engine built on transformers, which runs wherever torch does.

Tensor suffixes: B sequence in the batch, T token, N scored token, V vocabulary.
"""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Literal

import torch
from torch.nn.functional import cross_entropy

from rljob import gpu
from rljob.episodes import Reply
from rljob.inference import image_batches
from rljob.inference.engine import Decoding, EngineConfig, EngineLost, SampleRequest, ScoreRequest
from rljob.inference.invariance import BatchInvariantMode, matmul_in_tiles
from rljob.inference.routing_recorder import RoutingRecorder
from rljob.models import lora, network
from rljob.models.head import logits
from rljob.models.image_processor import ImageProcessor
from rljob.models.image_reader import ImageReader
from rljob.models.routers import Routers
from rljob.models.tokenizer import load_tokenizer
from rljob.weights import receivers
from rljob.weights.cpu_offload import CpuOffload
from rljob.weights.rendezvous import GroupRank
from rljob_api.reasons import Reason

MAX_BATCH_REQUESTS = 64
MAX_BATCH_TOKENS = 32_768
# A batch starts once no new request has arrived for this long.
BATCH_WAIT_SECONDS = 0.02
# Scoring normalises the logits of this many tokens at a time, so that it needs no second copy of them all.
SCORED_CHUNK_TOKENS = 512

QueuedRequest = tuple[SampleRequest, "asyncio.Future[Reply]"]


class TransformersEngine:
    """Implements `Engine`. Queued requests are sampled as one batch, which runs to its end before the next starts."""

    def __init__(self, config: EngineConfig) -> None:
        self._device = torch.device("cuda" if config.gpus else "cpu")
        self._model = network.load(config.model, config.bf16)
        if config.lora:
            lora.attach(self._model, config.lora)
        self._model.requires_grad_(False).to(self._device)
        head = self._model.get_output_embeddings()
        if type(head) is torch.nn.Linear:
            head.forward = partial(matmul_in_tiles, lambda hidden: logits(hidden, head.weight, head.bias))  # type: ignore[method-assign]
        self._routers = Routers(self._model)
        self._images: ImageReader | None = None
        if config.model.reads_images:
            processor = ImageProcessor(config.model.without_weights(), config.model.trust_remote_code)
            self._images = ImageReader(self._model, processor)
        self._tower_changes = config.model.tower == "trained"
        self._tokenizer = load_tokenizer(config.model.without_weights(), config.model.trust_remote_code)
        # One thread owns the model, so weights never change under a batch.
        self._thread = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(config.threads,))
        self._queue: list[QueuedRequest] = []
        self._server: asyncio.Task[None] | None = None
        self._version = 0
        self._closed = False
        self._shares_gpu = config.sleeps
        self._receiver: receivers.WeightReceiver | None = None
        self._received_names: set[str] = set()
        """The names of the weights in the last transfer."""
        self._cpu_offload = CpuOffload(self._device)

    def failure(self) -> str | None:
        """Returns None: the engine has no other process that could fail separately from this one."""
        return None

    async def generate(self, request: SampleRequest) -> Reply:
        reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._queue.append((request, reply))
        if self._server is None or self._server.done():
            self._server = asyncio.create_task(self._serve())
        return await reply

    async def score(self, request: ScoreRequest) -> list[float]:
        if self._closed:
            raise EngineLost(Reason.WORKER_LOST, "The engine was closed.", final=False)
        return await asyncio.wrap_future(self._thread.submit(self._score, request))

    async def describe_cache(self) -> None:
        return None

    async def join(self, member: GroupRank) -> None:
        if self._receiver:
            self._receiver.close()
        self._receiver = await asyncio.to_thread(receivers.join, member, self._device)

    async def receive_weights(self, version: int) -> None:
        await asyncio.wrap_future(self._thread.submit(self._receive, version))

    async def sleep(self, abort: bool = False) -> None:
        if abort:
            self._closed = True
        await asyncio.wrap_future(self._thread.submit(self._offload))

    async def wake(self, only_weights: bool) -> None:
        await asyncio.wrap_future(self._thread.submit(self._cpu_offload.onload))

    def close(self) -> None:
        self._closed = True
        self._thread.shutdown(wait=False, cancel_futures=True)
        if self._receiver:
            self._receiver.close()

    def _offload(self) -> None:
        """Drops the weights that the trainer sends, and moves the others, which never change, to the host."""
        parameters = dict(self._model.named_parameters(remove_duplicate=False))
        self._cpu_offload.discard(parameters[name] for name in self._received_names & parameters.keys())
        self._cpu_offload.offload(parameters.values(), revision=0)
        gpu.release_cached_memory()

    def _receive(self, version: int) -> None:
        assert self._receiver
        weights = self._model.state_dict()
        self._received_names = {name for name, _ in self._receiver.receive(targets=weights)}
        if unknown := self._received_names - weights.keys():
            raise KeyError(f"The engine's model has no weight {min(unknown)}")
        if self._images and self._tower_changes:
            self._images.forget()
        self._version = version

    async def _serve(self) -> None:
        """Samples batch after batch, until the queue is empty."""
        while self._queue:
            queued = 0
            while queued < len(self._queue) < MAX_BATCH_REQUESTS:
                queued = len(self._queue)
                await asyncio.sleep(BATCH_WAIT_SECONDS)
            batch = self._take_batch()
            work = asyncio.wrap_future(self._thread.submit(self._sample, [request for request, _ in batch]))
            await asyncio.wait([work])
            if self._shares_gpu:  # torch's cache would grow into the memory that the trainer needs.
                gpu.release_cached_memory()
            for index, (_, reply) in enumerate(batch):
                if reply.cancelled():
                    continue
                if error := work.exception():
                    reply.set_exception(error)
                else:
                    reply.set_result(work.result()[index])

    def _take_batch(self) -> list[QueuedRequest]:
        """Dequeues the oldest request, and as many others with the same sampling distribution as fit in a batch."""
        oldest, _ = self._queue[0]
        distribution = oldest.decoding.distribution
        batch: list[QueuedRequest] = []
        rest: list[QueuedRequest] = []
        longest = 0
        for request, reply in self._queue:
            length = max(longest, len(request.prompt) + request.decoding.max_new_tokens)
            has_room = len(batch) < MAX_BATCH_REQUESTS and length * (len(batch) + 1) <= MAX_BATCH_TOKENS
            if request.decoding.distribution == distribution and (has_room or not batch):
                batch.append((request, reply))
                longest = length
            else:
                rest.append((request, reply))
        self._queue = rest
        return batch

    @torch.no_grad()
    def _sample(self, requests: list[SampleRequest]) -> list[Reply]:
        """Samples a reply to each request, token by token. A request leaves the batch when its reply ends."""
        decoding = requests[0].decoding
        # A group's episodes share a prompt, which is computed only once.
        prompts = list(dict.fromkeys(request.prompt for request in requests))
        width = max(map(len, prompts)) + 1  # Without any padding, transformers would take another code path.
        input_BT = self._tensor([[0] * (width - len(prompt)) + list(prompt.tokens) for prompt in prompts])
        mask_BT = self._tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        inputs = {"input_ids": input_BT, "position_ids": (mask_BT.cumsum(-1) - 1).clamp(min=0)}
        if any(prompt.images for prompt in prompts):
            assert self._images
            inputs |= image_batches.prompt_arguments(self._images, prompts, input_BT)
        # For each active request, the index of its sequence in the batch.
        rows = [prompts.index(request.prompt) for request in requests]

        generators = [torch.Generator(self._device).manual_seed(request.seed) for request in requests]
        tokens: list[list[int]] = [[] for _ in requests]
        log_probabilities: list[list[float]] = [[] for _ in requests]
        replies: dict[int, Reply] = {}
        active = list(range(len(requests)))
        routing = RoutingRecorder(requests, self._routers.layers)
        cache = None
        while active:
            if self._closed:
                raise EngineLost(Reason.WORKER_LOST, "The engine was closed.", final=False)
            on_cpu = self._device.type == "cpu"
            invariance = BatchInvariantMode(mask_BT.sum(-1).tolist()) if on_cpu else contextlib.nullcontext()
            with invariance, self._routers.recording() as choices:
                output = self._model(
                    **inputs, attention_mask=mask_BT, past_key_values=cache, use_cache=True, logits_to_keep=1
                )
            routing.add_pass(choices, input_BT.shape, dict(zip(active, rows, strict=True)))
            log_p_BV = decoding.distribution.log_probabilities(output.logits[:, -1])
            for index, row in zip(active, rows, strict=True):
                token = _sample_token(log_p_BV[row], decoding, generators[index])
                tokens[index].append(token)
                log_probabilities[index].append(log_p_BV[row, token].item())
                if reason := self._stop_reason(tokens[index], requests[index].decoding):
                    log_mu = tuple(log_probabilities[index])
                    replies[index] = Reply(tuple(tokens[index]), log_mu, reason, self._version, routing.experts(index))
            kept = [row for index, row in zip(active, rows, strict=True) if index not in replies]
            active = [index for index in active if index not in replies]
            rows = list(range(len(active)))
            cache = output.past_key_values
            if kept != list(range(len(mask_BT))):
                cache.reorder_cache(self._tensor(kept))
            mask_BT = torch.nn.functional.pad(mask_BT[kept], (0, 1), value=1)
            input_BT = self._tensor([tokens[index][-1:] for index in active])
            inputs = {"input_ids": input_BT, "position_ids": image_batches.next_positions(inputs["position_ids"])[kept]}
        return [replies[index] for index in range(len(requests))]

    @torch.no_grad()
    def _score(self, request: ScoreRequest) -> list[float]:
        """Scores one sequence in a pass of its own. A whole sequence keeps the device busy without a batch."""
        tokens_T = self._tensor(list(request.sequence.tokens))
        positions_N = self._tensor(list(request.positions))
        inputs = {"input_ids": tokens_T[None, :-1]}
        if request.sequence.images:
            assert self._images
            prompt = request.sequence.truncated(len(tokens_T) - 1)
            inputs |= image_batches.prompt_arguments(self._images, [prompt], inputs["input_ids"])
        logits_NV = self._model(**inputs, use_cache=False, logits_to_keep=positions_N - 1).logits[0]
        chunks = zip(
            logits_NV.split(SCORED_CHUNK_TOKENS), tokens_T[positions_N].split(SCORED_CHUNK_TOKENS), strict=True
        )
        losses = [cross_entropy(chunk_NV.float(), targets_N, reduction="none") for chunk_NV, targets_N in chunks]
        return torch.cat(losses).neg().tolist()

    def _stop_reason(self, tokens: list[int], decoding: Decoding) -> Literal["stop", "length"] | None:
        """Returns why a reply ends with its latest token, or None if it continues."""
        if tokens[-1] in decoding.end_tokens:
            return "stop"
        if decoding.stop:
            # A token holds at least one byte, so a stop string lies within as many tokens as it has bytes.
            tail_tokens = max(len(stop.encode()) for stop in decoding.stop) + 1
            tail = self._tokenizer.decode(tokens[-tail_tokens:], clean_up_tokenization_spaces=False)
            if any(stop in tail for stop in decoding.stop):
                return "stop"
        return "length" if len(tokens) >= decoding.max_new_tokens else None

    def _tensor(self, values: list[Any]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._device)


def _sample_token(log_p_V: torch.Tensor, decoding: Decoding, generator: torch.Generator) -> int:
    if decoding.distribution.temperature == 0:
        return int(log_p_V.argmax())
    return int(torch.multinomial(log_p_V.exp(), 1, generator=generator))
