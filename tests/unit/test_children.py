"""The objects that the operator creates for an attempt."""

import asyncio
from dataclasses import replace

import pytest

from rljob_api.launch import STORAGE_MOUNT
from rljob_operator.children import ChildCreator
from rljob_operator.installation import Installation
from rljob_operator.list_cache import ListCache
from rljob_operator.reconcile.decision import Decision
from rljob_operator.resources.launch import ChartDefaults
from rljob_operator.resources.sandbox_limits import SandboxLimits
from tests.support.build_contexts import build_context, env, main_container
from tests.support.decisions import CLUSTER, RUNNING, pod

LIMITS = SandboxLimits(helper={"image": "helper"})


class Kube:
    """An API server that holds objects by kind and name."""

    def __init__(self):
        self.objects = {}

    async def exists(self, kind, namespace, name):
        return (kind, name) in self.objects

    async def ensure(self, body):
        key = (body["kind"], body["metadata"]["name"])
        assert key not in self.objects, "a quota would be charged again"
        self.objects[key] = body | {"metadata": body["metadata"] | {"uid": key[1]}}
        return body

    async def list(self, kind, *_, **__):
        return [body for (own_kind, _), body in self.objects.items() if own_kind == kind]

    async def get(self, kind, namespace, name):
        return self.objects.get((kind, name))

    async def delete(self, kind, namespace, name, uid):
        self.objects.pop((kind, name), None)


def needs_of(driver):
    """The ConfigMaps and Secrets without which a pod cannot start."""
    maps = {volume["configMap"]["name"] for volume in driver["spec"]["volumes"] if "configMap" in volume}
    secrets = {value["secretKeyRef"]["name"] for value in env(driver).values() if "secretKeyRef" in value}
    assert maps and secrets
    return {("ConfigMap", name) for name in maps} | {("Secret", name) for name in secrets}


@pytest.mark.parametrize("cluster_is_kept", [False, True])
def test_each_attempts_driver_finds_its_settings_and_keys(cluster_is_kept):
    kube = Kube()
    installation = Installation("rljob", "system", (), ChartDefaults(), LIMITS, network_policies=False)
    children = ChildCreator(kube, ListCache(kube), installation, "key", is_new=True)
    head = pod("head", address="10.0.0.1")
    for attempt in (1, 2, 3):
        context = build_context(attempt=attempt)
        if attempt == 1 or not cluster_is_kept:
            cluster = replace(CLUSTER, attempt=attempt)
            asyncio.run(children.create_child(context, Decision(RUNNING, create="cluster")))
        asyncio.run(
            children.create_child(replace(context, cluster=cluster), Decision(RUNNING, create="driver", head=head))
        )
        driver = kube.objects["Pod", context.job.name_of("driver", attempt)]
        assert needs_of(driver) <= kube.objects.keys()


DATA_ON_THE_CLAIM = {
    "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "runs"}}],
    "volumeMounts": [{"name": "data", "mountPath": "/data"}],
}


@pytest.mark.parametrize(
    ("mode", "ranks_use_storage", "trainer", "mounting"),
    [
        ("ReadWriteMany", True, {}, {"trainer"}),
        ("ReadWriteMany", True, {"pod": DATA_ON_THE_CLAIM}, {"trainer"}),
        ("ReadWriteMany", True, {"mountStorage": False}, set()),
        ("ReadWriteMany", False, {}, set()),
        ("ReadWriteOnce", True, {"mountStorage": True}, set()),
    ],
)
def test_a_trainer_mounts_a_claim_that_pods_can_share(mode, ranks_use_storage, trainer, mounting):
    kube = Kube()
    kube.objects["PersistentVolumeClaim", "runs"] = {"metadata": {}, "spec": {"accessModes": [mode]}}
    installation = Installation("rljob", "system", (), ChartDefaults(), LIMITS, network_policies=False)
    context = build_context(storage={"claimName": "runs"}, trainer=trainer)
    context = replace(context, resolved=context.resolved.updated(ranks_use_storage=ranks_use_storage))
    children = ChildCreator(kube, ListCache(kube), installation, "key", is_new=True)
    asyncio.run(children.create_child(context, Decision(RUNNING, create="cluster")))

    [cluster] = [body for (kind, _), body in kube.objects.items() if kind == "RayCluster"]
    pods = {group["groupName"]: group["template"] for group in cluster["spec"]["workerGroupSpecs"]}
    assert {"trainer", "rollout"} <= pods.keys()
    for role, template in pods.items():
        volumes = [volume["name"] for volume in template["spec"]["volumes"] if "persistentVolumeClaim" in volume]
        mounts = main_container(template)["volumeMounts"]
        assert volumes == [mount["name"] for mount in mounts if mount["mountPath"] == STORAGE_MOUNT]
        assert len(volumes) == (role in mounting)
