"""The model cache on the cluster, with a hub that counts its downloads."""

import json
import subprocess
import sys

import pytest

from tests.support import jobs, needs, tiny
from tests.support.cluster import NODE_ADDRESS
from tests.support.hub import TOKEN, FolderHub
from tests.support.runs import until

pytestmark = pytest.mark.long
WEIGHTS = "model.safetensors"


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


def hub_spec(tiny_spec, hub, **changes):
    """Returns a job on the hub's model. Only its preflight, download and driver pods have the token."""
    driver_pod = tiny_spec["driver"]["pod"] | {"env": [{"name": "HF_TOKEN", "value": TOKEN}]}
    return tiny.spec(
        "team/tiny",
        "/tasks/tasks.jsonl",
        steps=1,
        evaluation={"episodes": 2},
        inference={"engine": "transformers"},
        pod={"env": [{"name": "HF_ENDPOINT", "value": hub.url}]},
        driver={"pod": driver_pod},
        **changes,
    )


def share(cluster, namespace, claim, size):
    """Creates a ReadWriteMany claim on a tmpfs of that size."""
    folder = cluster.folder / f"{namespace.name}-{claim}"
    folder.mkdir()
    cluster.run("mount", "-t", "tmpfs", "-o", f"size={size},mode=777", "tmpfs", folder)
    cluster.share(namespace.name, claim, folder, "ReadWriteMany")


def test_a_job_on_shared_storage_downloads_its_model_once_before_it_has_a_cluster(
    onenode_cluster, namespace, tiny_spec, hub
):
    share(onenode_cluster, namespace, "runs", "1T")
    hub.switch(f"hold-{WEIGHTS}")
    namespace.apply(jobs.manifest(hub_spec(tiny_spec, hub, storage={"claimName": "runs"}), "tiny"))
    row = namespace.wait("tiny", lambda row: "Downloading team/tiny into the claim runs" in row["MESSAGE"])[-1]
    assert (row["PHASE"], row["REASON"]) == ("Preflight", "DownloadingModel") and not namespace.items("rayclusters")
    until(lambda: hub.downloads()[WEIGHTS], "the weights to be requested")
    namespace.kubectl("delete", "pod", "-l", "rljob.dev/role=download")
    hub.switch(f"hold-{WEIGHTS}", on=False)

    namespace.wait("tiny", lambda row: row["PHASE"] == "Starting")
    requests = hub.requests()
    trainer = until(lambda: namespace.items("pods", "tiny", "trainer"), "the trainer's pod")[0]
    assert "ephemeral-storage" not in trainer["spec"]["containers"][0]["resources"]["requests"]
    namespace.wait("tiny", lambda row: row["PHASE"] == "Succeeded")
    assert hub.requests() == requests, "no pod of the training may ask the hub"
    assert hub.downloads()[WEIGHTS] == 2, "once in part by the deleted pod, and once whole"
    assert namespace.status("tiny")["restarts"] == 0
    log = namespace.rljob("logs", "tiny").stdout
    assert "The devices passed their test" in log and "pass through the driver" not in log


def test_jobs_wait_for_a_claim_that_they_can_share_and_then_download_once(
    onenode_cluster, namespace, tiny_spec, hub, tmp_path
):
    # No node takes the trainer, so these jobs end with the download.
    spec = hub_spec(tiny_spec, hub, modelCache={"claimName": "models"}, trainer={"gpus": 1})

    def doctor(claim):
        manifest = jobs.write(tmp_path, spec | {"modelCache": {"claimName": claim}})
        findings = json.loads(namespace.rljob("doctor", manifest, "-o", "json", check=False).stdout)
        return next(f"{found['verdict']}: {found['message']}" for found in findings if found["check"] == "Model cache")

    hub.switch(f"hold-{WEIGHTS}")
    for name in ("first", "second"):
        namespace.apply(jobs.manifest(spec, name))
    namespace.wait("first", lambda row: row["REASON"] == "ModelCacheUnusable" and "does not exist" in row["MESSAGE"])
    assert not namespace.items("pods")
    share(onenode_cluster, namespace, "models", "1G")
    assert doctor("models").startswith("ok")
    assert doctor("host-0").startswith("problem: The claim host-0, which spec.modelCache names, is ReadWriteOnce")

    def activities():
        return sorted(namespace.status(name).get("message", "").split(" ")[0] for name in ("first", "second"))

    until(lambda: activities() == ["Downloading", "Waiting"], "one job to wait for the other", 600, pause=1)
    hub.switch(f"hold-{WEIGHTS}", on=False)
    for name in ("first", "second"):
        namespace.wait(name, lambda row: row["PHASE"] == "Starting")
    assert hub.downloads()[WEIGHTS] == 1
