"""Prints the settings and kernels that vLLM chooses when NVML reports a GPU and nvcc is missing.

Usage: python -m tests.support.fake_gpu H100|B200 MODEL_FOLDER

This needs a separate process, because vLLM chooses its platform only once.
"""

import json
import sys
import types
from unittest import mock

from rljob.inference import vllm_arguments
from rljob.inference.engine import EngineConfig
from rljob.models.files import ModelFiles

GPUS = {"H100": ("NVIDIA H100 80GB HBM3", (9, 0), 81559 * 2**20), "B200": ("NVIDIA B200", (10, 0), 183359 * 2**20)}
# vLLM's compiled modules, which cannot be imported without the NVIDIA driver.
KERNELS = ("_C", "_C_stable_libtorch", "_moe_C_stable_libtorch", "_qutlass_C", "cumem_allocator")
ATTENTION_KERNELS = ("vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C")


def fake_gpus(name, capability, memory):
    """Patches NVML and vLLM's compiled modules, so that vLLM sees two GPUs of this kind."""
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

    for function_name in dir(_custom_ops):  # The functions that report CUTLASS support call into a compiled module.
        if function_name.startswith("cutlass_") and "support" in function_name:
            setattr(_custom_ops, function_name, lambda *_: False)


def vllm_settings(config):
    """Returns the configuration that `VllmEngine` passes to vLLM's engine core."""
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


def attention_backends(settings, **attention_options):
    """Returns the names of the attention backends that vLLM considers usable, best first."""
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.v1.attention.selector import AttentionSelectorConfig

    selector_config = AttentionSelectorConfig(
        dtype=torch.bfloat16, kv_cache_dtype="auto", block_size=None, **attention_options
    )
    with set_current_vllm_config(settings):
        usable, _ = current_platform.get_valid_backends(current_platform.get_device_capability(), selector_config)
    return [candidate.backend.name for candidate in usable]


def main(gpu, folder):
    config = EngineConfig(ModelFiles(folder), 32768, bf16=True, gpus=2, arguments={"skip_tokenizer_init": True})
    vllm_arguments.prepare_process(config)
    fake_gpus(*GPUS[gpu])
    settings = vllm_settings(config)
    from vllm import envs
    from vllm.v1.sample.ops.topk_topp_sampler import flashinfer_sampler_supported

    choices = {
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
    print(json.dumps(choices))


if __name__ == "__main__":
    main(*sys.argv[1:])
