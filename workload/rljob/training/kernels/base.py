"""The interface of a fused kernel, and the comparison of a kernel with the plain code."""

import logging
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

log = logging.getLogger(__name__)
# How far a kernel's results and gradients may be from the plain code's through rounding, relative to their norm.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}


class Kernel(Protocol):
    """A faster implementation of one kind of operation in one network. No method is collective."""

    name: str
    """What the kernel computes, for a notice to the user."""

    def error(self, device: torch.device, dtype: torch.dtype) -> float:
        """Returns the `relative_error` of the kernel on random inputs. It may raise anything."""

    def enable(self, enabled: bool) -> None:
        """Makes the network use the kernel, or the plain code."""


def is_correct(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> bool:
    """Returns whether the kernel runs on that device, and matches the plain code."""
    try:
        error = kernel.error(device, dtype)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Models, Triton, cuDNN and torch's compiler each have errors of their own.
        log.info("The fused kernel for %s fails: %r", kernel.name, failure)
        return False
    return error < TOLERANCES[dtype]


def relative_error(fused: Callable[..., Tensor], plain: Callable[..., Tensor], inputs: Sequence[Tensor]) -> float:
    """Returns the largest relative difference between two functions' outputs, or their gradients for any input."""
    pairs = zip(_output_and_gradients(fused, inputs), _output_and_gradients(plain, inputs), strict=True)
    errors = [(actual - expected).norm() / expected.norm() for actual, expected in pairs]
    return float(torch.stack(errors).max().nan_to_num(nan=torch.inf))


def _output_and_gradients(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*(leaf.clone() for leaf in leaves))  # Some kernels overwrite their inputs.
    generator = torch.Generator(output.device).manual_seed(0)
    direction = torch.randn(output.shape, generator=generator, device=output.device, dtype=output.dtype)
    gradients = torch.autograd.grad(output, leaves, direction)
    return [tensor.detach().float() for tensor in (output, *gradients)]
