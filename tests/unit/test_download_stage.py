"""The operator's part in the model cache: which claim, the download between preflight and GPUs, and the mounts."""

import asyncio
from dataclasses import replace

import pytest

from rljob_api.launch import MODEL_CACHE_OFFER, ModelCacheOffer
from rljob_api.outcome import AttemptResult
from rljob_api.status import AttemptStatus, Phase, ResolvedModelCache, RLJobStatus
from rljob_api.sync import DriverReport
from rljob_operator.children import ChildCreator
from rljob_operator.installation import Installation
from rljob_operator.list_cache import ListCache
from rljob_operator.reconcile.cause import Cause
from rljob_operator.reconcile.decision import Decision
from rljob_operator.reconcile.events import events_for_change
from rljob_operator.reconcile.observed import ContainerExit, DriverContact
from rljob_operator.resources import cluster, model_cache, pods
from rljob_operator.resources.launch import ChartDefaults
from tests.support import jobs
from tests.support.build_contexts import build_context, env
from tests.support.decisions import CLUSTER, NOW, PASSED, RESOLVED, RUNNING, attempt_pods, exited_with, pod, reconcile
from tests.unit.test_children import LIMITS, Kube

CACHE = ResolvedModelCache(claim="models", model="org/model", size_bytes=2**36, memory_mib=4096)
EMPTY = RESOLVED.updated(model_cache=CACHE)
FILLED = RESOLVED.updated(model_cache=CACHE.updated(filled=True))
DOWNLOADING = PASSED.updated(phase=Phase.PREFLIGHT, resolved=EMPTY)


@pytest.mark.parametrize(("resolved", "child"), [(EMPTY, "download"), (FILLED, "cluster"), (RESOLVED, "cluster")])
def test_no_cluster_is_created_or_queued_before_the_model_is_in_the_cache(resolved, child):
    passed = pod("preflight", **exited_with(AttemptResult.DONE, resolved=resolved))
    decision = reconcile(RLJobStatus(), [passed], queue="team")
    assert decision.create == child
    assert decision.status.phase == (Phase.PREFLIGHT if child == "download" else Phase.QUEUED)


def test_the_status_shows_the_progress_of_a_download_that_outlasts_every_timeout():
    old = pod("download", running_since=pod("download").running_since.replace(year=2025))
    contact = DriverContact(old.uid, DriverReport(detail="Downloading org/model: 40% of 64.0 GiB."))
    decision = reconcile(DOWNLOADING, [old], contact=contact, claim="runs")
    assert (decision.status.reason, decision.status.message) == ("DownloadingModel", contact.report.detail)
    assert (decision.sync_with, decision.create, decision.stop, decision.delete) == (old, None, (), ())
    assert [(event.reason, event.warning) for event in events_for_change(DOWNLOADING, decision.status)] == [
        ("DownloadingModel", False)
    ]


def test_a_finished_download_leads_to_the_cluster():
    done = pod("download", **exited_with(AttemptResult.DONE))
    status = reconcile(DOWNLOADING, [done]).status
    decision = reconcile(status, [done])
    assert (status.resolved, decision.create, decision.status.phase) == (FILLED, "cluster", Phase.STARTING)


@pytest.mark.parametrize(
    ("changes", "silent_seconds", "reason", "failures"),
    [
        (exited_with(AttemptResult.CRASHED, "ModelCacheFull"), 0, "ModelCacheFull", 1),
        ({"exit": ContainerExit(137, "OOMKilled")}, 0, "OutOfMemory", 1),
        ({"deleted": True, "disruption": "The node is drained."}, 0, "Disrupted", 0),
        ({}, 1801, "DriverUnreachable", 1),
    ],
)
def test_a_failed_download_is_retried_without_counting_as_a_restart(changes, silent_seconds, reason, failures):
    contact = DriverContact("download-1", None, silent_seconds)
    status = reconcile(DOWNLOADING, [pod("download", **changes)], contact=contact).status
    assert (status.phase, status.reason, status.restarts) == (Phase.PREFLIGHT, reason, 0)
    assert (status.attempt.number, status.attempt.failures, status.history[-1].stage) == (2, failures, "preflight")
    assert reconcile(status, now=status.attempt.not_before).create == "download"


@pytest.mark.parametrize(
    ("result", "reason", "failures", "goes_without"),
    [
        (AttemptResult.REFUSED, "StorageNotWritable", 0, True),
        (AttemptResult.CRASHED, "ModelCacheFull", 0, True),
        (AttemptResult.CRASHED, "HubUnreachable", 0, False),
        (AttemptResult.CRASHED, "HubUnreachable", 3, True),
    ],
)
def test_a_cache_that_the_job_has_not_named_never_fails_it(result, reason, failures, goes_without):
    resolved = RESOLVED.updated(model_cache=CACHE.updated(fallback_disk_mib={"trainer": 70_000}))
    before = DOWNLOADING.updated(resolved=resolved, attempt=AttemptStatus(failures=failures))
    failed = pod("download", **exited_with(result, reason))
    status = reconcile(before, [failed]).status
    decision = reconcile(status, [failed], now=status.attempt.not_before or NOW)
    assert decision.create == ("cluster" if goes_without else "download")
    assert status.resolved.needs["trainer"].disk_mib == (70_000 if goes_without else 0)
    assert any(condition.type == "ModelNotCached" for condition in status.conditions) == goes_without


def test_a_suspension_stops_the_download():
    running = pod("download")
    decision = reconcile(DOWNLOADING, [running], spec=jobs.spec(suspend=True))
    assert (decision.status.phase, decision.stop) == (Phase.SUSPENDED, (running,))


def test_a_model_that_has_gone_is_downloaded_again_without_gpus_and_not_for_ever():
    lost = attempt_pods(driver=exited_with(AttemptResult.CRASHED, "ModelCacheLost"))
    decision = reconcile(RUNNING.updated(resolved=FILLED), lost, [CLUSTER])
    status = decision.status
    assert (status.resolved, status.restarts, CLUSTER in decision.delete) == (EMPTY, 1, True)
    assert reconcile(status, now=status.attempt.not_before).create == "download"
    done = pod("download", 2, **exited_with(AttemptResult.DONE))
    assert reconcile(status, [done], now=status.attempt.not_before).status.attempt.failures == 1


def test_a_job_that_does_without_the_cache_has_a_condition():
    status = reconcile(PASSED.updated(resolved=RESOLVED.updated(model_cache_skipped="No room.")), claim="runs").status
    assert ("ModelNotCached", "No room.") in [
        (event.reason, event.message) for event in events_for_change(PASSED, status)
    ]


OWN = {"modelCache": {"claimName": "own"}}
HF_HOME = {"pod": {"env": [{"name": "HF_HOME", "value": "/volume"}]}}
CHART = {"claimName": "shared"}


@pytest.mark.parametrize(
    ("changes", "chart", "expected"),
    [
        (OWN, CHART, ("own", "job")),
        ({"modelCache": {"storageClassName": "nfs"}}, CHART, ("rljob-models-nfs", "job")),
        ({"modelCache": {}}, CHART, ("shared", "chart")),
        ({"storage": {"claimName": "runs"}}, None, ("runs", "storage")),
        ({"storage": {"uri": "s3://runs"}}, None, None),
        ({"modelCache": {"disabled": True}}, CHART, None),
        ({"storage": {"claimName": "runs"}}, {"disabled": True}, None),
        (
            {"storage": {"claimName": "runs"}, "modelCache": {"disabled": False}},
            {"disabled": True},
            ("runs", "storage"),
        ),
        ({"model": {"name": "/models/own"}}, CHART, None),
        ({"model": {"name": "/models/own", "lora": {"adapter": "org/adapter"}}}, CHART, ("shared", "chart")),
        ({"model": None, "from": {"job": "earlier"}}, CHART, ("shared", "chart")),
        ({"trainer": HF_HOME}, CHART, None),
        (OWN | {"trainer": HF_HOME}, CHART, ("own", "job")),
        (jobs.CARTPOLE, CHART, None),
        (jobs.ENTRYPOINT, CHART, None),
    ],
)
def test_the_claim_is_the_jobs_else_the_charts_else_the_runs(changes, chart, expected):
    launch = build_context({"modelCache": chart}, storage=changes.get("storage", {})).launch
    offer = model_cache.candidate(jobs.spec(**changes), launch)
    assert (offer and (offer.claim, offer.source)) == expected


class KubeWithClaims(Kube):
    async def get(self, kind, namespace, name):
        return self.objects.get((kind, name))


def create_preflight(mode, **changes):
    """Returns the cause that keeps the preflight from being created, its offer, and the API server's objects."""
    kube = KubeWithClaims()
    if mode:
        kube.objects["PersistentVolumeClaim", "own"] = {"metadata": {}, "spec": {"accessModes": [mode]}}
    installation = Installation("rljob", "system", (), ChartDefaults(), LIMITS, network_policies=False)
    creator = ChildCreator(kube, ListCache(kube), installation, "key", is_new=True)
    cause = asyncio.run(creator.create_child(build_context(**changes), Decision(RLJobStatus(), create="preflight")))
    offers = [env(body).get(MODEL_CACHE_OFFER) for (kind, _), body in kube.objects.items() if kind == "Pod"]
    return cause, [offer and ModelCacheOffer.model_validate_json(offer).claim for offer in offers], kube.objects


@pytest.mark.parametrize(
    ("mode", "changes", "phrase", "offers"),
    [
        ("ReadWriteMany", OWN, None, ["own"]),
        (None, OWN, "own, which spec.modelCache names, does not exist", []),
        ("ReadWriteOnce", OWN, "is ReadWriteOnce, so pods cannot share it", []),
        ("ReadWriteMany", {"storage": {"claimName": "own"}}, None, ["own"]),
        ("ReadWriteOnce", {"storage": {"claimName": "own"}}, None, [None]),
    ],
)
def test_only_a_claim_that_pods_can_share_is_offered(mode, changes, phrase, offers):
    cause, offered, _ = create_preflight(mode, **changes)
    assert offered == offers
    assert (cause.reason == "ModelCacheUnusable" and phrase in cause.message) if phrase else cause is None


def test_a_storage_class_gets_one_claim_that_no_job_owns():
    _, offered, objects = create_preflight(None, modelCache={"storageClassName": "nfs", "size": "1Ti"})
    claim = objects["PersistentVolumeClaim", "rljob-models-nfs"]
    assert offered == ["rljob-models-nfs"] and "ownerReferences" not in claim["metadata"]
    assert (claim["spec"]["accessModes"], claim["spec"]["resources"]) == (
        ["ReadWriteMany"],
        {"requests": {"storage": "1Ti"}},
    )


def test_a_missing_claim_is_the_jobs_reason():
    obstacle = Cause("ModelCacheUnusable", "The claim does not exist.")
    assert reconcile(DOWNLOADING.updated(attempt=AttemptStatus()), obstacle=obstacle).status.reason == obstacle.reason


USERS_VOLUME = {
    "volumes": [{"name": "mine", "persistentVolumeClaim": {"claimName": "models", "readOnly": True}}],
    "volumeMounts": [{"name": "mine", "mountPath": "/mine"}],
}


@pytest.mark.parametrize("changes", [{}, {"storage": {"claimName": "models"}}, {"pod": USERS_VOLUME}])
def test_only_the_download_can_write_to_the_cache_and_no_pod_has_its_claim_twice(changes):
    context = replace(build_context(resolved=EMPTY, **changes), claim_is_shared=True)
    groups = cluster.ray_cluster(context)["spec"]["workerGroupSpecs"]
    readers = [pods.driver_pod(context, "10.0.0.1"), *(group["template"] for group in groups)]
    writer = pods.download_pod(context)
    for body in (*readers, writer):
        claims = {volume["name"]: volume.get("persistentVolumeClaim", {}) for volume in body["spec"]["volumes"]}
        [name] = [name for name, claim in claims.items() if claim.get("claimName") == "models"]
        [main] = body["spec"]["containers"]
        [mount] = [mount for mount in main["volumeMounts"] if mount["mountPath"].startswith(model_cache.MOUNT)]
        assert mount["name"] == name and env(body)["RLJOB_MODEL_CACHE"] == model_cache.PATH
        if body is writer:
            assert [claim for claim in claims.values() if claim] == [{"claimName": "models"}]
            assert all(other["readOnly"] for other in main["volumeMounts"] if other["mountPath"] == "/mine")
            assert "readOnly" not in mount and main["resources"]["requests"]["memory"] == "5120Mi"
        else:
            assert (mount["readOnly"], mount["subPath"]) == (True, "rljob-models")
