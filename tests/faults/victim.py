"""The job into which the fault suite injects faults."""

import json
import os
import sys
import time

from tests.support import jobs, tiny, wheels
from tests.support.cluster import RELEASE, claim_mounts
from tests.support.runs import until

NAME = "victim"
STEPS_PER_FAULT = 14
GROUPS = 4
HELD_OUT = 16
# A reward that is slow while /gate/closed exists, so that the job does not finish before all faults are injected.
SLOW_REWARD = """
import os, time, pace

def score():
    time.sleep(pace.PAUSE * os.path.exists("/gate/closed"))
    return 1
"""
# Text in the name or command line of each role's main process.
PROCESS_TITLES = {
    "driver": "rljob.driver",
    "head": "gcs_server --",
    "trainer": "ray::TrainerActor",
    "inference": "ray::EngineActor",
    "rollout": "ray::RolloutActor",
    "operator": "rljob_operator",
}
# Likewise, a Gymnasium environment that is slow while /gate/closed exists.
SLOW_POLE = """
import os, time, pace
from gymnasium.envs.classic_control import CartPoleEnv

class Pole(CartPoleEnv):
    def step(self, action):
        if os.path.exists("/gate/closed"):
            time.sleep(pace.PAUSE / 1000)
        return super().step(action)
"""
GYM_PROCESS_TITLES = {"trainer": "ray::LearnerActor", "rollout": "ray::RunnerActor"}


class Victim:
    """A job on the one-node cluster that runs slowly until `finish` is called."""

    def __init__(self, namespace, spec, scratch, rng, s3=None):
        """Submits the job, with a wheel as a requirement and with files that are too large for a ConfigMap."""
        self.namespace = namespace
        self.cluster = namespace.cluster
        self.spec = spec
        self.rng = rng
        self.s3 = s3
        code = scratch / "code"
        code.mkdir()
        (code / "ballast.txt").write_text(os.urandom(1_100_000).hex())
        (code / "slow.py").write_text(SLOW_REWARD)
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
        self._process_titles = PROCESS_TITLES if "model" in spec else PROCESS_TITLES | GYM_PROCESS_TITLES
        spec["code"] = {"path": "code", "requirements": [f"./{wheel.name}"]}
        spec["rollout"] = spec.get("rollout", {}) | {"pod": claim_mounts({"gate": "/gate"})}
        if s3:
            spec["pod"]["env"] = [{"name": name, "value": value} for name, value in s3.variables.items()]
        self.file = jobs.write(scratch, spec, NAME)
        assert "Uploading" in namespace.submit(self.file).stdout

    def status(self):
        """Returns the job's status, which is empty while the API server is down. Fails if the job has failed."""
        result = self.namespace.kubectl("get", "rljob", NAME, "-o", "json", "--request-timeout=5s", check=False)
        status = {} if result.returncode else json.loads(result.stdout).get("status", {})
        assert status.get("phase") != "Failed", status
        return status

    def wait(self, condition, what, seconds=900):
        """Waits for a status that satisfies `condition`, and returns it. Fails if the job ends first."""

        def reached():
            status = self.status()
            if "phase" in status and condition(status):
                return status
            assert status.get("phase") != "Succeeded", f"the job ended before {what}"
            return None

        return until(reached, what, seconds, pause=1)

    def wait_until_healthy(self):
        """Waits until the job has all its actors and has saved another checkpoint."""
        saved = saved_step(self.wait(is_healthy, "the job to be healthy"))
        return self.wait(lambda status: is_healthy(status) and saved_step(status) > saved, "a checkpoint")

    def finish(self):
        """Lets the job run at full speed, and returns its status once it has succeeded."""
        (self._gate / "closed").unlink()
        return self.wait(lambda status: status["phase"] == "Succeeded", "the job to succeed")

    def pod(self, role):
        """Returns the metadata of a random running pod with that role. For the operator, that is the leader."""
        if role == "operator":
            pods = json.loads(self.cluster.run("kubectl", "get", "pods", "-n", RELEASE, "-o", "json").stdout)["items"]
            pods = [pod for pod in pods if pod["metadata"]["name"] == self.cluster.leader()]
        else:
            attempt = str(self.status()["attempt"]["number"])
            pods = self.namespace.items("pods", NAME, role)
            pods = [pod for pod in pods if pod["metadata"]["labels"]["rljob.dev/attempt"] == attempt]
        running = [pod for pod in pods if pod["status"]["phase"] == "Running"]
        return self.rng.choice([pod["metadata"] for pod in running if "deletionTimestamp" not in pod["metadata"]])

    def processes(self, pod=None):
        """Returns the processes of a pod's containers, or of the whole cluster if no pod is given."""
        return self.cluster.processes_of(pod["uid"]) if pod else self.cluster.processes()

    def process(self, role, title=None):
        """Returns the role's main process, or its process whose name or command line contains `title`."""
        wanted_title = title or self._process_titles[role]
        titles = {process: " ".join([process.name(), *process.cmdline()]) for process in self.processes(self.pod(role))}
        matches = [process for process, full_title in titles.items() if wanted_title in full_title]
        assert matches, titles
        return matches[0]

    @property
    def location(self):
        """The path or URI of the run folder, as a command inside the cluster sees it."""
        uri = self.status()["checkpoint"]["latest"]["uri"].partition("/checkpoints/")[0]
        return uri if self.s3 else f"{self.cluster.folder}/{self.namespace.name}-sized/{uri.rpartition('/')[2]}"

    def stored(self, function_name="contents", location=None):
        """Calls a function of tests.support.stored on the run folder, and returns its result."""
        arguments = "-m", "tests.support.stored", function_name, location or self.location
        return json.loads(
            self.s3.python(*arguments) if self.s3 else self.cluster.run(sys.executable, *arguments).stdout
        )

    def pause(self):
        """Sleeps for a random time, so that the next fault can hit any part of a step."""
        time.sleep(self.rng.uniform(0, 1.5))


def saved_step(status):
    return status.get("checkpoint", {}).get("latest", {}).get("step", 0)


def is_healthy(status):
    """Returns whether the job is running and reports no problem."""
    return status["phase"] == "Running" and "reason" not in status
