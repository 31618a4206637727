"""Sandboxes on the test cluster, beside the same pods started without the operator, and beside kubectl exec.

An episode is one command and its tests, in busybox, with an engine that answers at once.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support import agents, tiny
from tests.support.cluster import RELEASE, OwnCluster
from tests.support.runs import until
from tests.support.yards import BARE, Yard

WINDOW, PLAIN_PODS = 16, 160
# So that a window of them fits on two cores beside the operator, which has the chart's own request here.
SMALL = {"resources": {"requests": {"cpu": "50m"}}}


def plain_rate(pod, count):
    """It runs inside the cluster. Each pod is deleted as soon as it runs, and another takes its place."""
    from kubernetes import client, config, watch

    config.load_kube_config()
    api, namespace, ends, seen = client.CoreV1Api(), pod["metadata"]["namespace"], [], set()

    def create(number):
        metadata = {"name": f"plain-{number}", "labels": {"rljob.dev/role": "sandbox"}}
        api.create_namespaced_pod(namespace, pod | {"metadata": metadata}, _preload_content=False)

    for number in range(WINDOW):
        create(number)
    for event in watch.Watch().stream(api.list_namespaced_pod, namespace, deserialize=False):
        name = event["object"]["metadata"]["name"]
        if event["object"]["status"]["phase"] == "Running" and name not in seen:
            seen.add(name)
            ends.append(time.monotonic())
            api.delete_namespaced_pod(name, namespace, grace_period_seconds=0, _preload_content=False)
            if len(ends) == count:
                return agents.sustained(ends, WINDOW)
            if len(ends) + WINDOW <= count:
                create(len(ends) + WINDOW - 1)
    raise AssertionError("the watch ended")


def exec_seconds(yard, pod):
    yard.namespace.apply(pod | {"metadata": {"name": "one"}})
    yard.namespace.kubectl("wait", "--for=condition=Ready", "pod/one", "--timeout=2m")
    times = []
    for _ in range(30):
        started = time.monotonic()
        yard.namespace.kubectl("exec", "one", "-c", "main", "--", "/bin/true")
        times.append(time.monotonic() - started)
    started = time.monotonic()
    yard.cluster.run("true")
    return statistics.median(times) - (time.monotonic() - started)


def measure(yard, episodes):
    def helpers():
        return [each for each in psutil.process_iter(["cmdline"]) if "rljob_sandbox" in (each.info["cmdline"] or ())]

    def copy_a_pod():
        pods.extend([] if pods else yard.sandboxes()[:1])
        time.sleep(15)  # Each look at the job takes its CPU from the sandboxes.

    agents.task(yard.folder / "tasks/a")
    environment, pods = agents.environment(tasks={"image": BARE}, maxTurns=1, sandbox=SMALL), []
    ours = yard.in_pod([environment], "speed", episodes, meanwhile=copy_a_pod, sandboxes={"max": WINDOW})
    until(lambda: not helpers(), "the helpers' processes to go", 60)
    pod = {key: pods[0][key] for key in ("apiVersion", "kind", "metadata", "spec")}
    pod["spec"].pop("nodeName", None)
    rate = float(yard.cluster.run(sys.executable, "-m", __name__, text=json.dumps(pod)).stdout)
    trip = exec_seconds(yard, pod)
    print(f"{episodes} episodes at {ours['rate']:.2f} a second, and nothing is left. Plain pods: {rate:.2f} a second.")
    print(yard.cluster.run("kubectl", "get", "pods", "-n", RELEASE).stdout)
    print(f"Wait for a sandbox at two thirds of that rate, p90: {1000 * ours['wait']:.1f} ms.")
    print(f"A command: {1000 * ours['trip']:.1f} ms. With kubectl exec: {1000 * trip:.0f} ms.")
    return [
        {"name": "sandboxes: episodes a second, over plain pods", "ratio": ours["rate"] / rate, "target": 0.9},
        {"name": "sandboxes: 20 ms, over the wait for one", "ratio": 0.02 / ours["wait"], "target": 1},
        {"name": "sandboxes: kubectl exec, over a command", "ratio": trip / ours["trip"], "target": 10},
    ]


def run(episodes="1000"):
    cluster = OwnCluster()
    try:
        cluster.start()
        del cluster.values["operator"]["resources"]
        cluster.upgrade()
        with tempfile.TemporaryDirectory() as folder:
            yard = Yard(cluster.namespace(), Path(folder), tiny.make_roomy(Path(folder, "model")))
            return measure(yard, int(episodes))
    finally:
        cluster.stop()


if __name__ == "__main__":
    print(plain_rate(json.load(sys.stdin), PLAIN_PODS))
