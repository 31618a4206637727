"""The operator's entry point: python -m rljob_operator."""

import asyncio
import base64
import logging
import os
import secrets
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

import kopf
import prometheus_client
from aiohttp import web
from kubernetes.aio import config

from rljob_api import logs
from rljob_api.errors import Refusal
from rljob_operator import handlers, metrics
from rljob_operator.controller import JobController
from rljob_operator.installation import Installation
from rljob_operator.kube import KubeApi
from rljob_operator.lease import LeaderElector
from rljob_operator.sandboxes.manager import SandboxManager
from rljob_operator.sweeps.controller import SweepController
from rljob_operator.watch.audit import WatchAuditor, WatchId
from rljob_operator.watch.queue import WorkQueue
from rljob_operator.watch.store import ObjectKey, WatchCache

log = logging.getLogger("rljob_operator")
RECONCILE_WORKERS = 16
METRICS_PORT = 8080
HEALTH_PORT = 8081


async def main(installation: Installation, pod_name: str) -> NoReturn:
    """Waits to become the leader, runs the controllers, and exits on SIGTERM, on an error or when the Lease is lost."""
    config.load_incluster_config()
    kube = KubeApi()
    store = WatchCache()
    job_queue = WorkQueue()
    sweep_queue = WorkQueue()
    operator_key = await _load_or_create_operator_key(kube, installation.namespace, f"{installation.name}-key")
    sandbox_manager = SandboxManager(kube, installation.sandbox_limits, operator_key, installation.nameservers)
    # The Lease has a client of its own, so that a renewal never waits for a free connection.
    lease = LeaderElector(KubeApi(), installation.namespace, installation.name, pod_name)

    def requeue(key: ObjectKey) -> None:
        job_queue.add(key)
        for sweep_key in store.sweeps:  # The job may have been a trial of any sweep.
            sweep_queue.add(sweep_key)

    auditor = WatchAuditor(kube, handlers.SELECTORS, installation.served_namespaces, [store, sandbox_manager], requeue)
    prometheus_client.start_http_server(METRICS_PORT)
    await _serve_health(auditor.dead_watches)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # A container's PID 1 has no default signal handlers.
    await lease.acquire()

    log.info("%s is the leader.", pod_name)
    metrics.LEADER.set(1)
    prometheus_client.REGISTRY.register(metrics.JobCollector(store.jobs.values))
    controller = JobController(kube, store, job_queue, sandbox_manager, installation, operator_key)
    sweep_controller = SweepController(kube, store, sweep_queue)
    loops = [job_queue.work(controller.reconcile) for _ in range(RECONCILE_WORKERS)]
    loops += [sweep_queue.work(sweep_controller.reconcile), auditor.run(), controller.event_recorder.run()]
    leader_tasks = [asyncio.create_task(loop) for loop in loops]
    lease_task = asyncio.create_task(lease.hold())
    leader_tasks.append(lease_task)
    watch_tasks = await kopf.spawn_tasks(
        registry=handlers.build_registry(store, job_queue, sweep_queue, sandbox_manager, auditor),
        settings=handlers.kopf_settings(),
        standalone=True,
        clusterwide=not installation.served_namespaces,
        namespaces=installation.served_namespaces,
    )
    # One of kopf's tasks ends on SIGTERM. Once any task has ended, this replica must stop acting at once, so it does
    # not wait for the others.
    ended, _ = await asyncio.wait([*leader_tasks, *watch_tasks], return_when=asyncio.FIRST_COMPLETED)
    lost_lease = lease_task.done()
    for task in leader_tasks:
        task.cancel()
    error = next((task.exception() for task in ended if not task.cancelled() and task.exception()), None)
    level = logging.ERROR if error else logging.INFO
    log.log(level, "%s %s.", pod_name, "has lost the Lease" if lost_lease else "stops", exc_info=error)
    if not lost_lease:
        await sandbox_manager.close()
        await lease.release()
    os._exit(1 if lost_lease or error else 0)


async def _serve_health(dead_watches: Callable[[], list[WatchId]]) -> None:
    """Starts the /healthz endpoint, which fails while a watch is dead."""

    async def handle(_: web.Request) -> web.Response:
        kinds = ", ".join(kind for kind, _ in dead_watches())
        return web.Response(status=503, text=f"A watch has stopped: {kinds}") if kinds else web.Response(text="ok")

    application = web.Application()
    application.router.add_get("/healthz", handle)
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, port=HEALTH_PORT).start()


async def _load_or_create_operator_key(kube: KubeApi, namespace: str, name: str) -> str:
    """Returns the key from which all jobs' keys are derived.

    It is stored in a Secret, so that a new operator can still talk to the drivers that an old one started.
    """
    if (secret := await kube.get("Secret", namespace, name)) is None:
        body = {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": name, "namespace": namespace},
            "stringData": {"key": secrets.token_hex(32)},
        }
        secret = await kube.ensure(body) or await kube.get("Secret", namespace, name)
    assert secret
    return base64.b64decode(secret["data"]["key"]).decode()


if __name__ == "__main__":
    handler = logging.StreamHandler()
    handler.setFormatter(logs.formatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    log.setLevel(logging.INFO)
    try:
        settings = Installation.from_environment(os.environ)
    except Refusal as refusal:
        sys.exit(f"The chart's values are not valid. {refusal}")
    asyncio.run(main(settings, os.environ["RLJOB_POD_NAME"]))
