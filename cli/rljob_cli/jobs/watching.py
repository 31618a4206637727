"""`rljob watch`, and the wait for a job to be suspended."""

import json
import time
from collections.abc import Iterator
from dataclasses import replace

from rich.live import Live

from rljob_api.errors import Failure
from rljob_api.reasons import Reason
from rljob_api.status import Phase, plain
from rljob_cli import terminal
from rljob_cli.jobs import summary
from rljob_cli.jobs.job import OUTAGE_SECONDS, JobView, Overview

PAUSE_SECONDS = 1


def watch(job: JobView, as_json: bool) -> None:
    if terminal.out.is_terminal and not as_json:
        terminal.out.soft_wrap = False
        with Live(console=terminal.out, auto_refresh=False) as screen:
            for seen in _views(job):
                screen.update(summary.drawn(seen), refresh=True)
    else:
        before = None
        for seen in _views(job):
            if (line := json.dumps(seen.to_json()) if as_json else _line(seen)) != before:
                print(before := line, flush=True)
    _require(seen, Phase.SUCCEEDED)


def await_suspension(job: JobView, wait: bool) -> None:
    terminal.say("The job saves after its current step, and then stops.")
    if wait:
        seen = next(
            each for each in _views(job) if each.at_rest or (each.status.phase == Phase.SUSPENDED and not each.caveat)
        )
        _require(seen, Phase.SUSPENDED, Phase.SUCCEEDED)
        terminal.say(f"{seen.status.phase}. {seen.status.message or ''}")


def _views(job: JobView) -> Iterator[Overview]:
    """One a second, until the job is at rest. An API server that is away for a while ends nothing."""
    seen, answered = job.overview().without_secrets(), time.monotonic()
    while not seen.at_rest:
        yield seen
        time.sleep(PAUSE_SECONDS)
        try:
            seen, answered = job.overview().without_secrets(), time.monotonic()
        except Failure as failure:
            if failure.reason == Reason.DELETED or time.monotonic() - answered > OUTAGE_SECONDS:
                raise
            seen = replace(seen, caveat=failure.message)
    yield seen


def _line(seen: Overview) -> str:
    status = seen.status
    parts = [f"{status.phase:10} step {status.step}/{seen.spec.get('steps') or '?'}"]
    parts += [f"reward {terminal.figure(status.reward)}"] * bool(status.step)
    parts += [f"held-out {status.evaluation.last.describe_all()}"] if status.evaluation else []
    return plain("  ".join(filter(None, [*parts, status.reason, status.message, seen.caveat])), 4000).replace("\n", " ")


def _require(seen: Overview, *phases: Phase) -> None:
    if (status := seen.status).phase not in phases:
        raise Failure(Reason(status.reason or status.phase), seen.caveat or status.message or "The job is not running.")
