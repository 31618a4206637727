"""`rljob watch`, and the part of `rljob suspend` that waits for the job to stop."""

import json
import time
from collections.abc import Iterator
from dataclasses import replace

from rich.live import Live

from rljob_api.errors import Failure
from rljob_api.reasons import Reason
from rljob_api.status import Phase, sanitize_text
from rljob_cli import terminal
from rljob_cli.jobs import summary
from rljob_cli.jobs.view import MAX_OUTAGE_SECONDS, JobOverview, JobView

POLL_SECONDS = 1


def watch(job: JobView, as_json: bool) -> None:
    """Shows a job until it has settled, and raises `Failure` unless it has succeeded.

    A terminal shows the screen of `rljob status`, updated in place. Any other output gets a line for each change.
    """
    if terminal.out.is_terminal and not as_json:
        terminal.out.soft_wrap = False
        with Live(console=terminal.out, auto_refresh=False) as screen:
            for overview in _poll(job):
                screen.update(summary.render(overview), refresh=True)
    else:
        previous_line = None
        for overview in _poll(job):
            line = json.dumps(overview.to_json()) if as_json else _format_line(overview)
            if line != previous_line:
                print(line, flush=True)
                previous_line = line
    _require_phase(overview, Phase.SUCCEEDED)


def report_suspension(job: JobView, wait: bool) -> None:
    """Announces that the job will stop. With `wait`, waits for that, and raises `Failure` if the job fails instead."""
    terminal.echo("The job saves after its current step, and then stops.")
    if wait:
        last = next(overview for overview in _poll(job) if _has_stopped(overview))
        _require_phase(last, Phase.SUSPENDED, Phase.SUCCEEDED)
        terminal.echo(f"{last.status.phase}. {last.status.message or ''}")


def _has_stopped(overview: JobOverview) -> bool:
    return overview.settled or (overview.status.phase == Phase.SUSPENDED and not overview.caveat)


def _poll(job: JobView) -> Iterator[JobOverview]:
    """Yields the job's overview once a second, until it has settled.

    During an outage of the API server of up to MAX_OUTAGE_SECONDS, the last overview is repeated with a caveat.
    """
    overview = job.overview().without_secrets()
    last_response_time = time.monotonic()
    while not overview.settled:
        yield overview
        time.sleep(POLL_SECONDS)
        try:
            overview = job.overview().without_secrets()
            last_response_time = time.monotonic()
        except Failure as failure:
            if failure.reason == Reason.DELETED or time.monotonic() - last_response_time > MAX_OUTAGE_SECONDS:
                raise
            overview = replace(overview, caveat=failure.message)
    yield overview


def _format_line(overview: JobOverview) -> str:
    status = overview.status
    parts = [f"{status.phase:10} step {status.step}/{overview.spec.get('steps') or '?'}"]
    if status.step:
        parts.append(terminal.format_step_figure(status.reward, status.loss))
    if status.evaluation:
        parts.append(f"held-out {status.evaluation.last.describe_all()}")
    parts += [text for text in (status.reason, status.message, overview.caveat) if text]
    return sanitize_text("  ".join(parts), 4000).replace("\n", " ")


def _require_phase(overview: JobOverview, *phases: Phase) -> None:
    status = overview.status
    if status.phase not in phases:
        message = overview.caveat or status.message or "The job is not running."
        raise Failure(Reason(status.reason or status.phase), message)
