"""kopf's handlers. They only note an object and queue its job."""

from typing import Any

import kopf

from rljob_api import GROUP, KIND, PLURAL, SWEEP_KIND, SWEEP_PLURAL, VERSION
from rljob_api.launch import JOB_UID_LABEL, ROLE_LABEL
from rljob_operator.reconcile.observed import ObservedCluster, ObservedPod
from rljob_operator.resources import sandboxes
from rljob_operator.sandboxes.manager import SandboxManager
from rljob_operator.sweeps.controller import owner_of
from rljob_operator.watch.audit import Audit
from rljob_operator.watch.queue import WorkQueue
from rljob_operator.watch.store import Store

PODS, CLUSTERS = ("", "v1", "pods"), ("ray.io", "v1", "rayclusters")
SELECTORS = {KIND: "", SWEEP_KIND: "", "Pod": JOB_UID_LABEL, "RayCluster": JOB_UID_LABEL}


def settings() -> kopf.OperatorSettings:
    configured = kopf.OperatorSettings()
    configured.posting.enabled = False
    # Without these, a connection that died silently would be waited on for ever.
    configured.watching.server_timeout = 300
    configured.watching.client_timeout = 330
    configured.watching.connect_timeout = 30
    configured.watching.chunk_size = 250
    for resource in (PODS, CLUSTERS):
        configured.watching.label_selectors[resource] = JOB_UID_LABEL
    return configured


def registry(
    store: Store, queue: WorkQueue, sweeps: WorkQueue, fleet: SandboxManager, audit: Audit
) -> kopf.OperatorRegistry:
    handlers = kopf.OperatorRegistry()
    kopf.on.login(registry=handlers)(kopf.login_with_service_account)

    def heard(kind: str, event: Any) -> tuple[Any, bool]:
        audit.heard(kind, event["object"])
        return event["object"], event["type"] == "DELETED"

    @kopf.on.event(GROUP, VERSION, PLURAL, registry=handlers)
    async def note_job(event: Any, **_: Any) -> None:
        if key := store.note_job(*heard(KIND, event)):
            queue.add(key)
        if sweep := owner_of(event["object"]):
            sweeps.add(sweep)

    @kopf.on.event(GROUP, VERSION, SWEEP_PLURAL, registry=handlers)
    async def note_sweep(event: Any, **_: Any) -> None:
        sweeps.add(store.note_sweep(*heard(SWEEP_KIND, event)))

    @kopf.on.event(*PODS, registry=handlers)
    async def note_pod(event: Any, **_: Any) -> None:
        body, gone = heard("Pod", event)
        is_sandbox = body["metadata"]["labels"].get(ROLE_LABEL) == sandboxes.ROLE
        if key := fleet.note(body, gone) if is_sandbox else store.note_child(ObservedPod, body, gone):
            queue.add(key, urgent=gone or "nodeName" in body["spec"])  # A pod without a node holds nothing.

    @kopf.on.event(*CLUSTERS, registry=handlers)
    async def note_cluster(event: Any, **_: Any) -> None:
        if key := store.note_child(ObservedCluster, *heard("RayCluster", event)):
            queue.add(key)

    return handlers
