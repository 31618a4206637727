"""A job on the test cluster for faults to be done to."""

import json
import os
import sys
import time

from tests.support import jobs, tiny, wheels
from tests.support.cluster import RELEASE, mounted
from tests.support.runs import until

NAME, STEPS_A_FAULT, GROUPS, HELD_OUT = "victim", 14, 4, 16
# The job is slow while the file is there, so that it outlasts its faults.
SLOW = """
import os, time, pace

def score():
    time.sleep(pace.PAUSE * os.path.exists("/gate/closed"))
    return 1
"""
PROGRAMS = {
    "driver": "rljob.driver",
    "head": "gcs_server --",
    "trainer": "ray::TrainerActor",
    "inference": "ray::EngineActor",
    "rollout": "ray::RolloutActor",
    "operator": "rljob_operator",
}
SLOW_POLE = """
import os, time, pace
from gymnasium.envs.classic_control import CartPoleEnv

class Pole(CartPoleEnv):
    def step(self, action):
        if os.path.exists("/gate/closed"):
            time.sleep(pace.PAUSE / 1000)
        return super().step(action)
"""
OF_GYMNASIUM = {"trainer": "ray::LearnerActor", "rollout": "ray::RunnerActor"}


class Victim:
    def __init__(self, namespace, spec, scratch, chance, s3=None):
        """It is submitted with a wheel, and with files too large for a ConfigMap."""
        self.namespace, self.cluster, self.spec, self.chance, self.s3 = namespace, namespace.cluster, spec, chance, s3
        (code := scratch / "code").mkdir()
        (code / "ballast.txt").write_text(os.urandom(1_100_000).hex())
        (code / "slow.py").write_text(SLOW)
        (code / "pole.py").write_text(SLOW_POLE)
        (scratch / "tasks.jsonl").write_text(tiny.tasks_text())
        wheel = wheels.write(scratch, "pace", "1.0", f"PAUSE = {1 + spec['algorithm'].get('maxStaleness', 0)}")
        self._gate = self.cluster.folder / f"{namespace.name}-gate"
        self._gate.mkdir(0o755)
        (self._gate / "closed").touch()
        self.cluster.share(namespace.name, "gate", self._gate)

        dataset = {"path": "tasks.jsonl", "rewards": [{"name": "math"}, {"function": "slow:score", "weight": 0}]}
        pole = {"name": "pole", "gymnasium": {"class": "pole:Pole", "maxTurns": 200, "concurrency": 1}}
        spec["environments"] = [{"name": "letters", "dataset": dataset} if "model" in spec else pole]
        self._programs = PROGRAMS if "model" in spec else PROGRAMS | OF_GYMNASIUM
        spec["code"] = {"path": "code", "requirements": [f"./{wheel.name}"]}
        spec["rollout"] = spec.get("rollout", {}) | {"pod": mounted({"gate": "/gate"})}
        if s3:
            spec["pod"]["env"] = [{"name": name, "value": value} for name, value in s3.variables.items()]
        self.file = jobs.write(scratch, spec, NAME)
        assert "Uploading" in namespace.submit(self.file).stdout

    def status(self):
        """Empty while the API server is down."""
        answer = self.namespace.kubectl("get", "rljob", NAME, "-o", "json", "--request-timeout=5s", check=False)
        status = {} if answer.returncode else json.loads(answer.stdout).get("status", {})
        assert status.get("phase") != "Failed", status
        return status

    def wait(self, condition, what, seconds=900):
        def reached():
            status = self.status()
            if "phase" in status and condition(status):
                return status
            assert status.get("phase") != "Succeeded", f"the job ended before {what}"
            return None

        return until(reached, what, seconds, pause=1)

    def wait_until_sound(self):
        """Until it has all its actors, and has saved again."""
        saved = saved_step(self.wait(is_sound, "the job to be sound"))
        return self.wait(lambda status: is_sound(status) and saved_step(status) > saved, "a checkpoint")

    def finish(self):
        (self._gate / "closed").unlink()
        return self.wait(lambda status: status["phase"] == "Succeeded", "the job to succeed")

    def pod(self, role):
        """One of those that run."""
        if role == "operator":
            pods = json.loads(self.cluster.run("kubectl", "get", "pods", "-n", RELEASE, "-o", "json").stdout)["items"]
            pods = [pod for pod in pods if pod["metadata"]["name"] == self.cluster.leader()]
        else:
            attempt = str(self.status()["attempt"]["number"])
            pods = self.namespace.items("pods", NAME, role)
            pods = [pod for pod in pods if pod["metadata"]["labels"]["rljob.dev/attempt"] == attempt]
        running = [pod for pod in pods if pod["status"]["phase"] == "Running"]
        return self.chance.choice([pod["metadata"] for pod in running if "deletionTimestamp" not in pod["metadata"]])

    def processes(self, pod=None):
        """Of a pod's containers, or of the whole test cluster."""
        return self.cluster.processes_of(pod["uid"]) if pod else self.cluster.processes()

    def process(self, role, program=None):
        wanted = program or self._programs[role]
        titles = {each: " ".join([each.name(), *each.cmdline()]) for each in self.processes(self.pod(role))}
        found = [each for each, title in titles.items() if wanted in title]
        assert found, titles
        return found[0]

    @property
    def location(self):
        """Of the run's folder, for a command in the test cluster."""
        uri = self.status()["checkpoint"]["latest"]["uri"].partition("/checkpoints/")[0]
        return uri if self.s3 else f"{self.cluster.folder}/{self.namespace.name}-sized/{uri.rpartition('/')[2]}"

    def stored(self, what="contents", location=None):
        arguments = "-m", "tests.support.stored", what, location or self.location
        return json.loads(
            self.s3.python(*arguments) if self.s3 else self.cluster.run(sys.executable, *arguments).stdout
        )

    def pause(self):
        """So that a fault meets any part of a step."""
        time.sleep(self.chance.uniform(0, 1.5))


def saved_step(status):
    return status.get("checkpoint", {}).get("latest", {}).get("step", 0)


def is_sound(status):
    return status["phase"] == "Running" and "reason" not in status
