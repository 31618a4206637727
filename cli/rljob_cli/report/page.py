"""Puts the page together. All that comes from a run is data in it, which its script shows as text."""

import base64
import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from rljob.storage.folder import EVALUATIONS, METRICS
from rljob_api import redaction
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec_secrets import without_secrets
from rljob_cli import terminal
from rljob_cli.jobs import runs
from rljob_cli.report import curves, episodes

EPISODE_BYTES = 256 * 2**20
TITLE = "<title>RLJob report</title>"
SUMMED = ("sampleSeconds", "learnSeconds", "sendSeconds", "scored", "faulted", "tokens")
SCRIPTS = ("dom.js", "charts.js", "episodes.js", "page.js")


def write(found: Sequence[runs.Run], output: Path) -> None:
    packs: list[str] = []
    if output.exists() and not _is_replaceable(output):
        raise Refusal(Reason.FOLDER_IN_USE, f"{output} exists, and is not a report. Choose another --output.")
    names = Counter(run.name for run in found)
    described: list[Json] = [
        _describe(run, EPISODE_BYTES // len(found), packs)
        | {"name": run.name if names[run.name] == 1 else _own_part(run, found)}
        for run in found
    ]
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(_html(described, packs), encoding="utf-8")
    except OSError as error:
        raise Refusal(Reason.STORAGE_NOT_WRITABLE, f"{output} cannot be written: {error.strerror}.") from None
    count = sum(each["episodes"] for each in described)
    terminal.say(f"Wrote {output} ({output.stat().st_size / 2**20:.1f} MiB). Runs: {len(found)}. Episodes: {count:,}.")


def _is_replaceable(path: Path) -> bool:
    """An earlier report, or an empty file such as mktemp makes."""
    try:
        with path.open("rb") as file:
            start = file.read(200)
    except OSError:
        return False
    return not start or TITLE.encode() in start


def _own_part(run: runs.Run, among: Sequence[runs.Run]) -> str:
    """Of its location, what the others do not all share."""
    parts = zip(*(each.folder.uri.split("/")[:-1] for each in among), strict=False)
    shared = len(list(itertools.takewhile(lambda alike: len(set(alike)) == 1, parts)))
    return "/".join(run.folder.uri.split("/")[shared:])


def _describe(run: runs.Run, budget: int, packs: list[str]) -> Json:
    redaction.remember(run.record.spec)  # An earlier release stored secrets as they were.
    status, shelf = run.folder.status(), episodes.shelve(run, budget, packs)
    trained, held_out = (curves.of(run.lines(name)) for name in (METRICS, EVALUATIONS))
    return {
        "spec": without_secrets(run.record.spec),
        "status": redaction.hide_in_json(status.to_json()) if status else {},
        "totals": {name: sum(value for _, value in trained.get(name, [])) for name in SUMMED},
        "trained": {name: curves.thinned(points) for name, points in trained.items()},
        "heldOut": {name: curves.thinned(points) for name, points in held_out.items()},
        "groups": shelf.groups,
        "errors": shelf.errors,
        "episodes": shelf.count,
        "filesLeftOut": shelf.files_left_out,
    }


def _html(described: list[Json], packs: list[str]) -> str:
    def asset(name: str) -> str:
        return (resources.files(__package__) / name).read_text(encoding="utf-8")

    script = "\n".join(map(asset, SCRIPTS))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    data = json.dumps(described, separators=(",", ":")).replace("<", "\\u003c")
    return "\n".join(
        [
            f'<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n{TITLE}',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            # Were any text ever taken for markup, it could still neither run nor fetch.
            f"""<meta http-equiv="Content-Security-Policy"
                content="default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'">""",
            f"<style>{asset('page.css')}</style>",
            "<main><noscript>This page needs JavaScript.</noscript></main>",
            f'<script type="application/json" id="runs">{data}</script>',
            *(f'<script type="text/plain" id="pack-{number}">{pack}</script>' for number, pack in enumerate(packs)),
            f'<script type="module">{script}</script>\n</html>\n',
        ]
    )
