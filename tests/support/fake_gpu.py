"""Prints what vLLM chooses when NVML reports a GPU and there is no nvcc: python -m ... H100|B200 FOLDER.

It needs a process of its own, since vLLM chooses its platform once.
"""

import json
import sys
import types
from unittest import mock

from rljob.inference import vllm_arguments
from rljob.inference.engine import EngineConfig
from rljob.models.files import ModelFiles

GPUS = {"H100": ("NVIDIA H100 80GB HBM3", (9, 0), 81559 * 2**20), "B200": ("NVIDIA B200", (10, 0), 183359 * 2**20)}
# These need the driver's library.
KERNELS = ("_C", "_C_stable_libtorch", "_moe_C_stable_libtorch", "_qutlass_C", "cumem_allocator")
ATTENTION_KERNELS = ("vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C")


def pretend(name, capability, memory):
    for module in (*KERNELS, *ATTENTION_KERNELS):
        sys.modules[f"vllm.{module}"] = types.ModuleType(module)
    sys.modules["vllm.v1.attention.backends.mla.cutlass_mla"] = None  # Importing it takes memory on the GPU.
    from vllm.third_party import pynvml

    mock.patch.multiple(
        pynvml,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetName=lambda _: name,
        nvmlDeviceGetCudaComputeCapability=lambda _: capability,
        nvmlDeviceGetMemoryInfo=lambda *_: types.SimpleNamespace(total=memory, free=memory, used=0),
    ).start()
    from vllm import platforms
    from vllm.platforms.cuda import NvmlCudaPlatform

    platforms._current_platform = NvmlCudaPlatform()
    from vllm import _custom_ops

    for question in dir(_custom_ops):  # Each asks a compiled kernel.
        if question.startswith("cutlass_") and "support" in question:
            setattr(_custom_ops, question, lambda *_: False)


def vllm_settings(config):
    """The configuration that our engine hands to vLLM's core."""
    from vllm.model_executor.models import registry
    from vllm.v1.engine.async_llm import AsyncLLM

    from rljob.inference.vllm_engine import VllmEngine

    with (
        mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()),
        mock.patch.object(AsyncLLM, "__init__", return_value=None) as start,
        mock.patch.object(AsyncLLM, "__del__"),
    ):
        VllmEngine(config)
    return start.call_args.kwargs["vllm_config"]


def attention_backends(settings, **kind):
    """Those that vLLM finds usable, the best first."""
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.v1.attention.selector import AttentionSelectorConfig

    wanted = AttentionSelectorConfig(dtype=torch.bfloat16, kv_cache_dtype="auto", block_size=None, **kind)
    with set_current_vllm_config(settings):
        usable, _ = current_platform.get_valid_backends(current_platform.get_device_capability(), wanted)
    return [candidate.backend.name for candidate in usable]


def main(gpu, folder):
    config = EngineConfig(ModelFiles(folder), 32768, bf16=True, gpus=2, arguments={"skip_tokenizer_init": True})
    vllm_arguments.prepare_process(config)
    pretend(*GPUS[gpu])
    settings = vllm_settings(config)
    from vllm import envs
    from vllm.v1.sample.ops.topk_topp_sampler import flashinfer_sampler_supported

    found = {
        "sequences": settings.scheduler_config.max_num_seqs,
        "tokens": settings.scheduler_config.max_num_batched_tokens,
        "attention": attention_backends(settings, head_size=128),
        "latentAttention": attention_backends(settings, head_size=576, use_mla=True),
        "flashinfer": {
            "allReduce": envs.VLLM_ALLREDUCE_USE_FLASHINFER,
            "fusedAllReduce": settings.compilation_config.pass_config.fuse_allreduce_rms,
            "sampler": flashinfer_sampler_supported(),
        },
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
