"""What the chart's hooks run: python -m rljob_operator.hooks crds|runs|test."""

import asyncio
import os
import secrets
import sys
import time

from kubernetes.aio import config

from rljob_api import API_VERSION, KIND, crd
from rljob_api.launch import JOB_UID_LABEL, ROLE_LABEL
from rljob_api.status import Phase, RLJobStatus
from rljob_operator.kube import Kube
from rljob_operator.launches import Edition, Launches
from rljob_operator.lookups import Lookups
from rljob_operator.reconcile.observed import ObservedPod
from rljob_operator.resources.launch import Defaults
from rljob_operator.resources.names import JobRef
from rljob_operator.resources.template import BuildContext
from rljob_operator.retention import Retention

TEST_SECONDS = 60


async def crds(kube: Kube) -> None:
    """Helm installs CRDs, and never upgrades them."""
    for ours in crd.definitions():
        live = await kube.get(ours["kind"], "", name := ours["metadata"]["name"])
        if live and (newer := crd.fields_of(live) - crd.fields_of(ours)):
            # Without a field in its schema, the API server drops that from every job.
            print(f"{name} is of a newer release, with {min(newer)}, and stays as it is.")
        else:
            await kube.apply(ours, "helm")  # Under another name, a later helm install would find a conflict.
            print(f"{name} is current.")


async def runs(kube: Kube) -> None:
    """Frees each stored run from its job before the upgrade returns. The new operator may not be leading yet."""
    launches = Launches(kube, Lookups(kube), Defaults())
    for namespace in os.environ["RLJOB_SERVED_NAMESPACES"].split() or [""]:
        for job in await kube.list(KIND, namespace):
            ref, status = JobRef.of(job), RLJobStatus.model_validate(job.get("status", {}))
            stored = await launches.stored(ref)
            # Without a UID, the launch is of an operator whose claims went with their jobs.
            if stored and stored.uid is None and (status.resolved or status.restarts):
                found = await kube.list("Pod", ref.namespace, f"{JOB_UID_LABEL}={ref.uid},{ROLE_LABEL}=driver")
                edition = status.attempt and status.attempt.edition
                ran = (await launches.earlier(job, edition) if edition else None) or Edition.of(stored)
                plan = BuildContext(ref, ran.spec, ran.launch, 1, status.resolved)
                await Retention(kube).record(plan, job, status, [ObservedPod.of(pod) for pod in found])


async def test(kube: Kube) -> None:
    """The job is suspended, so it takes no pod and no volume."""
    namespace, name = os.environ["RLJOB_NAMESPACE"], f"helm-test-{secrets.token_hex(3)}"
    spec = {"suspend": True, "storage": {"ephemeral": True}, "entrypoint": {"command": ["true"]}}
    job = await kube.ensure(
        {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": name, "namespace": namespace}, "spec": spec}
    )
    assert job
    try:
        deadline = time.monotonic() + TEST_SECONDS
        while (status := (await kube.get(KIND, namespace, name) or {}).get("status", {})).get(
            "phase"
        ) != Phase.SUSPENDED:
            if time.monotonic() > deadline:
                sys.exit(f"The operator has not taken up a job in {namespace}. {status.get('message', 'See its log.')}")
            await asyncio.sleep(0.5)
    finally:
        await kube.delete(KIND, namespace, name, job["metadata"]["uid"])
    if not await kube.list("CustomResourceDefinition", fields="metadata.name=rayclusters.ray.io"):
        sys.exit("The operator works, but this cluster has no KubeRay.")
    print(f"The operator serves {namespace}, and KubeRay's CRDs are installed.")


async def main(hook: str) -> None:
    config.load_incluster_config()
    try:
        await {"crds": crds, "runs": runs, "test": test}[hook](kube := Kube())
    finally:
        await kube.close()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
