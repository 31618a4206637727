"""Chooses the kernels of linear-attention layers, such as Qwen3.5's, and keeps packed rows apart in them.

If the package fla is installed, transformers calls its Triton kernels even on a CPU. And it can pack rows only with
causal-conv1d, which has no wheels. So the functions that those layers call are replaced here, in the model's module.
"""

import contextlib
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

Kernel = Callable[..., Any]
CHUNKED_RULES = ("torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention")
RECURRENT_RULES = ("torch_recurrent_gated_delta_rule", "recurrent_kimi_delta_attention")
CONVOLUTION = "causal_conv1d_fn"
_kernels_enabled = True


def is_used_by(model: Any) -> bool:
    """Returns whether the model has linear-attention layers that this module serves."""
    return bool(_modeling_modules(model))


def has_fast_kernels() -> bool:
    return find_spec("fla") is not None


def install(model: Any) -> None:
    """Replaces the functions of the model's linear-attention layers, if it has any and that has not been done."""
    for module in _modeling_modules(model):
        for name in (*CHUNKED_RULES, *RECURRENT_RULES, CONVOLUTION):
            function = getattr(module, name, None)
            if function and not isinstance(function, functools.partial):
                replacement = _convolve if name == CONVOLUTION else _apply_delta_rule
                setattr(module, name, functools.partial(replacement, function))


def enable_kernels(enabled: bool) -> None:
    """Turns fla's kernels on or off in this process. Without them, the layers use transformers' plain torch code."""
    global _kernels_enabled
    _kernels_enabled = enabled


@contextlib.contextmanager
def without_kernels() -> Iterator[None]:
    was_enabled = _kernels_enabled
    enable_kernels(False)
    try:
        yield
    finally:
        enable_kernels(was_enabled)


def _apply_delta_rule(function: Kernel, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
    """Applies the delta rule to each row of a packed sequence. The tensors' first axes are (batch, token)."""
    if _kernels_enabled and query.is_cuda and query.dtype == torch.bfloat16 and has_fast_kernels():
        return function(query, key, value, **options)
    plain = inspect.unwrap(function)
    starts = options.pop("cu_seqlens", None)
    if starts is None:
        return plain(query, key, value, **options)
    outputs = []
    for start, end in itertools.pairwise(starts.tolist()):
        gates = {name: options[name][:, start:end] for name in ("g", "beta")}
        output, _ = plain(query[:, start:end], key[:, start:end], value[:, start:end], **options | gates)
        outputs.append(output)
    return torch.cat(outputs, dim=1), None


def _convolve(function: Kernel, inputs: Tensor, weight: Tensor, *args: Any, **options: Any) -> Tensor:
    """Applies a causal convolution to each row of a packed sequence. The axes of `inputs` are (batch, channel, token).

    Zeros are put between the rows, as many as the convolution looks back.
    """
    plain = inspect.unwrap(function)
    starts = options.get("cu_seq_lens_q")
    if starts is None:
        output: Tensor = plain(inputs, weight, *args, **options)
        return output
    gap = weight.shape[-1] - 1
    positions = torch.arange(inputs.shape[-1], device=inputs.device)
    positions += gap * torch.bucketize(positions, starts[1:], right=True)
    spaced = inputs.new_zeros(*inputs.shape[:-1], inputs.shape[-1] + gap * (len(starts) - 2))
    output = plain(spaced.index_copy(-1, positions, inputs), weight, *args, **options)
    return torch.index_select(output, -1, positions)


def _modeling_modules(model: Any) -> list[Any]:
    """Returns the Python modules that define the model's linear-attention layers."""
    names = {type(layer).__module__ for layer in model.modules() if hasattr(layer, "A_log")}
    return [sys.modules[name] for name in names if any(hasattr(sys.modules[name], rule) for rule in CHUNKED_RULES)]
