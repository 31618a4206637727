"""All that the trainer sees of an episode, and how a step's rows are shared out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Row:
    """T counts its tokens, and N those that the policy sampled."""

    tokens_T: NDArray[np.int32]
    sampled_T: NDArray[np.bool_]
    log_mu_N: NDArray[np.float32]
    advantages_N: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.tokens_T)

    @property
    def teaches(self) -> bool:
        return bool(self.advantages_N.any())


def micro_batches(rows: Sequence[Row], ranks: int, max_tokens: int) -> list[list[list[Row]]]:
    """Each rank's micro-batches. All ranks get equally many, as ZeRO needs, so the last ones may be empty."""
    shares: list[list[Row]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for row in sorted(rows, key=len, reverse=True):
        lightest = loads.index(min(loads))
        shares[lightest].append(row)
        loads[lightest] += len(row)

    plans = [_cut(share, max_tokens) for share in shares]
    most = max(map(len, plans))
    return [plan + [[] for _ in range(most - len(plan))] for plan in plans]


def _cut(longest_first: list[Row], max_tokens: int) -> list[list[Row]]:
    batches: list[list[Row]] = []
    for row in longest_first:
        if batches and len(batches[-1][0]) * (len(batches[-1]) + 1) <= max_tokens:
            batches[-1].append(row)
        else:
            batches.append([row])
    return batches
