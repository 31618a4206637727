"""rljob submit, against a cluster that only keeps objects."""

import base64
import hashlib
import io
import json
from types import SimpleNamespace

import pytest

import rljob_cli.jobs
from rljob.jobs.inputs import workspace
from rljob.storage.folder import RunFolder
from rljob_api.errors import Refusal
from rljob_api.launch import CREDENTIALS_ARCHIVE, FILES_ANNOTATION, FILES_ARCHIVE, Launch, ShippedFiles
from rljob_cli import manifests, shipment, submission, upload
from tests.support import jobs


class FakeCluster:
    namespace = "team"

    def __init__(self):
        self.objects = {}

    def path(self, *parts):
        return "/".join(parts)

    def get(self, path):
        return self.objects.get(path)

    def create(self, path, body, tolerate=0):
        path = f"{path}/{body['metadata']['name']}"
        assert path not in self.objects
        self.objects[path] = body | {"metadata": body["metadata"] | {"uid": "1", "generation": 1}}
        return self.objects[path]

    def edit(self, job, values_by_pointer, dry_run=False):
        return job | {"spec": values_by_pointer["/spec"]}

    def patch(self, path, changes):
        self.objects[path]["data"] = changes[0]["value"]

    def files(self):
        return ShippedFiles.model_validate_json(
            self.objects["rljobs/test"]["metadata"]["annotations"][FILES_ANNOTATION]
        )


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(
        rljob_cli.jobs, "stored_runs", SimpleNamespace(notify_of_earlier_run=lambda *_: None), raising=False
    )
    (tmp_path / "job/code").mkdir(parents=True)
    for name in ("job/code/a.py", "job/code/prod.env", "token.txt"):
        (tmp_path / name).write_text("first")
    reward = {"function": "a:b", "config": {"tokenFile": "../token.txt"}}
    changes = {"code": {"path": "code"}, "environments": [jobs.environment(rewards=[reward])]}
    return jobs.write(tmp_path / "job", jobs.SMALLEST | changes)


def submit(file, cluster):
    submission.submit(manifests.load(file, []), file, cluster)


def test_credential_files_travel_in_a_secret_and_may_be_rotated(file, tmp_path, monkeypatch):
    submit(file, cluster := FakeCluster())
    (file.parent / "code/prod.env").write_text("second")
    submit(file, cluster)

    files = cluster.files()
    (pod := tmp_path / "pod").mkdir()
    (pod / files.archive).write_bytes(
        base64.b64decode(cluster.objects[f"configmaps/{files.config_map}"]["binaryData"][FILES_ARCHIVE])
    )
    (pod / CREDENTIALS_ARCHIVE).write_bytes(
        base64.b64decode(cluster.objects[f"secrets/{files.secret}"]["data"][CREDENTIALS_ARCHIVE])
    )
    monkeypatch.setattr(workspace, "CREDENTIALS_MOUNT", str(pod))

    def unpacked(into, **changes):
        launch = Launch(name="test", spec={}, folder="", uri="", files=files.updated(config_map=None, **changes))
        workspace.Workspace.from_launch(launch, RunFolder(pod, "pod"), into, 0)
        return {str(path.relative_to(into)): path.read_text() for path in into.rglob("*") if path.is_file()}

    assert unpacked(tmp_path / "without", secret=None) == {"job/code/a.py": "first"}
    assert unpacked(tmp_path / "with") == {
        "job/code/a.py": "first",
        "job/code/prod.env": "second",
        "token.txt": "first",
    }


def test_a_changed_annotation_is_set_and_the_record_of_the_files_is_never_replaced(file, monkeypatch):
    submit(file, cluster := FakeCluster())
    patches = []

    def edit(job, values_by_pointer, dry_run=False):
        if not dry_run:
            patches.append(values_by_pointer)
        return job

    monkeypatch.setattr(cluster, "edit", edit)
    annotations = json.dumps({"example.com/owner": "a", FILES_ANNOTATION: "from another job"})
    submission.submit(manifests.load(file, [f"metadata.annotations={annotations}"]), file, cluster)
    assert patches == [{"/metadata/annotations/example.com~1owner": "a"}]


def test_other_files_are_refused_with_a_way_to_keep_the_run(file):
    submit(file, cluster := FakeCluster())
    (file.parent / "code/a.py").write_text("second")
    with pytest.raises(Refusal, match=r"job: test, resume: true.*rljob delete test"):
        submit(file, cluster)


def test_a_job_with_its_credentials_in_its_archive_is_unchanged(file):
    submit(file, cluster := FakeCluster())
    folder = shipment.pack(manifests.load(file, []).spec, file.parent, whole := io.BytesIO())
    earlier = {"sha256": hashlib.sha256(whole.getvalue()).hexdigest(), "folder": folder, "configMap": "earlier"}
    cluster.objects["rljobs/test"]["metadata"]["annotations"][FILES_ANNOTATION] = json.dumps(earlier)
    submit(file, cluster)
    assert base64.b64decode(cluster.objects["configmaps/earlier"]["binaryData"][FILES_ARCHIVE]) == whole.getvalue()


@pytest.mark.parametrize(("reason", "expected"), [("OwnedClaim", ["first", "second"]), ("Claim", ["first"])])
def test_each_preflight_pod_of_a_claim_that_may_be_replaced_gets_the_files(monkeypatch, reason, expected):
    durable = {"type": "Durable", "status": "True", "reason": reason, "lastTransitionTime": "2026-01-01T00:00:00Z"}
    status = {"observedGeneration": 1, "conditions": [durable]}
    job = {"metadata": {"name": "test", "uid": "1", "generation": 1}, "status": status}
    names = iter(["first", "first", "second", "second"])

    def pods(*_):
        name = next(names, "second")
        if len(served) == 2:
            status["phase"] = "Failed"
        listed = [{"name": "edit", "labels": {upload.EDIT_LABEL: "2"}}, {"name": name}]
        return [{"metadata": metadata, "status": {"phase": "Running"}} for metadata in listed]

    served = []
    monkeypatch.setattr(upload, "POLL_SECONDS", 0)
    monkeypatch.setattr(upload, "_send", lambda pod, *_: served.append(pod))
    upload.upload(job, io.BytesIO(), 0, SimpleNamespace(job=lambda _: job, path=str, items=pods))
    assert served == expected
