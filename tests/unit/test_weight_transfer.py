"""The two ways in which weights reach an engine: the broadcast, and the handover to a colocated one."""

import contextlib
import itertools
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rljob.weights import broadcast, handover, receivers
from rljob.weights.broadcast import BroadcastFailed, WeightBroadcast
from rljob.weights.handover import HandoverSender
from rljob.weights.rendezvous import GroupRank

CPU = torch.device("cpu")
BUCKET_BYTES = 256
TIMEOUT = 60


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(broadcast, "BUCKET_BYTES", BUCKET_BYTES)
    monkeypatch.setattr(handover, "HOST_BUCKET_BYTES", BUCKET_BYTES)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture
def pool():
    executor = ThreadPoolExecutor(2)
    yield executor
    executor.shutdown(wait=False)


@contextlib.contextmanager
def connected(pool, folder, colocated):
    member = GroupRank(str(folder / "store"), 1, 2, colocated=colocated)
    joining = pool.submit(receivers.join, member, CPU)
    sender = HandoverSender(member, CPU) if colocated else WeightBroadcast(GroupRank(member.address, 0, 2), CPU)
    with contextlib.closing(sender), contextlib.closing(joining.result(TIMEOUT)) as receiver:
        yield sender, receiver


@pytest.fixture(params=[False, True], ids=["broadcast", "handover"])
def ends(request, pool, tmp_path):
    with connected(pool, tmp_path, request.param) as pair:
        yield pair


def awkward_weights():
    return {
        "odd size": torch.randn(3).bfloat16(),
        "several buckets": torch.randn(40, 9),
        "transposed": torch.randn(5, 7, 3).mT,
        "scalar": torch.tensor(7),
        "empty": torch.empty(0, 4),
        "one of a column": torch.randn(1, 4)[:, 2],
        "mask": torch.rand(77) < 0.5,
    }


def test_tensors_of_any_size_and_layout_arrive_and_outlive_their_buckets(ends, pool):
    sender, receiver = ends
    whole_buckets = {"only": torch.randn(3 * BUCKET_BYTES // 4)}
    for weights in (awkward_weights(), {}, whole_buckets, awkward_weights()):
        sending = pool.submit(sender.send, weights.items())
        received = dict(receiver.receive({}))
        sending.result(TIMEOUT)
        torch.testing.assert_close(received, weights, rtol=0, atol=0)


def test_targets_are_written_in_place_even_with_another_precision_or_layout(ends, pool):
    sender, receiver = ends
    weights = {name: torch.randn(20, 10) for name in ("same", "bf16", "transposed")}
    targets = {"same": torch.zeros(20, 10), "bf16": torch.zeros(20, 10).bfloat16(), "transposed": torch.zeros(10, 20).T}
    sending = pool.submit(sender.send, weights.items())
    assert all(tensor is targets[name] for name, tensor in list(receiver.receive(targets)))
    sending.result(TIMEOUT)
    assert all(torch.equal(targets[name], weight.to(targets[name].dtype)) for name, weight in weights.items())


def test_the_sender_gathers_the_next_bucket_before_the_receiver_has_taken_the_last(ends, pool):
    sender, receiver = ends
    gathered_second = threading.Event()

    def gather():
        yield "first", torch.ones(BUCKET_BYTES // 4)
        gathered_second.set()
        yield "second", torch.ones(BUCKET_BYTES // 4)

    sending = pool.submit(sender.send, gather())
    assert gathered_second.wait(TIMEOUT)
    assert list(dict(receiver.receive({}))) == ["first", "second"]
    sending.result(TIMEOUT)


def test_a_handover_ends_on_both_sides_if_either_fails(pool, tmp_path):
    def failing_gather():
        yield "first", torch.ones(BUCKET_BYTES)
        raise MemoryError

    (tmp_path / "again").mkdir()
    with connected(pool, tmp_path, colocated=True) as (sender, receiver):
        sending = pool.submit(sender.send, failing_gather())
        with pytest.raises(BroadcastFailed):
            list(receiver.receive({}))
        assert isinstance(sending.exception(TIMEOUT), MemoryError)
    with connected(pool, tmp_path / "again", colocated=True) as (sender, receiver):
        sending = pool.submit(sender.send, itertools.repeat(("weight", torch.ones(8)), 100))
        with pytest.raises(RuntimeError, match="size"):
            list(receiver.receive({"weight": torch.ones(5)}))
        assert isinstance(sending.exception(TIMEOUT), BroadcastFailed)


def test_an_engine_on_another_gpu_gets_the_weights_through_the_host(pool, tmp_path, monkeypatch):
    gpu_ids = map(str, itertools.count())
    monkeypatch.setattr(handover, "_gpu_id", lambda device: next(gpu_ids))
    with connected(pool, tmp_path, colocated=True) as (sender, receiver):
        assert sender.transport.endswith("CUDA IPC does not work here: the engine is on another device")
        weights = awkward_weights()
        pool.submit(sender.send, weights.items())
        torch.testing.assert_close(dict(receiver.receive({})), weights, rtol=0, atol=0)


SENDER = """
import os, sys, torch
vars(os).pop("memfd_create", None)  # As in conda's builds of Python.
from rljob.weights.handover import HandoverSender
from rljob.weights.rendezvous import GroupRank
sender = HandoverSender(GroupRank(sys.argv[1], 1, 2, colocated=True), torch.device("cpu"))
while True:
    sender.send([("weight", torch.arange(5_000_000))])
"""


def test_a_handover_between_processes_uses_no_dev_shm_and_notices_a_kill(tmp_path):
    address = str(tmp_path / "store")
    with subprocess.Popen([sys.executable, "-c", SENDER, address]) as sender:
        try:
            receiver = receivers.join(GroupRank(address, 1, 2, colocated=True), CPU)
            assert torch.equal(dict(receiver.receive({}))["weight"], torch.arange(5_000_000))
            with open(f"/proc/{sender.pid}/maps") as maps:
                shared = [line.split(maxsplit=5)[5] for line in maps if line.split()[1] == "rw-s"]
        finally:
            sender.kill()
    assert shared and not [path for path in shared if path.startswith("/dev/shm")]
    assert not [path for path in shared if os.path.exists(path.strip())]
    with pytest.raises(BroadcastFailed):
        list(receiver.receive({}))
