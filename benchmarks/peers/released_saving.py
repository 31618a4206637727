"""Saves checkpoints from the release's trainer ranks, in `released.Processes`. It imports the release's packages."""

import time

from benchmarks.peers import released_rank

_state = {}


def start(number, address, size, model, zero):
    _state["rank"] = released_rank.start(address, number, size, model, zero=zero, bf16=True)
    _state["size"] = size


def pause(number):
    """Gathers and serializes every file, as the release does while training waits. Returns the seconds that took.

    The ranks take turns as a file's holder, and keep their files until the end. Nothing is written meanwhile.
    """
    rank = _state["rank"]
    started = time.perf_counter()
    files = [rank.dump(part, index % _state["size"]) for index, part in enumerate(rank.checkpoint_parts())]
    seconds = time.perf_counter() - started
    return seconds, sum(map(len, files))
