"""The kopf handlers for watch events. They only update a cache, and queue the affected job or sweep."""

from typing import Any

import kopf

from rljob_api import GROUP, KIND, PLURAL, SWEEP_KIND, SWEEP_PLURAL, VERSION
from rljob_api.launch import JOB_UID_LABEL, ROLE_LABEL
from rljob_operator.reconcile.observed import ObservedCluster, ObservedPod
from rljob_operator.resources import sandboxes
from rljob_operator.sandboxes.manager import SandboxManager
from rljob_operator.sweeps.controller import owning_sweep
from rljob_operator.watch.audit import WatchAuditor
from rljob_operator.watch.queue import WorkQueue
from rljob_operator.watch.store import WatchCache

PODS = ("", "v1", "pods")
CLUSTERS = ("ray.io", "v1", "rayclusters")
# The label selector of each watch, by kind.
SELECTORS = {KIND: "", SWEEP_KIND: "", "Pod": JOB_UID_LABEL, "RayCluster": JOB_UID_LABEL}


def kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    # Without these timeouts, kopf would wait forever on a connection that has died silently.
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    settings.watching.connect_timeout = 30
    settings.watching.chunk_size = 250
    for resource in (PODS, CLUSTERS):
        settings.watching.label_selectors[resource] = JOB_UID_LABEL
    return settings


def build_registry(
    store: WatchCache,
    job_queue: WorkQueue,
    sweep_queue: WorkQueue,
    sandbox_manager: SandboxManager,
    auditor: WatchAuditor,
) -> kopf.OperatorRegistry:
    """Returns a kopf registry with handlers for RLJobs, RLSweeps, pods and RayClusters."""
    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(kopf.login_with_service_account)

    def receive(kind: str, event: Any) -> tuple[Any, bool]:
        """Reports a watch event to the auditor. Returns its object, and whether that was deleted."""
        auditor.record_delivery(kind, event["object"])
        return event["object"], event["type"] == "DELETED"

    @kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)
    async def on_job_event(event: Any, **_: Any) -> None:
        body, gone = receive(KIND, event)
        if key := store.update_job(body, gone=gone):
            job_queue.add(key)
        if sweep_key := owning_sweep(body):
            sweep_queue.add(sweep_key)

    @kopf.on.event(GROUP, VERSION, SWEEP_PLURAL, registry=registry)
    async def on_sweep_event(event: Any, **_: Any) -> None:
        body, gone = receive(SWEEP_KIND, event)
        sweep_queue.add(store.update_sweep(body, gone=gone))

    @kopf.on.event(*PODS, registry=registry)
    async def on_pod_event(event: Any, **_: Any) -> None:
        body, gone = receive("Pod", event)
        if body["metadata"]["labels"].get(ROLE_LABEL) == sandboxes.SANDBOX_ROLE:
            key = sandbox_manager.update_pod(body, gone=gone)
        else:
            key = store.update_child(ObservedPod, body, gone=gone)
        if key:
            job_queue.add(key, urgent=gone or "nodeName" in body["spec"])  # An unscheduled pod holds no resources.

    @kopf.on.event(*CLUSTERS, registry=registry)
    async def on_cluster_event(event: Any, **_: Any) -> None:
        body, gone = receive("RayCluster", event)
        if key := store.update_child(ObservedCluster, body, gone=gone):
            job_queue.add(key)

    return registry
