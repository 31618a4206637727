"""The trainer's log-probabilities for the tokens that were sampled."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rljob.algorithms.distribution import Distribution
from rljob.training.rows import Row


def log_probabilities(model: Any, rows: Sequence[Row], distribution: Distribution, device: torch.device) -> Tensor:
    """One for each sampled token, in the order of the rows."""
    # Padding goes on the right, where a causal model never looks, so it needs no mask.
    tokens_BT = pad_sequence([torch.tensor(row.tokens_T) for row in rows], batch_first=True).long().to(device)
    sampled_BT = pad_sequence([torch.tensor(row.sampled_T) for row in rows], batch_first=True).to(device)
    predicts_BT, targets_N = sampled_BT[:, 1:], tokens_BT[sampled_BT]

    # Logits are wanted only where a sampled token follows. A hook keeps what the model does after its head.
    hook = model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0][predicts_BT][None])
    try:
        logits_NV = model(input_ids=tokens_BT[:, :-1], use_cache=False).logits[0]
    finally:
        hook.remove()
    return distribution.log_probabilities(logits_NV, targets_N).gather(-1, targets_N[:, None])[:, 0]
