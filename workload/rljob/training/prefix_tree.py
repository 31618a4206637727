"""Rows that begin alike have that beginning computed once: a system prompt, a group's task, an agent's early turns."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from rljob.training.micro_batches import micro_batches

Tokens = NDArray[np.int32]
# A row holds its own copy of a shared token's key and value, which is at most this part of what a token takes.
SHARED_MEMORY = 1 / 8
# A row that shares less of itself than this is not worth keeping beside its neighbour.
LEAST_SHARE = 1 / 8


@dataclass(frozen=True)
class PrefixTree:
    """A prefix tree, laid out flat. Each row adds the tokens that follow what it shares with the row before it."""

    added: list[int]
    paths: list[NDArray[np.int64]]
    """For each row, where its tokens lie."""
    tokens_T: Tokens
    positions_T: NDArray[np.int64]

    @classmethod
    def of(cls, rows: Sequence[Tokens], share: bool = True) -> Self:
        shared = _shared(rows) if share else [0] * len(rows)
        paths, path, size = [], np.arange(0), 0
        for row, count in zip(rows, shared, strict=True):
            paths.append(path := np.concatenate([path[:count], size + np.arange(len(row) - count)]))
            size += len(row) - count
        positions = [np.arange(count, len(row)) for row, count in zip(rows, shared, strict=True)]
        tokens = [row[own] for row, own in zip(rows, positions, strict=True)]
        return cls(list(map(len, positions)), paths, np.concatenate(tokens), np.concatenate(positions))


def micro_trees(rows: Sequence[Tokens], ranks: int, budget: int, room: int) -> list[list[list[int]]]:
    """As `micro_batches`, with rows that begin alike side by side. Those may pass the budget, up to `room`."""
    order = sorted(range(len(rows)), key=lambda index: rows[index].tobytes())
    lengths, shared = [len(rows[index]) for index in order], _shared([rows[index] for index in order])
    whole = sum(_size(*each) for each in zip(lengths, shared, strict=True))
    # One family with nearly all the rows would leave the other ranks idle.
    most = min(max(budget, room), math.ceil(whole / ranks) + max(shared, default=0))
    families = list(_families(lengths, shared, most))
    return [
        [[order[place] for family in sorted(chosen) for place in families[family][0]] for chosen in shares]
        for shares in micro_batches([size for _, size in families], ranks, budget)
    ]


def _families(lengths: list[int], shared: list[int], most: int) -> Iterator[tuple[range, int]]:
    """Runs of rows that stay together, each with its memory in tokens."""
    start = size = 0
    for place, (length, count) in enumerate(zip(lengths, shared, strict=True)):
        if count >= LEAST_SHARE * length and size + _size(length, count) <= most:
            size += _size(length, count)
            continue
        if place:
            yield range(start, place), size
        start, size = place, length
    if lengths:
        yield range(start, len(lengths)), size


def _size(length: int, shared: int) -> int:
    return length - shared + math.ceil(SHARED_MEMORY * shared)


def _shared(rows: Sequence[Tokens]) -> list[int]:
    """How many tokens each begins with as the one before it does. It adds at least its last one."""
    found = [0] * len(rows)
    for index in range(1, len(rows)):
        reach = min(len(rows[index - 1]), len(rows[index]) - 1)
        differing = np.flatnonzero(rows[index - 1][:reach] != rows[index][:reach])
        found[index] = int(differing[0]) if len(differing) else reach
    return found
