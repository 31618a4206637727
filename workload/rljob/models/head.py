"""Computes an output head's logits in fp32, even from bf16 weights.

In bf16 a logit of 20 is rounded by up to 0.06, which would be most of the mismatch between the engine and the trainer.
"""

import torch
from torch import Tensor
from torch.nn import functional


def logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns `hidden @ weight.T + bias` in fp32.

    A bf16 matrix product accumulates in fp32 and rounds only its result. So a second product that subtracts the rounded
    result before it rounds recovers the rounding error. A GPU can return the fp32 sums directly, but has no gradient
    for that.
    """
    if hidden.is_cuda and hidden.dtype == torch.bfloat16 and not torch.is_grad_enabled():
        sums = torch.mm(hidden.flatten(0, -2), weight.T, out_dtype=torch.float32).view(*hidden.shape[:-1], len(weight))
        return sums if bias is None else sums.add_(bias)
    rounded = functional.linear(hidden, weight)
    result = rounded.float()
    if rounded.dtype != torch.float32:
        with torch.no_grad():
            rounding_error = torch.addmm(rounded.flatten(0, -2), hidden.flatten(0, -2), weight.T, beta=-1)
        result += rounding_error.view(result.shape)
    return result if bias is None else result + bias
