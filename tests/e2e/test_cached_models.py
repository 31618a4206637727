"""The model cache on the cluster, with a hub that counts its downloads."""

import json

import pytest

from tests.support import jobs
from tests.support.cached_models import WEIGHTS, hub_spec
from tests.support.runs import until

pytestmark = pytest.mark.long


def test_a_job_on_shared_storage_downloads_its_model_once_before_it_has_a_cluster(
    onenode_cluster, namespace, tiny_spec, hub
):
    onenode_cluster.claim_of_size(namespace.name, "1T", "runs", "ReadWriteMany")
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
    onenode_cluster.claim_of_size(namespace.name, "1G", "models", "ReadWriteMany")
    assert doctor("models").startswith("ok")
    assert doctor("host-0").startswith("problem: The claim host-0, which spec.modelCache names, is ReadWriteOnce")

    def activities():
        return sorted(namespace.status(name).get("message", "").split(" ")[0] for name in ("first", "second"))

    until(lambda: activities() == ["Downloading", "Waiting"], "one job to wait for the other", 600, pause=1)
    hub.switch(f"hold-{WEIGHTS}", on=False)
    for name in ("first", "second"):
        namespace.wait(name, lambda row: row["PHASE"] == "Starting")
    assert hub.downloads()[WEIGHTS] == 1
