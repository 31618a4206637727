"""Leader election and the audit of watches, with an API server that fails on request."""

import asyncio

import pytest

from rljob_operator.kube import ApiError
from rljob_operator.lease import LeaderElector, LeaseTimings
from rljob_operator.reconcile.observed import ObservedPod
from rljob_operator.resources.sandbox_limits import SandboxLimits
from rljob_operator.sandboxes.manager import SandboxManager
from rljob_operator.watch.audit import WatchAuditor
from rljob_operator.watch.store import WatchCache

QUICK = LeaseTimings(lasts=0.6, renew_within=0.4, pause=0.01)


class Leases:
    """One replica's view of an API server that all share."""

    def __init__(self, stored):
        self.stored, self.down = stored, False

    async def get(self, *_):
        await asyncio.sleep(0)
        if self.down:
            raise ApiError("Lease", 503, "away")
        return self.stored.get("lease")

    async def replace(self, body):
        await asyncio.sleep(0)
        version = body["metadata"].get("resourceVersion", 0)
        if version != self.stored.get("lease", {"metadata": {}})["metadata"].get("resourceVersion", 0):
            return None
        self.stored["lease"] = body | {"metadata": body["metadata"] | {"resourceVersion": version + 1}}
        return body

    ensure = replace


def test_one_replica_leads_and_has_stopped_before_another_takes_over():
    async def scenario():
        stored, order = {}, []
        views = {name: Leases(stored) for name in "abc"}

        async def replica(name):
            await (lease := LeaderElector(views[name], "ns", "operator", name, QUICK)).acquire()
            order.append(f"+{name}")
            views[name].down = len(order) == 1
            await lease.hold()
            order.append(f"-{name}")

        tasks = [asyncio.create_task(replica(name)) for name in views]
        while len(order) < 3:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        for task in tasks:
            task.cancel()
        return order, stored["lease"]["spec"]

    (first, ended, second, *_), spec = asyncio.run(asyncio.wait_for(scenario(), 30))
    assert (ended, second[0], spec["leaseTransitions"]) == (f"-{first[1]}", "+", 1) and second != first


def test_a_released_lease_is_taken_at_once_and_its_old_holder_notices():
    async def scenario():
        stored, lasting = {}, LeaseTimings(lasts=3600, renew_within=3000, pause=0.05)
        old, new = (LeaderElector(Leases(stored), "ns", "operator", name, lasting) for name in "ab")
        await old.acquire()
        await new.release()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(new.acquire(), 0.2)
        await old.release()
        await new.acquire()
        await old.hold()
        return stored["lease"]["spec"]["holderIdentity"]

    assert asyncio.run(asyncio.wait_for(scenario(), 30)) == "b"


def body(uid, version, role=None):
    labels = {"rljob.dev/job-uid": "job", "rljob.dev/role": role}
    metadata = {"namespace": "ns", "name": uid, "uid": uid, "resourceVersion": str(version), "labels": labels}
    return {"metadata": metadata, "spec": {"containers": []}}


class Audited:
    def __init__(self):
        self.live, self.store, self.reconciled = {"RLJob": {"job": 1}, "Pod": {"head": 2, "box": 3}}, WatchCache(), []
        self.manager = SandboxManager(self, SandboxLimits.model_validate({"helper": {"image": "helper"}}), "key")
        self.audit = WatchAuditor(
            self, {"RLJob": "", "Pod": ""}, [], [self.store, self.manager], self.reconciled.append
        )
        self.store.update_job(body("job", 1))
        self.store.update_child(ObservedPod, body("head", 2, "head"))
        self.manager.update_pod(body("box", 3, "sandbox"), gone=False)
        self.audit.record_delivery("RLJob", body("job", 1))
        self.audit.record_delivery("Pod", body("box", 3))

    async def versions(self, kind, *_):
        for uid_and_version in self.live[kind].items():
            yield uid_and_version

    def check(self, during_check=lambda: None):
        async def run():
            asyncio.get_running_loop().call_soon(during_check)
            await self.audit.check(0.01)

        asyncio.run(run())
        return self.audit.dead_watches()


def test_deletions_that_the_watch_missed_are_repaired_and_nothing_else_is_touched():
    audited = Audited()
    assert (audited.check(), audited.reconciled) == ([], [])
    audited.live["Pod"] = {}
    audited.check(during_check=lambda: audited.store.update_child(ObservedPod, body("new", 4, "trainer")))
    assert {(pod.uid, pod.deleted) for pod in audited.store.children(("ns", "job"))} == {("head", True), ("new", False)}
    assert (audited.manager.uids(), set(audited.reconciled)) == (set(), {("ns", "job")})
    audited.live["RLJob"] = {}
    audited.check()
    assert audited.store.jobs == {}


def test_a_watch_is_dead_once_it_is_behind_and_silent_and_no_longer_when_it_speaks():
    audited = Audited()
    audited.live["Pod"]["head"] = 9
    assert audited.check(during_check=lambda: audited.audit.record_delivery("Pod", body("box", 5))) == []
    assert audited.check() == [("Pod", "")]
    audited.audit.record_delivery("Pod", body("head", 9))
    assert audited.audit.dead_watches() == []
