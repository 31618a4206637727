"""Resolves a command's JOB argument, which is the name of a job in a cluster or the location of a run folder."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rljob_cli.jobs.view import JobView


def parse_job_name(argument: str, cluster_selected: bool) -> str | None:
    """Returns the name of the job that the argument refers to, or None if it refers to a folder.

    An argument that could be either is a folder only if a local run folder has that name and the user has not
    selected a cluster with -n, --context or --kubeconfig.
    """
    match = re.fullmatch(r"(rljobs?/)?([a-z0-9][-.a-z0-9]*)", argument)
    if not match:
        return None
    is_run_folder = any(os.path.exists(os.path.join(argument, name)) for name in ("run.json", "status.json", ".lock"))
    return None if is_run_folder and not cluster_selected else match[2]


def find_job(argument: str, kubeconfig: Path | None, context: str | None, namespace: str | None) -> "JobView":
    """Returns a view of the job that the argument refers to. Imports the Kubernetes client only if it is needed."""
    if name := parse_job_name(argument, cluster_selected=bool(kubeconfig or context or namespace)):
        from rljob_cli.jobs import in_cluster

        return in_cluster.find_by_name(name, kubeconfig, context, namespace)
    from rljob_cli.jobs.in_folder import FolderJob

    return FolderJob(argument)
