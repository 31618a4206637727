"""Real trainer ranks in processes of their own, without Ray."""

import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import safetensors.torch

from rljob import machine
from rljob.weights.rendezvous import GroupRank, Rendezvous

LOOPBACK = "127.0.0.1"


class Ranks:
    def __init__(self, size, gpus=False):
        self.meeting_point = Rendezvous(LOOPBACK)
        self.seats = [GroupRank(self.meeting_point.address, rank, size) for rank in range(size)]
        context = multiprocessing.get_context("spawn")
        self.pools = [ProcessPoolExecutor(1, context, _settle, (rank if gpus else None,)) for rank in range(size)]

    def submit(self, function, *arguments):
        """Calls function(seat, *arguments) on every rank."""
        return [pool.submit(function, seat, *arguments) for pool, seat in zip(self.pools, self.seats, strict=True)]

    def run(self, function, *arguments):
        first, *_ = (future.result(timeout=600) for future in self.submit(function, *arguments))
        return first

    def start(self, config):
        """Returns the rehearsal's notices."""
        return self.run(_start, config)

    def call(self, method, *arguments):
        return self.run(call, method, *arguments)

    def learn(self, episodes, step=1):
        """As one group. Returns the figures."""
        return self.call("learn", [episodes], step).metrics

    def dump(self):
        return {part: self.call("dump", part) for part in self.call("checkpoint_parts")}

    def state(self, kind="weights", role="policy"):
        parts = [part for part in self.call("checkpoint_parts") if (part.role, part.kind) == (role, kind)]
        return {name: each for part in parts for name, each in safetensors.torch.load(self.call("dump", part)).items()}

    def gradient(self, role="policy"):
        """After one step, Adam's first moment is a tenth of the gradient."""
        return {name: 10 * moment for name, moment in self.state("exp_avg", role).items()}

    def close(self):
        for pool in self.pools:
            for process in pool._processes.values():
                process.kill()
            pool.shutdown(cancel_futures=True)


newest = {}


def _settle(device):
    os.environ["DS_ACCELERATOR"] = "cpu" if device is None else "cuda"
    os.environ["CUDA_VISIBLE_DEVICES"] = "" if device is None else str(device)
    machine.use_interface_of(LOOPBACK)


def _start(seat, config):
    from rljob.training.backends.choice import load_backend
    from rljob.training.rank import TrainerRank

    if "rank" in newest:
        newest.pop("rank").close()
    else:
        load_backend()
        gc.freeze()  # DeepSpeed collects garbage at each start, and would search the libraries every time.
    newest["rank"] = TrainerRank(config, seat)
    return newest["rank"].rehearse()


def call(seat, method, *arguments):
    return getattr(newest["rank"], method)(*arguments)
