"""Hands weights from a trainer rank to the colocated engine on its own device, through memory that both can reach.

On a GPU that memory is shared by CUDA IPC, so the weights never leave the device. Otherwise it is a mapped temporary
file. That file has no name: it takes no room in /dev/shm, and it is freed however the two processes end. A local
socket carries the list of what each bucket holds, and tells either end when the other is gone.
"""

import itertools
import json
import mmap
import os
import secrets
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from multiprocessing import connection, reduction
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing import reductions

from rljob.weights import buckets
from rljob.weights.broadcast import BroadcastFailed
from rljob.weights.buckets import BUFFERS, WeightBucket, Weights
from rljob.weights.rendezvous import GroupRank
from rljob_api.reasons import Reason

# Two processes take a GPU in time slices, so each bucket costs a switch. A host's bucket should stay in cache.
GPU_BUCKET_BYTES = 128 * 2**20
HOST_BUCKET_BYTES = 4 * 2**20
# The position of the GPU's index among the arguments of torch's `rebuild_cuda_tensor`.
_DEVICE_ARGUMENT = 6
# The GPU memory of this process's senders, by socket address. CUDA IPC refuses to open a process's own memory.
_own_memory: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()


class HandoverSender:
    """A trainer rank's end of the handover. The constructor blocks until the receiver with `member.rank` has joined.

    Attributes:
        transport: How the weights travel, in words that follow "Weights go to the engines".
    """

    def __init__(self, member: GroupRank, device: torch.device) -> None:
        self._address = f"\0rljob-weights-{secrets.token_hex(16)}"  # An abstract socket leaves no file behind.
        key = secrets.token_hex(32)
        with connection.Listener(self._address, "AF_UNIX", authkey=key.encode()) as listener:
            member.store("handover").set(str(member.rank), json.dumps([self._address, key]))
            self._connection = listener.accept()
        receiver_pid, receiver_gpu = self._connection.recv()
        memory = None
        self.transport = "through shared host memory"
        if receiver_gpu:
            memory = self._share_gpu_memory(device, receiver_pid, receiver_gpu)
        if memory is None:
            memory = self._share_host_memory(receiver_pid)
        self._memory = memory

    def send(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Returns once the receiver has read all the weights. It reads each bucket while the next is being gathered."""
        unread = 0
        try:
            for bucket in buckets.pack(weights, self._memory.chunk(BUFFERS)):
                self._connection.send(bucket.pieces)
                unread += 1
                if unread == BUFFERS:
                    self._connection.recv()
                    unread -= 1
            self._connection.send(None)
            for _ in range(unread):
                self._connection.recv()
        except (EOFError, ConnectionError) as error:
            raise _interrupted() from error
        except BaseException:
            self.close()  # Otherwise the receiver would wait for the rest.
            raise

    def close(self) -> None:
        self._connection.close()

    def _share_gpu_memory(self, device: torch.device, receiver_pid: int, receiver_gpu: str) -> Tensor | None:
        """Offers the receiver memory on the GPU. Returns None if it cannot be shared, and says why in `transport`."""
        problem = None if _gpu_id(device) == receiver_gpu else "the engine is on another device"
        if not problem:
            # With a stream of its own, the memory is not cut from a larger cached block, which it would keep allocated.
            with torch.cuda.stream(torch.cuda.Stream(device)):
                memory = torch.empty(BUFFERS * GPU_BUCKET_BYTES, dtype=torch.uint8, device=device)
            in_one_process = receiver_pid == os.getpid()
            _own_memory[self._address] = memory
            try:
                arguments = None if in_one_process else reductions.reduce_tensor(memory)[1]
            except RuntimeError as error:
                problem = str(error)
            else:
                self._connection.send(("gpu", arguments))
                problem = self._connection.recv()
            if not problem:
                self.transport = "within the GPU" if in_one_process else "by CUDA IPC"
                return memory
        self.transport += f", since CUDA IPC does not work here: {problem.splitlines()[0]}"
        return None

    def _share_host_memory(self, receiver_pid: int) -> Tensor:
        with tempfile.TemporaryFile() as file:  # conda's builds of Python have no `os.memfd_create`.
            file.write(bytes(BUFFERS * HOST_BUCKET_BYTES))
            file.flush()
            self._connection.send(("host", None))
            reduction.send_handle(self._connection, file.fileno(), receiver_pid)
            return _map_and_close(os.dup(file.fileno()))


class HandoverReceiver:
    """An engine's end of the handover, for one device. The constructor blocks until the sender has joined."""

    def __init__(self, member: GroupRank, device: torch.device) -> None:
        self._device = device
        address, key = json.loads(member.store("handover").get(str(member.rank)))
        self._connection = connection.Client(address, "AF_UNIX", authkey=key.encode())
        self._connection.send((os.getpid(), _gpu_id(device)))
        self._memory = self._open_memory(address)

    def receive(self, targets: Mapping[str, Tensor]) -> Weights:
        """Yields the name and tensor of each weight in one transfer. `buckets.unpack` explains `targets`."""
        try:
            yield from buckets.unpack(self._buckets(), self._device, targets)
        except (EOFError, ConnectionError) as error:
            raise _interrupted() from error
        except BaseException:
            self.close()  # Otherwise the sender would wait for its buffers.
            raise

    def close(self) -> None:
        self._connection.close()

    def _buckets(self) -> Iterator[WeightBucket]:
        for buffer in itertools.cycle(self._memory.chunk(BUFFERS)):
            pieces = self._connection.recv()
            if pieces is None:
                return
            yield WeightBucket(pieces, buffer)
            self._connection.send("read")

    def _open_memory(self, address: str) -> Tensor:
        """Takes the sender's offers of memory, until one can be opened."""
        while True:
            kind, arguments = self._connection.recv()
            if kind == "host":
                return _map_and_close(reduction.recv_handle(self._connection))
            try:
                memory = _own_memory[address] if arguments is None else _open_gpu_memory(arguments, self._device)
            except RuntimeError as error:
                self._connection.send(str(error) or repr(error))
            else:
                self._connection.send(None)
                return memory


def _open_gpu_memory(arguments: tuple[Any, ...], device: torch.device) -> Tensor:
    """Opens another process's tensor. The GPU has another index here if the engine has several."""
    own_arguments = list(arguments)
    own_arguments[_DEVICE_ARGUMENT] = torch.cuda.current_device() if device.index is None else device.index
    memory: Tensor = reductions.rebuild_cuda_tensor(*own_arguments)
    return memory


def _gpu_id(device: torch.device) -> str | None:
    """Returns a GPU's identifier, which is the same in every process, or None for the CPU."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def _map_and_close(descriptor: int) -> Tensor:
    """Maps a whole file as a tensor of bytes, which keeps the file alive."""
    try:
        return torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)
    finally:
        os.close(descriptor)


def _interrupted() -> BroadcastFailed:
    return BroadcastFailed(Reason.WORKER_LOST, "The handover of the weights was interrupted.", final=False)
