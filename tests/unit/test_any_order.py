"""The operator's decision, in any order of events, losses, edits, crashes and stale reads."""

import itertools
from dataclasses import replace
from datetime import timedelta

from hypothesis import given, settings
from hypothesis import strategies as st

from rljob_api.outcome import AttemptResult
from rljob_api.status import CheckpointRef, CheckpointStatus, Progress, RLJobStatus
from rljob_api.sync import DriverReport
from rljob_operator.reconcile.decide import decide
from rljob_operator.reconcile.observed import (
    JOB_OWNED_ROLES,
    ContainerExit,
    DriverContact,
    ObservedCluster,
    ObservedPod,
    ObservedState,
)
from tests.support import jobs
from tests.support.decisions import NOW, RESOLVED, exited_with

RAY_ROLES = ("head", "trainer", "inference", "rollout")


class Simulation:
    """An API server, KubeRay, the kubelet and a driver, as far as a decision can tell."""

    def __init__(self, queue):
        self.queue = queue
        self.settings, self.generation, self.now = {"backoffLimit": 2}, 1, NOW
        self.status, self.version, self.objects, self.gone = RLJobStatus(), 0, {}, {}
        self.views, self.steps, self.asked_to_stop, self.uids = [], {}, set(), itertools.count()

    def reconcile(self, age=0, job_age=0, acts=99):
        """The caches of the job and of its children lag apart, and the operator may die after any number of acts."""
        self.views.append((self.status, self.version, self.generation, dict(self.settings), self.gone | self.objects))
        status, version, generation, changes, _ = self.views[max(-1 - job_age, -len(self.views))]

        def decided(children):
            pods, clusters = (
                tuple(child for child in children.values() if isinstance(child, kind))
                for kind in (ObservedPod, ObservedCluster)
            )
            driver = max((pod for pod in pods if pod.uid in self.steps), key=lambda pod: pod.attempt, default=None)
            contact = driver and DriverContact(driver.uid, DriverReport(running=True, progress=self.progress(driver)))
            seen = ObservedState(pods, clusters, contact, claim="runs", queue=self.queue)
            seen = replace(seen, edited=generation != status.observed_generation)
            return decide(jobs.spec(**changes), status, seen, self.now)

        if (decision := decided(self.views[max(-1 - age, -len(self.views))][-1])).needs_live_read:
            decision = decided(self.gone | self.objects)
        if (new := decision.status.updated(observed_generation=generation)) != status:
            if version != self.version:
                return
            assert not status.finished or new.finished or generation != status.observed_generation, "a job was revived"
            assert not (status.attempt and new.attempt.number < status.attempt.number)
            self.status, self.version = new, version + 1
        for act in itertools.islice(self.acts(decision), acts):
            act()

    def acts(self, decision):
        if decision.ask_to_stop and decision.sync_with:
            yield lambda: self.asked_to_stop.add(decision.sync_with.uid)
        for pod in decision.stop:
            yield lambda pod=pod: self.change(pod, stopping=True, running_since=None, exit=ContainerExit(137, "Error"))
        for child in decision.delete:
            yield lambda child=child: self.remove(child)
        if decision.create:
            yield lambda: self.create(decision.create, decision.status.attempt.number)

    def create(self, role, number, owner="job"):
        if (name := f"{role}-{number}") not in [child.name for child in self.objects.values()]:
            uid = str(next(self.uids))
            pod = ObservedPod(name, uid, role, number, owner, address="here", created=self.now)
            cluster = ObservedCluster(
                name, uid, number, owner, created=self.now, queue=self.queue, suspended=bool(self.queue)
            )
            self.objects[uid] = cluster if role == "cluster" else pod

    def change(self, child, **changes):
        if child.uid in self.objects:
            self.objects[child.uid] = replace(self.objects[child.uid], **changes)

    def remove(self, child, **changes):
        if child.uid in self.objects:
            self.gone[child.uid] = replace(self.objects.pop(child.uid), deleted=True, **changes)
            for dependent in [other for other in self.objects.values() if other.owner == child.uid]:
                self.remove(dependent)

    def progress(self, driver):
        step = self.steps.get(driver.uid, 0)
        return Progress(
            step=step, checkpoint=CheckpointStatus(latest=CheckpointRef(step=step, uri="")) if step else None
        )

    def work(self):
        """Whatever is not the operator takes its next ordinary step."""
        self.now += timedelta(seconds=20)
        for child in list(self.objects.values()):
            if isinstance(child, ObservedCluster) and child.suspended:
                self.change(child, suspended=False, generation=child.generation + 1)
            elif isinstance(child, ObservedCluster):
                for role in RAY_ROLES:
                    self.create(role, child.attempt, child.uid)
            elif child.exit:
                if child.role not in JOB_OWNED_ROLES:
                    self.remove(child)
            elif not child.running_since:
                self.change(child, running_since=self.now)
            elif child.role == "preflight":
                self.change(child, **exited_with(AttemptResult.DONE, resolved=RESOLVED))
            elif child.role == "driver":
                self.steps[child.uid] = step = self.steps.get(child.uid, 0) + 2
                if step == 10 or child.uid in self.asked_to_stop:
                    self.change(
                        child,
                        **exited_with(
                            AttemptResult.DONE if step == 10 else AttemptResult.STOPPED, progress=self.progress(child)
                        ),
                    )

    def lose(self, how, which):
        if not self.objects:
            return
        child = list(self.objects.values())[which % len(self.objects)]
        if isinstance(child, ObservedCluster) or how == "delete":
            self.remove(child)
        elif how == "evict":
            self.remove(child, disruption="Evicted.")
        elif child.running_since:
            self.change(
                child,
                **exited_with(AttemptResult.FAILED)
                if how == "fail" and child.role in JOB_OWNED_ROLES
                else {"exit": ContainerExit(1, "Error"), "running_since": None},
            )

    def preempt(self):
        for cluster in [
            child for child in self.objects.values() if getattr(child, "queue", None) and not child.suspended
        ]:
            self.change(cluster, suspended=True, generation=cluster.generation + 1)
            for pod in [child for child in self.objects.values() if child.owner == cluster.uid]:
                self.remove(pod)

    def attempts(self):
        """A cluster that was kept through a preemption is the newest attempt's, with its pods."""
        now = self.status.attempt
        kept = {now.cluster_uid} if now and now.kept_cluster else set()
        return {now.number if kept & {child.uid, child.owner} else child.attempt for child in self.live()}

    def edit(self, changes):
        self.settings, self.generation, self.version = self.settings | changes, self.generation + 1, self.version + 1

    def restart(self):
        self.gone, self.views = {}, []

    def live(self):
        return [child for child in self.objects.values() if isinstance(child, ObservedCluster) or not child.exit]


EVENTS = st.one_of(
    st.just(("advance",)),
    st.just(("advance",)),
    st.just(("work",)),
    st.just(("restart",)),
    st.just(("preempt",)),
    st.tuples(st.just("reconcile"), st.integers(0, 6), st.integers(0, 3), st.integers(0, 4)),
    st.tuples(st.just("lose"), st.sampled_from(["delete", "evict", "crash", "fail"]), st.integers(0, 9)),
    st.tuples(
        st.just("edit"),
        st.sampled_from(
            [{"suspend": True}, {"suspend": False}, {"backoffLimit": 9}, {"rollout": {"pod": {"image": "other"}}}]
        ),
    ),
)


@settings(max_examples=400)
@given(st.sampled_from([None, "team"]), st.integers(0, 10), st.lists(EVENTS, min_size=10, max_size=40))
def test_no_two_attempts_live_no_job_is_revived_and_no_child_is_left(queue, head_start, events):
    def advance():
        simulation.work()
        simulation.reconcile()
        # A stale or dying operator may leave an old attempt for a moment. One up-to-date reconcile must end it.
        assert len(simulation.attempts()) <= 1, "two attempts live"

    simulation = Simulation(queue)
    for name, *arguments in [("advance",)] * head_start + events:
        (advance if name == "advance" else getattr(simulation, name))(*arguments)
        assert (
            sum(getattr(child, "role", "") == "driver" and bool(child.running_since) for child in simulation.live())
            <= 1
        )

    simulation.edit({"suspend": False})
    for _ in range(100):
        advance()
        if simulation.status.finished and not simulation.live():
            break
    assert (simulation.status.finished, simulation.live()) == (True, [])
    assert simulation.status.phase == "Failed" or simulation.status.step == 10
