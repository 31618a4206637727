"""The plugin that vLLM loads in each of its processes, also in programs that are not ours."""

import os
import sys

from rljob.inference import vllm_errors

# On a B200 vLLM prefers these, and does not ask whether their kernels can be built.
FLASHINFER_ATTENTION = ("vllm.v1.attention.backends.flashinfer", "vllm.v1.attention.backends.mla.flashinfer_mla")


def plug_in() -> None:
    if vllm_errors.VARIABLE in os.environ:
        vllm_errors.keep_first_error()
        hide_unbuildable_attention()


def hide_unbuildable_attention() -> None:
    """Without nvcc, makes FlashInfer's attention fail to import. vLLM then takes the next that suits the model."""
    from vllm.platforms import current_platform
    from vllm.utils.flashinfer import has_flashinfer

    if current_platform.is_cuda() and not has_flashinfer():
        for module in FLASHINFER_ATTENTION:
            sys.modules[module] = None  # type: ignore[assignment]
