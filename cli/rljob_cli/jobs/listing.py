"""`rljob runs`."""

import json

from rich.table import Table
from rich.text import Text

from rljob_api import PLURAL
from rljob_api.base import Json
from rljob_api.kept import KeptRun
from rljob_api.status import now, plain
from rljob_cli import terminal
from rljob_cli.cluster import KubeClient
from rljob_cli.jobs import kept
from rljob_cli.jobs.summary import duration

DELETED = "Deleted"
COLUMNS = ("NAME", "ID", "JOB", "SAVED", "MODEL", "SIZE", "AGE", "WHERE")


def show(cluster: KubeClient, as_json: bool) -> None:
    jobs = {job["metadata"]["uid"] for job in cluster.items(cluster.path(PLURAL))}
    found = kept.in_namespace(cluster)
    entries = [_entry(run, holder, run.uid in jobs) for run, holder in found]
    if as_json:
        print(json.dumps(entries, indent=2))
    elif not entries:
        terminal.notice(f"The namespace {cluster.namespace} has no stored run.")
    else:
        table = Table(*COLUMNS, box=None, pad_edge=False)
        for (run, _), entry in zip(found, entries, strict=True):
            table.add_row(*(Text(plain(cell, 600)) for cell in _cells(run, entry)))
        terminal.out.width = max(terminal.out.width, 2000)  # A name or a path is of use only in one piece.
        with terminal.out.capture() as captured:
            terminal.out.print(table)
        print(*(line.rstrip() for line in captured.get().splitlines()), sep="\n")


def _entry(run: KeptRun, holder: Json, job_exists: bool) -> Json:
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


def _cells(run: KeptRun, entry: Json) -> list[str]:
    return [
        run.name,
        run.id,
        run.phase if entry["jobExists"] else DELETED,
        f"step {run.saved_step}" if run.saved_step else "-",
        "yes" if run.exported else "-",
        entry["claimSize"] or "-",
        duration((now() - run.created).total_seconds()),
        run.launch.uri,
    ]
