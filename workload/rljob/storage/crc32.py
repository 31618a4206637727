"""Combines the CRC-32s of consecutive ranges of a file, so that several readers can verify it together."""

import functools
from collections.abc import Iterable

# CRC-32's polynomial and the polynomial 1, both in zlib's bit order, where the highest bit is the lowest power of x.
_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31
_X_TO_THE_8 = _ONE >> 8


def combine(ranges: Iterable[tuple[int, int]]) -> int:
    """Returns `zlib.crc32` of a concatenation, given the CRC and the length in bytes of each of its ranges."""
    combined = 0
    for crc, length in ranges:
        combined = _multiply(combined, _shift(length)) ^ crc
    return combined


@functools.lru_cache(maxsize=4096)
def _shift(length: int) -> int:
    """Returns x to the power of 8 * `length`, the factor by which that many further bytes change a CRC."""
    if length == 0:
        return _ONE
    half = _shift(length // 2)
    square = _multiply(half, half)
    return _multiply(square, _X_TO_THE_8) if length % 2 else square


def _multiply(left: int, right: int) -> int:
    """Multiplies two polynomials over GF(2), modulo CRC-32's."""
    product = 0
    for power in range(32):
        if left & (_ONE >> power):
            product ^= right
        right = (right >> 1) ^ (_POLYNOMIAL if right & 1 else 0)
    return product
