"""Real trainer ranks in processes of their own, without Ray."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from rljob import machine
from rljob.training.transfer import MeetingPoint, Seat

LOOPBACK = "127.0.0.1"


class Ranks:
    def __init__(self, size):
        self.meeting_point = MeetingPoint(LOOPBACK)
        self.seats = [Seat(self.meeting_point.address, rank, size) for rank in range(size)]
        context = multiprocessing.get_context("spawn")
        self.pools = [ProcessPoolExecutor(1, context, initializer=_settle) for _ in range(size)]

    def submit(self, function, *arguments):
        """Calls function(seat, *arguments) on every rank."""
        return [pool.submit(function, seat, *arguments) for pool, seat in zip(self.pools, self.seats, strict=True)]

    def run(self, function, *arguments):
        first, *_ = (future.result(timeout=600) for future in self.submit(function, *arguments))
        return first

    def start(self, config):
        self.run(_start, config)

    def call(self, method, *arguments):
        return self.run(call, method, *arguments)

    def dump(self):
        return {part: self.call("dump", part) for part in self.call("checkpoint_parts")}

    def close(self):
        for pool in self.pools:
            for process in pool._processes.values():
                process.kill()
            pool.shutdown(cancel_futures=True)


_trainers = []


def _settle():
    os.environ["DS_ACCELERATOR"] = "cpu"
    machine.use_interface_of(LOOPBACK)


def _start(seat, config):
    from rljob.training.trainer import Trainer

    _trainers.append(Trainer(config, seat))


def call(seat, method, *arguments):
    return getattr(_trainers[-1], method)(*arguments)
