"""Finds the runs that are stored in a namespace, including those whose job was deleted.

Each run's record is an annotation on a PersistentVolumeClaim or a ConfigMap, which is called the run's holder.
"""

import contextlib

from rljob_api import stored_runs
from rljob_api.base import Json
from rljob_api.stored_runs import StoredRun
from rljob_cli import terminal
from rljob_cli.cluster import Forbidden, KubeClient
from rljob_operator.names import SWEEP_LABEL


def list_runs(cluster: KubeClient, selector: str = "") -> list[tuple[StoredRun, Json]]:
    """Returns the runs that match a label selector, newest first, each with its holder."""
    full_selector = f"{stored_runs.RUN_LABEL},{selector}" if selector else stored_runs.RUN_LABEL
    holders = [
        holder | {"kind": kind}
        for kind in stored_runs.HOLDER_KINDS
        for holder in cluster.items(cluster.path(f"{kind.lower()}s"), full_selector)
    ]
    return stored_runs.newest_first(holders)


def find_by_name(cluster: KubeClient, name: str) -> list[tuple[StoredRun, Json]]:
    """Returns the runs that have `name` as their job's name, or as the id that `rljob runs` shows."""
    return [(run, holder) for run, holder in list_runs(cluster) if name in (run.name, run.id)]


def find_by_sweep(cluster: KubeClient, sweep: str) -> list[tuple[StoredRun, Json]]:
    """Returns the runs of a sweep's trials."""
    return list_runs(cluster, f"{SWEEP_LABEL}={sweep[:63].rstrip('-.')}")


def notify_of_earlier_run(cluster: KubeClient, name: str) -> None:
    """Tells the user if a job that was just created has the name of a stored run, which it will not continue."""
    with contextlib.suppress(Forbidden):
        job = cluster.job(name)
        if not job or "from" in job["spec"] or "folder" in job["spec"].get("storage", {}):
            return
        if earlier_runs := find_by_name(cluster, name):
            newest_run, _ = earlier_runs[0]
            terminal.notice(newest_run.resume_hint())
