"""Saves and restores the trainer of a `Ranks` with the driver's own code, without Ray."""

import functools
import os
import re
import socket
import struct
import threading
from multiprocessing.managers import BaseManager
from pathlib import Path

import torch

from rljob.runs.checkpoint_manager import CheckpointManager, Snapshot
from rljob.storage.checkpoints import Checkpoint
from rljob.storage.folder import RunFolder
from rljob.storage.full_record import FullRecord
from rljob.storage.tensor_files import StoredTensors
from rljob.training.checkpoints import loading
from rljob.training.checkpoints.ranks import CheckpointRanks
from rljob.training.checkpoints.saving import Save
from rljob.training.messages import file_prefix
from rljob_api.status import Progress
from tests.support import jobs
from tests.support import ranks as processes

# The position of tcpi_bytes_received in Linux's struct tcp_info.
BYTES_RECEIVED_OFFSET = 128


class Driver:
    """The driver's side of checkpoints for `count` ranks, which the `RankCaller` named `call` reaches.

    Unless `shared`, the ranks do not get the run folder's real location, like pods that do not mount its volume.
    """

    def __init__(self, call, count, location, shared=True):
        self.folder = RunFolder(location, str(location))
        self.folder.claim(self.folder.last_attempt() + 1)
        self.ranks = CheckpointRanks(call if shared else functools.partial(_call_unmounted, call), count, self.folder)
        spec = jobs.spec()
        record = FullRecord(name="test", spec=spec.to_json(), resolved=jobs.RESOLVED)
        self.folder.write_record(record)
        self.manager = CheckpointManager(spec, self.folder, lambda: record, lambda: None)

    def start_save(self, optimizer_steps, step=1):
        """Returns when training could continue."""

        def snapshot():
            save = Save(self.ranks, optimizer_steps)
            budget = save.max_pending_bytes(self.ranks.count)
            return Snapshot({"updates": optimizer_steps}, save.files(), budget, save.writer_threads)

        self.manager.save(Progress(step=step), snapshot)

    def finish_save(self):
        self.manager.wait_for_save()
        return self.manager.store.all()[-1]


def driver_of(ranks, location, shared=True):
    """Returns a `Driver` whose calls run concurrently in each rank's process, as an actor's do."""
    if not hasattr(ranks, "state_servers"):
        ranks.state_servers = [_connect(future.result()) for future in ranks.submit(_serve)]

    def call(rank, method, *arguments):
        return ranks.state_servers[rank].call(method, arguments)

    return Driver(call, len(ranks.pools), location, shared)


def save(ranks, location, shared=True):
    """Saves the ranks' state to the run folder at `location`, and returns the checkpoint."""
    driver = driver_of(ranks, location, shared)
    driver.start_save(ranks.run(processes.optimizer_steps_by_role))
    return driver.finish_save()


def restore(ranks, checkpoint, shared=True):
    assert checkpoint.find_damage_before_load() is None
    driver = driver_of(ranks, checkpoint.folder.backend.location, shared)
    optimizer_steps = checkpoint.manifest.state["updates"]
    ranks.call("start_restore", optimizer_steps, 1.0)
    loading.load(driver.ranks, checkpoint, optimizer_steps)
    ranks.call("finish_restore")


def tensors(path, kind="weights", role="policy"):
    """Returns the whole tensors of one kind in the checkpoint's folder at `path`."""
    checkpoint = Checkpoint.open(RunFolder(path.parent, str(path.parent)), path.name)
    stored = StoredTensors(checkpoint, file_prefix(role, kind))
    return {
        name: torch.frombuffer(stored.read(name), dtype=torch.float32).view(stored.shape(name))
        for name in stored.ranges
    }


def bytes_taken_in(group_rank=None):
    """Returns the kernel's counts for this process: the bytes read from files and pipes, and those received by TCP."""
    read = int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])
    received = 0
    for link in list(Path("/proc/self/fd").iterdir()):
        if link.is_socket():
            with socket.socket(fileno=os.dup(int(link.name))) as connection:
                if connection.family != socket.AF_UNIX and connection.type == socket.SOCK_STREAM:
                    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
                    received += struct.unpack_from("Q", info, BYTES_RECEIVED_OFFSET)[0]
    return read, received


def count_bytes_of_restore(ranks, checkpoint, shared=True):
    """Restores the checkpoint. Returns the bytes that the driver has read, and `bytes_taken_in` by each rank."""

    def counts():
        return torch.tensor([bytes_taken_in(), *(future.result() for future in ranks.submit(bytes_taken_in))])

    counts()  # The ranks import this module.
    before = counts()
    restore(ranks, checkpoint, shared)
    (read_by_driver, _), *by_rank = (counts() - before).tolist()
    return read_by_driver, by_rank


def _call_unmounted(call, rank, method, *arguments):
    if method.__name__ == "probe":
        location, *others = arguments
        arguments = (f"{location}-not-mounted", *others)
    assert method.__name__ not in ("write", "load_from_storage")
    return call(rank, method, *arguments)


class _StateServer:
    def call(self, method, arguments):
        return method(processes.process_state["rank"].state, *arguments)


class _Manager(BaseManager):
    """Serves each calling thread on a thread of its own."""


_Manager.register("state_server", _StateServer)


def _serve(group_rank):
    server = _Manager().get_server()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.address


def _connect(address):
    manager = _Manager(address)
    manager.connect()
    return manager.state_server()
