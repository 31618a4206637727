"""Fixtures for the tests that run on a Kubernetes cluster."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import needs, tiny
from tests.support.cluster import NODE_ADDRESS, ExternalCluster, OneNodeCluster, claim_mounts
from tests.support.hub import FolderHub
from tests.support.sandbox_harness import SandboxHarness


@pytest.fixture(scope="package")
def cluster():
    """The cluster that RLJOB_TEST_KUBECONFIG names, or else a new one-node cluster, with the chart installed."""
    kubeconfig = os.environ.get("RLJOB_TEST_KUBECONFIG")
    test_cluster = ExternalCluster(kubeconfig) if kubeconfig else OneNodeCluster()
    try:
        test_cluster.start()
        yield test_cluster
    finally:
        test_cluster.stop()


@pytest.fixture
def namespace(cluster):
    """A new namespace, which is deleted after the test."""
    test_namespace = cluster.namespace()
    yield test_namespace
    print(test_namespace.describe())  # pytest shows it only if the test failed.
    test_namespace.kubectl("delete", "rlsweeps,rljobs", "--all")
    cluster.run("kubectl", "delete", "namespace", test_namespace.name, "--wait=false")


@pytest.fixture
def tiny_spec(namespace, tiny_model, with_models):
    """The spec of a job that runs on any cluster, because its tiny model and its tasks are in ConfigMaps."""
    namespace.kubectl("create", "configmap", "tasks", f"--from-literal=tasks.jsonl={tiny.tasks_text()}")
    return tiny.spec(
        "/tiny", "/tasks/tasks.jsonl", pod=with_models(tiny=tiny_model), driver={"pod": _mount_config_maps("tasks")}
    )


def _mount_config_maps(*names):
    """Returns pod settings that mount each ConfigMap at /NAME."""
    return {
        "volumes": [{"name": name, "configMap": {"name": name}} for name in names],
        "volumeMounts": [{"name": name, "mountPath": f"/{name}"} for name in names],
    }


@pytest.fixture
def with_models(namespace):
    """A function that puts folders of tiny models into ConfigMaps. It returns pod settings that mount each at /NAME."""

    def mount(**folders):
        for name, folder in folders.items():
            namespace.kubectl("create", "configmap", name, f"--from-file={folder}")
        return _mount_config_maps(*folders)

    return mount


@pytest.fixture
def onenode_cluster(cluster):
    """The one-node cluster. Skips the test on an external cluster."""
    if not isinstance(cluster, OneNodeCluster):
        pytest.skip("this test changes the node, or needs access to its files and processes")
    return cluster


@pytest.fixture
def harness(namespace, tmp_path, shell_model):
    return SandboxHarness(namespace, tmp_path, shell_model)


@pytest.fixture
def hub(onenode_cluster, tmp_path, tiny_model):
    """A hub on the node, with the tiny model as the gated team/tiny."""
    server = FolderHub(tmp_path / "hub")
    server.publish("team/tiny", tiny_model)
    server.switch("gated")
    command = [*onenode_cluster.prefix, sys.executable, "-m", "tests.support.hub", server.folder, NODE_ADDRESS]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=needs.ROOT) as process:
        server.url = process.stdout.readline().strip()
        yield server


@pytest.fixture
def hub_cache(namespace):
    """Pod settings that mount this machine's Hugging Face cache, for a cluster that has no network."""
    from huggingface_hub import constants

    from rljob.models.files import locate
    from rljob_api.spec import ModelSpec

    if not isinstance(namespace.cluster, OneNodeCluster):
        return {}
    locate(ModelSpec(name="HuggingFaceTB/SmolLM2-135M-Instruct"), Path.cwd()).with_weights()
    namespace.cluster.share(namespace.name, "hub", constants.HF_HUB_CACHE)
    return claim_mounts({"hub": "/hub"}) | {"env": [{"name": "HF_HUB_CACHE", "value": "/hub"}]}


@pytest.fixture
def restored(cluster):
    """Reinstalls the chart with its usual values after the test."""
    yield
    cluster.upgrade()
