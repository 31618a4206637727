"""Builds vLLM's arguments and environment variables, and validates the arguments that the user adds."""

import contextlib
import dataclasses
import difflib
import os
import sys

from rljob.inference.engine import EngineConfig
from rljob.models import image_reader, preparation
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

CPU_VARIABLES = {
    "VLLM_TARGET_DEVICE": "cpu",
    # Pinned threads would collide with the trainer's, which shares the cores.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCH_COMPILE_DISABLE": "1",
}
# FlashInfer compiles these kernels as they are first called, with an nvcc that the image does not have.
GPU_VARIABLES = {"VLLM_ALLREDUCE_USE_FLASHINFER": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
CPU_CACHE_BYTES = 2**30
# The values that vLLM accepts for max_lora_rank.
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# Layers that vLLM calls through a second name.
LAYER_ALIASES = {"shared_expert_gate": "expert_gate"}
_SAMPLING_REASON = "the trainer must see the probabilities that tokens were sampled with"
_WEIGHTS_REASON = "weights could no longer reach every copy of the model"
# The arguments that a user may not set, each with the reason.
RESERVED_ARGUMENTS = {
    **dict.fromkeys(("model", "revision", "tokenizer", "trust_remote_code", "max_model_len"), "it is in spec.model"),
    **dict.fromkeys(("enable_lora", "max_lora_rank", "max_loras"), "it follows from spec.model.lora"),
    **dict.fromkeys(("tensor_parallel_size", "gpu_memory_utilization", "enable_sleep_mode"), "it is in spec.inference"),
    **dict.fromkeys(
        ("generation_config", "override_generation_config", "logprobs_mode", "hf_overrides"), _SAMPLING_REASON
    ),
    **dict.fromkeys(
        ("worker_extension_cls", "weight_transfer_config", "distributed_executor_backend"), _WEIGHTS_REASON
    ),
    **dict.fromkeys(("pipeline_parallel_size", "data_parallel_size"), _WEIGHTS_REASON),
}


def prepare_process(config: EngineConfig) -> None:
    """Sets vLLM's environment variables. Call it before importing vLLM, which picks its platform on import."""
    # Forking a process that has Ray's threads can hang.
    os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="spawn", OMP_NUM_THREADS=str(config.threads))
    for name, value in {"VLLM_LOGGING_LEVEL": "WARNING", **(GPU_VARIABLES if config.gpus else CPU_VARIABLES)}.items():
        os.environ.setdefault(name, value)
    if not config.gpus:
        # With an empty value, vLLM assumes that Ray has yet to assign the GPUs, and calls Triton's GPU kernels.
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"


def build(config: EngineConfig) -> Json:
    """Returns the keyword arguments for vLLM's `AsyncEngineArgs`. The user's own take precedence."""
    arguments: Json = {
        "model": str(config.model.with_weights()),
        "trust_remote_code": config.model.trust_remote_code,
        "dtype": "bfloat16" if config.bf16 else "float32",
        "max_model_len": config.max_length,
        # Otherwise the model's generation_config.json would change the sampling without the trainer knowing.
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",
        "hf_overrides": {"head_dtype": "float32"},
        "enable_prefix_caching": True,
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
    }
    if config.model.reads_images:
        # Every image takes at least one token, so the context is the only limit.
        arguments["limit_mm_per_prompt"] = {"image": config.max_length, "video": 0, "audio": 0}
        arguments["mm_processor_cache_gb"] = image_reader.CACHE_BYTES / 2**30
        arguments["skip_mm_profiling"] = not config.gpus  # On a CPU, the size of the KV cache is fixed.
    elif "text_config" in preparation.read_config(config.model.without_weights()):
        arguments["language_model_only"] = True  # Prompts are text, and the trainer sends no tower's weights.
    if config.lora:
        rank = next(rank for rank in LORA_RANKS if rank >= config.lora.settings.rank)
        arguments |= {"enable_lora": True, "max_loras": 1, "max_lora_rank": rank}
        # Otherwise vLLM prepares every layer for an adapter, and runs experts through its slower LoRA kernels.
        targets = config.lora.settings.target_modules
        arguments["lora_target_modules"] = [*targets, *(LAYER_ALIASES[name] for name in LAYER_ALIASES.keys() & targets)]
    else:
        arguments["worker_extension_cls"] = "rljob.inference.vllm_weights.WorkerExtension"
        arguments["weight_transfer_config"] = {"backend": "rljob"}
    if config.gpus:
        arguments |= {
            "tensor_parallel_size": config.gpus,
            "distributed_executor_backend": "mp" if config.gpus > 1 else "uni",
            "gpu_memory_utilization": config.gpu_memory_utilization,
            "enable_sleep_mode": config.sleeps,
        }
    else:
        # The prefix cache holds whole blocks, and the CPU's default of 128 tokens is longer than many prompts.
        arguments |= {"enforce_eager": True, "block_size": 32, "kv_cache_memory_bytes": CPU_CACHE_BYTES}
    return arguments | config.arguments


def can_drop_weights(has_lora: bool, engine_args: Json) -> bool:
    """Returns whether vLLM can sleep at level 2. The trainer never sends an adapter's base model, or a draft model."""
    return not has_lora and not any(name.startswith(("speculative_", "spec_")) for name in engine_args)


def check(engine_args: Json, field: str = "spec.inference") -> None:
    """Refuses any of the engineArgs in `field` that RLJob reserves, or that vLLM does not have."""
    if not engine_args:
        return
    if reserved := sorted(engine_args.keys() & RESERVED_ARGUMENTS):
        name = reserved[0]
        reason = RESERVED_ARGUMENTS[name]
        if field != "spec.inference":
            reason = "RLJob sets it"
        raise Refusal(Reason.INVALID_SPEC, f"{field}.engineArgs: remove {name}, as {reason}.")
    with contextlib.redirect_stdout(sys.stderr):  # vLLM's import prints, which would corrupt `rljob check --json`.
        from vllm import AsyncEngineArgs

    accepted = [argument.name for argument in dataclasses.fields(AsyncEngineArgs)]
    if unknown := sorted(engine_args.keys() - set(accepted)):
        matches = difflib.get_close_matches(unknown[0], accepted, n=1)
        hint = f" Did you mean {matches[0]}?" if matches else ""
        raise Refusal(Reason.INVALID_SPEC, f"{field}.engineArgs: vLLM has no argument {unknown[0]}.{hint}")
