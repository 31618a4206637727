"""Starts a trainer rank of the release, in one of `released.Processes`. It imports the release's packages."""

import dataclasses

import numpy as np
from rljob.training.rows import Row, Trajectory
from rljob.training.transfer import Seat

from rljob.training.rank import Rank
from tests.support import plain


def start(address, number, size, model, gpu=False, **sharding):
    """Returns a rank that has taken one optimizer step, and so has its moments. `address` is a rendezvous's."""
    config = dataclasses.replace(plain.config(model, **sharding), gpu=gpu)
    rank = Rank(config, Seat(address, number, size))
    rows = [Row.ending_in(np.arange(start, start + 8), 4) for start in range(size)]
    rank.learn([[Trajectory("a", (row,), (4,), (1.0,)) for row in rows]], 1)
    return rank
