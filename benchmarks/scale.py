"""Many jobs at once, beside as many of KubeRay's RayJobs. No pod of either is ever scheduled.

Each side gets a new cluster. The time is from the first job's creation until every one has a status and a child:
a preflight pod, or a RayCluster.
"""

import json
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support import jobs
from tests.support.cluster import RELEASE, OwnCluster
from tests.support.runs import until

NOWHERE = {"nodeSelector": {"no": "node"}}
RAY_POD = {"spec": NOWHERE | {"containers": [{"name": "ray", "image": "ray"}]}}
WORKERS = {"groupName": "workers", "replicas": 1, "minReplicas": 1, "maxReplicas": 1, "template": RAY_POD}
RAY_JOB = {
    "entrypoint": "python train.py",
    "rayClusterSpec": {"headGroupSpec": {"template": RAY_POD}, "workerGroupSpecs": [WORKERS]},
}
# An API version, a kind, a spec, and the child's path.
SIDES = {
    "ours": ("rljob.dev/v1alpha1", "RLJob", jobs.SMALLEST | {"pod": NOWHERE}, "/api/v1/namespaces/{}/pods"),
    "peer": ("ray.io/v1", "RayJob", RAY_JOB, "/apis/ray.io/v1/namespaces/{}/rayclusters"),
}
QUIET_SECONDS = 65  # Two of the operator's rounds over all jobs, and one check of its watches.


def seconds_for(side, count, namespace):
    """It runs inside the cluster."""
    import ssl

    import httpx
    from kubernetes import client, config

    config.load_kube_config(client_configuration=(settings := client.Configuration()))
    trust, token = ssl.create_default_context(cafile=settings.ssl_ca_cert), next(iter(settings.api_key.values()))
    api = httpx.Client(
        base_url=settings.host, verify=trust, headers={"Authorization": token}, timeout=None, trust_env=False
    )
    version, kind, spec, children = SIDES[side]
    path = f"/apis/{version}/namespaces/{namespace}/{kind.lower()}s"

    def await_all(path, counts):
        seen = set()
        while len(seen) < count:  # The API server ends a watch that falls behind.
            with api.stream("GET", path, params={"watch": "1"}) as answer:
                for line in answer.iter_lines():
                    if counts(found := json.loads(line)["object"]):
                        seen.add(found["metadata"]["name"])
                    if len(seen) == count:
                        break

    def create(number):
        body = {"apiVersion": version, "kind": kind, "metadata": {"name": f"job-{number}"}, "spec": spec}
        api.post(path, json=body).raise_for_status()

    watches = [
        threading.Thread(target=await_all, args=(path, lambda job: job.get("status")), daemon=True),
        threading.Thread(target=await_all, args=(children.format(namespace), lambda _: True), daemon=True),
    ]
    for watch in watches:
        watch.start()
    started = time.monotonic()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(create, range(count)))
    for watch in watches:
        watch.join()
    return time.monotonic() - started


class Leader:
    def __init__(self, cluster):
        self._cluster, self._name = cluster, cluster.leader()
        uid = cluster.run("kubectl", "get", "pod", self._name, "-n", RELEASE, "-o", "jsonpath={.metadata.uid}").stdout
        (self._process,) = cluster.processes_of(uid)

    def peak_mib(self):
        return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{self._process.pid}/status").read_text())[1]) / 1024

    def writes(self):
        """All but the Lease's."""
        path = f"/api/v1/namespaces/{RELEASE}/pods/{self._name}:8080/proxy/metrics"
        text = self._cluster.run("kubectl", "get", "--raw", path).stdout
        counts = re.findall(r'^rljob_operator_api_requests_total{kind="(\w+)",method="(\w+)"} (.+)', text, re.MULTILINE)
        assert counts, text
        return sum(float(count) for kind, method, count in counts if kind != "Lease" and method != "GET")


def all_told(cluster, count):
    """The Event is the last write that a change leads to."""
    columns = "-o=custom-columns=:.involvedObject.name,:.reason"
    lines = cluster.run("kubectl", "get", "events", "-n", "many", "--field-selector=involvedObject.kind=RLJob", columns)
    return len(set(re.findall(r"(job-\d+) +(?:Unschedulable|WaitingForVolume)", lines.stdout))) == count


def measure(side, count):
    cluster = OwnCluster()
    try:
        cluster.start()
        cluster.run("kubectl", "create", "namespace", "many")
        time.sleep(5)
        found = {"idle": (leader := Leader(cluster)).peak_mib()}
        found["seconds"] = float(cluster.run(sys.executable, "-m", __name__, side, count, "many").stdout)
        if side == "ours":
            until(lambda: all_told(cluster, count), "every job to say why it waits", pause=5)
            time.sleep(5)
            before = leader.writes()
            time.sleep(QUIET_SECONDS)
            found |= {"writes": before, "later": leader.writes() - before, "mib": leader.peak_mib()}
        print(side, count, {name: round(value, 1) for name, value in found.items()}, flush=True)
        return found
    finally:
        cluster.stop()


def run(count="1000"):
    ours, peer, tenth = (
        measure(*each) for each in (("ours", int(count)), ("peer", int(count)), ("ours", int(count) // 10))
    )
    grown = [each["mib"] - each["idle"] for each in (tenth, ours)]
    return [
        {"name": "scale: RayJobs' time, over ours", "ratio": peer["seconds"] / ours["seconds"], "target": 1},
        {"name": "scale: 250 MiB, over the operator's peak", "ratio": 250 / ours["mib"], "target": 1},
        {
            "name": "scale: 1, over 1 and the writes while nothing changes",
            "ratio": 1 / (1 + ours["later"]),
            "target": 1,
        },
        {
            "name": "scale: a job's time among a tenth, over that",
            "ratio": 10 * tenth["seconds"] / ours["seconds"],
            "target": 0.8,
        },
        {"name": "scale: a job's memory among a tenth, over that", "ratio": 10 * grown[0] / grown[1], "target": 0.8},
    ]


if __name__ == "__main__":
    print(seconds_for(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
