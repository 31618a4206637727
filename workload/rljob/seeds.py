"""Derives the seeds of RLJob's own random choices from spec.seed, so that a checkpoint needs no generator state."""

import hashlib

# Training resets environments with seeds of at least this value. Evaluation seeds start at 0, and so are held out.
FIRST_TRAINING_SEED = 2**30


def derive(*parts: int | str) -> int:
    """Returns a 63-bit seed that depends only on `parts`, and is the same on every machine and in every release."""
    digest = hashlib.blake2b(repr(parts).encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
