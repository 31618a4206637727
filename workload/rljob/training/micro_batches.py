"""Splits a step's rows into balanced micro-batches, by pass and rank."""

import heapq
import math
from collections.abc import Sequence


def micro_batches(lengths: Sequence[int], ranks: int, budget: int) -> list[list[list[int]]]:
    """For each pass and rank, the indices of its rows. ZeRO needs every rank in every pass, so some may be empty.

    Ranks wait for each other in every pass, so it is each pass that is balanced, and not only the whole.
    """
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    passes = math.ceil(sum(min(length, budget) for length in lengths) / (ranks * budget))
    while (bins := _fill(longest_first, lengths, passes * ranks, budget)) is None:
        passes += max(1, passes // 16)
    return [bins[start : start + ranks] for start in range(0, len(bins), ranks) if bins[start]]


def _fill(order: list[int], lengths: Sequence[int], count: int, budget: int) -> list[list[int]] | None:
    """Puts each row into the emptiest bin. Returns the bins from the fullest down, or None if they overflow."""
    bins: list[tuple[int, int, list[int]]] = [(0, number, []) for number in range(count)]
    for index in order:
        load, number, rows = bins[0]
        if rows and load + lengths[index] > budget:
            return None
        rows.append(index)
        heapq.heapreplace(bins, (load + lengths[index], number, rows))
    return [rows for *_, rows in sorted(bins, reverse=True)]
