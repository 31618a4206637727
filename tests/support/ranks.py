"""Runs real trainer ranks in separate processes, without Ray."""

import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch

from rljob import machine
from rljob.training.messages import STATE_KINDS
from rljob.weights.rendezvous import GroupRank, Rendezvous

LOOPBACK = "127.0.0.1"


class Ranks:
    """A group of `size` processes, each of which hosts one trainer rank."""

    def __init__(self, size, gpus=False):
        self.rendezvous = Rendezvous(LOOPBACK)
        self.group_ranks = [GroupRank(self.rendezvous.address, rank, size) for rank in range(size)]
        context = multiprocessing.get_context("spawn")
        self.pools = [ProcessPoolExecutor(1, context, _init_process, (rank if gpus else None,)) for rank in range(size)]

    def submit(self, function, *arguments):
        """Calls `function(group_rank, *arguments)` in every rank's process, and returns the futures."""
        return [
            pool.submit(function, group_rank, *arguments)
            for pool, group_rank in zip(self.pools, self.group_ranks, strict=True)
        ]

    def run(self, function, *arguments):
        """Like `submit`, but waits for all ranks and returns the result of rank 0."""
        first, *_ = (future.result(timeout=600) for future in self.submit(function, *arguments))
        return first

    def start(self, config):
        """Starts a new trainer in place of any earlier one, and returns the notices of its rehearsal."""
        return self.run(_start_rank, config)

    def call(self, method, *arguments):
        """Calls a method of `TrainerRank` on every rank, and returns the result of rank 0."""
        return self.run(call, method, *arguments)

    def learn(self, episodes, step=1):
        """Trains on the episodes as one group, and returns the step's metrics."""
        return self.call("learn", [episodes], step).metrics

    def dump(self):
        """Returns the bytes of every tensor that a checkpoint would hold."""
        return {
            (role, kind, name): tensor.numpy().tobytes()
            for role, optimizer_steps in self.run(optimizer_steps_by_role).items()
            for kind in (STATE_KINDS if optimizer_steps else ["weights"])
            for name, tensor in self.state(kind, role).items()
        }

    def state(self, kind="weights", role="policy"):
        """Returns one kind of state of one network, such as its weights or an Adam moment, by parameter name."""
        tensors = {}
        for future in self.submit(_copy_pieces, kind, role):
            for name, shape, offset, values in future.result(timeout=600):
                whole = tensors.setdefault(name, torch.full(shape, torch.nan))
                whole.view(-1)[offset : offset + len(values)] = torch.from_numpy(values)
        return tensors

    def save(self, folder):
        """Saves a checkpoint to the run folder at `folder`, and returns it."""
        from tests.support import checkpoints

        return checkpoints.save(self, folder)

    def restore(self, checkpoint):
        from tests.support import checkpoints

        checkpoints.restore(self, checkpoint)

    def gradient(self, role="policy"):
        """Returns the first step's gradient, which is ten times Adam's first moment after that step."""
        return {name: 10 * moment for name, moment in self.state("exp_avg", role).items()}

    def close(self):
        for pool in self.pools:
            for process in pool._processes.values():
                process.kill()
            pool.shutdown(cancel_futures=True)


# Global state of a rank's process. Its TrainerRank is under the key "rank".
process_state = {}


def _init_process(device):
    """Sets up a rank's process for the GPU with that index, or for the CPU if `device` is None."""
    os.environ["DS_ACCELERATOR"] = "cpu" if device is None else "cuda"
    os.environ["CUDA_VISIBLE_DEVICES"] = "" if device is None else str(device)
    machine.use_interface_of(LOOPBACK)


def _start_rank(group_rank, config):
    from rljob.training.backends.choice import load_backend
    from rljob.training.rank import TrainerRank

    if "rank" in process_state:
        process_state.pop("rank").close()
    else:
        load_backend()
        gc.freeze()  # DeepSpeed collects garbage at each start, and would scan all imported libraries every time.
    process_state["rank"] = TrainerRank(config, group_rank)
    return process_state["rank"].rehearse()


def _copy_pieces(group_rank, kind, role):
    from rljob.training.backends.choice import load_backend

    pieces = load_backend().state_pieces(process_state["rank"].trainers[role].network.saved_module, kind)
    return [(piece.name, piece.shape, piece.offset, piece.values.cpu().numpy()) for piece in pieces]


def optimizer_steps_by_role(group_rank):
    return {role: trainer.optimizer_steps for role, trainer in process_state["rank"].trainers.items()}


def call(group_rank, method, *arguments):
    """Calls a method of this process's `TrainerRank`."""
    return getattr(process_state["rank"], method)(*arguments)
