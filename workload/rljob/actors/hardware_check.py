"""Tests an attempt's devices and collectives before the model is loaded, and reports the node that is at fault.

A failure with the reason `BadNode` names a pod. The operator keeps later attempts off that pod's node.
"""

from __future__ import annotations

import logging
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from rljob.actors.base import Future, Handle, R
from rljob.actors.device_actor import DeviceActor
from rljob.actors.supervisor import ActorLost, ActorSupervisor
from rljob.hardware import blame
from rljob.hardware.messages import DeviceFault, DeviceFaultKind, DeviceNeeds
from rljob_api.base import parse_duration
from rljob_api.errors import Failure, Refusal
from rljob_api.launch import POD_NAME
from rljob_api.reasons import Reason

log = logging.getLogger(__name__)
# A broken device or network hangs more often than it fails. NCCL may need a minute to connect hundreds of GPUs.
DEADLINE_SECONDS = 120
# How much longer than its own deadline a probe's actor gets to answer.
ANSWER_SECONDS = 15


@dataclass(frozen=True)
class DeviceUser:
    """An actor, and the devices to test in it."""

    actor: Handle[DeviceActor]
    needs: DeviceNeeds
    in_child: bool = False
    """See `DeviceActor.prepare_device_test`."""


class HardwareCheck:
    """Runs the tests of one attempt. `startup_timeout` is spec.timeouts.startup, which their deadline stays within."""

    def __init__(self, supervisor: ActorSupervisor, startup_timeout: str) -> None:
        self._supervisor = supervisor
        self._deadline_seconds = min(DEADLINE_SECONDS, parse_duration(startup_timeout) / 2)
        self._nodes: dict[str, str] = {}
        """The node of each tested actor, by the actor's ID."""

    def test_devices(self, users: Sequence[DeviceUser]) -> None:
        """Tests the devices of all these actors at once, and raises a `Failure` if one has a fault."""
        supervisor = self._supervisor
        preparing = [
            supervisor.serialize_start(user.actor.call(DeviceActor.prepare_device_test, user.needs, user.in_child))
            for user in users
        ]
        actors = [user.actor for user in users]
        self._nodes = {actor.id: node for actor, node in zip(actors, supervisor.wait(preparing), strict=True)}
        started = time.monotonic()
        calls = [actor.call(DeviceActor.test_devices) for actor in actors]
        results = self._results_within(calls, self._deadline_seconds)
        message = f"The test of the device did not end within {self._deadline_seconds:g} s."
        hung = DeviceFault(kind=DeviceFaultKind.HUNG, message=message)
        faults = {actor: fault for actor, call in zip(actors, calls, strict=True) if (fault := results.get(call, hung))}
        if faults:
            raise self._device_failure(faults)
        log.info("The devices passed their test in %.2f s", time.monotonic() - started)

    def wait_for_collectives(
        self, ranks: Sequence[Handle[DeviceActor]], calls: Sequence[Future[bool]], nccl: bool
    ) -> None:
        """Waits for each rank's test of the trainer's process group, and raises a `Failure` unless all pass in time."""
        started = time.monotonic()
        raised = False
        try:
            results = self._results_within(calls, self._deadline_seconds)
        except Failure as failure:
            if failure.reason != Reason.WORKER_ERROR:
                raise
            raised = True
            symptom = f"failed: {failure.message}"
        else:
            if len(results) < len(calls):
                symptom = f"did not end within {self._deadline_seconds:g} s."
            elif not all(results.values()):
                symptom = "gave wrong results."
            else:
                log.info("The trainer's collectives passed their test in %.2f s", time.monotonic() - started)
                return
        raise self._collective_failure(ranks, nccl, f"A test of the trainer's collectives {symptom}", raised)

    def _device_failure(self, faults: dict[Handle[DeviceActor], DeviceFault]) -> Failure:
        first_by_node = {self._nodes[actor.id]: actor for actor in reversed(faults)}
        kinds: dict[str, DeviceFaultKind | None] = dict.fromkeys(self._nodes.values())
        kinds |= {node: faults[actor].kind for node, actor in first_by_node.items()}
        bad_node = blame.node_with_bad_device(kinds)
        actor = first_by_node[bad_node] if bad_node else next(iter(faults))
        record = self._supervisor.record(actor)
        message = f"{record} failed the test of its device. {faults[actor].message}"
        if POD_NAME not in os.environ:  # A local run has no other node to go to.
            return Refusal(Reason.GPU_UNUSABLE, message)
        if bad_node:
            return Failure(Reason.BAD_NODE, message, final=False, pod=record.pod)
        if len(kinds) > 1:
            message += f" All {len(kinds)} of the job's nodes failed alike, so none is avoided."
        if faults[actor].kind == DeviceFaultKind.SETUP:
            return Refusal(Reason.GPU_UNUSABLE, message)
        return Failure(Reason.DEVICE_TEST_FAILED, message, final=False)

    def _collective_failure(
        self, ranks: Sequence[Handle[DeviceActor]], nccl: bool, message: str, raised: bool
    ) -> Failure:
        """Looks for the node at fault. `raised` says that a rank's test ended in an error."""
        ranks_by_node = defaultdict(list)
        for rank in ranks:
            ranks_by_node[self._nodes[rank.id]].append(rank)
        nodes = list(ranks_by_node)
        test = partial(self._test_groups, ranks_by_node, nccl)
        if len(nodes) > 1:
            log.warning("%s Testing its %d nodes alone and in pairs.", message, len(nodes))
            bad_node = blame.node_with_bad_collectives(nodes, test)
            finding = "Tests of the nodes alone and in pairs"
        elif raised or POD_NAME not in os.environ:
            # With no other node to compare, an error may as well come from the job's settings.
            return Failure(Reason.COLLECTIVES_FAILED, message, final=False)
        else:
            bad_node = None if test([nodes]) == [True] else nodes[0]
            finding = "All ranks are on one node, and a second test"
        if bad_node is None:
            message += f" {finding} did not single out a node. Check the pods' network, and NCCL's settings."
            return Failure(Reason.COLLECTIVES_FAILED, message, final=False)
        pod = self._supervisor.record(ranks_by_node[bad_node][0]).pod
        return Failure(Reason.BAD_NODE, f"{message} {finding} pointed to the node of {pod}.", final=False, pod=pod)

    def _test_groups(
        self, ranks_by_node: dict[str, list[Handle[DeviceActor]]], nccl: bool, groups: Sequence[Sequence[str]]
    ) -> list[bool]:
        """Tests the collectives of each group of nodes, between all of their ranks. It is a `blame.GroupTest`."""
        from rljob.weights.rendezvous import GroupRank

        members = [[rank for node in group for rank in ranks_by_node[node]] for group in groups]
        opening = [ranks[0].call(DeviceActor.open_probe_rendezvous) for ranks in members]
        addresses = self._results_within(opening, ANSWER_SECONDS, ignore_lost=True)
        probes = {
            call: [
                rank.call(
                    DeviceActor.probe_collectives,
                    GroupRank(addresses[call], number, len(ranks), nccl),
                    self._deadline_seconds,
                )
                for number, rank in enumerate(ranks)
            ]
            for call, ranks in zip(opening, members, strict=True)
            if call in addresses
        }
        all_probes = [probe for group_probes in probes.values() for probe in group_probes]
        passed = self._results_within(all_probes, self._deadline_seconds + ANSWER_SECONDS, ignore_lost=True)
        return [call in probes and all(passed.get(probe) for probe in probes[call]) for call in opening]

    def _results_within(
        self, calls: Sequence[Future[R]], seconds: float, ignore_lost: bool = False
    ) -> dict[Future[R], R]:
        """Returns the results of the calls that finish in time. Raises as soon as one fails.

        With `ignore_lost`, the call of an actor that has died merely has no result.
        """
        deadline = time.monotonic() + seconds
        results = {}
        pending = list(calls)
        while pending and time.monotonic() < deadline:
            for call in self._supervisor.ready(pending):
                pending.remove(call)
                try:
                    results[call] = self._supervisor.result(call)
                except ActorLost:
                    if not ignore_lost:
                        raise
            self._supervisor.progressed()  # This wait has a deadline of its own, which names the cause.
        return results
