"""The sandbox pool, its sync and the operator's sandbox manager, on loopback. Only Kubernetes and the helpers are fake."""

import asyncio
import contextlib
import socket
from collections import Counter

import pytest

from rljob.sandboxes import kubernetes
from rljob.sandboxes.errors import Fault
from rljob.sandboxes.pool import SandboxPool
from rljob_api import sandboxes, sync
from rljob_api.sandboxes import SandboxTemplate
from rljob_operator.kube import ApiError
from rljob_operator.names import JobRef
from rljob_operator.reconcile.observed import ObservedPod
from rljob_operator.resources.sandbox_limits import SandboxLimits
from rljob_operator.sandboxes.manager import SandboxManager
from rljob_operator.sandboxes.sharing import fair_share
from tests.support import jobs

JOB, DRIVER = JobRef("team", "job", "1234abcd-0"), ObservedPod("driver", "d1", "driver", 1, address="127.0.0.1")
A, B = (SandboxTemplate(environment="a", image=name) for name in "ab")
RUNNING = {
    "podIP": "10.0.0.9",
    "containerStatuses": [{"name": "main", "state": {"running": {"startedAt": "2026-01-01T00:00:00Z"}}}],
}


class FakeCluster:
    """A fake API server with a real sandbox manager. A pod runs as soon as it is created."""

    def __init__(self):
        self.pods, self.made, self.peak, self.refusal, self.manager = {}, [], 0, None, None
        self.forced = []

    async def start_operator(self, **limits):
        await self.stop_operator()
        self.manager = SandboxManager(
            self, SandboxLimits.model_validate({"helper": {"image": "h"}, "perSecond": 1e6} | limits), "key"
        )
        for pod in self.pods.values():
            self.manager.update_pod(pod, gone=False)
        await self.manager.reconcile_job(
            JOB, jobs.spec(**jobs.agent(), sandboxes={"max": 2000}), DRIVER.uid, DRIVER, {}
        )

    async def stop_operator(self):
        if self.manager:
            await self.manager.forget((JOB.namespace, JOB.uid))

    async def list(self, kind, namespace):
        return []

    async def ensure(self, body):
        if self.refusal:
            raise self.refusal
        self.made.append(body["kind"])
        if body["kind"] == "Pod":
            body["metadata"]["uid"] = name = body["metadata"]["name"]
            self.pods[name] = body | {"status": RUNNING}
            self.peak = max(self.peak, len(self.pods))
            self.manager.update_pod(self.pods[name], gone=False)

    async def delete(self, kind, namespace, name, uid, grace=None):
        self.forced += [name] * (grace == 0)
        if name in self.pods:
            self.manager.update_pod(self.pods.pop(name), gone=True)

    async def has(self, **images):
        async with asyncio.timeout(60):
            while Counter(pod["spec"]["containers"][0]["image"] for pod in self.pods.values()) != images:  # noqa: ASYNC110
                await asyncio.sleep(0.01)


@pytest.fixture
def within(monkeypatch):
    async def isolated(self, sandbox):
        if (state := self._pods[sandbox.name].state).ended:
            raise Fault(state.reason, state.message)
        return state.address

    with socket.create_server(("127.0.0.1", 0)) as free:
        monkeypatch.setattr(sandboxes, "PORT", free.getsockname()[1])
    monkeypatch.setattr(kubernetes, "CANARY_PORTS", {})
    monkeypatch.setattr(kubernetes.KubernetesProvider, "_await_isolation", isolated)

    def run(scenario, max_sandboxes, **limits):
        async def main():
            provider = kubernetes.KubernetesProvider(
                "127.0.0.1", sync.derive_key("key", "sandboxes", JOB.uid, 1), False
            )
            await provider.open()
            async with contextlib.AsyncExitStack() as stack, asyncio.timeout(120):
                stack.push_async_callback((pool := SandboxPool(provider, max_sandboxes)).close)
                stack.push_async_callback((cluster := FakeCluster()).stop_operator)
                await cluster.start_operator(**limits)
                await scenario(pool, cluster)

        asyncio.run(main())

    return run


def test_sandboxes_are_made_ahead_after_their_policies_and_give_way_to_an_episode_that_waits(within):
    async def scenario(pool, cluster):
        pool.prefetch([(A, 2), (B, 5)])
        await cluster.has(a=2, b=1)
        assert cluster.made == ["NetworkPolicy"] * 2 + ["Pod"] * 3
        held = await asyncio.gather(*(pool.acquire(B) for _ in range(3)))
        await cluster.has(b=3)
        pool.prefetch([])
        held[0].emptied = True
        for sandbox in held:
            pool.release(sandbox)
        await cluster.has()
        # Any other may still run something, and so must keep its policies until it has ended.
        assert [name.rpartition("-")[2] for name in cluster.forced] == [held[0].name]

    within(scenario, 3)


def test_the_charts_cap_holds_and_every_episode_gets_a_sandbox_of_its_own(within):
    async def scenario(pool, cluster):
        async def episode(template):
            sandbox = await pool.acquire(template)
            await asyncio.sleep(0.01)
            pool.release(sandbox)
            return sandbox.name

        assert len(set(await asyncio.gather(*map(episode, [A, B] * 15)))) == 30
        assert cluster.peak == 4

    within(scenario, 64, total=4)


def test_a_new_operator_keeps_every_sandbox_also_past_one_page_and_ends_them_with_their_attempt(within):
    async def scenario(pool, cluster):
        pool.prefetch([(A, sandboxes.MAX_CHANGES + 10)])
        await cluster.has(a=sandboxes.MAX_CHANGES + 10)
        before = set(cluster.pods)
        await cluster.start_operator()
        pool.release(await pool.acquire(B))
        await cluster.has(a=len(before))
        assert set(cluster.pods) == before
        await cluster.manager.reconcile_job(JOB, None, "the next driver", None, {})
        assert not cluster.pods

    within(scenario, 1000)


def test_a_full_quota_is_waited_out_and_a_refusal_reaches_the_episode(within):
    async def scenario(pool, cluster):
        cluster.refusal = ApiError("Pod", 403, "exceeded quota: pods")
        taking = asyncio.create_task(pool.acquire(A))
        while not (obstacle := pool.provider.obstacle()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        assert obstacle.crowded and "exceeded quota" in obstacle.message and not taking.done()
        cluster.refusal = None
        await taking
        cluster.refusal = ApiError("Pod", 403, "violates PodSecurity")
        with pytest.raises(Fault, match="violates PodSecurity"):
            await pool.acquire(B)

    within(scenario, 4)


@pytest.mark.parametrize(
    ("others", "max_sandboxes"), [([], 90), ([10], 80), ([90], 45), ([0, 10, 90], 40), ([90] * 200, 1)]
)
def test_jobs_share_the_cap_evenly_and_leave_what_they_do_not_need(others, max_sandboxes):
    assert fair_share(90, others) == max_sandboxes
