"""`rljob status`: shows a job's state on one screen."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

from rich.console import Group
from rich.table import Table
from rich.text import Text

from rljob_api.conditions import DURABLE, NOTICES
from rljob_api.reasons import Reason
from rljob_api.status import ALERT_TYPES, Phase, RLJobStatus, now, sanitize_text
from rljob_api.worker_groups import WORKER_ROLES
from rljob_cli import terminal
from rljob_cli.jobs.view import JobOverview, PodState

PHASE_COLOURS = {Phase.RUNNING: "green", Phase.SUCCEEDED: "green", Phase.FAILED: "red"}
ROLE_ORDER = ("preflight", "download", "head", "driver", *WORKER_ROLES, "sandbox")
BAR_WIDTH = 24
TableRow = tuple[str, Text]
"""A label, which is empty if the row continues the previous one, and a value."""


def show(job: JobOverview, as_json: bool) -> None:
    job = job.without_secrets()
    if as_json:
        print(json.dumps(job.to_json(), indent=2))
    elif terminal.out.is_terminal:
        terminal.out.print(render(job), soft_wrap=False)
    else:  # Lines are not wrapped here, so that grep can find a whole message or path.
        print(_title(job).plain)
        for label, text in _rows(job):
            print(f"{label:13}{text.plain}".replace("\n", "\n" + " " * 13))


def render(job: JobOverview) -> Group:
    """Returns the status screen as a Rich renderable."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True, min_width=11)
    table.add_column(overflow="fold")
    for row in _rows(job):
        table.add_row(*row)
    return Group(_title(job), table)


def format_duration(seconds: float) -> str:
    """Formats a duration in at most two units, such as "2d03h", "5m40s" or "1.5s"."""
    seconds = max(seconds, 0)
    units = (("d", 86400, "h", 3600), ("h", 3600, "m", 60), ("m", 60, "s", 1))
    for major, major_seconds, minor, minor_seconds in units:
        if seconds >= major_seconds:
            return f"{seconds // major_seconds:.0f}{major}{seconds % major_seconds // minor_seconds:02.0f}{minor}"
    return f"{seconds:.1f}s" if seconds % 1 and seconds < 10 else f"{seconds:.0f}s"


def sparkline(values: Sequence[float], levels: str) -> str:
    """Draws each value as one of the characters in `levels`, which go from lowest to highest."""
    low, high = min(values), max(values)
    fractions = ((value - low) / (high - low) if high > low else 0.5 for value in values)
    return "".join(levels[round(fraction * (len(levels) - 1))] for fraction in fractions)


def _title(job: JobOverview) -> Text:
    details = [job.spec.get("model", {}).get("name"), job.spec.get("algorithm", {}).get("name")]
    details += [f"{kind} {name}" for kind, name in job.location.items()]
    subtitle = ", ".join(detail for detail in details if detail)
    return Text.assemble((sanitize_text(job.name), "bold"), ("  " + sanitize_text(subtitle), "dim"))


def _rows(job: JobOverview) -> Iterator[TableRow]:
    status = job.status
    yield "Phase", _phase_text(status)
    if job.caveat:
        yield "", Text(sanitize_text(job.caveat), "yellow")
    yield from _step_rows(job)
    yield from _reward_rows(status)
    yield from _labelled("Attention", _warning_lines(status), "yellow")
    yield from _labelled("Suspect", _suspect_lines(status), "yellow")
    yield from _labelled("Bad nodes", (f"{node.name}: {node.message}" for node in status.bad_nodes), "yellow")
    yield from _labelled("Use", _usage_lines(status))
    yield from _labelled("Pods", _pod_lines(job.pods, status.attempt.number if status.attempt else 0))
    yield from _labelled("Attempts", _attempt_lines(status))
    changes = (f"after step {change.step}, {change.field}: {change.old} to {change.new}" for change in status.changes)
    yield from _labelled("Changes", changes)
    yield from _labelled("Checkpoints", _checkpoint_lines(status))
    yield from _labelled("Model", [status.export] if status.export else [])


def _labelled(label: str, lines: Iterable[str], style: str = "") -> Iterator[TableRow]:
    """Yields a row for each line, with the label on the first."""
    for index, line in enumerate(lines):
        yield label if index == 0 else "", Text(sanitize_text(line, 5000), style)


def _phase_text(status: RLJobStatus) -> Text:
    reason = None if status.reason in (status.phase, Reason.COMPLETED) else status.reason
    cause = ": ".join(part for part in (reason, status.message) if part)
    style = f"bold {PHASE_COLOURS.get(status.phase, 'yellow')}"
    return Text.assemble((status.phase, style), f"  {sanitize_text(cause)}" if cause else "")


def _step_rows(job: JobOverview) -> Iterator[TableRow]:
    status = job.status
    trend = status.trend
    if steps := job.spec.get("steps"):
        notes = [f"{format_duration(trend.seconds_per_step)} a step"] if trend else []
        if job.seconds_left is not None and status.last_step_time:
            notes += [f"about {format_duration(job.seconds_left)} left", f"last {_ago(status.last_step_time)}"]
        filled_width = BAR_WIDTH * min(status.step, steps) // steps
        filled, empty = "━─" if _supports_unicode() else "#-"
        bar = (filled * filled_width, "cyan"), (empty * (BAR_WIDTH - filled_width), "dim")
        yield "Step", Text.assemble(f"{status.step}/{steps}  ", *bar, f"  {', '.join(notes)}".rstrip())
    elif status.step:
        pace = f"  {format_duration(trend.seconds_per_step)} a step" if trend else ""
        yield "Step", Text(f"{status.step}{pace}")


def _reward_rows(status: RLJobStatus) -> Iterator[TableRow]:
    if status.trend and status.trend.rewards:
        yield "Reward", _curve_text(status.reward, status.trend.rewards)
    if status.trend and status.trend.losses:
        yield "Loss", _curve_text(status.loss, status.trend.losses)
    if evaluation := status.evaluation:
        parts = [f"{evaluation.last.describe()} at step {evaluation.last.step}"]
        if evaluation.best and evaluation.best != evaluation.last:
            parts.append(f"best {evaluation.best.describe()} at step {evaluation.best.step}")
        if evaluation.first != evaluation.last:
            parts.append(f"from {evaluation.first.describe()}")
        yield "Held-out", Text(sanitize_text(", ".join(parts)))
        if pass_at_k := evaluation.last.describe_pass_at_k():
            yield "", Text(sanitize_text(pass_at_k))
        benchmarks = (evaluation.last.benchmarks or {}).items()
        yield from _labelled("Benchmarks", (f"{name} {benchmark.describe_all()}" for name, benchmark in benchmarks))


def _curve_text(latest: float | None, values: Sequence[float]) -> Text:
    curve = sparkline(values, "▁▂▃▄▅▆▇█" if _supports_unicode() else "_.-~=*#")
    scale = f"  {min(values):.3g} to {max(values):.3g}"
    return Text.assemble(f"{terminal.format_reward(latest)}  ", (curve, "cyan"), (scale, "dim"))


def _warning_lines(status: RLJobStatus) -> Iterator[str]:
    """Yields the alerts and notices that are active, and the Durable condition if it is not true."""
    for condition in status.conditions:
        if condition.message == status.message:  # The Phase row already shows it.
            continue
        is_true = condition.status == "True"
        if is_true and condition.type in (*ALERT_TYPES, *NOTICES):
            yield f"{condition.type}: {condition.message}"
        elif not is_true and condition.type == DURABLE:
            yield f"{condition.reason}: {condition.message}"


def _suspect_lines(status: RLJobStatus) -> Iterator[str]:
    """Yields the number of suspect tasks, and then those that the status lists, newest first."""
    if suspects := status.suspect_tasks:
        yield suspects.describe()
        yield from (task.describe() for task in reversed(suspects.latest))
        if unlisted := suspects.count - len(suspects.latest):
            yield f"and {unlisted} more, in the run folder's suspects.jsonl"


def _usage_lines(status: RLJobStatus) -> Iterator[str]:
    parts = []
    if usage := status.usage:
        if usage.gpus:
            parts.append(f"{usage.gpus} GPUs")
        parts.append(f"{usage.gpu_hours:,.1f} GPU-hours")
    if trend := status.trend:
        idle_shares = {"trainer": trend.trainer_idle, "engines": trend.engines_idle}
        parts += [f"{role} idle {share:.0%}" for role, share in idle_shares.items() if share is not None]
    if parts:
        yield ", ".join(parts)


def _pod_lines(pods: Sequence[PodState], attempt: int) -> Iterator[str]:
    """Yields a line for each role, which counts its pods by state. Other attempts' pods count only while they run."""
    counts_by_role: dict[str, Counter[str]] = defaultdict(Counter)
    for pod in pods:
        if pod.state != "Completed" and (pod.attempt == attempt or pod.state in ("Running", "Terminating")):
            counts_by_role[pod.role][pod.state] += 1
    for role in ROLE_ORDER:
        if role in counts_by_role:
            yield f"{role:10} " + ", ".join(f"{count} {state}" for state, count in counts_by_role[role].most_common())


def _attempt_lines(status: RLJobStatus) -> Iterator[str]:
    for ended in reversed(status.history):
        line = f"{ended.attempt} ended at step {ended.step}, {_ago(ended.time)}. {ended.reason}: {ended.message}"
        yield line.rstrip(": ")


def _checkpoint_lines(status: RLJobStatus) -> Iterator[str]:
    if not status.checkpoint:
        return
    latest = status.checkpoint.latest
    best = status.checkpoint.best
    label = "latest and best" if best == latest else "latest"
    yield f"{label}, step {latest.step}: {latest.uri}"
    if best and best != latest:
        yield f"best, step {best.step}: {best.uri}"


def _supports_unicode() -> bool:
    return terminal.out.encoding.startswith("utf")


def _ago(moment: datetime) -> str:
    return f"{format_duration((now() - moment).total_seconds())} ago"
