"""Encodes a set of task indices as text for a checkpoint's manifest: a compressed bitmap in base64."""

import base64
import zlib

import numpy as np

from rljob.envs.splitting import Indices


def encode(indices: Indices) -> str:
    """Returns the text for a set of indices, which must not be empty."""
    bits = np.zeros(indices.max() + 1, bool)
    bits[indices] = True
    return base64.b64encode(zlib.compress(np.packbits(bits).tobytes())).decode()


def decode(text: str) -> Indices:
    """Returns the indices in ascending order."""
    packed_bits = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)
    return np.flatnonzero(np.unpackbits(packed_bits))
