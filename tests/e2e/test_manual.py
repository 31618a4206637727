"""The manual's commands for a cluster, taken from its pages and given to a shell as they stand."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import agents, images, jobs, needs, registry
from tests.support.manual import Page

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]


class Reader:
    """One whose kubeconfig names the namespace, if there is one, in a folder that has the examples."""

    def __init__(self, namespace, folder):
        if namespace:
            config = json.loads(namespace.kubectl("config", "view", "--flatten", "--minify", "-o", "json").stdout)
            config["contexts"][0]["context"]["namespace"] = namespace.name
            (folder / "kubeconfig").write_text(json.dumps(config))
        (folder / "examples").symlink_to(needs.ROOT / "examples")
        start = 'cd "$0" && export KUBECONFIG=$0/kubeconfig PATH=$1:$PATH && eval "$2"'
        prefix = namespace.cluster.prefix if namespace else []
        self._shell = [*prefix, "bash", "-c", start, folder, os.path.dirname(sys.executable)]

    def begin(self, page, phrase, before="", after=""):
        """The one line of the page that has the phrase, with the reader's own registry."""
        blocks = Page.read(needs.ROOT / page).blocks("sh")
        (line,) = (line for block in blocks for line in block.splitlines() if phrase in line)
        line = line.replace("registry.example.com", registry.ADDRESS)
        return subprocess.Popen(
            [*self._shell, before + line + after], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    def follow(self, page, phrase, before="", after=""):
        said = (process := self.begin(page, phrase, before, after)).communicate()[0]
        print(f"$ {phrase}\n{said[-1500:]}")
        assert process.returncode == 0
        return said

    def watch(self, page, phrase, until):
        with self.begin(page, phrase, "exec ") as process:
            try:
                for line in process.stdout:
                    assert " Failed " not in line, line
                    if until(line):
                        return line
            finally:
                process.terminate()
        pytest.fail("the watch ended")


@pytest.fixture
def reader(namespace, hub_cache, tmp_path):
    """The chart's defaults bring the model to a cluster that has no network."""
    cluster = namespace.cluster
    pod = cluster.values.get("defaults", {}).get("pod", {})
    pod = pod | {key: pod.get(key, []) + items for key, items in hub_cache.items()}
    cluster.upgrade("--set-json", f"defaults.pod={json.dumps(pod)}")
    yield Reader(namespace, tmp_path)
    cluster.upgrade()


def test_the_quickstart_is_started_suspended_read_and_downloaded(reader, namespace, tmp_path):
    reader.follow("README.md", "kubectl rljob doctor")
    reader.follow("README.md", "kubectl apply")
    reader.watch("README.md", "kubectl get", lambda line: " 3/30 " in line)
    reader.follow("docs/status.md", "rljob suspend")
    assert namespace.row("quickstart")["PHASE"] == "Suspended"
    reader.follow("docs/status.md", "rljob resume")
    assert "Step 30/30" in reader.follow("docs/watching.md", "quickstart -f")
    reader.watch("README.md", "kubectl get", lambda line: " Succeeded " in line)
    evaluation = namespace.status("quickstart")["evaluation"]
    assert evaluation["first"]["reward"] < 0.65 < 0.85 <= evaluation["last"]["reward"]

    assert "30/30" in reader.follow("README.md", "rljob status")
    assert "Step 30/30" in reader.follow("docs/watching.md", "--attempt 2")
    assert "larger" in reader.follow("docs/watching.md", "--preflight")
    assert "Which is larger" in reader.follow("docs/watching.md", "--max-reward")
    for phrase in ("--faults", "--contains"):
        assert "Which is larger" not in reader.follow("docs/watching.md", phrase)
    assert "Suspended" in reader.follow("docs/monitoring.md", "kubectl events")
    reader.follow("README.md", "rljob download")
    assert list(tmp_path.glob("*/**/*.safetensors"))


def test_a_starting_job_is_submitted_watched_and_downloaded(reader, namespace, tmp_path):
    reader.follow("README.md", "rljob init")
    for page, phrase, labels in (("README.md", "rljob submit", []), ("docs/queues.md", "queue-name", ["team"])):
        reader.follow(page, phrase)
        (job,) = namespace.items("rljobs")
        assert list(job["metadata"].get("labels", {}).values()) == labels
        namespace.kubectl("delete", "rljob", "my-job", "--cascade=foreground")
    reader.follow("docs/watching.md", "rljob watch", before="cd my-job && mv rljob.yaml job.yaml && ")
    assert list(tmp_path.glob("my-job/**/*.safetensors"))


def test_the_sweep_is_applied_and_reported(reader, namespace, tmp_path):
    reader.follow("docs/sweeps.md", "kubectl apply")
    print(reader.watch("docs/sweeps.md", "kubectl get", lambda line: " Succeeded " in line))
    reader.follow("docs/sweeps.md", "rlsweep/pendulum")
    (report,) = tmp_path.glob("*.html")
    assert all(job["metadata"]["name"] in report.read_text() for job in namespace.items("rljobs"))


def test_a_task_is_built_checked_and_pulled_from_a_private_registry(yard, namespace, tmp_path, monkeypatch):
    if not shutil.which("buildah"):
        needs.lacking("there is no buildah")
    recipe = {"environment/Dockerfile": "FROM scratch\nCOPY root /\nCOPY Dockerfile /built"}
    task = agents.task(tmp_path / "tasks/My Task", test=agents.verdict("[ -e a ]"), files=recipe)
    images.busybox(task / "environment/root")
    reader = Reader(namespace, tmp_path)
    with registry.running(namespace.cluster, tmp_path / "registry") as variables:
        for name, value in (variables | {"BUILDAH_ISOLATION": "chroot", "STORAGE_DRIVER": "vfs"}).items():
            monkeypatch.setenv(name, str(value))
        for count in (1, 0):
            assert f"Built {count} " in reader.follow("docs/agents.md", "tasks build", after=" --builder buildah")

        environments = [agents.environment(setup=[{"command": "[ -e /built ]"}], maxTurns=1)]
        yard.submit(environments, "locked-out")
        status = yard.ended("locked-out")
        assert status["reason"] == "ImagePullFailed" and "sandbox.pod.imagePullSecrets" in status["message"], status

        secret = ["--type=kubernetes.io/dockerconfigjson", f"--from-literal=.dockerconfigjson={registry.LOGIN}"]
        namespace.kubectl("create", "secret", "generic", "registry", *secret)
        environments[0]["agent"]["sandbox"] = {"pod": {"imagePullSecrets": [{"name": "registry"}]}}
        yard.submit(environments, mode="rollout", sandboxes={"checkSolutions": "all"})
        assert yard.ended()["phase"] == "Succeeded"


def test_solutions_are_checked_on_this_machine(tmp_path, shell_model):
    needs.bubblewrap()
    agents.task(tmp_path / "tasks/a")
    spec = {"model": {"name": str(shell_model)}, "environments": [agents.environment()]}
    jobs.write(tmp_path, jobs.SMALLEST | spec).replace(tmp_path / "job.yaml")
    assert "1 of 1 tasks have a solution" in Reader(None, tmp_path).follow("docs/agents.md", "--solutions")
