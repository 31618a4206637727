"""The tests of devices and collectives at an attempt's start, and which node is blamed for a fault."""

import ctypes
import itertools
from types import SimpleNamespace
from unittest import mock

import pynvml
import pytest
import torch

from rljob import gpu
from rljob.actors import hardware_check
from rljob.actors.base import ActorDied, Location, Placement
from rljob.actors.device_actor import DeviceActor
from rljob.actors.hardware_check import DeviceUser, HardwareCheck
from rljob.actors.pool import ActorPool
from rljob.actors.supervisor import ActorSupervisor
from rljob.hardware import blame, device_probe, gpu_errors
from rljob.hardware.messages import DeviceFault, DeviceNeeds
from rljob_api.errors import Failure
from rljob_api.launch import POD_NAME
from tests.support.fake_actors import PENDING, FakeActor, FakeRuntime

GIB = 2**30


class Rank(DeviceActor):
    role = "trainer"


class FakeRank(FakeActor):
    """Each of `fault` and `result` is what the call returns or raises."""

    def __init__(self, node, fault=None, result=True, probe=True):
        self.node = node
        self.fault = DeviceFault(kind=fault, message=f"It is {fault}.") if isinstance(fault, str) else fault
        self.result = result
        self.probe = probe

    def prepare_device_test(self, needs, in_child):
        return self.node

    def test_devices(self):
        return self.fault

    def progress(self):
        if isinstance(self.result, Exception):
            raise self.result
        return self.result

    def open_probe_rendezvous(self):
        return self.node

    def probe_collectives(self, member, seconds):
        return self.probe(member) if callable(self.probe) else self.probe


@pytest.fixture(autouse=True)
def in_a_pod_with_a_fast_clock(monkeypatch):
    monkeypatch.setenv(POD_NAME, "driver")
    monkeypatch.setattr(hardware_check, "time", SimpleNamespace(monotonic=itertools.count().__next__))


def spawn(*fakes, devices=("0",)):
    supervisor = ActorSupervisor(FakeRuntime({Rank: iter(fakes).__next__}), lambda: None)
    ranks = [supervisor.spawn(Rank, number, Placement("trainer")) for number in range(len(fakes))]
    for number, rank in enumerate(ranks):
        supervisor.set_location(rank, Location("node", f"pod-{number}", devices))
    return supervisor, ranks


def verdict(*fakes):
    """Runs both tests. Returns the failure's reason, its pod and whether it is final, or None if they pass."""
    supervisor, ranks = spawn(*fakes)
    check = HardwareCheck(supervisor, "30m")
    try:
        check.test_devices([DeviceUser(rank, DeviceNeeds()) for rank in ranks])
        check.wait_for_collectives(ranks, [rank.call(Rank.progress) for rank in ranks], nccl=False)
    except Failure as failure:
        return failure.reason, failure.pod, failure.final
    return None


@pytest.mark.parametrize(
    ("nodes", "faults", "expected"),
    [
        ("ab", [None, None], None),
        ("a", ["wrongResult"], ("BadNode", "pod-0", False)),
        ("aabb", [None, None, None, "occupied"], ("BadNode", "pod-3", False)),
        ("ab", [None, PENDING], ("BadNode", "pod-1", False)),
        ("ab", [None, "setup"], ("BadNode", "pod-1", False)),
        ("ab", ["setup", "unusable"], ("BadNode", "pod-1", False)),
        ("a", ["setup"], ("GpuUnusable", None, True)),
        ("ab", ["setup", "setup"], ("GpuUnusable", None, True)),
        ("ab", ["unusable", "unusable"], ("DeviceTestFailed", None, False)),
    ],
)
def test_a_device_fault_is_blamed_on_its_node_unless_every_node_would_have_it(nodes, faults, expected):
    assert verdict(*map(FakeRank, nodes, faults)) == expected


def test_a_local_run_with_a_bad_device_is_refused(monkeypatch):
    monkeypatch.delenv(POD_NAME)
    assert verdict(FakeRank("a", "wrongResult")) == ("GpuUnusable", None, True)


def alone(member):
    return member.size == 1


@pytest.mark.parametrize(
    ("nodes", "result", "probes", "expected"),
    [
        ("abc", PENDING, [True, alone, True], ("BadNode", "pod-1")),
        ("abc", False, [True, True, PENDING], ("BadNode", "pod-2")),
        ("aabb", RuntimeError("NCCL error"), [True, True, True, False], ("BadNode", "pod-2")),
        ("ab", PENDING, [True, alone], ("CollectivesFailed", None)),
        ("abc", PENDING, [alone] * 3, ("CollectivesFailed", None)),
        ("abc", PENDING, [True] * 3, ("CollectivesFailed", None)),
        ("aa", PENDING, [True, False], ("BadNode", "pod-0")),
        ("aa", PENDING, [True, True], ("CollectivesFailed", None)),
        ("aa", RuntimeError("no room in /dev/shm"), [False, False], ("CollectivesFailed", None)),
        ("ab", ActorDied(), [True, True], ("WorkerLost", "pod-0")),
    ],
)
def test_failed_collectives_are_blamed_on_a_node_only_where_that_can_be_known(nodes, result, probes, expected):
    fakes = [FakeRank(node, result=result, probe=probe) for node, probe in zip(nodes, probes, strict=True)]
    assert verdict(*fakes) == (*expected, False)


@pytest.mark.parametrize("count", range(2, 9))
def test_pairs_find_one_cut_off_node_and_never_blame_a_sound_one(count):
    nodes = [f"node-{number}" for number in range(count)]
    for size in range(count + 1):
        for cut_off in itertools.combinations(nodes, size):

            def test(groups, cut_off=frozenset(cut_off)):
                members = [node for group in groups for node in group]
                assert len(members) == len(set(members))
                return [len(group) == 1 or cut_off.isdisjoint(group) for group in groups]

            blamed = blame.node_with_bad_collectives(nodes, test)
            assert blamed is None or blamed in cut_off
            assert blamed or size != 1 or count == 2


def test_a_broken_link_between_two_sound_nodes_blames_neither():
    assert not blame.node_with_bad_collectives("abcd", lambda groups: [set(group) != {"a", "b"} for group in groups])


@pytest.mark.parametrize(
    ("error", "devices", "driver_says", "reason"),
    [
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), ("0",), None, "BadNode"),
        (RuntimeError("NCCL error\nCuda failure 'uncorrectable NVLink error detected'"), ("0",), None, "BadNode"),
        (Failure("WorkerLost", "vLLM's core has ended with: GPU is lost", False), ("0",), None, "BadNode"),
        (RuntimeError("CUDA error: unspecified launch failure"), ("0",), "GPU 0 does not answer", "BadNode"),
        (ActorDied(), ("0",), "GPU 0 does not answer", "BadNode"),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), ("0",), None, "WorkerError"),
        (torch.OutOfMemoryError("CUDA out of memory"), ("0",), "GPU 0 needs a reset", "OutOfMemory"),
        (ValueError("a bug"), ("0",), "GPU 0 needs a reset", "WorkerError"),
        (ActorDied(), ("0",), None, "WorkerLost"),
        (RuntimeError("the judge says: uncorrectable ECC error"), (), None, "WorkerError"),
    ],
)
def test_an_error_in_mid_run_is_blamed_on_the_node_if_its_gpu_is_broken(
    error, devices, driver_says, reason, monkeypatch
):
    monkeypatch.setattr(gpu_errors, "ask_driver", lambda: driver_says)
    supervisor, [rank] = spawn(FakeRank("a", result=error), devices=devices)
    with pytest.raises(Failure) as caught:
        supervisor.get(rank.call(Rank.progress))
    assert (caught.value.reason, caught.value.final) == (reason, False)
    assert reason != "BadNode" or caught.value.pod == "pod-0"


def test_an_engine_is_not_replaced_on_its_broken_gpu(monkeypatch):
    monkeypatch.setattr(gpu_errors, "ask_driver", lambda: "GPU 0 does not answer")
    supervisor, actors = spawn(FakeRank("a"))
    pool = ActorPool("engine", actors, supervisor, mock.Mock(), "30m")
    pool.spawn = mock.Mock()
    supervisor.runtime.kill(actors[0])
    for _ in range(2):
        pool.poll()
    assert "GPU 0 does not answer" in pool.bad_node.message and pool.members == []
    pool.spawn.assert_not_called()


@pytest.mark.parametrize(
    ("handle_error", "action", "remapped_rows", "phrase"),
    [
        (None, 0, (3, 1, 0, 0), None),
        (pynvml.NVML_ERROR_NO_PERMISSION, 0, (0, 0, 0, 0), None),
        (pynvml.NVML_ERROR_GPU_IS_LOST, 0, (0, 0, 0, 0), "GPU is lost"),
        (None, pynvml.NVML_GPU_RECOVERY_ACTION_GPU_RESET, (0, 0, 0, 0), "needs a reset"),
        (None, 0, (0, 1, 1, 0), "memory errors"),
    ],
)
def test_nvml_is_read_for_a_lost_or_damaged_gpu(monkeypatch, handle_error, action, remapped_rows, phrase):
    def field_values(handle, count, values):
        values._obj[0].value.uiVal = action
        return 0

    def remapped(handle, *outputs):
        for output, value in zip(outputs, remapped_rows, strict=True):
            output._obj.value = value
        return 0

    def count(output):
        output._obj.value = 1
        return 0

    functions = {
        "nvmlDeviceGetCount_v2": count,
        "nvmlDeviceGetHandleByIndex_v2": lambda *_: handle_error or 0,
        "nvmlDeviceGetFieldValues": field_values,
        "nvmlDeviceGetRemappedRows": remapped,
    }
    monkeypatch.setattr(pynvml, "_LoadNvmlLibrary", lambda: None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", lambda name: functions.get(name, lambda *_: 0))
    problem = gpu_errors.ask_driver()
    assert phrase in problem if phrase else problem is None


@pytest.mark.parametrize("size", device_probe.MATRIX_SIZE.values())
@pytest.mark.parametrize("error", [0, 1, float("nan")])
def test_a_product_passes_only_if_it_is_exact_and_bf16_can_hold_it(monkeypatch, size, error):
    multiply = torch.mm

    def multiply_through_bf16(left, right):
        product = multiply(left, right)
        product[-1, 3] += error
        return product.bfloat16()

    monkeypatch.setitem(device_probe.MATRIX_SIZE, "cpu", size)
    monkeypatch.setattr(torch, "mm", multiply_through_bf16)
    fault = device_probe.find_fault(DeviceNeeds())
    assert "in 1 of its rows" in fault.message if error else fault is None


def test_two_addresses_of_the_same_memory_are_caught(monkeypatch):
    monkeypatch.setattr(device_probe, "_allocate_like", lambda pattern, blocks: [torch.empty_like(pattern)] * blocks)
    assert "back wrongly" in device_probe.find_fault(DeviceNeeds()).message


@pytest.mark.parametrize(
    ("error", "kind"),
    [("no kernel image is available", "setup"), ("out of memory", "occupied"), ("unknown error", "unusable")],
)
def test_an_error_in_the_test_is_a_fault(monkeypatch, error, kind):
    monkeypatch.setattr(torch, "mm", mock.Mock(side_effect=RuntimeError(f"CUDA error: {error}\nSearch for it.")))
    assert device_probe.find_fault(DeviceNeeds()).kind == kind


@pytest.mark.parametrize(("version", "kind"), [(12080, "setup"), (13000, "unusable")])
def test_a_gpu_that_cuda_cannot_start_is_bad_unless_the_driver_is_too_old(monkeypatch, version, kind):
    driver = mock.Mock(cuDriverGetVersion=lambda output: setattr(output._obj, "value", version))
    monkeypatch.setattr(gpu, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": lambda name: driver}))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert device_probe.find_fault(DeviceNeeds(gpus=1)).kind == kind


@pytest.mark.parametrize(
    ("free_gib", "needs", "is_occupied"),
    [
        ([79], {"free_fraction": 1}, False),
        ([50], {"free_bytes": 40 * GIB}, False),
        ([50], {"free_bytes": 90 * GIB}, False),
        ([50], {"free_bytes": 60 * GIB}, True),
        ([50], {"free_fraction": 0.75}, True),
        ([0.5], {}, True),
        ([5, 5, 79], {"free_fraction": 0.75}, False),
    ],
)
def test_a_gpu_is_occupied_if_others_keep_memory_that_the_job_needs(monkeypatch, free_gib, needs, is_occupied):
    readings = itertools.chain(free_gib, itertools.repeat(free_gib[-1]))
    monkeypatch.setattr(device_probe, "_memory", lambda device: (next(readings) * GIB, 80 * GIB))
    monkeypatch.setattr(device_probe, "time", SimpleNamespace(monotonic=itertools.count().__next__, sleep=mock.Mock()))
    assert bool(device_probe._wait_for_free_memory(DeviceNeeds(gpus=1, **needs), None, "The GPU")) == is_occupied
