"""Compares creating many RLJobs at once with as many of KubeRay's RayJobs. No pod of either is ever scheduled.

Each side gets a new cluster. The time runs from the creation of the first job until every job has a status and a child:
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
from tests.support.cluster import RELEASE, OneNodeCluster
from tests.support.runs import until

UNSCHEDULABLE = {"nodeSelector": {"no": "node"}}
RAY_POD = {"spec": UNSCHEDULABLE | {"containers": [{"name": "ray", "image": "ray"}]}}
WORKERS = {"groupName": "workers", "replicas": 1, "minReplicas": 1, "maxReplicas": 1, "template": RAY_POD}
RAY_JOB = {
    "entrypoint": "python train.py",
    "rayClusterSpec": {"headGroupSpec": {"template": RAY_POD}, "workerGroupSpecs": [WORKERS]},
}
# For each side: the job's API version, kind and spec, and the API path of its child objects.
SIDES = {
    "ours": ("rljob.dev/v1alpha1", "RLJob", jobs.SMALLEST | {"pod": UNSCHEDULABLE}, "/api/v1/namespaces/{}/pods"),
    "peer": ("ray.io/v1", "RayJob", RAY_JOB, "/apis/ray.io/v1/namespaces/{}/rayclusters"),
}
QUIET_SECONDS = 65  # Long enough for the operator to recheck all jobs twice and audit its watches once.


def seconds_for(side, count, namespace):
    """Creates `count` jobs, and returns the seconds until all have a status and a child. Runs inside the cluster."""
    import ssl

    import httpx
    from kubernetes import client, config

    settings = client.Configuration()
    config.load_kube_config(client_configuration=settings)
    ssl_context = ssl.create_default_context(cafile=settings.ssl_ca_cert)
    token = next(iter(settings.api_key.values()))
    api = httpx.Client(
        base_url=settings.host, verify=ssl_context, headers={"Authorization": token}, timeout=None, trust_env=False
    )
    version, kind, spec, children = SIDES[side]
    path = f"/apis/{version}/namespaces/{namespace}/{kind.lower()}s"

    def await_all(path, is_ready):
        seen = set()
        while len(seen) < count:  # The API server ends a watch that falls behind.
            with api.stream("GET", path, params={"watch": "1"}) as response:
                for line in response.iter_lines():
                    body = json.loads(line)["object"]
                    if is_ready(body):
                        seen.add(body["metadata"]["name"])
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
    """The operator replica that holds the Lease."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._name = cluster.leader()
        uid = cluster.run("kubectl", "get", "pod", self._name, "-n", RELEASE, "-o", "jsonpath={.metadata.uid}").stdout
        (self._process,) = cluster.processes_of(uid)

    def peak_mib(self):
        return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{self._process.pid}/status").read_text())[1]) / 1024

    def writes(self):
        """Returns the number of writes to the API server so far, except those to the Lease."""
        path = f"/api/v1/namespaces/{RELEASE}/pods/{self._name}:8080/proxy/metrics"
        text = self._cluster.run("kubectl", "get", "--raw", path).stdout
        counts = re.findall(r'^rljob_operator_api_requests_total{kind="(\w+)",method="(\w+)"} (.+)', text, re.MULTILINE)
        assert counts, text
        return sum(float(count) for kind, method, count in counts if kind != "Lease" and method != "GET")


def all_have_events(cluster, count):
    """Returns whether every job has an Event that says why it waits. The Event is a reconcile's last write."""
    columns = "-o=custom-columns=:.involvedObject.name,:.reason"
    lines = cluster.run("kubectl", "get", "events", "-n", "many", "--field-selector=involvedObject.kind=RLJob", columns)
    return len(set(re.findall(r"(job-\d+) +(?:Unschedulable|WaitingForVolume)", lines.stdout))) == count


def measure(side, count):
    """Measures one side on a new cluster. For RLJob, also measures the operator's memory and writes."""
    cluster = OneNodeCluster()
    try:
        cluster.start()
        cluster.run("kubectl", "create", "namespace", "many")
        time.sleep(5)
        leader = Leader(cluster)
        results = {"idle": leader.peak_mib()}
        results["seconds"] = float(cluster.run(sys.executable, "-m", __name__, side, count, "many").stdout)
        if side == "ours":
            until(lambda: all_have_events(cluster, count), "every job to say why it waits", pause=5)
            time.sleep(5)
            before = leader.writes()
            time.sleep(QUIET_SECONDS)
            results |= {"writes": before, "later": leader.writes() - before, "mib": leader.peak_mib()}
        print(side, count, {name: round(value, 1) for name, value in results.items()}, flush=True)
        return results
    finally:
        cluster.stop()


def run(count="1000"):
    ours = measure("ours", int(count))
    peer = measure("peer", int(count))
    tenth = measure("ours", int(count) // 10)
    growth = [result["mib"] - result["idle"] for result in (tenth, ours)]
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
        {"name": "scale: a job's memory among a tenth, over that", "ratio": 10 * growth[0] / growth[1], "target": 0.8},
    ]


if __name__ == "__main__":
    print(seconds_for(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
