"""Finds and opens the runs that the arguments of `rljob report` refer to."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from rljob.storage.folder import RunFolder
from rljob.storage.layout import RECORD_FILE
from rljob_api import SWEEP_PLURAL
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_cli.jobs.lookup import find_job, parse_job_name
from rljob_cli.jobs.runs import RunReader, open_folder

MAX_RUNS = 200


def open_runs(
    arguments: Sequence[str],
    kubeconfig: Path | None,
    context: str | None,
    namespace: str | None,
    stack: contextlib.ExitStack,
) -> list[RunReader]:
    """Returns the runs that the arguments refer to, each only once. They can be read until `stack` closes.

    An argument is a job's name, rlsweep/NAME, a run folder, or a folder that contains run folders.
    """
    runs_by_uri: dict[str, RunReader] = {}
    cluster_selected = bool(kubeconfig or context or namespace)
    for argument in _expand_sweeps(arguments, kubeconfig, context, namespace):
        if parse_job_name(argument, cluster_selected) and (cluster_selected or not _run_folders_at(argument)):
            run = stack.enter_context(find_job(argument, kubeconfig, context, namespace).open_run())
            runs_by_uri[run.folder.uri] = run
            continue
        folders = _run_folders_at(argument)
        if not folders:
            raise Refusal(
                Reason.NOT_A_RUN_FOLDER,
                f"There is no run in {argument}: it has no {RECORD_FILE}, nor a folder with one.",
            )
        if len(runs_by_uri) + len(folders) > MAX_RUNS:
            raise Refusal(Reason.TOO_MANY_RUNS, f"A report holds at most {MAX_RUNS} runs. Name fewer.")
        for folder in folders:
            if record := folder.record():
                runs_by_uri[folder.uri] = RunReader(folder, record)
    return list(runs_by_uri.values())


def _expand_sweeps(
    arguments: Sequence[str], kubeconfig: Path | None, context: str | None, namespace: str | None
) -> Iterator[str]:
    """Yields the arguments, with each rlsweep/NAME replaced by those of the sweep's trials that have a result."""
    for argument in arguments:
        kind, _, name = argument.partition("/")
        if kind not in ("rlsweep", SWEEP_PLURAL) or os.path.exists(argument):
            yield argument
            continue
        from rljob_cli.cluster import KubeClient

        cluster = KubeClient(kubeconfig, context, namespace)
        if sweep := cluster.get(cluster.path(SWEEP_PLURAL, name)):
            trials = sweep.get("status", {}).get("trials", [])
            job_names = [trial["job"] for trial in trials if "reward" in trial or "loss" in trial]
        else:
            from rljob_cli.jobs import stored_runs

            job_names = [run.id for run, _ in stored_runs.find_by_sweep(cluster, name) if run.saved_step]
        if not job_names:
            raise Refusal(
                Reason.JOB_NOT_FOUND, f"The namespace {cluster.namespace} has no sweep {name} with a saved trial."
            )
        yield from (f"rljob/{job_name}" for job_name in job_names)


def _run_folders_at(location: str) -> list[RunFolder]:
    """Returns the folder at `location` if it is a run folder, or else the run folders directly inside it."""
    folder = open_folder(location)
    try:
        names = folder.names()
        if RECORD_FILE in names:
            return [folder]
        return [open_folder(f"{folder.uri}/{name}") for name in names if RECORD_FILE in folder.names(name)]
    except PermissionError as error:
        raise Refusal(Reason.NOT_A_RUN_FOLDER, f"You may not read {error.filename}.") from None
