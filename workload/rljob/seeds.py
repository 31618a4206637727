"""Derives the seed of every random choice in a run from spec.seed, so that a checkpoint needs no random state."""

import hashlib

# Training resets environments with seeds from this one up. Evaluation uses seeds from 0 up, so those are held out.
FIRST_TRAINING_SEED = 2**30


def derive(*parts: int | str) -> int:
    """Returns a 63-bit seed that depends only on `parts`, and is the same on every machine and in every release."""
    digest = hashlib.blake2b(repr(parts).encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
