"""A job that exists, wherever it is, and what the commands do with one."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rljob_cli.jobs.job import JobView


def job_name(text: str, cluster_named: bool) -> str | None:
    """None if it stands for a folder. A bare name does only if a run's folder here has it, and no cluster is named."""
    if not (match := re.fullmatch(r"(rljobs?/)?([a-z0-9][-.a-z0-9]*)", text)):
        return None
    is_here = any(os.path.exists(os.path.join(text, name)) for name in ("run.json", "status.json", ".lock"))
    return None if is_here and not cluster_named else match[2]


def find(text: str, kubeconfig: Path | None, context: str | None, namespace: str | None) -> "JobView":
    if name := job_name(text, bool(kubeconfig or context or namespace)):
        from rljob_cli.jobs import in_cluster

        return in_cluster.named(name, kubeconfig, context, namespace)
    from rljob_cli.jobs.in_folder import FolderJob

    return FolderJob(text)
