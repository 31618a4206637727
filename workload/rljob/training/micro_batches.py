"""Splits a step's rows into balanced micro-batches, one for each rank in each pass."""

import heapq
import math
from collections.abc import Sequence


def micro_batches(lengths: Sequence[int], ranks: int, budget: int) -> list[list[list[int]]]:
    """Returns row indices as `result[pass][rank]`. A micro-batch has at most `budget` tokens, or one longer row.

    ZeRO needs every rank in every pass, so some micro-batches may be empty. Ranks wait for each other in every pass,
    so the load is balanced within each pass, and not only over the whole step.
    """
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    passes = math.ceil(sum(min(length, budget) for length in lengths) / (ranks * budget))
    while (bins := _fill_bins(longest_first, lengths, passes * ranks, budget)) is None:
        passes += max(1, passes // 16)
    return [bins[start : start + ranks] for start in range(0, len(bins), ranks) if bins[start]]


def _fill_bins(order: list[int], lengths: Sequence[int], count: int, budget: int) -> list[list[int]] | None:
    """Puts each row into the emptiest of `count` bins. Returns the bins, fullest first, or None if one overflows."""
    bins: list[tuple[int, int, list[int]]] = [(0, number, []) for number in range(count)]
    for index in order:
        load, number, rows = bins[0]
        if rows and load + lengths[index] > budget:
            return None
        rows.append(index)
        heapq.heapreplace(bins, (load + lengths[index], number, rows))
    return [rows for *_, rows in sorted(bins, reverse=True)]
