"""`rljob runs`: lists the runs that are stored in a namespace."""

import json

from rich.table import Table
from rich.text import Text

from rljob_api import PLURAL
from rljob_api.base import Json
from rljob_api.status import now, sanitize_text
from rljob_api.stored_runs import StoredRun
from rljob_cli import terminal
from rljob_cli.cluster import KubeClient
from rljob_cli.jobs import stored_runs
from rljob_cli.jobs.summary import format_duration

DELETED = "Deleted"
COLUMNS = ("NAME", "ID", "JOB", "SAVED", "MODEL", "SIZE", "AGE", "WHERE")


def show(cluster: KubeClient, as_json: bool) -> None:
    job_uids = {job["metadata"]["uid"] for job in cluster.items(cluster.path(PLURAL))}
    runs = stored_runs.list_runs(cluster)
    entries = [_json_entry(run, holder, job_exists=run.uid in job_uids) for run, holder in runs]
    if as_json:
        print(json.dumps(entries, indent=2))
    elif not entries:
        terminal.notice(f"The namespace {cluster.namespace} has no stored run.")
    else:
        table = Table(*COLUMNS, box=None, pad_edge=False)
        for (run, _), entry in zip(runs, entries, strict=True):
            table.add_row(*(Text(sanitize_text(cell, 600)) for cell in _table_cells(run, entry)))
        terminal.out.width = max(terminal.out.width, 2000)  # Never wrap or cut a name or a path.
        with terminal.out.capture() as captured:
            terminal.out.print(table)
        print(*(line.rstrip() for line in captured.get().splitlines()), sep="\n")


def _json_entry(run: StoredRun, holder: Json, job_exists: bool) -> Json:
    """Returns a run as `-o json` prints it. `holder` is the claim or ConfigMap that carries the run's record."""
    return {
        "name": run.name,
        "id": run.id,
        "jobExists": job_exists,
        "phase": run.phase,
        "savedStep": run.saved_step,
        "exported": run.exported,
        "claimSize": holder["spec"]["resources"]["requests"]["storage"] if "spec" in holder else None,
        "created": run.created.isoformat(),
        "uri": run.launch.uri,
    }


def _table_cells(run: StoredRun, entry: Json) -> list[str]:
    return [
        run.name,
        run.id,
        run.phase if entry["jobExists"] else DELETED,
        f"step {run.saved_step}" if run.saved_step else "-",
        "yes" if run.exported else "-",
        entry["claimSize"] or "-",
        format_duration((now() - run.created).total_seconds()),
        run.launch.uri,
    ]
