"""Tab completion of the JOB argument, from local run folders and from the jobs in the cluster."""

import contextlib
import glob
import os
import threading
from typing import Any

import typer

CLUSTER_TIMEOUT_SECONDS = 3


def complete_job_argument(context: typer.Context, incomplete: str) -> list[str]:
    """Typer's completion callback for the JOB argument."""
    return matching_jobs(context.params, incomplete)


def matching_jobs(cluster_options: dict[str, Any], incomplete: str) -> list[str]:
    """Returns the run folders and job names that start with `incomplete`. A slow or unreachable cluster is ignored."""
    candidates: list[str] = []

    def add_cluster_jobs() -> None:
        from rljob_api import PLURAL
        from rljob_api.errors import Failure
        from rljob_cli.cluster import KubeClient

        with contextlib.suppress(Failure):
            cluster = KubeClient(
                cluster_options.get("kubeconfig"), cluster_options.get("context"), cluster_options.get("namespace")
            )
            candidates.extend(job["metadata"]["name"] for job in cluster.items(cluster.path(PLURAL)))

    for pattern in ("*/run.json", "*/*/run.json"):
        candidates.extend(os.path.dirname(record) for record in glob.glob(glob.escape(incomplete) + pattern))
    if "/" not in incomplete:
        thread = threading.Thread(target=add_cluster_jobs, daemon=True)
        thread.start()
        thread.join(CLUSTER_TIMEOUT_SECONDS)
    return sorted(candidate for candidate in set(candidates) if candidate.startswith(incomplete))
