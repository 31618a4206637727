"""`rljob logs`: prints the log of a job's driver or preflight. A log is identified by its attempt and its role."""

import time
from dataclasses import dataclass

from rljob_api.errors import Refusal
from rljob_api.logs import MAX_ENTRY_LENGTH
from rljob_api.reasons import Reason
from rljob_api.status import sanitize_text
from rljob_cli import terminal
from rljob_cli.jobs.view import JobView


@dataclass(frozen=True)
class LogOptions:
    """The command-line options of `rljob logs`."""

    attempt: int | None
    preflight: bool
    follow: bool
    tail: int | None


def show(job: JobView, options: LogOptions) -> None:
    """Prints the newest readable log that matches the options, and with --follow also those that come after it."""
    logs = _matching_logs(job, options)
    if not logs and options.attempt and not options.preflight:
        logs = [(options.attempt, "driver")]  # The status drops old attempts whose logs the folder still has.
    if not logs and not options.follow:
        status = job.overview().status
        raise Refusal(Reason.NO_LOG, f"There is no such log. The job's phase is {status.phase}. {status.message or ''}")
    for attempt, role in reversed(logs):
        try:
            _print_log(job, attempt, role, follow=options.follow, tail=options.tail)
            break
        except Refusal:  # The attempt may have ended before its driver started, so try the previous log.
            if (attempt, role) == logs[0]:
                raise
    printed_requested_log = bool(logs and (options.attempt or options.preflight))
    if options.follow and not printed_requested_log:
        _follow_later_logs(job, options, last_printed=logs[-1] if logs else (0, ""))


def _follow_later_logs(job: JobView, options: LogOptions, last_printed: tuple[int, str]) -> None:
    """Follows each log after `last_printed` as it appears, until the job has settled."""
    while True:
        settled = job.overview().settled
        for attempt, role in _matching_logs(job, options):
            if _chronological_key(attempt, role) > _chronological_key(*last_printed):
                terminal.notice(f"The {role} of attempt {attempt}:")
                last_printed = (attempt, role)
                _print_log(job, attempt, role, follow=True, tail=None)
        if settled:
            return
        time.sleep(1)


def _matching_logs(job: JobView, options: LogOptions) -> list[tuple[int, str]]:
    return [
        (attempt, role)
        for attempt, role in job.available_logs()
        if options.attempt in (None, attempt) and (role == "preflight" or not options.preflight)
    ]


def _chronological_key(attempt: int, role: str) -> tuple[int, bool, bool]:
    """Orders logs by attempt, with an attempt's preflight before its download, and that before its driver."""
    return attempt, role == "driver", role == "download"


def _print_log(job: JobView, attempt: int, role: str, follow: bool, tail: int | None) -> None:
    try:
        for line in job.read_log(attempt, role, follow=follow, tail=tail):
            print(sanitize_text(line.decode(errors="replace").expandtabs(), 10 * MAX_ENTRY_LENGTH), flush=follow)
    except Refusal as refusal:
        if not follow:
            raise
        terminal.notice(refusal.message)  # The attempt may have ended before its driver started.
