"""How much better an episode was than its alternatives."""

import torch
from torch import Tensor


def group_relative(rewards_G: Tensor) -> Tensor:
    """Each reward less the mean of its group."""
    # The mean of equal floats may differ from them in the last bit, and Adam would scale that noise up to a full step.
    if (rewards_G == rewards_G[0]).all():
        return torch.zeros_like(rewards_G)
    return rewards_G - rewards_G.mean()
