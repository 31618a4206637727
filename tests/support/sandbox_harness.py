"""Runs jobs with sandboxes on the one-node cluster, with NetworkPolicies enforced."""

import json
import shutil

import pytest

from tests.support import images, jobs, needs
from tests.support.cluster import OneNodeCluster, claim_mounts
from tests.support.runs import lines, until

BARE_IMAGE = "localhost/bare:1"
JOB_NAME = "boxed"


class SandboxHarness:
    """Submits and inspects jobs that use sandboxes. `folder` holds their manifests and tasks."""

    def __init__(self, namespace, folder, model):
        self.namespace = namespace
        self.cluster = namespace.cluster
        self.folder = folder
        if not isinstance(self.cluster, OneNodeCluster):
            pytest.skip("these tests build their own images, which only the one-node test cluster can load")
        self.cluster.enforce_policies()
        self.load_image(BARE_IMAGE, images.busybox, flags=("--env", '["PATH="]'))
        model_copy = self.cluster.folder / namespace.name
        shutil.copytree(model, model_copy)
        self.cluster.share(namespace.name, "model", model_copy)
        for file in model_copy.rglob("*"):
            file.chmod(0o644)
        model_copy.chmod(0o755)

    def load_image(self, name, make, *arguments, flags=()):
        """Builds an image with `make(root, *arguments)` and loads it into the node, once per name. Returns the name."""
        root = self.cluster.folder / name.replace("/", "-").replace(":", "-")
        if not root.exists():
            self.cluster.load_image(name, make(root, *arguments), *flags)
        return name

    def submit(self, environments, name=JOB_NAME, **changes):
        """Submits a small job with these environments."""
        self.spec = {
            "steps": 1,
            "model": {"name": "/model"},
            "environments": environments,
            "algorithm": {"groupSize": 2, "groupsPerStep": len(environments)},
            "sampling": {"maxNewTokens": 24},
            "evaluation": {"episodes": 0},
            "inference": {"engine": "transformers"},
            "pod": claim_mounts({"model": "/model"}),
        } | changes
        self.namespace.submit(jobs.write(self.folder, self.spec, name))

    def wait_for_end(self, name=JOB_NAME, on_poll=lambda: None, seconds=1400):
        """Waits until the job has ended and its sandboxes are gone, and returns its status.

        `on_poll` is called before each poll of the status.
        """

        def final_status():
            on_poll()
            status = self.namespace.status(name)
            return status if status.get("phase") in ("Succeeded", "Failed") else None

        status = until(final_status, "the job to end", seconds, pause=0.5)
        until(lambda: not self.sandboxes(name), "its sandboxes to go", 60, pause=0.5)
        return status

    def sandboxes(self, name=JOB_NAME):
        """Returns the job's sandbox pods."""
        return self.namespace.items("pods", name, "sandbox")

    def exec_in(self, pod, line):
        """Runs a shell line in a pod's main container, and returns the completed process."""
        return self.namespace.kubectl(
            "exec", pod, "-c", "main", "--", "/bin/sh", "-c", f"PATH=/bin:/usr/bin; {line}", check=False
        )

    def stored_run(self, name=JOB_NAME):
        """Returns the job's metrics and its training episodes."""
        folder = self.namespace.status(name)["checkpoint"]["latest"]["uri"].split("/")[3]
        (run,) = self.cluster.folder.glob(f"*/{folder}")
        metrics = lines(run / "metrics.jsonl")
        episodes = [episode for file in sorted(run.glob("episodes/train*")) for episode in lines(file)]
        return metrics, episodes

    def run_in_pod(self, environments, *arguments, on_poll=lambda: None, **changes):
        """Runs tests.support.in_pod with `arguments` in place of the job's preflight, and returns its result."""
        main = {"name": "main", "command": ["python", "-m", "tests.support.in_pod", *map(str, arguments)]}
        template = {"spec": {"containers": [main | {"workingDir": str(needs.ROOT)}]}}
        self.submit(environments, driver={"pod": {"template": template}}, backoffLimit=0, **changes)
        self.wait_for_end(on_poll=on_poll, seconds=3000)
        output = self.namespace.kubectl("logs", "-l", "rljob.dev/role=preflight", "--tail=50").stdout
        assert output.rstrip().endswith("}"), output
        return json.loads(output.splitlines()[-1])
