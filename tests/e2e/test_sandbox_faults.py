"""One job whose sandboxes are probed, deleted and killed while it trains."""

import time

import pytest

from tests.support import agents, images
from tests.support.cluster import NODE_ADDRESS
from tests.support.yards import BARE, NAME

SEALED = f"! nc -w 1 10.96.0.1 443 </dev/null && ! nc -w 1 {NODE_ADDRESS} 10250 </dev/null"
NOTHING_OF_OURS = '[ "$(id -u)" = 1000 ] && [ ! -e /var/run/secrets -a ! -e /model ] && ! env | grep -E "RAY|RLJOB" && ! touch /rljob/helper/x'
# Each episode's tests wait here for what is to be done to their sandbox.
GATED = "touch /logs/waits; until [ -e /logs/go ]; do sleep 0.2; done\n" + agents.verdict("true")
VERSIONED = """
import library
class Env:
    def reset(self, *, seed, options):
        return library.VERSION, {}
    def step(self, action):
        return "", len(action), True, False, {}
"""


@pytest.mark.long
def test_a_lost_sandbox_is_a_fault_a_dead_one_is_scored_and_none_reaches_anything(yard, record_property):
    agents.task(yard.folder / "tasks/a", "100 aaaa", GATED)
    agents.write(yard.folder, {"code/mine.py": VERSIONED})
    agent = agents.environment(
        tasks={"image": BARE},
        setup=[{"command": SEALED}, {"command": NOTHING_OF_OURS}],
        maxTurns=1,
        systemPrompt=agents.SYSTEM,
        sandbox={"resources": {"limits": {"memory": "48Mi"}}},
    )
    versions = {
        name: yard.image(f"localhost/{name}:1", images.python, {"library.py": f"VERSION = '{name}'"})
        for name in ("old", "new")
    }
    texts = [
        {"name": name, "text": {"class": "mine:Env", "sandbox": {"image": image}}} for name, image in versions.items()
    ]
    yard.submit([agent, *texts], steps=2, code={"path": "code"}, sandboxes={"max": 8})

    done, times = set(), {}
    plans = iter([delete, exhaust_memory, probe])

    def attend():
        for pod in yard.sandboxes():
            name, in_training = pod["metadata"]["name"], "driver" in pod["metadata"]["ownerReferences"][0]["name"]
            if (
                name not in done
                and pod["spec"]["containers"][0]["image"] == BARE
                and not yard.inside(name, "[ -e /logs/waits ]").returncode
            ):
                done.add(name)
                action = next(plans, let_go) if in_training else let_go
                action(yard, name)
                times[action] = time.monotonic()

    status = yard.ended(meanwhile=attend)
    assert (status["phase"], status["restarts"]) == ("Succeeded", 0), status
    metrics, episodes = yard.stored()
    own = [each for each in episodes if each["environment"] == "shell"]
    assert sorted(str(each["reward"]) for each in own) == ["0.0", "1.0", "1.0", "1.0", "None"]
    by_reward = {each["reward"]: each for each in own}
    assert (by_reward[None]["stopReason"], by_reward[None]["error"]) == ("sandboxLost", "the sandbox was deleted")
    assert by_reward[0]["stopReason"] == "sandboxDied" and "ran out of memory" in by_reward[0]["outputs"]["verifier"]
    assert [(line["scored"], line["faulted"]) for line in metrics] == [(6, 1), (6, 0)] and metrics[0][
        "gradientNorm"
    ] > 0
    shown = {(each["environment"], each["messages"][0]["content"]) for each in episodes if each not in own}
    assert shown == {("old", "old"), ("new", "new")}
    record_property(
        "recoveries",
        [(f"{each.__name__} sandbox", round(times[probe] - times[each])) for each in (delete, exhaust_memory)],
    )


def let_go(yard, pod):
    yard.inside(pod, "touch /logs/go")


def delete(yard, pod):
    yard.namespace.kubectl("delete", "pod", pod, "--wait=false")


def exhaust_memory(yard, pod):
    """Files in memory count against the container, and the largest process there is the helper."""
    yard.inside(pod, "dd if=/dev/zero of=/dev/shm/ballast bs=64k")


def probe(yard, pod):
    def running(role):
        pods = yard.namespace.items("pods", NAME, role)
        return next(each for each in pods if each["status"]["phase"] == "Running" and each["metadata"]["name"] != pod)

    warm = [
        each for each in yard.sandboxes() if each["status"]["phase"] == "Running" and each["metadata"]["name"] != pod
    ]
    places = [(running("head"), 6379), (running("rollout"), 52365), (running("driver"), 8700), (warm[-1], 8722)]
    targets = [*((each["status"]["podIP"], port) for each, port in places), ("10.96.0.1", 443), (NODE_ADDRESS, 6443)]
    for host, port in targets:
        assert yard.inside(pod, f"nc -w 1 {host} {port} </dev/null >/dev/null").returncode, (host, port)
        assert not yard.inside(
            running("rollout")["metadata"]["name"], f"busybox nc -w 1 {host} {port} </dev/null >/dev/null"
        ).returncode, (host, port)
    let_go(yard, pod)
