"""RLJob's vLLM plugin. vLLM loads it in each of its processes, even when another application started vLLM."""

import copy
import multiprocessing
import os
import sys
import threading
from typing import Any

from rljob.inference import vllm_errors

# On a B200, vLLM prefers these attention backends without checking that their kernels can be compiled.
FLASHINFER_ATTENTION = ("vllm.v1.attention.backends.flashinfer", "vllm.v1.attention.backends.mla.flashinfer_mla")


def plug_in() -> None:
    """Sets up one of vLLM's processes. Does nothing unless `VllmEngine` started it."""
    if vllm_errors.ERROR_FILE_VARIABLE in os.environ:
        vllm_errors.record_first_error()
        hide_unbuildable_attention()
        if multiprocessing.parent_process():
            keep_cpu_experts_with_lora()
            allow_seeds_in_cpu_chunked_prefill()
            keep_pixels_of_cached_images()
        if multiprocessing.current_process().name.startswith("EngineCore"):
            threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Exits when the parent does. Otherwise vLLM's core would keep its GPU after a kill, such as a notebook restart."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def hide_unbuildable_attention() -> None:
    """Makes FlashInfer's attention fail to import if there is no nvcc, so that vLLM picks the next suitable backend."""
    from vllm.platforms import current_platform
    from vllm.utils.flashinfer import has_flashinfer

    if current_platform.is_cuda() and not has_flashinfer():
        for module in FLASHINFER_ATTENTION:
            sys.modules[module] = None  # type: ignore[assignment]


def keep_cpu_experts_with_lora() -> None:
    """Stops vLLM from choosing Triton's GPU kernels for experts on a CPU, as it does whenever LoRA is enabled.

    An adapter that RLJob sends to vLLM never includes the experts.
    """
    from vllm.platforms import current_platform

    if not current_platform.is_cpu():
        return
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method

    select_backend = method.select_unquantized_moe_backend

    def select_without_lora(moe_config: Any, **options: Any) -> Any:
        moe_config = copy.copy(moe_config)
        moe_config.is_lora_enabled = False
        return select_backend(moe_config, **options)

    method.select_unquantized_moe_backend = select_without_lora


def keep_pixels_of_cached_images() -> None:
    """Makes vLLM give its older model runner the pixels of an image even if the prefix cache already covers it.

    That runner is not sent them again when a weight update clears the cache, and the core then exits with an error.
    """
    from vllm.v1.core.sched.output import NewRequestData

    from_request = NewRequestData.from_request

    def from_request_with_pixels(request: Any, *args: Any, **kwargs: Any) -> Any:
        data = from_request(request, *args, **kwargs)
        if data.prefill_token_ids is None:  # Only the newer runner gets these, and it gets a resumed request anew.
            data.mm_features = request.mm_features
        return data

    NewRequestData.from_request = staticmethod(from_request_with_pixels)


def allow_seeds_in_cpu_chunked_prefill() -> None:
    """Stops vLLM's CPU runner from rewinding a request's generator, which only a GPU's generator can do.

    It does so for a request with a seed whose prompt takes several passes, and its core then exits with an error.
    """
    from vllm.platforms import current_platform

    if not current_platform.is_cpu():
        return
    # The worker's module patches torch, and must do so before the runner's is imported.
    from vllm.v1.worker.cpu_worker import CPUModelRunner

    keep_books = CPUModelRunner._bookkeeping_sync

    def keep_books_without_generators(runner: Any, *args: Any, **kwargs: Any) -> Any:
        generators = runner.input_batch.generators
        runner.input_batch.generators = {}
        try:
            return keep_books(runner, *args, **kwargs)
        finally:
            runner.input_batch.generators = generators

    CPUModelRunner._bookkeeping_sync = keep_books_without_generators
