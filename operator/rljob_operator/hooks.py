"""What the chart's hooks run: python -m rljob_operator.hooks crds|test."""

import asyncio
import os
import secrets
import sys
import time

from kubernetes.aio import config

from rljob_api import API_VERSION, KIND, crd
from rljob_api.status import Phase
from rljob_operator.kube import Kube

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


async def test(kube: Kube) -> None:
    """The job is suspended, so it takes no pod and no volume."""
    namespace, name = os.environ["RLJOB_NAMESPACE"], f"helm-test-{secrets.token_hex(3)}"
    spec = {"suspend": True, "entrypoint": {"command": ["true"]}}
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
        await {"crds": crds, "test": test}[hook](kube := Kube())
    finally:
        await kube.close()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
