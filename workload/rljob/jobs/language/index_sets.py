"""Stores a set of task indices in a checkpoint's manifest, as a compressed bitmap in base64."""

import base64
import zlib

import numpy as np

from rljob.envs.splitting import Indices


def encode(indices: Indices) -> str:
    bits = np.zeros(indices.max() + 1, bool)
    bits[indices] = True
    return base64.b64encode(zlib.compress(np.packbits(bits).tobytes())).decode()


def decode(text: str) -> Indices:
    return np.flatnonzero(np.unpackbits(np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)))
