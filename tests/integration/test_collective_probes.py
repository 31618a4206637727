"""The test of the collectives, and the search for a node that spoils them, over real gloo groups."""

import asyncio
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from rljob.actors import hardware_check
from rljob.actors.base import Placement
from rljob.actors.device_actor import DeviceActor
from rljob.actors.hardware_check import DeviceUser, HardwareCheck
from rljob.actors.in_process import InProcessRuntime
from rljob.actors.supervisor import ActorSupervisor
from rljob.hardware import collective_probe
from rljob.hardware.messages import DeviceNeeds
from rljob.training.backends.choice import load_backend
from rljob_api.errors import Failure


def probe(group_rank, spoiled):
    """Runs the test in a rank's process. Rank 1 changes one number that it sends in the collective `spoiled`."""
    load_backend().start_process_group(group_rank, gpu=False)
    if not (spoiled and group_rank.rank):
        return collective_probe.gives_right_results(torch.device("cpu"))
    collective = getattr(dist, spoiled)

    def spoil(*tensors):
        tensors[-1][-1] += 1
        collective(*tensors)

    with mock.patch.object(dist, spoiled, spoil):
        return collective_probe.gives_right_results(torch.device("cpu"))


@pytest.mark.parametrize("spoiled", [None, "all_reduce", "all_gather"])
def test_one_wrong_number_from_another_rank_fails_the_test(ranks, spoiled):
    assert ranks(2).run(probe, spoiled) == (spoiled is None)


class Node(DeviceActor):
    """A rank on a node of its own. The node named cut-off never joins a group with another."""

    role = "trainer"

    async def set_name(self, name):
        self._name = name

    async def prepare_device_test(self, needs, in_child):
        await super().prepare_device_test(needs, in_child)
        return self._name

    async def probe_collectives(self, member, seconds):
        if self._name == "cut-off" and member.size > 1:
            await asyncio.sleep(seconds)
            return False
        return await super().probe_collectives(member, seconds)

    async def fail_in_the_trainers_group(self):
        return False


@pytest.mark.long
def test_pairs_that_hang_point_to_the_node_that_is_cut_off(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(hardware_check, "DEADLINE_SECONDS", 25)
    runtime = InProcessRuntime(mock.Mock())
    supervisor = ActorSupervisor(runtime, lambda: None)
    try:
        nodes = [supervisor.spawn(Node, number, Placement(Node.role)) for number in range(3)]
        for node, name in zip(nodes, ("first", "cut-off", "third"), strict=True):
            node.call(Node.set_name, name)
            supervisor.set_location(node, mock.Mock(host=name, devices=()))
        check = HardwareCheck(supervisor, "30m")
        check.test_devices([DeviceUser(node, DeviceNeeds()) for node in nodes])
        with pytest.raises(Failure) as caught:
            check.wait_for_collectives(
                nodes, [node.call(Node.fail_in_the_trainers_group) for node in nodes], nccl=False
            )
    finally:
        runtime.close()
    assert (caught.value.reason, caught.value.pod) == ("BadNode", "cut-off")
