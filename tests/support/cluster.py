"""The cluster that the end-to-end tests run on: one that the user names for them, or else the project's own."""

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
IMAGES = "127.0.0.1:5001"
EVERYTHING = "rljobs,rayclusters,pods,services,secrets,configmaps,persistentvolumeclaims"


class Cluster:
    """Nothing here reads the current kube context: every command gets a kubeconfig that was named or made."""

    def __init__(self):
        self.prefix, self.values, self.mounts = [], {}, []

    def run(self, *command, text=None, check=True):
        done = subprocess.run([*self.prefix, *map(str, command)], input=text, capture_output=True, text=True)
        assert not (check and done.returncode), f"{command}\n{done.stdout}\n{done.stderr}"
        return done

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
        """A copy that needs no other file."""
        return json.loads(self.run("kubectl", "config", "view", "--flatten", "--minify", "-o", "json").stdout)

    def install(self):
        self.make_namespace(RELEASE)
        self.upgrade()

    def upgrade(self, *flags):
        command = ["helm", "upgrade", "--install", RELEASE, needs.ROOT / "helm/rljob", "-n", RELEASE]
        self.run(*command, "--wait", "--timeout=3m", "-f", "-", *flags, text=json.dumps(self.values))

    def leader(self):
        """The name of the operator's pod that holds the Lease."""
        lease = ["lease", f"{RELEASE}-operator", "-n", RELEASE, "-o", "jsonpath={.spec.holderIdentity}"]
        return self.run("kubectl", "get", *lease, check=False).stdout

    def operator_log(self, *flags):
        return self.run("kubectl", "logs", "-n", RELEASE, self.leader(), *flags, check=False).stdout

    def make_namespace(self, name):
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        until(
            lambda: self.run("kubectl", "get", "sa", "default", "-n", name, check=False).returncode == 0, "a namespace"
        )

    def namespace(self):
        self.make_namespace(name := f"rljob-{uuid.uuid4().hex[:8]}")
        return Namespace(self, name)


class NamedCluster(Cluster):
    """It needs KubeRay, a default StorageClass, and the images from images/build."""

    def __init__(self, kubeconfig):
        super().__init__()
        self.prefix = ["env", f"KUBECONFIG={kubeconfig}"]
        self.values = {"registry": os.environ.get("RLJOB_TEST_REGISTRY", "")}

    def start(self):
        self.install()

    def claim_of_size(self, namespace, size):
        pytest.skip("only the project's own cluster makes volumes of any size at no cost")

    def stop(self):
        self.run("helm", "uninstall", RELEASE, "-n", RELEASE, check=False)
        self.run("kubectl", "delete", "namespace", RELEASE, check=False)


class OwnCluster(Cluster):
    def __init__(self):
        super().__init__()
        self.scratch = tempfile.TemporaryDirectory(prefix="rljob-cluster-")
        self.folder, self.servers = Path(self.scratch.name), contextlib.ExitStack()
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
            done = subprocess.run(command, env=self.variables, capture_output=True, text=True)
            if done.returncode:
                needs.lacking(
                    f"{(done.stdout + done.stderr).strip()[-500:]}. RLJOB_TEST_KUBECONFIG names another cluster"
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
        # Two cores leave the largest jobs no room beside the chart's own request.
        self.values["operator"] = self.values.get("operator", {}) | {"resources": {"requests": {"cpu": "50m"}}}
        self.install()

    def stop(self):
        self.servers.close()
        subprocess.run([RIG / "onenode", "down"], env=self.variables)
        self.scratch.cleanup()

    def make_namespace(self, name):
        super().make_namespace(name)
        objects = [each for number, path in enumerate(self.mounts) for each in _shared(name, f"host-{number}", path)]
        for number in range(8):
            (folder := self.folder / f"{name}-{number}").mkdir()
            folder.chmod(0o777)
            objects.append(_volume(folder.name, folder, storageClassName="folders"))
        self.apply(*objects)

    def share(self, namespace, claim, path):
        self.apply(*_shared(namespace, claim, path))

    def claim_of_size(self, namespace, size):
        """In memory, so it reports that much room and takes only what is written."""
        (folder := self.folder / f"{namespace}-sized").mkdir()
        self.run("mount", "-t", "tmpfs", "-o", f"size={size},mode=777", "tmpfs", folder)
        self.share(namespace, "sized", folder)
        return "sized"

    def offer_volume(self, name, capacity, room):
        """One more of the default class, in memory."""
        (folder := self.folder / name).mkdir()
        self.run("mount", "-t", "tmpfs", "-o", f"size={room},mode=777", "tmpfs", folder)
        self.apply(_volume(name, folder, storageClassName="folders", capacity={"storage": capacity}))

    def load_image(self, name, root, *flags):
        self.run("bash", "-c", '"$0" "$@" | ctr -n k8s.io images import -', RIG / "mkimage.py", name, root, *flags)

    def drain(self, job):
        """Evicts the job's pods all at once, each with its own grace period, and waits until they are gone."""
        try:
            self.run("kubectl", "drain", "onenode", f"--pod-selector=rljob.dev/job={job}", "--delete-emptydir-data")
        finally:
            self.run("kubectl", "uncordon", "onenode")

    def enforce_policies(self):
        subprocess.run([RIG / "onenode", "policies"], env=self.variables, check=True)

    def install_kueue(self):
        subprocess.run([RIG / "onenode", "kueue"], env=self.variables, check=True)

    def processes_of(self, pod_uid):
        """Without the one that holds the pod's namespaces."""
        return [each for each in self.processes() if _is_in(each, pod_uid)]

    def processes(self):
        return psutil.Process(int((self.folder / "node/pid").read_text())).children(recursive=True)

    def _use_built_images(self):
        self.servers.enter_context(registry.running(self, self.folder / "registry", IMAGES, private=False))
        subprocess.run([RIG / "images", f"{IMAGES}/team"], env=self.variables, check=True)
        self.values = {"registry": f"{IMAGES}/team"}

    def _use_this_machines_python(self):
        """In place of images of 10 GB: an empty one, with Python and the checkout mounted read-only."""
        root = self.folder / "image"
        for name in ("etc", "home/rljob", "tmp"):
            (root / name).mkdir(parents=True)
        os.chown(root / "home/rljob", 1000, 1000)
        for name in ("bin", "lib", "lib64"):
            (root / name).symlink_to(f"usr/{name}")
        (root / "etc/passwd").write_text("rljob:x:1000:1000::/home/rljob:/bin/bash\n")
        self.load_image(HOST_IMAGE, root)

        wanted = {Path("/usr"), Path(sys.base_prefix), Path(sys.prefix), needs.ROOT}
        self.mounts = sorted(path for path in wanted if not wanted & set(path.parents))
        pod = {
            "image": HOST_IMAGE,
            "env": [
                {"name": "PATH", "value": f"{sys.prefix}/bin:/usr/bin"},
                {"name": "OMP_WAIT_POLICY", "value": "passive"},
            ],
            **mounted({f"host-{number}": path for number, path in enumerate(self.mounts)}),
        }
        self.values = {"operator": pod, "defaults": {"pod": pod}, "sandboxPolicy": {"helper": pod, "allowEgress": True}}


def _is_in(process, pod_uid):
    with contextlib.suppress(psutil.Error, OSError):
        return pod_uid in Path(f"/proc/{process.pid}/cgroup").read_text() and process.cmdline() != ["/bin/sleep", "inf"]
    return False


def mounted(claims):
    return {
        "volumes": [
            {"name": claim, "persistentVolumeClaim": {"claimName": claim, "readOnly": True}} for claim in claims
        ],
        "volumeMounts": [{"name": claim, "mountPath": str(path), "readOnly": True} for claim, path in claims.items()],
    }


def _shared(namespace, claim, path):
    """A volume and its claim. The restricted level forbids hostPath in a pod, but allows a claim on one."""
    volume = f"{namespace}-{claim}"
    spec = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": "1Gi"}},
        "storageClassName": "",
        "volumeName": volume,
    }
    metadata = {"name": claim, "namespace": namespace}
    return [
        _volume(volume, path, claimRef=metadata),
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
    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name

    def kubectl(self, *arguments, **options):
        return self.cluster.run("kubectl", "-n", self.name, *arguments, **options)

    def apply(self, body, *flags, check=True):
        return self.kubectl("apply", *flags, "-f", "-", text=json.dumps(body), check=check)

    def submit(self, *arguments, check=True):
        return self.rljob("submit", *arguments, check=check)

    def rljob(self, *arguments, check=True):
        return self.cluster.run(sys.executable, "-m", "rljob_cli", "-n", self.name, *arguments, check=check)

    def events(self, job):
        found = self.kubectl("get", "events", f"--field-selector=involvedObject.name={job}", "-o", "json").stdout
        ordered = sorted(json.loads(found)["items"], key=lambda each: int(each["metadata"]["resourceVersion"]))
        return [each["reason"] for each in ordered]

    def items(self, kinds, job=None, role=None):
        labels = [f"rljob.dev/{key}={value}" for key, value in (("job", job), ("role", role)) if value]
        return json.loads(self.kubectl("get", kinds, "-o", "json", "-l", ",".join(labels)).stdout)["items"]

    def names(self):
        return {(item["kind"], item["metadata"]["name"]) for item in self.items(EVERYTHING)}

    def status(self, job):
        return json.loads(self.kubectl("get", "rljob", job, "-o", "json").stdout).get("status", {})

    def row(self, job):
        """What `kubectl get rljobs` shows, by column."""
        header, line = self.kubectl("get", "rljob", job).stdout.splitlines()
        starts = [match.start() for match in re.finditer(r"\S+", header)]
        return {
            header[start:end].strip(): line[start:end].strip()
            for start, end in zip(starts, [*starts[1:], None], strict=True)
        }

    def wait(self, job, condition, seconds=900):
        """Returns every row seen on the way. A job that ends first fails the test."""
        rows = []

        def reached():
            rows.append(row := self.row(job))
            assert condition(row) or row["PHASE"] not in ("Failed", "Succeeded"), row
            return condition(row)

        until(reached, f"job {job}", seconds, pause=1)
        return rows

    def patch(self, job, **changes):
        """Returns once the operator has seen the edit."""
        patch = json.dumps({"spec": changes})
        edited = json.loads(self.kubectl("patch", "rljob", job, "--type=merge", "-p", patch, "-o", "json").stdout)
        generation = edited["metadata"]["generation"]
        until(lambda: self.status(job)["observedGeneration"] == generation, "the operator to see the edit")

    def condition(self, job, kind):
        return next((each for each in self.status(job).get("conditions", []) if each["type"] == kind), {})

    def runs(self):
        return json.loads(self.rljob("runs", "-o", "json").stdout)

    def in_storage(self, job, script):
        """Runs Python in a pod like the job's last preflight, in its folder, and returns what it prints as JSON."""
        spec = max(self.items("pods", job, "preflight"), key=lambda pod: pod["metadata"]["creationTimestamp"])["spec"]
        folder = "/rljob/storage/" + self.status(job)["export"].split("/")[-2]
        spec["containers"][0] |= {"command": ["python", "-c", script], "workingDir": folder}
        self.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "reader"}, "spec": spec})
        until(
            lambda: (
                self.kubectl("get", "pod", "reader", "-o", "jsonpath={.status.phase}").stdout in ("Succeeded", "Failed")
            ),
            "a reader",
            pause=1,
        )
        output = self.kubectl("logs", "reader").stdout
        self.kubectl("delete", "pod", "reader")
        assert output.rstrip().endswith("}"), output
        return json.loads(output.splitlines()[-1])

    def describe(self):
        logs = [
            f"--- {pod['metadata']['name']}\n"
            + self.kubectl("logs", pod["metadata"]["name"], "--tail=40", check=False).stdout
            for pod in self.items("pods")
        ]
        operator = self.cluster.operator_log("--tail=40")
        return "\n".join([self.kubectl("get", "rljobs,rayclusters,pods,pvc").stdout, *logs, operator])
