"""Builds inputs for `decide`, the operator's pure reconcile function."""

from dataclasses import replace
from datetime import UTC, datetime

from rljob_api.outcome import Outcome
from rljob_api.status import AttemptStatus, Phase, RLJobStatus
from rljob_operator.reconcile.decide import decide
from rljob_operator.reconcile.observed import ContainerExit, ObservedCluster, ObservedPod, ObservedState
from tests.support import jobs

NOW = datetime(2026, 1, 1, tzinfo=UTC)
RESOLVED = jobs.RESOLVED
CLUSTER = ObservedCluster("ray", "cluster", 1, created=NOW)
# The status of a job whose preflight has passed.
PASSED = RLJobStatus(resolved=RESOLVED, attempt=AttemptStatus())
RUNNING = PASSED.updated(
    phase=Phase.RUNNING,
    step=3,
    last_step_time=NOW,
    attempt=AttemptStatus(pod_uid="driver-1", cluster_uid="cluster", head_uid="head-1"),
)


def pod(role, attempt=1, **changes):
    """Returns an observed pod that is running, unless `changes` say otherwise."""
    owner = "job" if role in ("preflight", "driver", "edit") else "cluster"
    return replace(
        ObservedPod(role, f"{role}-{attempt}", role, attempt, owner, address="pod-address", running_since=NOW),
        **changes,
    )


def exited_with(result, reason="Because", **fields):
    """Returns the `ObservedPod` fields of a pod that has exited with this outcome."""
    outcome = Outcome(result=result, reason=reason, **fields)
    return {"exit": ContainerExit(outcome.exit_code, "", outcome.encode().decode()), "running_since": None}


def attempt_pods(**changes):
    """Returns the running pods of a first attempt. A keyword changes that role's pod, or omits it if it is None."""
    roles = ("head", "trainer", "inference", "rollout", "driver")
    return tuple(pod(role, **changes.get(role, {})) for role in roles if changes.get(role, {}) is not None)


def reconcile(status, pods=(), clusters=(), now=NOW, spec=None, **observed):
    """Returns the operator's decision for this status and these observations."""
    return decide(spec or jobs.spec(), status, ObservedState(tuple(pods), tuple(clusters), **observed), now)
