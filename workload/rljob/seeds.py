"""Every random choice of a run follows from its one seed, so a checkpoint needs no random state."""

import hashlib

# Environments are reset with seeds from here on in training, and from 0 on in evaluation.
FIRST_TRAINING_SEED = 2**30


def derive(*parts: int | str) -> int:
    """A seed of 63 bits that is the same on every machine and in every release."""
    digest = hashlib.blake2b(repr(parts).encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
