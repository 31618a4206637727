"""The entry point of the Helm chart's hooks: python -m rljob_operator.hooks crds|runs|test."""

import asyncio
import os
import secrets
import sys
import time

from kubernetes.aio import config

from rljob_api import API_VERSION, KIND, crd
from rljob_api.launch import JOB_UID_LABEL, ROLE_LABEL
from rljob_api.status import Phase, RLJobStatus
from rljob_operator.kube import KubeApi
from rljob_operator.launches import LaunchLoader, ParsedLaunch
from rljob_operator.list_cache import ListCache
from rljob_operator.names import JobRef
from rljob_operator.reconcile.observed import ObservedPod
from rljob_operator.resources.launch import ChartDefaults
from rljob_operator.resources.template import BuildContext
from rljob_operator.retention import RunRetention

TEST_TIMEOUT_SECONDS = 60


async def upgrade_crds(kube: KubeApi) -> None:
    """Applies this release's CRDs, unless the installed ones are newer. Helm installs CRDs but never upgrades them."""
    for definition in crd.definitions():
        name = definition["metadata"]["name"]
        live = await kube.get(definition["kind"], "", name)
        if live and (newer_fields := crd.fields_of(live) - crd.fields_of(definition)):
            # If a field were removed from the schema, the API server would drop it from every job.
            print(f"{name} is of a newer release, with {min(newer_fields)}, and stays as it is.")
        else:
            await kube.apply(definition, "helm")  # With another field manager, a later helm install would conflict.
            print(f"{name} is current.")


async def retain_runs(kube: KubeApi) -> None:
    """Makes the runs of jobs that an older operator started outlive those jobs.

    A hook does this so that it is done when the upgrade returns. The new operator may not be the leader by then.
    """
    loader = LaunchLoader(kube, ListCache(kube), ChartDefaults())
    for namespace in os.environ["RLJOB_SERVED_NAMESPACES"].split() or [""]:
        for job in await kube.list(KIND, namespace):
            ref = JobRef.of(job)
            status = RLJobStatus.model_validate(job.get("status", {}))
            stored = await loader.read_stored(ref)
            # A launch without a UID comes from an operator that deleted claims together with their jobs.
            if stored and stored.uid is None and (status.resolved or status.restarts):
                drivers = await kube.list("Pod", ref.namespace, f"{JOB_UID_LABEL}={ref.uid},{ROLE_LABEL}=driver")
                edition = status.attempt.edition if status.attempt else None
                active = await loader.load_edition(job, edition) if edition else None
                if active is None:
                    active = ParsedLaunch.of(stored)
                context = BuildContext(ref, active.spec, active.launch, 1, status.resolved)
                await RunRetention(kube).record(context, job, status, [ObservedPod.of(pod) for pod in drivers])


async def smoke_test(kube: KubeApi) -> None:
    """Checks that the operator reconciles a job, and that KubeRay is installed.

    The test job is suspended, so it needs no pod and no volume.
    """
    namespace = os.environ["RLJOB_NAMESPACE"]
    name = f"helm-test-{secrets.token_hex(3)}"
    spec = {"suspend": True, "storage": {"ephemeral": True}, "entrypoint": {"command": ["true"]}}
    job = await kube.ensure(
        {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": name, "namespace": namespace}, "spec": spec}
    )
    assert job
    try:
        deadline = time.monotonic() + TEST_TIMEOUT_SECONDS
        while True:
            live = await kube.get(KIND, namespace, name) or {}
            status = live.get("status", {})
            if status.get("phase") == Phase.SUSPENDED:
                break
            if time.monotonic() > deadline:
                detail = status.get("message", "See its log.")
                sys.exit(f"The operator has not reconciled a job in {namespace}. {detail}")
            await asyncio.sleep(0.5)
    finally:
        await kube.delete(KIND, namespace, name, job["metadata"]["uid"])
    if not await kube.list("CustomResourceDefinition", fields="metadata.name=rayclusters.ray.io"):
        sys.exit("The operator works, but this cluster has no KubeRay.")
    print(f"The operator serves {namespace}, and KubeRay's CRDs are installed.")


HOOKS = {"crds": upgrade_crds, "runs": retain_runs, "test": smoke_test}


async def main(hook_name: str) -> None:
    config.load_incluster_config()
    hook = HOOKS[hook_name]
    kube = KubeApi()
    try:
        await hook(kube)
    finally:
        await kube.close()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
