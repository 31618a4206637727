"""`rljob delete`: removes a job or a sweep, and its stored runs only if asked."""

import time

from rljob_api import PLURAL, SWEEP_PLURAL
from rljob_api.base import Json
from rljob_api.errors import Failure, Refusal
from rljob_api.kept import KeptRun
from rljob_api.launch import JOB_UID_LABEL, ROLE_LABEL
from rljob_api.reasons import Reason
from rljob_cli import jobs, terminal
from rljob_cli.cluster import KubeClient
from rljob_cli.jobs import kept, reader

PODS_SECONDS = 900


def delete(cluster: KubeClient, text: str, with_data: bool) -> None:
    kind, _, name = text.partition("/")
    if kind in ("rlsweep", SWEEP_PLURAL):
        runs = _delete_sweep(cluster, name)
    elif job_name := jobs.job_name(text, cluster_named=True):
        runs = _delete_job(cluster, job_name, with_data)
    else:
        raise Refusal(
            Reason.INVALID_OPTION, f"{text} is not a job's name. A run's folder is removed as any other folder is."
        )
    for run, holder in runs:
        if with_data:
            _remove(cluster, run, holder)
        elif not any(owner["uid"] == run.uid for owner in holder["metadata"].get("ownerReferences", [])):
            terminal.say(f"Its run is kept in {run.launch.uri}. To remove that: rljob delete {run.id} --with-data")


def _delete_job(cluster: KubeClient, name: str, with_data: bool) -> list[tuple[KeptRun, Json]]:
    runs = kept.named(cluster, name)
    if job := cluster.job(name):
        own = [(run, holder) for run, holder in runs if run.uid == job["metadata"]["uid"]]
        if with_data:
            _require_unshared(cluster, own)
        cluster.delete(cluster.path(PLURAL, name), job["metadata"]["uid"])
        terminal.say(f"rljob/{name} deleted")
        return own
    if not runs:
        raise Refusal(Reason.JOB_NOT_FOUND, f"The namespace {cluster.namespace} has no job or stored run {name}.")
    if len(runs) > 1:
        ids = ", ".join(run.id for run, _ in runs)
        raise Refusal(Reason.INVALID_OPTION, f"{len(runs)} stored runs are called {name}. Name one of them: {ids}")
    run, _ = runs[0]
    if (owner := cluster.job(run.name)) and owner["metadata"]["uid"] == run.uid:
        return _delete_job(cluster, run.name, with_data)
    if not with_data:
        raise Refusal(Reason.INVALID_OPTION, f"Its job is gone. Add --with-data to remove the run in {run.launch.uri}.")
    _require_unshared(cluster, runs)
    return runs


def _delete_sweep(cluster: KubeClient, name: str) -> list[tuple[KeptRun, Json]]:
    runs = kept.trials_of(cluster, name)
    if sweep := cluster.get(cluster.path(SWEEP_PLURAL, name)):
        cluster.delete(cluster.path(SWEEP_PLURAL, name), sweep["metadata"]["uid"])
        terminal.say(f"rlsweep/{name} deleted")
        trials = {trial["job"] for trial in sweep.get("status", {}).get("trials", [])}
        return [(run, holder) for run, holder in runs if run.name in trials]
    if not runs:
        raise Refusal(Reason.JOB_NOT_FOUND, f"The namespace {cluster.namespace} has no sweep {name}, nor a run of one.")
    if len({run.name.rpartition("-")[0] for run, _ in runs}) > 1:
        raise Refusal(
            Reason.INVALID_OPTION, f"Several sweeps called {name} have left runs. Name each run; see: rljob runs"
        )
    return runs


def _require_unshared(cluster: KubeClient, runs: list[tuple[KeptRun, Json]]) -> None:
    """A job with the same fixed folder may be about to go on from the run."""
    for job in cluster.items(cluster.path(PLURAL)):
        folder = job["spec"].get("storage", {}).get("folder")
        for run, _ in runs:
            if folder and run.launch.uri.endswith(f"/{folder}") and job["metadata"]["uid"] != run.uid:
                name = job["metadata"]["name"]
                raise Refusal(Reason.FOLDER_IN_USE, f"The job {name} has the same storage.folder. Delete that first.")


def _remove(cluster: KubeClient, run: KeptRun, holder: Json) -> None:
    _await_pods(cluster, run)
    if holder["kind"] == "ConfigMap":  # The claim or the bucket is the user's, and only the folder goes.
        reader.remove_folder(cluster, run.reader)
    metadata = holder["metadata"]
    cluster.delete(cluster.path(f"{holder['kind'].lower()}s", metadata["name"]), metadata["uid"])
    terminal.say(f"Removed the run in {run.launch.uri}")


def _await_pods(cluster: KubeClient, run: KeptRun) -> None:
    """A driver that is told to end saves once more."""
    selector, deadline = f"{JOB_UID_LABEL}={run.uid},{ROLE_LABEL} in (driver,reader)", time.monotonic() + PODS_SECONDS
    while pods := cluster.items(cluster.path("pods"), selector):
        for pod in pods:
            if "deletionTimestamp" not in pod["metadata"]:
                cluster.delete(cluster.path("pods", pod["metadata"]["name"]), pod["metadata"]["uid"])
        if time.monotonic() > deadline:
            name = pods[0]["metadata"]["name"]
            raise Failure(Reason.READ_FAILED, f"The pod {name} has not ended, so the run is left as it is. Try again.")
        time.sleep(0.5)
