"""Tells whether two processes have the same model. It imports no RLJob, so the release's processes can use it."""

import torch


def of_model(model):
    """Returns the sum of the bit patterns of each bf16 parameter."""
    return [int(parameter.detach().view(torch.int16).sum()) for parameter in model.parameters()]
