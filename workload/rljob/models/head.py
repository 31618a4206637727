"""Computes an output head's logits in fp32, even from bf16 weights.

In bf16 a logit of 20 is rounded by up to 0.06, which would be most of the mismatch between the engine and the trainer.
"""

import torch
from torch import Tensor
from torch.nn import functional


def logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns `hidden @ weight.T + bias` in fp32.

    A bf16 matrix product accumulates in fp32 and rounds only its result. So a second product that subtracts the rounded
    result before it rounds recovers the rounding error.
    """
    rounded = functional.linear(hidden, weight)
    result = rounded.float()
    if rounded.dtype != torch.float32:
        with torch.no_grad():
            rounding_error = torch.addmm(rounded.flatten(0, -2), hidden.flatten(0, -2), weight.T, beta=-1)
        result += rounding_error.view(result.shape)
    return result if bias is None else result + bias
