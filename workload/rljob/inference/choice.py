"""Chooses the inference engine for a job, without importing vLLM, which takes many seconds."""

from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from rljob.models.shape import ModelShape
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import LanguageSpec

# The attention head sizes of vLLM's CPU kernels. With any other, vLLM starts, but its core dies at the first request.
CPU_HEAD_SIZES = (32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 512)


def why_not_vllm(gpus: bool, shape: ModelShape | None = None, adapts_experts: bool = False) -> str | None:
    """Returns why vLLM cannot run this job, with the fix, or None if it can."""
    package = find_spec("vllm")
    if package is None or package.origin is None:
        return 'vLLM is not installed: pip install ".[vllm]"'
    if not gpus and not any(Path(package.origin).parent.glob("_C_AVX*.so")):
        return "the installed vLLM has no CPU kernels, and the job asks for no GPU: set inference.gpus"
    if adapts_experts:
        return "it cannot load this adapter's fused experts: merge the adapter into the model first"
    if not gpus and shape and shape.tower and shape.tower.is_bidirectional:
        return "its CPU kernels cannot attend both ways within an image, as this model does: set inference.gpus"
    head_width = shape.head_width if shape else None
    if not gpus and head_width and head_width not in CPU_HEAD_SIZES:
        return f"its CPU kernels cannot run this model's attention heads of size {head_width}: set inference.gpus"
    return None


def choose_engine(spec: LanguageSpec, shape: ModelShape, adapts_experts: bool) -> Literal["vllm", "transformers"]:
    """Returns vLLM, unless spec.inference.engine names transformers or vLLM cannot run.

    Refuses the job if vLLM cannot run, but spec.inference names it or uses an option that only vLLM has.
    """
    if spec.inference.engine == "transformers":
        return "transformers"
    obstacle = why_not_vllm(spec.engines_have_gpus, shape, adapts_experts)
    if obstacle and spec.inference.needs_vllm:
        raise Refusal(
            Reason.ENGINE_UNAVAILABLE, f"spec.inference needs vLLM, but {obstacle}, or use engine: transformers."
        )
    return "transformers" if obstacle else "vllm"
