"""Assembles the report's HTML page. A run's content is embedded only as data, which the script displays as text."""

import base64
import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from rljob.storage.layout import EVALUATIONS_FILE, METRICS_FILE
from rljob_api import redaction
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec_secrets import without_secrets
from rljob_cli import terminal
from rljob_cli.jobs import runs
from rljob_cli.report import curves, episodes, images

MAX_EPISODE_BYTES = 256 * 2**20
"""The total size of the episode files that one report reads. The runs get equal shares."""
TITLE = "<title>RLJob report</title>"
SUMMED_METRICS = ("sampleSeconds", "learnSeconds", "sendSeconds", "scored", "faulted", "tokens")
SCRIPTS = ("dom.js", "charts.js", "episodes.js", "page.js")


def write(selected_runs: Sequence[runs.RunReader], output: Path) -> None:
    """Writes the report of the runs to `output`. Refuses to overwrite a file that is not a report."""
    packs: list[str] = []
    if output.exists() and not _is_replaceable(output):
        raise Refusal(Reason.FOLDER_IN_USE, f"{output} exists, and is not a report. Choose another --output.")
    name_counts = Counter(run.name for run in selected_runs)
    run_data: list[Json] = []
    for run in selected_runs:
        name = run.name if name_counts[run.name] == 1 else _distinct_path(run, selected_runs)
        run_data.append(_collect_run_data(run, MAX_EPISODE_BYTES // len(selected_runs), packs) | {"name": name})
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(_render_html(run_data, packs), encoding="utf-8")
    except OSError as error:
        raise Refusal(Reason.STORAGE_NOT_WRITABLE, f"{output} cannot be written: {error.strerror}.") from None
    episode_count = sum(data["episodes"] for data in run_data)
    size_mib = output.stat().st_size / 2**20
    terminal.echo(f"Wrote {output} ({size_mib:.1f} MiB). Runs: {len(selected_runs)}. Episodes: {episode_count:,}.")


def _is_replaceable(path: Path) -> bool:
    """Returns whether a file is an earlier report, or is empty like one that mktemp creates."""
    try:
        with path.open("rb") as file:
            start = file.read(200)
    except OSError:
        return False
    return not start or TITLE.encode() in start


def _distinct_path(run: runs.RunReader, all_runs: Sequence[runs.RunReader]) -> str:
    """Returns a run's location without the leading folders that all runs have in common."""
    parent_paths = [other.folder.uri.split("/")[:-1] for other in all_runs]
    segments_by_depth = zip(*parent_paths, strict=False)
    common_depth = len(list(itertools.takewhile(lambda segments: len(set(segments)) == 1, segments_by_depth)))
    return "/".join(run.folder.uri.split("/")[common_depth:])


def _collect_run_data(run: runs.RunReader, max_episode_bytes: int, packs: list[str]) -> Json:
    """Returns what page.js shows of one run, and appends the run's episodes to `packs`."""
    redaction.register_secrets(run.record.spec)  # An earlier release stored secrets in plain text.
    status = run.folder.status()
    index = episodes.pack_episodes(run, max_episode_bytes, packs)
    training_curves = curves.from_metrics(run.read_jsonl(METRICS_FILE))
    held_out_curves = curves.from_metrics(run.read_jsonl(EVALUATIONS_FILE))
    return {
        "spec": without_secrets(run.record.spec),
        "status": redaction.redact_json(status.to_json()) if status else {},
        "totals": {name: sum(value for _, value in training_curves.get(name, [])) for name in SUMMED_METRICS},
        "trained": {name: curves.downsample(points) for name, points in training_curves.items()},
        "heldOut": {name: curves.downsample(points) for name, points in held_out_curves.items()},
        "groups": index.groups,
        "errors": index.errors,
        "findings": episodes.pack_findings(run, max_episode_bytes // 4, packs),
        "episodes": index.episode_count,
        "filesLeftOut": index.omitted_file_count,
        "images": images.embed(run, index.image_paths, 2 * max_episode_bytes, max_episode_bytes // 4),
    }


def _render_html(run_data: list[Json], packs: list[str]) -> str:
    def read_asset(name: str) -> str:
        return (resources.files(__package__) / name).read_text(encoding="utf-8")

    script = "\n".join(map(read_asset, SCRIPTS))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    data = json.dumps(run_data, separators=(",", ":")).replace("<", "\\u003c")
    return "\n".join(
        [
            f'<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n{TITLE}',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            # Even if a run's text were ever parsed as markup, this policy would keep it from running or fetching.
            f"""<meta http-equiv="Content-Security-Policy"
                content="default-src 'none'; img-src data:; style-src 'unsafe-inline';
                script-src 'sha256-{digest}'">""",
            f"<style>{read_asset('page.css')}</style>",
            "<main><noscript>This page needs JavaScript.</noscript></main>",
            f'<script type="application/json" id="runs">{data}</script>',
            *(f'<script type="text/plain" id="pack-{number}">{pack}</script>' for number, pack in enumerate(packs)),
            f'<script type="module">{script}</script>\n</html>\n',
        ]
    )
