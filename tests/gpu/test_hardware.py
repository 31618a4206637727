"""The test of a device at an attempt's start, on a real GPU."""

import asyncio
import contextlib
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from rljob.actors.device_actor import DeviceActor
from rljob.hardware import device_probe, gpu_errors
from rljob.hardware.messages import DeviceFaultKind, DeviceNeeds
from rljob.weights.rendezvous import GroupRank

pytestmark = pytest.mark.gpu
GPU = not os.environ.get("RLJOB_GPU_REHEARSAL")
NEEDS = DeviceNeeds(gpus=int(GPU))
only_on_a_gpu = pytest.mark.skipif(not GPU, reason="this needs a GPU")
HOLD_MEMORY = """
import sys, torch
held = torch.empty(int(0.7 * torch.cuda.mem_get_info()[0]), dtype=torch.uint8, device="cuda")
print("held", flush=True)
sys.stdin.read()
"""


def test_a_sound_device_passes_and_is_left_free():
    torch.mm(*torch.ones(2, 8, 8, device="cuda" if GPU else "cpu"))
    before = torch.cuda.memory_reserved()
    assert device_probe.find_fault(NEEDS) is None
    assert torch.cuda.memory_reserved() - before < 128 * 2**20


def test_one_wrong_number_in_a_product_is_caught(monkeypatch):
    multiply = torch.mm

    def wrong_in_the_last_precision(left, right):
        product = multiply(left, right)
        product[5, 7] += left.dtype == (torch.bfloat16 if GPU else torch.float32)
        return product

    monkeypatch.setattr(torch, "mm", wrong_in_the_last_precision)
    fault = device_probe.find_fault(NEEDS)
    assert fault.kind == DeviceFaultKind.WRONG_RESULT and "in 1 of its rows" in fault.message


def test_one_stuck_bit_of_memory_is_caught(monkeypatch):
    write = torch.bitwise_xor

    def write_with_a_stuck_bit(pattern, number, out):
        write(pattern, number, out=out)
        if number == 1:
            out[-1] |= 1 << 40

    monkeypatch.setattr(torch, "bitwise_xor", write_with_a_stuck_bit)
    fault = device_probe.find_fault(NEEDS)
    assert fault.kind == DeviceFaultKind.WRONG_RESULT and "read 1 words" in fault.message


@only_on_a_gpu
def test_a_missing_gpu_is_caught():
    fault = device_probe.find_fault(DeviceNeeds(gpus=torch.cuda.device_count() + 1))
    assert "A GPU is missing" in fault.message


@only_on_a_gpu
def test_another_processes_memory_is_a_fault_only_if_the_job_needs_it(monkeypatch):
    monkeypatch.setattr(device_probe, "RELEASE_WAIT_SECONDS", 0)
    torch.cuda.empty_cache()
    with subprocess.Popen([sys.executable, "-c", HOLD_MEMORY], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        assert device_probe.find_fault(DeviceNeeds(gpus=1, free_fraction=0.75)).kind == DeviceFaultKind.OCCUPIED
        assert device_probe.find_fault(NEEDS) is None


def test_the_probes_pass_in_child_processes():
    async def probe():
        actor = DeviceActor(SimpleNamespace(address="127.0.0.1"))
        await actor.prepare_device_test(NEEDS, in_child=True)
        fault = await actor.test_devices()
        member = GroupRank(await actor.open_probe_rendezvous(), 0, 1, nccl=GPU)
        with contextlib.closing(actor._probe_rendezvous):
            return fault, await actor.probe_collectives(member, 60)

    assert asyncio.run(probe()) == (None, True)


@only_on_a_gpu
def test_nvidias_driver_finds_nothing_wrong_with_a_sound_gpu():
    pynvml = pytest.importorskip("pynvml")
    pynvml.nvmlInit()  # Without NVML, the driver would have nothing to say either.
    assert gpu_errors.ask_driver() is None
