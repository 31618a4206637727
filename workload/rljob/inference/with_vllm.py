"""The vLLM engine."""

import dataclasses
import os
import uuid
from typing import Any

from rljob.inference.engine import EngineConfig, Reply, Request
from rljob.training.transfer import Seat

CPU_VARIABLES = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    # Pinned threads would collide with the trainer's, which shares the cores.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCH_COMPILE_DISABLE": "1",
}


class VllmEngine:
    """Make it inside the event loop that will use it."""

    def __init__(self, config: EngineConfig) -> None:
        # vLLM picks its platform when it is imported. Forking a process that has Ray's threads can hang.
        os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="spawn", OMP_NUM_THREADS=str(config.threads))
        for name, value in {"VLLM_LOGGING_LEVEL": "WARNING", **({} if config.gpus else CPU_VARIABLES)}.items():
            os.environ.setdefault(name, value)
        if not config.gpus:
            # vLLM takes an empty list of GPUs for one that Ray has yet to fill, and then calls Triton's GPU kernels.
            os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        from vllm import AsyncEngineArgs
        from vllm.config import WeightTransferConfig
        from vllm.v1.engine.async_llm import AsyncLLM

        on_device: dict[str, Any]
        if config.gpus:
            on_device = {"tensor_parallel_size": config.gpus, "gpu_memory_utilization": config.gpu_memory_utilization}
            if config.gpus > 1:
                on_device["distributed_executor_backend"] = "mp"
        else:
            # The prefix cache holds whole blocks, and the CPU's default of 128 tokens is longer than many prompts.
            on_device = {"enforce_eager": True, "block_size": 32}
        arguments = AsyncEngineArgs(
            model=str(config.model.with_weights()),
            trust_remote_code=config.model.trust_remote_code,
            dtype="bfloat16" if config.bf16 else "float32",
            max_model_len=config.max_length,
            # Else the model's generation_config.json would shape sampling, and the trainer would not know.
            generation_config="vllm",
            logprobs_mode="processed_logprobs",
            enable_prefix_caching=True,
            worker_extension_cls="rljob.inference.vllm_weights.WorkerExtension",
            weight_transfer_config=WeightTransferConfig(backend="rljob"),
            disable_log_stats=True,
            use_tqdm_on_load=False,
            **on_device,
        )
        self._llm: Any = AsyncLLM.from_engine_args(arguments)
        self._version = 0

    async def generate(self, request: Request) -> Reply:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        decoding, version = request.decoding, self._version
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
        )
        stream = self._llm.generate({"prompt_token_ids": list(request.prompt)}, parameters, uuid.uuid4().hex)
        output = [result async for result in stream][-1].outputs[0]
        if output.finish_reason not in ("stop", "length"):
            raise RuntimeError(f"vLLM ended a request with the reason {output.finish_reason}")
        tokens = tuple(output.token_ids)
        log_probabilities = tuple(each[token].logprob for token, each in zip(tokens, output.logprobs, strict=True))
        return Reply(tokens, log_probabilities, output.finish_reason, version)

    async def join(self, seat: Seat) -> None:
        from vllm.distributed.weight_transfer.base import WeightTransferInitRequest

        await self._llm.init_weight_transfer_engine(WeightTransferInitRequest(dataclasses.asdict(seat)))

    async def receive_weights(self, version: int) -> None:
        from vllm.distributed.weight_transfer.base import WeightTransferUpdateRequest

        await self._llm.pause_generation(mode="wait", clear_cache=True)
        await self._llm.start_weight_update()
        await self._llm.update_weights(WeightTransferUpdateRequest({}))
        await self._llm.finish_weight_update()
        self._version = version
        await self._llm.resume_generation()

    def close(self) -> None:
        self._llm.shutdown()
