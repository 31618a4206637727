"""What the operator's pod runs: python -m rljob_operator."""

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
from rljob_operator import metrics
from rljob_operator.controller import Controller
from rljob_operator.installation import Installation
from rljob_operator.kube import Kube
from rljob_operator.lease import Lease
from rljob_operator.sandboxes.manager import SandboxManager
from rljob_operator.sweeps.controller import SweepController
from rljob_operator.watch import handlers
from rljob_operator.watch.audit import Audit, Watch
from rljob_operator.watch.queue import WorkQueue
from rljob_operator.watch.store import Key, Store

log = logging.getLogger("rljob_operator")
WORKERS = 16
METRICS_PORT, HEALTH_PORT = 8080, 8081


async def main(installation: Installation, pod: str) -> NoReturn:
    config.load_incluster_config()
    kube, store, queue, sweeps = Kube(), Store(), WorkQueue(), WorkQueue()
    key = await _operator_key(kube, installation.namespace, f"{installation.name}-key")
    fleet = SandboxManager(kube, installation.limits, key, installation.nameservers)
    lease = Lease(Kube(), installation.namespace, installation.name, pod)  # It must not queue for a connection.

    def look_again(key: Key) -> None:
        queue.add(key)
        for sweep in store.sweeps:  # The job may have been a trial.
            sweeps.add(sweep)

    audit = Audit(kube, handlers.SELECTORS, installation.served, [store, fleet], look_again)
    prometheus_client.start_http_server(METRICS_PORT)
    await _serve_health(audit.dead)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # The first process of a container has no default.
    await lease.acquire()

    log.info("%s leads.", pod)
    metrics.LEADER.set(1)
    prometheus_client.REGISTRY.register(metrics.Jobs(store.jobs.values))
    controller = Controller(kube, store, queue, fleet, installation, key)
    work = [queue.work(controller.reconcile) for _ in range(WORKERS)]
    work += [sweeps.work(SweepController(kube, store, sweeps).reconcile), audit.run(), controller.announcer.run()]
    acting = [asyncio.create_task(each) for each in (*work, lease.hold())]
    watching = await kopf.spawn_tasks(
        registry=handlers.registry(store, queue, sweeps, fleet, audit),
        settings=handlers.settings(),
        standalone=True,
        clusterwide=not installation.served,
        namespaces=installation.served,
    )
    # One of kopf's tasks ends on SIGTERM. Whichever task ends, nothing may act from then on, so none is waited for.
    ended, _ = await asyncio.wait([*acting, *watching], return_when=asyncio.FIRST_COMPLETED)
    lost = acting[-1].done()
    for task in acting:
        task.cancel()
    error = next(filter(None, (None if task.cancelled() else task.exception() for task in ended)), None)
    log.log(
        logging.ERROR if error else logging.INFO,
        "%s %s.",
        pod,
        "has lost the Lease" if lost else "stops",
        exc_info=error,
    )
    if not lost:
        await fleet.close()
        await lease.release()
    os._exit(bool(lost or error))


async def _serve_health(dead: Callable[[], list[Watch]]) -> None:
    async def answer(_: web.Request) -> web.Response:
        stopped = ", ".join(kind for kind, _ in dead())
        return web.Response(status=503, text=f"A watch has stopped: {stopped}") if stopped else web.Response(text="ok")

    (application := web.Application()).router.add_get("/healthz", answer)
    await (runner := web.AppRunner(application, access_log=None)).setup()
    await web.TCPSite(runner, port=HEALTH_PORT).start()


async def _operator_key(kube: Kube, namespace: str, name: str) -> str:
    """Made once and kept, so that a new operator can still talk to the drivers that an old one started."""
    metadata = {"name": name, "namespace": namespace}
    if (secret := await kube.get("Secret", namespace, name)) is None:
        body = {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": metadata,
            "stringData": {"key": secrets.token_hex(32)},
        }
        secret = await kube.ensure(body) or await kube.get("Secret", namespace, name)
    assert secret
    return base64.b64decode(secret["data"]["key"]).decode()


if __name__ == "__main__":
    (handler := logging.StreamHandler()).setFormatter(logs.formatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    log.setLevel(logging.INFO)
    try:
        settings = Installation.of(os.environ)
    except Refusal as refusal:
        sys.exit(f"The chart's values are not valid. {refusal}")
    asyncio.run(main(settings, os.environ["RLJOB_POD_NAME"]))
