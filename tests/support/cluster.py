"""The cluster for the end-to-end tests: an external one that the user names, or a one-node cluster from tests/rig."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import psutil
import pytest

from tests.support import needs, registry
from tests.support.runs import until

RIG = needs.ROOT / "tests" / "rig"
HOST_IMAGE = "localhost/rljob-host:1"
RELEASE = "rljob-test"
NODE_ADDRESS = "10.200.0.1"
# The registry from which the node pulls the images, if RLJOB_TEST_BUILT_IMAGES is set.
IMAGES = "127.0.0.1:5001"
JOB_OBJECT_KINDS = "rljobs,rayclusters,pods,services,secrets,configmaps,persistentvolumeclaims"


class Cluster:
    """A Kubernetes cluster on which the tests install the chart and run commands.

    The user's current kube context is never used: `prefix` gives every command a kubeconfig that was named or created
    for the tests. `values` are the chart's values.
    """

    def __init__(self):
        self.prefix = []
        self.values = {}
        self.mounts = []

    def run(self, *command, text=None, check=True):
        """Runs a command with access to the cluster, with `text` as its input. Returns the completed process."""
        result = subprocess.run([*self.prefix, *map(str, command)], input=text, capture_output=True, text=True)
        assert not (check and result.returncode), f"{command}\n{result.stdout}\n{result.stderr}"
        return result

    def apply(self, *objects):
        self.run(
            "kubectl",
            "apply",
            "--server-side",
            "-f",
            "-",
            text=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}),
        )

    def kubeconfig(self):
        """Returns a self-contained copy of the kubeconfig."""
        return json.loads(self.run("kubectl", "config", "view", "--flatten", "--minify", "-o", "json").stdout)

    def install(self):
        self.make_namespace(RELEASE)
        self.upgrade()

    def upgrade(self, *flags):
        """Installs or upgrades the chart with `values` and any extra helm flags."""
        command = ["helm", "upgrade", "--install", RELEASE, needs.ROOT / "helm/rljob", "-n", RELEASE]
        self.run(*command, "--wait", "--timeout=3m", "-f", "-", *flags, text=json.dumps(self.values))

    def leader(self):
        """Returns the name of the operator pod that holds the Lease."""
        lease = ["lease", f"{RELEASE}-operator", "-n", RELEASE, "-o", "jsonpath={.spec.holderIdentity}"]
        return self.run("kubectl", "get", *lease, check=False).stdout

    def operator_log(self, *flags):
        return self.run("kubectl", "logs", "-n", RELEASE, self.leader(), *flags, check=False).stdout

    def make_namespace(self, name):
        """Creates a namespace at the restricted Pod Security level, and waits for its default ServiceAccount."""
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        until(
            lambda: self.run("kubectl", "get", "sa", "default", "-n", name, check=False).returncode == 0, "a namespace"
        )

    def namespace(self):
        """Creates and returns a namespace with a random name."""
        name = f"rljob-{uuid.uuid4().hex[:8]}"
        self.make_namespace(name)
        return Namespace(self, name)


class ExternalCluster(Cluster):
    """An existing cluster. It must have KubeRay, a default StorageClass, and the images from images/build."""

    def __init__(self, kubeconfig):
        super().__init__()
        self.prefix = ["env", f"KUBECONFIG={kubeconfig}"]
        self.values = {"registry": os.environ.get("RLJOB_TEST_REGISTRY", "")}

    def start(self):
        self.install()

    def claim_of_size(self, namespace, size):
        pytest.skip("only the one-node test cluster can make volumes of any size at no cost")

    def stop(self):
        self.run("helm", "uninstall", RELEASE, "-n", RELEASE, check=False)
        self.run("kubectl", "delete", "namespace", RELEASE, check=False)


class OneNodeCluster(Cluster):
    """A one-node cluster that tests/rig/onenode starts on this machine. Tests can access its files and processes."""

    def __init__(self):
        super().__init__()
        self.scratch = tempfile.TemporaryDirectory(prefix="rljob-cluster-")
        self.folder = Path(self.scratch.name)
        self.servers = contextlib.ExitStack()
        self.variables = os.environ | {"ONENODE_DIR": str(self.folder / "node")}
        self.prefix = ["env", f"ONENODE_DIR={self.folder / 'node'}", RIG / "onenode", "run"]

    def start(self):
        if os.environ.get("RLJOB_TEST_BUILT_IMAGES") and not (shutil.which("buildah") and shutil.which("mmdebstrap")):
            pytest.exit("To build the images, install buildah and mmdebstrap.", 1)
        for command in (
            [RIG / "onenode", "check"],
            [RIG / "tools", "kubernetes"],
            [RIG / "tools", "kuberay"],
            [RIG / "onenode", "up"],
        ):
            result = subprocess.run(command, env=self.variables, capture_output=True, text=True)
            if result.returncode:
                needs.missing(
                    f"{(result.stdout + result.stderr).strip()[-500:]}. RLJOB_TEST_KUBECONFIG names another cluster"
                )
        annotations = {"storageclass.kubernetes.io/is-default-class": "true"}
        metadata = {"name": "folders", "annotations": annotations}
        self.apply(
            {
                "apiVersion": "storage.k8s.io/v1",
                "kind": "StorageClass",
                "metadata": metadata,
                "provisioner": "kubernetes.io/no-provisioner",
            }
        )
        if os.environ.get("RLJOB_TEST_BUILT_IMAGES"):
            self._use_built_images()
        else:
            self._use_this_machines_python()
        # On two cores, the largest jobs would not fit beside an operator with the chart's default CPU request.
        self.values["operator"] = self.values.get("operator", {}) | {"resources": {"requests": {"cpu": "50m"}}}
        self.install()

    def stop(self):
        self.servers.close()
        subprocess.run([RIG / "onenode", "down"], env=self.variables)
        self.scratch.cleanup()

    def make_namespace(self, name):
        """Creates a namespace with claims for the host folders in `mounts`, and adds volumes of the default class."""
        super().make_namespace(name)
        objects = []
        for number, path in enumerate(self.mounts):
            objects += _host_folder_claim(name, f"host-{number}", path)
        for number in range(8):
            folder = self.folder / f"{name}-{number}"
            folder.mkdir()
            folder.chmod(0o777)
            objects.append(_volume(folder.name, folder, storageClassName="folders"))
        self.apply(*objects)

    def share(self, namespace, claim, path, mode="ReadWriteOnce"):
        """Makes a folder of this machine available in a namespace as a PersistentVolumeClaim."""
        self.apply(*_host_folder_claim(namespace, claim, path, mode))

    def claim_of_size(self, namespace, size, claim="sized", mode="ReadWriteOnce"):
        """Creates a claim on a tmpfs, which reports `size` but uses memory only for its files. Returns its name."""
        folder = self.folder / f"{namespace}-{claim}"
        folder.mkdir()
        self.run("mount", "-t", "tmpfs", "-o", f"size={size},mode=777", "tmpfs", folder)
        self.share(namespace, claim, folder, mode)
        return claim

    def offer_volume(self, name, capacity, tmpfs_size):
        """Adds a tmpfs volume to the default StorageClass. `capacity` is its declared size."""
        folder = self.folder / name
        folder.mkdir()
        self.run("mount", "-t", "tmpfs", "-o", f"size={tmpfs_size},mode=777", "tmpfs", folder)
        self.apply(_volume(name, folder, storageClassName="folders", capacity={"storage": capacity}))

    def load_image(self, name, root, *flags):
        """Imports the folder `root` into the node as an image. The flags go to tests/rig/mkimage.py."""
        self.run("bash", "-c", '"$0" "$@" | ctr -n k8s.io images import -', RIG / "mkimage.py", name, root, *flags)

    def drain(self, job):
        """Evicts the job's pods all at once, each with its own grace period, and waits until they are gone."""
        try:
            self.run("kubectl", "drain", "onenode", f"--pod-selector=rljob.dev/job={job}", "--delete-emptydir-data")
        finally:
            self.run("kubectl", "uncordon", "onenode")

    def enforce_policies(self):
        """Starts enforcing NetworkPolicies, for as long as the cluster runs."""
        subprocess.run([RIG / "onenode", "policies"], env=self.variables, check=True)

    def install_kueue(self):
        subprocess.run([RIG / "onenode", "kueue"], env=self.variables, check=True)

    def processes_of(self, pod_uid):
        """Returns the processes of a pod's containers, without the pause container's."""
        return [process for process in self.processes() if _is_in_pod(process, pod_uid)]

    def processes(self):
        """Returns all processes of the cluster, including those in pods."""
        return psutil.Process(int((self.folder / "node/pid").read_text())).children(recursive=True)

    def _use_built_images(self):
        self.servers.enter_context(registry.running(self, self.folder / "registry", IMAGES, private=False))
        subprocess.run([RIG / "images", f"{IMAGES}/team"], env=self.variables, check=True)
        self.values = {"registry": f"{IMAGES}/team"}

    def _use_this_machines_python(self):
        """Replaces the 10 GB images with an empty one, into which Python and the checkout are mounted read-only."""
        root = self.folder / "image"
        for name in ("etc", "home/rljob", "tmp"):
            (root / name).mkdir(parents=True)
        os.chown(root / "home/rljob", 1000, 1000)
        for name in ("bin", "lib", "lib64"):
            (root / name).symlink_to(f"usr/{name}")
        (root / "etc/passwd").write_text("rljob:x:1000:1000::/home/rljob:/bin/bash\n")
        self.load_image(HOST_IMAGE, root)

        host_folders = {Path("/usr"), Path(sys.base_prefix), Path(sys.prefix), needs.ROOT}
        self.mounts = sorted(path for path in host_folders if not host_folders & set(path.parents))
        pod = {
            "image": HOST_IMAGE,
            "env": [
                {"name": "PATH", "value": f"{sys.prefix}/bin:/usr/bin"},
                {"name": "OMP_WAIT_POLICY", "value": "passive"},
            ],
            **claim_mounts({f"host-{number}": path for number, path in enumerate(self.mounts)}),
        }
        self.values = {"operator": pod, "defaults": {"pod": pod}, "sandboxPolicy": {"helper": pod, "allowEgress": True}}


def _is_in_pod(process, pod_uid):
    with contextlib.suppress(psutil.Error, OSError):
        return pod_uid in Path(f"/proc/{process.pid}/cgroup").read_text() and process.cmdline() != ["/bin/sleep", "inf"]
    return False


def claim_mounts(claims):
    """Returns pod settings that mount claims read-only, given a mapping from claim names to mount paths."""
    return {
        "volumes": [
            {"name": claim, "persistentVolumeClaim": {"claimName": claim, "readOnly": True}} for claim in claims
        ],
        "volumeMounts": [{"name": claim, "mountPath": str(path), "readOnly": True} for claim, path in claims.items()],
    }


def _host_folder_claim(namespace, claim, path, mode="ReadWriteOnce"):
    """Returns a PersistentVolume for a host folder, and a claim bound to it.

    The restricted Pod Security level forbids hostPath in a pod, but allows a claim on a hostPath volume.
    """
    volume = f"{namespace}-{claim}"
    spec = {
        "accessModes": [mode],
        "resources": {"requests": {"storage": "1Gi"}},
        "storageClassName": "",
        "volumeName": volume,
    }
    metadata = {"name": claim, "namespace": namespace}
    return [
        _volume(volume, path, claimRef=metadata, accessModes=[mode]),
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec},
    ]


def _volume(name, path, **extra):
    spec = {
        "capacity": {"storage": "100Gi"},
        "accessModes": ["ReadWriteOnce"],
        "hostPath": {"path": str(path)},
        **extra,
    }
    return {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}


class Namespace:
    """Runs kubectl and rljob commands in one namespace. A `job` argument is the name of an RLJob."""

    def __init__(self, cluster, name):
        self.cluster = cluster
        self.name = name

    def kubectl(self, *arguments, **options):
        return self.cluster.run("kubectl", "-n", self.name, *arguments, **options)

    def apply(self, body, *flags, check=True):
        return self.kubectl("apply", *flags, "-f", "-", text=json.dumps(body), check=check)

    def submit(self, *arguments, check=True):
        return self.rljob("submit", *arguments, check=check)

    def rljob(self, *arguments, check=True):
        return self.cluster.run(sys.executable, "-m", "rljob_cli", "-n", self.name, *arguments, check=check)

    def events(self, job):
        """Returns the reasons of the job's Events, oldest first."""
        listing = self.kubectl("get", "events", f"--field-selector=involvedObject.name={job}", "-o", "json").stdout
        ordered = sorted(json.loads(listing)["items"], key=lambda event: int(event["metadata"]["resourceVersion"]))
        return [event["reason"] for event in ordered]

    def items(self, kinds, job=None, role=None):
        """Returns the objects of these comma-separated kinds, optionally only those of one job or role."""
        labels = [f"rljob.dev/{key}={value}" for key, value in (("job", job), ("role", role)) if value]
        return json.loads(self.kubectl("get", kinds, "-o", "json", "-l", ",".join(labels)).stdout)["items"]

    def names(self):
        """Returns the kind and name of each object of a kind that a job can create."""
        return {(body["kind"], body["metadata"]["name"]) for body in self.items(JOB_OBJECT_KINDS)}

    def status(self, job):
        return json.loads(self.kubectl("get", "rljob", job, "-o", "json").stdout).get("status", {})

    def row(self, job):
        """Returns the job's row of `kubectl get rljobs`, by column."""
        header, line = self.kubectl("get", "rljob", job).stdout.splitlines()
        starts = [match.start() for match in re.finditer(r"\S+", header)]
        return {
            header[start:end].strip(): line[start:end].strip()
            for start, end in zip(starts, [*starts[1:], None], strict=True)
        }

    def wait(self, job, condition, seconds=900):
        """Polls the job's row until `condition` holds, and returns all rows seen. Fails if the job ends first."""
        rows = []

        def reached():
            row = self.row(job)
            rows.append(row)
            assert condition(row) or row["PHASE"] not in ("Failed", "Succeeded"), row
            return condition(row)

        until(reached, f"job {job}", seconds, pause=1)
        return rows

    def wait_for_checkpoint(self, job):
        """Waits until the job is running, and has a checkpoint to resume from."""
        self.wait(job, lambda row: row["PHASE"] == "Running" and "checkpoint" in self.status(job))

    def kill(self, job, role):
        """Deletes the job's pods of that role, with next to no grace period."""
        selector = f"rljob.dev/job={job},rljob.dev/role={role}"
        self.kubectl("delete", "pod", "-l", selector, "--grace-period=1", "--wait=false")

    def patch(self, job, **changes):
        """Merges `changes` into the job's spec, and waits until the operator has seen the edit."""
        patch = json.dumps({"spec": changes})
        edited = json.loads(self.kubectl("patch", "rljob", job, "--type=merge", "-p", patch, "-o", "json").stdout)
        generation = edited["metadata"]["generation"]
        until(lambda: self.status(job)["observedGeneration"] == generation, "the operator to see the edit")

    def condition(self, job, kind):
        """Returns the job's status condition of that type, or an empty dict."""
        conditions = self.status(job).get("conditions", [])
        return next((condition for condition in conditions if condition["type"] == kind), {})

    def runs(self):
        """Returns the stored runs that `rljob runs` lists."""
        return json.loads(self.rljob("runs", "-o", "json").stdout)

    def in_storage(self, job, script):
        """Runs a Python script in the job's run folder, and returns the JSON on the last line of its output.

        The script runs in a copy of the job's newest preflight pod.
        """
        spec = max(self.items("pods", job, "preflight"), key=lambda pod: pod["metadata"]["creationTimestamp"])["spec"]
        folder = "/rljob/storage/" + self.status(job)["export"].split("/")[-2]
        spec["containers"][0] |= {"command": ["python", "-c", script], "workingDir": folder}
        self.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "reader"}, "spec": spec})

        def has_ended():
            phase = self.kubectl("get", "pod", "reader", "-o", "jsonpath={.status.phase}").stdout
            return phase in ("Succeeded", "Failed")

        until(has_ended, "a reader", pause=1)
        output = self.kubectl("logs", "reader").stdout
        self.kubectl("delete", "pod", "reader")
        assert output.rstrip().endswith("}"), output
        return json.loads(output.splitlines()[-1])

    def describe(self):
        """Returns the namespace's objects and the ends of all logs, for debugging a failed test."""
        logs = [
            f"--- {pod['metadata']['name']}\n"
            + self.kubectl("logs", pod["metadata"]["name"], "--tail=40", check=False).stdout
            for pod in self.items("pods")
        ]
        operator = self.cluster.operator_log("--tail=40")
        return "\n".join([self.kubectl("get", "rljobs,rayclusters,pods,pvc").stdout, *logs, operator])
