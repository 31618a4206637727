"""An inference engine built on vLLM's `AsyncLLM`."""

import asyncio
import contextlib
import dataclasses
import tempfile
import uuid
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from rljob.episodes import ModelInput, Reply
from rljob.inference import vllm_arguments, vllm_cache, vllm_start
from rljob.inference.engine import EngineConfig, SampleRequest, ScoreRequest
from rljob.inference.kv_cache import KvCache
from rljob.inference.vllm_errors import FirstErrorFile
from rljob.inference.vllm_images import VllmImages
from rljob.models import adapter_files, tokenizer
from rljob.models.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from rljob.weights import receivers
from rljob.weights.rendezvous import GroupRank

KILL_SECONDS = 10
# A request fails if a weight update clears vLLM's cache of images while it is being submitted.
TRIES_WITH_IMAGES = 3


class VllmEngine:
    """Implements `Engine`. Construct it inside the event loop that will use it.

    Full weights go directly to vLLM's own workers, of which each GPU has one (see `vllm_weights`). A LoRA adapter is
    received by this process instead, and the engine cannot sample until it has received the first one.
    """

    def __init__(self, config: EngineConfig) -> None:
        vllm_arguments.prepare_process(config)
        self._first_error = FirstErrorFile()
        from vllm import AsyncEngineArgs
        from vllm.lora.request import LoRARequest

        arguments = AsyncEngineArgs(**vllm_arguments.build(config))
        # vLLM finds stop strings with a tokenizer of its own, which it loads as transformers does.
        self._tokenizer_folder = tokenizer.corrected_copy(
            config.model.without_weights(), config.model.trust_remote_code
        )
        if self._tokenizer_folder:
            arguments.tokenizer = self._tokenizer_folder.name
        if not config.gpus and arguments.create_model_config().is_hybrid:
            # The CPU's kernel for Mamba does not return the states that a prefix cache would store.
            arguments.enable_prefix_caching = config.arguments.get("enable_prefix_caching", False)
        self._cache_meter = vllm_cache.VllmCacheMeter()
        stat_logger = self._cache_meter.stat_logger()
        self._llm: Any = vllm_start.start(arguments, stat_logger, self._first_error, config.returns_experts)
        self._images = VllmImages(self._llm.renderer, config.model) if config.model.reads_images else None
        self._version = 0
        self._asleep: list[str] = []
        """vLLM's tags for the kinds of GPU memory that are currently freed."""
        self._sleeps_deeply = vllm_arguments.can_drop_weights(bool(config.lora), config.arguments)
        self._adapter: Any = None
        if config.lora:
            # vLLM reads an adapter only from a folder. The id never changes, so requests in flight use each update.
            self._adapter_folder = tempfile.TemporaryDirectory(prefix="rljob-adapter-")
            adapter_config = adapter_files.config_for(config.lora, config.model)
            Path(self._adapter_folder.name, ADAPTER_CONFIG).write_bytes(adapter_config)
            self._adapter = LoRARequest("policy", 1, self._adapter_folder.name)

    def failure(self) -> str | None:
        if not self._llm.errored:
            return None
        cause = self._first_error.read()
        return f"vLLM's core has ended with {cause}" if cause else "vLLM's core has ended"

    async def generate(self, request: SampleRequest) -> Reply:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        decoding = request.decoding
        version = self._version
        parameters = SamplingParams(
            temperature=decoding.distribution.temperature,
            top_k=decoding.distribution.top_k or 0,
            top_p=decoding.distribution.top_p,
            seed=request.seed,
            max_tokens=decoding.max_new_tokens,
            ignore_eos=True,
            stop_token_ids=list(decoding.end_tokens),
            stop=list(decoding.stop),
            detokenize=bool(decoding.stop),
            skip_special_tokens=False,
            logprobs=0,
            output_kind=RequestOutputKind.FINAL_ONLY,
            routed_experts_prompt_start=request.known_experts if decoding.returns_experts else len(request.prompt),
        )
        result = await self._complete(request.prompt, parameters)
        output = result.outputs[0]
        self._cache_meter.record_request(result)
        tokens = tuple(output.token_ids)
        log_probabilities = tuple(by_id[token].logprob for token, by_id in zip(tokens, output.logprobs, strict=True))
        experts_TLK = None
        if decoding.returns_experts and output.routed_experts is not None:
            # In ascending order, rounding that only swaps two of a token's experts does not make two routings differ.
            experts_TLK = await asyncio.to_thread(np.sort, output.routed_experts)
        return Reply(tokens, log_probabilities, output.finish_reason, version, experts_TLK)

    async def score(self, request: ScoreRequest) -> list[float]:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        # vLLM must have room to sample a token. So the last is left out of the prompt, and scored as a candidate.
        tokens = request.sequence.tokens
        parameters = SamplingParams(
            max_tokens=1,
            prompt_logprobs=0,
            logprob_token_ids=[tokens[-1]],
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        result = await self._complete(request.sequence.truncated(len(tokens) - 1), parameters)
        by_position = [*result.prompt_logprobs, *result.outputs[0].logprobs]
        return [by_position[position][tokens[position]].logprob for position in request.positions]

    async def describe_cache(self) -> KvCache | None:
        return await vllm_cache.describe(self._llm, self._cache_meter)

    async def join(self, member: GroupRank) -> None:
        from vllm.distributed.weight_transfer.base import WeightTransferInitRequest

        if self._adapter:
            self._receiver = await asyncio.to_thread(receivers.join, member, torch.device("cpu"))
        else:
            await self._llm.init_weight_transfer_engine(WeightTransferInitRequest(dataclasses.asdict(member)))

    async def receive_weights(self, version: int) -> None:
        from vllm.distributed.weight_transfer.base import WeightTransferUpdateRequest
        from vllm.lora.request import LoRARequest

        if self._adapter:
            await asyncio.to_thread(self._receive_adapter)
        async with self._paused():
            if self._adapter:
                await self._llm.add_lora(LoRARequest("policy", 1, self._adapter_folder.name, load_inplace=True))
            else:
                await self._llm.start_weight_update()
                await self._llm.update_weights(WeightTransferUpdateRequest({}))
                await self._llm.finish_weight_update()
            self._version = version
            if self._images:
                self._images.forget()

    async def sleep(self, abort: bool = False) -> None:
        if self._sleeps_deeply:
            await self._llm.collective_rpc("save_unsent_tensors")
        await self._llm.sleep(level=2 if self._sleeps_deeply else 1, mode="abort" if abort else "wait")
        self._asleep = ["weights", "kv_cache"]

    async def wake(self, only_weights: bool) -> None:
        waking = [tag for tag in self._asleep if tag == "weights" or not only_weights]
        if waking:
            await self._llm.wake_up(waking)
        if "weights" in waking and self._sleeps_deeply:
            await self._llm.collective_rpc("restore_unsent_tensors")
        self._asleep = [tag for tag in self._asleep if tag not in waking]

    def close(self) -> None:
        cores = self._llm.engine_core.resources.engine_manager.processes
        self._llm.shutdown()
        for core in cores:  # vLLM kills a core that is slow to exit, and does not wait for it to free its memory.
            core.join(KILL_SECONDS)

    async def _complete(self, prompt: ModelInput, parameters: Any) -> Any:
        """Returns the output of a request that has ended normally, or raises."""
        for _ in range(TRIES_WITH_IMAGES if prompt.images else 1):
            result = await self._run(prompt, parameters)
            reason = result.outputs[0].finish_reason
            if reason != "error":
                break
        if reason not in ("stop", "length"):
            raise RuntimeError(f"vLLM ended a request with the reason {reason}")
        return result

    async def _run(self, prompt: ModelInput, parameters: Any) -> Any:
        """Returns vLLM's final output for one request."""
        engine_input = {"prompt_token_ids": list(prompt.tokens)}
        if prompt.images:
            assert self._images
            engine_input = await self._images.engine_input(prompt)
        stream = self._llm.generate(engine_input, parameters, uuid.uuid4().hex, lora_request=self._adapter)
        return [result async for result in stream][-1]

    def _receive_adapter(self) -> None:
        """Receives the adapter, and writes it to the folder that vLLM loads it from."""
        tensors = dict(self._receiver.receive(targets={}))
        safetensors.torch.save_file(tensors, Path(self._adapter_folder.name, ADAPTER_WEIGHTS))

    @contextlib.asynccontextmanager
    async def _paused(self) -> AsyncIterator[None]:
        """Pauses generation. Requests in flight keep their tokens, and recompute their cache with the new weights."""
        if self._asleep:  # A sleeping engine is already paused, and its cache is empty.
            yield
            return
        await self._llm.pause_generation(mode="keep", clear_cache=True)
        self._cache_meter.record_clearing()
        yield
        await self._llm.resume_generation()
