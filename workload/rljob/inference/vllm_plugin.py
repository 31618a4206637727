"""The plugin that vLLM loads in each of its processes, also in programs that are not ours."""

import multiprocessing
import os
import sys
import threading

from rljob.inference import vllm_errors

# On a B200 vLLM prefers these, and does not ask whether their kernels can be built.
FLASHINFER_ATTENTION = ("vllm.v1.attention.backends.flashinfer", "vllm.v1.attention.backends.mla.flashinfer_mla")


def plug_in() -> None:
    if vllm_errors.VARIABLE in os.environ:
        vllm_errors.keep_first_error()
        hide_unbuildable_attention()
        if multiprocessing.current_process().name.startswith("EngineCore"):
            threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """vLLM's core would outlive a job that is killed, as by a notebook's restart, and keep its GPU."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def hide_unbuildable_attention() -> None:
    """Without nvcc, makes FlashInfer's attention fail to import. vLLM then takes the next that suits the model."""
    from vllm.platforms import current_platform
    from vllm.utils.flashinfer import has_flashinfer

    if current_platform.is_cuda() and not has_flashinfer():
        for module in FLASHINFER_ATTENTION:
            sys.modules[module] = None  # type: ignore[assignment]
