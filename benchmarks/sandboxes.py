"""Compares sandboxes on the test cluster with the same pods started without the operator, and with kubectl exec.

An episode runs one command and its tests in busybox, with an engine that replies immediately.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support import agents, tiny
from tests.support.cluster import RELEASE, OneNodeCluster
from tests.support.runs import until
from tests.support.sandbox_harness import BARE_IMAGE, SandboxHarness

CONCURRENCY = 16
PLAIN_PODS = 160
# Small enough for all concurrent sandboxes to fit on two cores beside an operator with the chart's default request.
SMALL = {"resources": {"requests": {"cpu": "50m"}}}


def plain_rate(pod, count):
    """Returns how many copies of the pod start per second. This must run inside the cluster.

    Each pod is deleted as soon as it runs, and another is created in its place.
    """
    from kubernetes import client, config, watch

    config.load_kube_config()
    api = client.CoreV1Api()
    namespace = pod["metadata"]["namespace"]
    end_times = []
    seen = set()

    def create(number):
        metadata = {"name": f"plain-{number}", "labels": {"rljob.dev/role": "sandbox"}}
        api.create_namespaced_pod(namespace, pod | {"metadata": metadata}, _preload_content=False)

    for number in range(CONCURRENCY):
        create(number)
    for event in watch.Watch().stream(api.list_namespaced_pod, namespace, deserialize=False):
        name = event["object"]["metadata"]["name"]
        if event["object"]["status"]["phase"] == "Running" and name not in seen:
            seen.add(name)
            end_times.append(time.monotonic())
            api.delete_namespaced_pod(name, namespace, grace_period_seconds=0, _preload_content=False)
            if len(end_times) == count:
                return agents.sustained_rate(end_times, CONCURRENCY)
            if len(end_times) + CONCURRENCY <= count:
                create(len(end_times) + CONCURRENCY - 1)
    raise AssertionError("the watch ended")


def exec_seconds(harness, pod):
    """Returns the median seconds of a kubectl exec, minus the time that it takes to enter the test cluster."""
    harness.namespace.apply(pod | {"metadata": {"name": "one"}})
    harness.namespace.kubectl("wait", "--for=condition=Ready", "pod/one", "--timeout=2m")
    times = []
    for _ in range(30):
        started = time.monotonic()
        harness.namespace.kubectl("exec", "one", "-c", "main", "--", "/bin/true")
        times.append(time.monotonic() - started)
    started = time.monotonic()
    harness.cluster.run("true")
    return statistics.median(times) - (time.monotonic() - started)


def measure(harness, episodes):
    def helpers():
        return [
            process
            for process in psutil.process_iter(["cmdline"])
            if "rljob_sandbox" in (process.info["cmdline"] or ())
        ]

    def copy_a_pod():
        if not pods:
            pods.extend(harness.sandboxes()[:1])
        time.sleep(15)  # Poll rarely, because each poll of the job takes CPU time from the sandboxes.

    agents.task(harness.folder / "tasks/a")
    environment = agents.environment(tasks={"image": BARE_IMAGE}, maxTurns=1, sandbox=SMALL)
    pods = []
    ours = harness.run_in_pod([environment], "speed", episodes, on_poll=copy_a_pod, sandboxes={"max": CONCURRENCY})
    until(lambda: not helpers(), "the helpers' processes to go", 60)
    pod = {key: pods[0][key] for key in ("apiVersion", "kind", "metadata", "spec")}
    pod["spec"].pop("nodeName", None)
    rate = float(harness.cluster.run(sys.executable, "-m", __name__, text=json.dumps(pod)).stdout)
    exec_time = exec_seconds(harness, pod)
    print(f"{episodes} episodes at {ours['rate']:.2f} a second, and nothing is left. Plain pods: {rate:.2f} a second.")
    print(harness.cluster.run("kubectl", "get", "pods", "-n", RELEASE).stdout)
    print(f"Wait for a sandbox at two thirds of that rate, p90: {1000 * ours['wait']:.1f} ms.")
    print(f"A command: {1000 * ours['trip']:.1f} ms. With kubectl exec: {1000 * exec_time:.0f} ms.")
    return [
        {"name": "sandboxes: episodes a second, over plain pods", "ratio": ours["rate"] / rate, "target": 0.9},
        {"name": "sandboxes: 20 ms, over the wait for one", "ratio": 0.02 / ours["wait"], "target": 1},
        {"name": "sandboxes: kubectl exec, over a command", "ratio": exec_time / ours["trip"], "target": 10},
    ]


def run(episodes="1000"):
    cluster = OneNodeCluster()
    try:
        cluster.start()
        del cluster.values["operator"]["resources"]
        cluster.upgrade()
        with tempfile.TemporaryDirectory() as folder:
            harness = SandboxHarness(cluster.namespace(), Path(folder), tiny.make_long_context(Path(folder, "model")))
            return measure(harness, int(episodes))
    finally:
        cluster.stop()


if __name__ == "__main__":
    print(plain_rate(json.load(sys.stdin), PLAIN_PODS))
