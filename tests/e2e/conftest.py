import os
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.cluster import NamedCluster, OwnCluster, mounted
from tests.support.yards import Yard


@pytest.fixture(scope="package")
def cluster():
    named = os.environ.get("RLJOB_TEST_KUBECONFIG")
    chosen = NamedCluster(named) if named else OwnCluster()
    try:
        chosen.start()
        yield chosen
    finally:
        chosen.stop()


@pytest.fixture
def namespace(cluster):
    made = cluster.namespace()
    yield made
    print(made.describe())  # pytest shows it only if the test failed.
    made.kubectl("delete", "rlsweeps,rljobs", "--all")
    cluster.run("kubectl", "delete", "namespace", made.name, "--wait=false")


@pytest.fixture
def tiny_spec(namespace, tiny_model):
    """The tiny model and its tasks fit in a ConfigMap, so this job runs on any cluster."""
    namespace.kubectl("create", "configmap", "tiny", f"--from-file={tiny_model}")
    namespace.kubectl("create", "configmap", "tasks", f"--from-literal=tasks.jsonl={tiny.tasks_text()}")
    return tiny.spec("/tiny", "/tasks/tasks.jsonl", pod=_config_map("tiny"), driver={"pod": _config_map("tasks")})


def _config_map(name):
    return {
        "volumes": [{"name": name, "configMap": {"name": name}}],
        "volumeMounts": [{"name": name, "mountPath": f"/{name}"}],
    }


@pytest.fixture
def own_cluster(cluster):
    if not isinstance(cluster, OwnCluster):
        pytest.skip("this test changes the node, or reaches into it")
    return cluster


@pytest.fixture
def yard(namespace, tmp_path, shell_model):
    return Yard(namespace, tmp_path, shell_model)


@pytest.fixture
def hub_cache(namespace):
    """Pod settings that give the model to a cluster that has no network."""
    from huggingface_hub import constants

    from rljob.models.files import locate
    from rljob_api.spec import ModelSpec

    if not isinstance(namespace.cluster, OwnCluster):
        return {}
    locate(ModelSpec(name="HuggingFaceTB/SmolLM2-135M-Instruct"), Path.cwd()).with_weights()
    namespace.cluster.share(namespace.name, "hub", constants.HF_HUB_CACHE)
    return mounted({"hub": "/hub"}) | {"env": [{"name": "HF_HUB_CACHE", "value": "/hub"}]}


@pytest.fixture
def restored(cluster):
    """Installs the chart again afterwards."""
    yield
    cluster.upgrade()
