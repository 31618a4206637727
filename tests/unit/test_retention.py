"""What becomes of a job's claim, and of the record of its run."""

import asyncio
import json
from datetime import timedelta

import pytest

from rljob_api.outcome import AttemptResult
from rljob_api.status import AttemptStatus, CheckpointRef, CheckpointStatus, Phase, Progress, RLJobStatus
from rljob_api.stored_runs import StoredRun
from rljob_api.sync import DriverReport
from rljob_operator.reconcile import contents, folders
from rljob_operator.reconcile.observed import ContainerExit, DriverContact
from rljob_operator.resources.merge import merge
from rljob_operator.retention import RunRetention
from tests.support import build_contexts, jobs
from tests.support.decisions import NOW, PASSED, RUNNING, exited_with, pod

SAVED = CheckpointStatus(latest=CheckpointRef(step=3, uri=""))
FAILED = RUNNING.updated(phase=Phase.FAILED, step=0)


class Kube:
    """Holds one claim or ConfigMap."""

    def __init__(self):
        self.live, self.deleted = None, []

    async def get(self, kind, namespace, name):
        return self.live if self.live and self.live["kind"] == kind else None

    async def ensure(self, body):
        assert self.live is None, "it was known to exist"
        self.live = merge(body, {"metadata": {"uid": "holder", "resourceVersion": "1"}})
        return self.live

    async def patch(self, live, changes):
        self.live = merge(self.live, changes)

    async def delete(self, kind, *_):
        self.deleted.append(kind)


class Job:
    def __init__(self, kube=None, **changes):
        self.kube, self.context = kube or Kube(), build_contexts.build_context(**changes)
        self.body = merge(build_contexts.job(**changes), {"metadata": {"creationTimestamp": "2026-01-01T00:00:00Z"}})
        self.retention = RunRetention(self.kube)

    def provision(self, status=None, pods=()):
        return asyncio.run(self.retention.provision_claim(self.context, self.body, status or RLJobStatus(), pods))

    def record(self, status, pods=(), **options):
        """Whether the claim would go with the job."""
        asyncio.run(self.retention.record(self.context, self.body, status, pods, **options))
        return bool(self.kube.live["metadata"]["ownerReferences"])


@pytest.mark.parametrize("retain", [None, False])
def test_a_claim_goes_with_its_job_until_a_driver_may_write(retain):
    job = Job(storage={} if retain is None else {"retain": retain})
    assert (job.provision(), job.provision(), job.record(PASSED)) == (None, None, True)
    assert job.record(PASSED, starts_driver=True) == (retain is False)
    assert job.record(RUNNING.updated(checkpoint=SAVED)) == (retain is False)
    assert StoredRun.from_holder(job.kube.live).saved_step == 3


@pytest.mark.parametrize(
    ("driver", "changes", "goes"),
    [
        (exited_with(AttemptResult.FAILED, progress=Progress()), {}, True),
        (exited_with(AttemptResult.FAILED, progress=Progress(step=3, checkpoint=SAVED)), {}, False),
        pytest.param({}, {}, False, id="it was never heard of"),
        (exited_with(AttemptResult.FAILED, progress=Progress()), {"storage": {"folder": "a"}}, False),
        (
            exited_with(AttemptResult.FAILED, progress=Progress()),
            jobs.NO_MODEL | {"entrypoint": {"command": ["a"]}},
            False,
        ),
    ],
)
def test_a_failed_jobs_claim_goes_with_it_only_if_it_is_known_to_be_empty(driver, changes, goes):
    job = Job(**changes)
    job.provision()
    job.record(PASSED, starts_driver=True)
    assert job.record(FAILED, [pod("driver", **driver)]) == goes


EMPTY_HANDED = pod("driver", 1, **exited_with(AttemptResult.CRASHED, progress=Progress()))


def hearing(progress=None, silent=0):
    return DriverContact("driver-2", DriverReport(progress=progress), silent)


@pytest.mark.parametrize(
    ("drivers", "contact", "is_empty"),
    [
        ([pod("driver", 2)], hearing(Progress()), True),
        ([pod("driver", 2)], hearing(Progress(), silent=5), False),
        ([pod("driver", 2)], hearing(Progress(step=1)), False),
        pytest.param([pod("driver", 2)], hearing(), False, id="the first is gone, and the second has not looked"),
        ([EMPTY_HANDED, pod("driver", 2)], hearing(), True),
        pytest.param(
            [pod("driver", 2, **exited_with(AttemptResult.DONE, progress=Progress()))], None, False, id="an evaluation"
        ),
        pytest.param([EMPTY_HANDED], None, True, id="between attempts"),
        pytest.param([EMPTY_HANDED, pod("driver", 2, running_since=None)], None, True, id="it has not started"),
        pytest.param([EMPTY_HANDED, pod("driver", 2)], None, False, id="it has never answered"),
        pytest.param([pod("driver", 1, exit=ContainerExit(137, "OOMKilled"))], None, False, id="it left no word"),
    ],
)
def test_a_deleted_job_leaves_no_claim_only_by_its_drivers_word(drivers, contact, is_empty):
    status = PASSED.updated(attempt=AttemptStatus(number=2))
    assert contents.is_empty(jobs.spec(), status, drivers, contact, NOW + timedelta(hours=1)) == is_empty


def test_only_an_empty_claim_is_replaced_by_a_larger_one():
    job, larger = Job(), RLJobStatus(claim_size="400Gi")
    job.provision()
    assert job.provision(larger, [pod("preflight")]).reason == "WaitingForVolume"
    assert job.kube.deleted == ["Pod", "PersistentVolumeClaim"]
    job.record(PASSED, starts_driver=True)
    assert (job.provision(larger), len(job.kube.deleted)) == (None, 2)


def test_a_run_whose_claim_was_deleted_is_not_started_afresh():
    job = Job()
    assert (job.provision(RLJobStatus(checkpoint=SAVED)).reason, job.kube.live) == ("ClaimLost", None)


def test_the_record_of_a_run_on_a_claim_needs_and_holds_no_secret():
    settings = {
        "env": [{"name": "HF_TOKEN", "value": "hunter2hunter2"}, {"name": "PATH", "value": "/opt/bin"}],
        "envFrom": [{"secretRef": {"name": "tokens"}}],
        "volumes": [{"name": "keys", "secret": {"secretName": "tokens"}}],
        "volumeMounts": [{"name": "keys", "mountPath": "/keys"}],
    }
    reward = {"function": "a:b", "config": {"password": "hunter2hunter2"}}
    job = Job(pod=settings, environments=[jobs.environment(rewards=[reward])], storage={"claimName": "runs"})
    job.record(RUNNING)
    text = json.dumps(job.kube.live)
    assert "/opt/bin" in text and "hunter2" not in text and "tokens" not in text


def sharing(name, created, **status):
    metadata = {"name": name, "uid": name, "namespace": "ns", "creationTimestamp": created}
    return {"metadata": metadata, "spec": {"storage": {"folder": "a"}}, "status": status}


@pytest.mark.parametrize(
    ("other", "waits"),
    [
        (sharing("older", "1"), True),
        (sharing("older", "1", phase="Suspended"), True),
        (sharing("older", "1", phase="Succeeded"), False),
        (sharing("younger", "3"), False),
        (sharing("younger", "3", resolved={}), True),
        (sharing("older", "1") | {"spec": {"storage": {"folder": "a", "claimName": "elsewhere"}}}, False),
    ],
)
def test_one_job_at_a_time_has_a_fixed_folder(other, waits):
    job = sharing("this", "2")
    assert bool(folders.find_conflict(job, [job, other])) == waits


def test_retain_holds_at_once_even_while_an_edit_waits_for_its_preflight():
    job = Job(storage={"retain": False})
    job.provision()
    assert job.record(RUNNING)
    job.body["spec"]["storage"]["retain"] = True
    assert not job.record(RUNNING.updated(resolved=None))


def test_a_job_that_is_made_again_expands_its_folders_claim():
    first = Job(storage={"folder": "a"})
    first.provision()
    first.record(RUNNING)
    Job(first.kube, storage={"folder": "a", "size": "1Ti"}).provision()
    assert (first.kube.live["spec"]["resources"]["requests"]["storage"], first.kube.deleted) == ("1Ti", [])
