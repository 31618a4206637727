"""`rljob delete`: deletes a job or a sweep, and with --with-data also its stored runs.

A run's holder is the PersistentVolumeClaim or ConfigMap that carries its record.
"""

import time

from rljob_api import PLURAL, SWEEP_PLURAL
from rljob_api.base import Json
from rljob_api.errors import Failure, Refusal
from rljob_api.launch import JOB_UID_LABEL, ROLE_LABEL
from rljob_api.reasons import Reason
from rljob_api.stored_runs import StoredRun
from rljob_cli import terminal
from rljob_cli.cluster import KubeClient
from rljob_cli.jobs import lookup, reader_pod, stored_runs

POD_EXIT_TIMEOUT_SECONDS = 900


def delete(cluster: KubeClient, argument: str, with_data: bool) -> None:
    """Deletes what `argument` refers to: a job's name, a stored run's name or id, or rlsweep/NAME."""
    kind, _, name = argument.partition("/")
    if kind in ("rlsweep", SWEEP_PLURAL):
        runs = _delete_sweep(cluster, name)
    elif job_name := lookup.parse_job_name(argument, cluster_selected=True):
        runs = _delete_job(cluster, job_name, with_data)
    else:
        raise Refusal(
            Reason.INVALID_OPTION, f"{argument} is not a job's name. Remove a run folder like any other folder."
        )
    for run, holder in runs:
        if with_data:
            _remove_run(cluster, run, holder)
        elif not _is_deleted_with_job(run, holder):
            terminal.echo(f"Its run is kept in {run.launch.uri}. To remove that: rljob delete {run.id} --with-data")


def _is_deleted_with_job(run: StoredRun, holder: Json) -> bool:
    return any(owner["uid"] == run.uid for owner in holder["metadata"].get("ownerReferences", []))


def _delete_job(cluster: KubeClient, name: str, with_data: bool) -> list[tuple[StoredRun, Json]]:
    """Deletes the job if it still exists, and returns its runs with their holders. Does not remove the runs."""
    runs = stored_runs.find_by_name(cluster, name)
    if job := cluster.job(name):
        job_runs = [(run, holder) for run, holder in runs if run.uid == job["metadata"]["uid"]]
        if with_data:
            _require_unshared(cluster, job_runs)
        cluster.delete(cluster.path(PLURAL, name), job["metadata"]["uid"])
        terminal.echo(f"rljob/{name} deleted")
        return job_runs
    if not runs:
        raise Refusal(Reason.JOB_NOT_FOUND, f"The namespace {cluster.namespace} has no job or stored run {name}.")
    if len(runs) > 1:
        ids = ", ".join(run.id for run, _ in runs)
        raise Refusal(Reason.INVALID_OPTION, f"{len(runs)} stored runs are called {name}. Name one of them: {ids}")
    run, _ = runs[0]
    owner = cluster.job(run.name)
    if owner and owner["metadata"]["uid"] == run.uid:  # `name` is the id of a run whose job still exists.
        return _delete_job(cluster, run.name, with_data)
    if not with_data:
        raise Refusal(
            Reason.INVALID_OPTION,
            f"The job was already deleted. Add --with-data to remove the run in {run.launch.uri}.",
        )
    _require_unshared(cluster, runs)
    return runs


def _delete_sweep(cluster: KubeClient, name: str) -> list[tuple[StoredRun, Json]]:
    """Deletes the sweep if it still exists, and returns its trials' runs with their holders. Does not remove them."""
    runs = stored_runs.find_by_sweep(cluster, name)
    if sweep := cluster.get(cluster.path(SWEEP_PLURAL, name)):
        cluster.delete(cluster.path(SWEEP_PLURAL, name), sweep["metadata"]["uid"])
        terminal.echo(f"rlsweep/{name} deleted")
        trials = {trial["job"] for trial in sweep.get("status", {}).get("trials", [])}
        return [(run, holder) for run, holder in runs if run.name in trials]
    if not runs:
        raise Refusal(Reason.JOB_NOT_FOUND, f"The namespace {cluster.namespace} has no sweep {name}, nor a run of one.")
    if len({run.name.rpartition("-")[0] for run, _ in runs}) > 1:
        raise Refusal(
            Reason.INVALID_OPTION, f"Several sweeps called {name} have left runs. Name each run; see: rljob runs"
        )
    return runs


def _require_unshared(cluster: KubeClient, runs: list[tuple[StoredRun, Json]]) -> None:
    """Raises `Refusal` if another job's `storage.folder` is a run's folder, because that job may resume the run."""
    for job in cluster.items(cluster.path(PLURAL)):
        folder = job["spec"].get("storage", {}).get("folder")
        for run, _ in runs:
            if folder and run.launch.uri.endswith(f"/{folder}") and job["metadata"]["uid"] != run.uid:
                name = job["metadata"]["name"]
                raise Refusal(Reason.FOLDER_IN_USE, f"The job {name} has the same storage.folder. Delete that first.")


def _remove_run(cluster: KubeClient, run: StoredRun, holder: Json) -> None:
    """Removes a run's data and its holder. A holder that is a claim contains the data itself."""
    _stop_pods(cluster, run)
    if holder["kind"] == "ConfigMap":  # The run is in the user's own claim or bucket, so remove only its folder.
        reader_pod.remove_folder(cluster, run.reader)
    metadata = holder["metadata"]
    cluster.delete(cluster.path(f"{holder['kind'].lower()}s", metadata["name"]), metadata["uid"])
    terminal.echo(f"Removed the run in {run.launch.uri}")


def _stop_pods(cluster: KubeClient, run: StoredRun) -> None:
    """Deletes the run's driver and reader pods and waits for them, because a terminating driver saves once more."""
    selector = f"{JOB_UID_LABEL}={run.uid},{ROLE_LABEL} in (driver,reader)"
    deadline = time.monotonic() + POD_EXIT_TIMEOUT_SECONDS
    while pods := cluster.items(cluster.path("pods"), selector):
        for pod in pods:
            if "deletionTimestamp" not in pod["metadata"]:
                cluster.delete(cluster.path("pods", pod["metadata"]["name"]), pod["metadata"]["uid"])
        if time.monotonic() > deadline:
            name = pods[0]["metadata"]["name"]
            raise Failure(Reason.READ_FAILED, f"The pod {name} has not ended, so the run is left as it is. Try again.")
        time.sleep(0.5)
