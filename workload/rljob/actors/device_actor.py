"""The base class of actors that compute on a GPU or in its place, with the calls that `hardware_check` makes."""

from __future__ import annotations

import asyncio
import importlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from rljob import machine
from rljob.actors.base import Actor
from rljob.hardware.messages import DeviceFault, DeviceFaultKind, DeviceNeeds

if TYPE_CHECKING:
    from rljob.weights.rendezvous import GroupRank

DEVICE_PROBE = "rljob.hardware.device_probe"
COLLECTIVE_PROBE = "rljob.hardware.collective_probe"


class DeviceActor(Actor):
    """An actor whose devices are tested after it has claimed them, and before it loads a model."""

    async def prepare_device_test(self, needs: DeviceNeeds, in_child: bool) -> str:
        """Imports torch, which may take longer than the test is allowed to. Returns the ID of the actor's node.

        Args:
            needs: The devices to test.
            in_child: Whether to test them in a child process. A process that has used a GPU keeps about half a GiB of
                its memory, which is wasted if the actor leaves the GPU to its own children, as with vLLM.
        """
        self._device_needs = needs
        self._device_probe = None
        if in_child:
            command = [sys.executable, "-m", DEVICE_PROBE, needs.model_dump_json()]
            self._device_probe = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        importlib.import_module(DEVICE_PROBE)
        return machine.boot_id()

    async def test_devices(self) -> DeviceFault | None:
        """Returns the first fault of the actor's devices."""
        from rljob.hardware import device_probe

        # The thread ends with the test, so that the next one to use the GPU gets its cuBLAS workspace.
        thread = ThreadPoolExecutor(1)
        if self._device_probe:
            result = thread.submit(_read_result, self._device_probe)
        else:
            result = thread.submit(device_probe.find_fault, self._device_needs)
        thread.shutdown(wait=False)
        return await asyncio.wrap_future(result)

    async def open_probe_rendezvous(self) -> str:
        """Starts the rendezvous of a group for `probe_collectives`, in place of the last, and returns its address."""
        from rljob.weights.rendezvous import Rendezvous

        self._probe_rendezvous = Rendezvous(self._context.address)
        return self._probe_rendezvous.address

    async def probe_collectives(self, member: GroupRank, seconds: float) -> bool:
        """Returns whether a child process with this actor's devices passes a test of a group within `seconds`."""
        arguments = [member.address, str(member.rank), str(member.size), "nccl" if member.nccl else "gloo"]
        command = [sys.executable, "-m", COLLECTIVE_PROBE, *arguments]
        try:
            finished = await asyncio.to_thread(subprocess.run, command, timeout=seconds)
        except subprocess.TimeoutExpired:
            return False
        return finished.returncode == 0


def _read_result(probe: subprocess.Popen[str]) -> DeviceFault | None:
    """Waits for the child process that tests the devices, and returns its result."""
    output, _ = probe.communicate()
    if probe.returncode:
        message = f"The process that tested the GPUs ended with code {probe.returncode}."
        return DeviceFault(kind=DeviceFaultKind.UNUSABLE, message=message)
    last_line = output.splitlines()[-1]
    return None if last_line == "null" else DeviceFault.model_validate_json(last_line)
