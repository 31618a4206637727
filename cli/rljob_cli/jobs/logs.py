"""`rljob logs`."""

import time
from dataclasses import dataclass

from rljob_api.errors import Refusal
from rljob_api.logs import LONGEST_ENTRY
from rljob_api.reasons import Reason
from rljob_api.status import plain
from rljob_cli import terminal
from rljob_cli.jobs.job import JobView


@dataclass(frozen=True)
class LogOptions:
    attempt: int | None
    preflight: bool
    follow: bool
    tail: int | None


def show(job: JobView, wish: LogOptions) -> None:
    if not (found := _matching(job, wish)) and wish.attempt and not wish.preflight:
        found = [(wish.attempt, "driver")]  # The status forgets old attempts sooner than the folder does.
    if not found and not wish.follow:
        status = job.overview().status
        raise Refusal(Reason.NO_LOG, f"There is no such log. The job's phase is {status.phase}. {status.message or ''}")
    for each in reversed(found):
        try:
            _print(job, *each, wish.follow, wish.tail)
            break
        except Refusal:  # An attempt may end before its driver starts.
            if each == found[0]:
                raise
    if wish.follow and not (found and (wish.attempt or wish.preflight)):
        _follow(job, wish, found[-1] if found else (0, ""))


def _follow(job: JobView, wish: LogOptions, shown: tuple[int, str]) -> None:
    while True:
        at_rest = job.overview().at_rest
        for attempt, role in _matching(job, wish):
            if _order(attempt, role) > _order(*shown):
                terminal.notice(f"The {role} of attempt {attempt}:")
                _print(job, *(shown := (attempt, role)), True, None)
        if at_rest:
            return
        time.sleep(1)


def _matching(job: JobView, wish: LogOptions) -> list[tuple[int, str]]:
    return [
        (attempt, role)
        for attempt, role in job.logged()
        if wish.attempt in (None, attempt) and (role == "preflight" or not wish.preflight)
    ]


def _order(attempt: int, role: str) -> tuple[int, bool]:
    return attempt, role == "driver"


def _print(job: JobView, attempt: int, role: str, follow: bool, tail: int | None) -> None:
    try:
        for line in job.log(attempt, role, follow, tail):
            print(plain(line.decode(errors="replace").expandtabs(), 10 * LONGEST_ENTRY), flush=follow)
    except Refusal as refusal:
        if not follow:
            raise
        terminal.notice(refusal.message)  # An attempt may end before its driver starts.
