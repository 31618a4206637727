"""Packs rows so that shared prefixes are computed once: a system prompt, a group's task, or an agent's early turns.

Array suffix: T token of the packed sequence.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from rljob.training.micro_batches import micro_batches

TokenIds = NDArray[np.signedinteger]
# The memory that a shared token costs in each further row, as a fraction of an unshared token's. It is an upper bound
# for the row's own copy of the token's attention key and value.
SHARED_TOKEN_COST = 1 / 8
# A row is kept in the previous row's micro-batch only if it shares at least this fraction of its tokens with that row.
MIN_SHARED_FRACTION = 1 / 8


@dataclass(frozen=True)
class PrefixTree:
    """A prefix tree, flattened into one sequence.

    Each row appends only the tokens after the prefix that it shares with the previous row. For example, the rows `abc`
    and `abd` give the tokens `abcd`, the positions [0, 1, 2, 2], and the paths [0, 1, 2] and [0, 1, 3].
    """

    added: list[int]
    """For each row, the number of tokens that it appends."""
    paths: list[NDArray[np.int64]]
    """For each row, the indices of all its tokens in `tokens_T`."""
    tokens_T: TokenIds
    positions_T: NDArray[np.int64]
    """Each token's position within its row."""

    @classmethod
    def of(cls, rows: Sequence[TokenIds], share: bool = True, keys: Sequence[TokenIds] | None = None) -> Self:
        """Packs the rows in the given order. Without `share`, they are simply concatenated.

        With `keys`, such as `Row.prefix_keys_T`, rows share a prefix only as far as those are equal.
        """
        prefix_lengths = _shared_prefix_lengths(keys or rows) if share else [0] * len(rows)
        paths = []
        path = np.arange(0)
        size = 0
        for row, shared in zip(rows, prefix_lengths, strict=True):
            path = np.concatenate([path[:shared], size + np.arange(len(row) - shared)])
            paths.append(path)
            size += len(row) - shared
        positions = [np.arange(shared, len(row)) for row, shared in zip(rows, prefix_lengths, strict=True)]
        tokens = [row[row_positions] for row, row_positions in zip(rows, positions, strict=True)]
        return cls(list(map(len, positions)), paths, np.concatenate(tokens), np.concatenate(positions))


def micro_batches_by_prefix(
    rows: Sequence[TokenIds], ranks: int, budget: int, max_length: int
) -> list[list[list[int]]]:
    """Returns row indices as `micro_batches` does, but keeps rows with a shared prefix next to each other.

    Such a cluster of rows may exceed `budget`, up to the memory of one row with `max_length` tokens.
    """
    order = sorted(range(len(rows)), key=lambda index: rows[index].tobytes())
    lengths = [len(rows[index]) for index in order]
    prefix_lengths = _shared_prefix_lengths([rows[index] for index in order])
    total_cost = sum(_memory_cost(length, shared) for length, shared in zip(lengths, prefix_lengths, strict=True))
    # One cluster with nearly all the rows would leave the other ranks idle.
    cost_per_rank = math.ceil(total_cost / ranks) + max(prefix_lengths, default=0)
    max_cost = min(max(budget, max_length), cost_per_rank)
    clusters = list(_clusters(lengths, prefix_lengths, max_cost))

    def rows_of(cluster_indices: list[int]) -> list[int]:
        return [order[position] for index in sorted(cluster_indices) for position in clusters[index][0]]

    passes = micro_batches([cost for _, cost in clusters], ranks, budget)
    return [[rows_of(cluster_indices) for cluster_indices in by_rank] for by_rank in passes]


def _clusters(lengths: list[int], prefix_lengths: list[int], max_cost: int) -> Iterator[tuple[range, int]]:
    """Yields the ranges of consecutive rows that should stay in one micro-batch, each with its memory cost."""
    start = 0
    cost = 0
    for position, (length, shared) in enumerate(zip(lengths, prefix_lengths, strict=True)):
        if shared >= MIN_SHARED_FRACTION * length and cost + _memory_cost(length, shared) <= max_cost:
            cost += _memory_cost(length, shared)
            continue
        if position > 0:
            yield range(start, position), cost
        start = position
        cost = length
    if lengths:
        yield range(start, len(lengths)), cost


def _memory_cost(length: int, shared: int) -> int:
    """Returns the memory, measured in tokens, that a row adds if `shared` of its tokens are already computed."""
    return length - shared + math.ceil(SHARED_TOKEN_COST * shared)


def _shared_prefix_lengths(rows: Sequence[TokenIds]) -> list[int]:
    """Returns the length of each row's common prefix with the previous row. A row's last token is never shared."""
    prefix_lengths = [0] * len(rows)
    for index in range(1, len(rows)):
        limit = min(len(rows[index - 1]), len(rows[index]) - 1)
        differing = np.flatnonzero(rows[index - 1][:limit] != rows[index][:limit])
        prefix_lengths[index] = int(differing[0]) if len(differing) else limit
    return prefix_lengths
