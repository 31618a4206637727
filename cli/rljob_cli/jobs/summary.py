"""`rljob status`: a job on one screen."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime

from rich.console import Group
from rich.table import Table
from rich.text import Text

from rljob_api.conditions import DURABLE, NOTICES
from rljob_api.reasons import Reason
from rljob_api.status import ALERTS, Phase, RLJobStatus, now, plain
from rljob_cli import terminal
from rljob_cli.jobs.job import Overview, PodState

COLOURS = {Phase.RUNNING: "green", Phase.SUCCEEDED: "green", Phase.FAILED: "red"}
ROLES = ("preflight", "head", "driver", "trainer", "inference", "rollout", "sandbox")
BAR_WIDTH = 24
Row = tuple[str, Text]


def show(job: Overview, as_json: bool) -> None:
    job = job.without_secrets()
    if as_json:
        print(json.dumps(job.to_json(), indent=2))
    elif terminal.out.is_terminal:
        terminal.out.print(drawn(job), soft_wrap=False)
    else:  # Unwrapped, so that a message or a path can be searched for.
        print(_title(job).plain)
        for label, text in _rows(job):
            print(f"{label:13}{text.plain}".replace("\n", "\n" + " " * 13))


def drawn(job: Overview) -> Group:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True, min_width=11)
    table.add_column(overflow="fold")
    for row in _rows(job):
        table.add_row(*row)
    return Group(_title(job), table)


def duration(seconds: float) -> str:
    seconds = max(seconds, 0)
    for large, size, small, part in (("d", 86400, "h", 3600), ("h", 3600, "m", 60), ("m", 60, "s", 1)):
        if seconds >= size:
            return f"{seconds // size:.0f}{large}{seconds % size // part:02.0f}{small}"
    return f"{seconds:.1f}s" if seconds % 1 and seconds < 10 else f"{seconds:.0f}s"


def sparkline(values: Sequence[float], levels: str) -> str:
    low, high = min(values), max(values)
    shares = ((value - low) / (high - low) if high > low else 0.5 for value in values)
    return "".join(levels[round(share * (len(levels) - 1))] for share in shares)


def _title(job: Overview) -> Text:
    about = [job.spec.get("model", {}).get("name"), job.spec.get("algorithm", {}).get("name")]
    about += [f"{kind} {name}" for kind, name in job.where.items()]
    return Text.assemble((plain(job.name), "bold"), ("  " + plain(", ".join(filter(None, about))), "dim"))


def _rows(job: Overview) -> Iterator[Row]:
    status = job.status
    reason = None if status.reason in (status.phase, Reason.COMPLETED) else status.reason
    cause = ": ".join(filter(None, [reason, status.message]))
    yield (
        "Phase",
        Text.assemble((status.phase, f"bold {COLOURS.get(status.phase, 'yellow')}"), cause and f"  {plain(cause)}"),
    )
    if job.caveat:
        yield "", Text(plain(job.caveat), "yellow")
    yield from _progress(job)
    yield from _labelled("Attention", _warnings(status), "yellow")
    yield from _labelled("Use", _use(status))
    yield from _labelled("Pods", _pods(job.pods, status.attempt.number if status.attempt else 0))
    yield from _labelled("Attempts", _attempts(status))
    yield from _labelled(
        "Changes",
        (f"after step {change.step}, {change.field}: {change.old} to {change.new}" for change in status.changes),
    )
    yield from _labelled("Checkpoints", _saved(status))
    yield from _labelled("Model", iter([status.export] if status.export else []))


def _labelled(label: str, lines: Iterator[str], style: str = "") -> Iterator[Row]:
    for number, line in enumerate(lines):
        yield "" if number else label, Text(plain(line, 5000), style)


def _progress(job: Overview) -> Iterator[Row]:
    status, trend, blocks = job.status, job.status.trend, terminal.out.encoding.startswith("utf")
    if steps := job.spec.get("steps"):
        done, (full, empty) = BAR_WIDTH * min(status.step, steps) // steps, "━─" if blocks else "#-"
        notes = [f"{duration(trend.seconds_per_step)} a step"] if trend else []
        if job.seconds_left is not None and status.last_step_time:
            notes += [f"about {duration(job.seconds_left)} left", f"last {_ago(status.last_step_time)}"]
        bar = (full * done, "cyan"), (empty * (BAR_WIDTH - done), "dim")
        yield "Step", Text.assemble(f"{status.step}/{steps}  ", *bar, f"  {', '.join(notes)}".rstrip())
    elif status.step:
        yield "Step", Text(f"{status.step}" + (f"  {duration(trend.seconds_per_step)} a step" if trend else ""))
    if trend and trend.rewards:
        line = sparkline(trend.rewards, "▁▂▃▄▅▆▇█" if blocks else "_.-~=*#")
        scale = f"  {min(trend.rewards):.3g} to {max(trend.rewards):.3g}"
        yield "Reward", Text.assemble(f"{terminal.figure(status.reward)}  ", (line, "cyan"), (scale, "dim"))
    if scores := status.evaluation:
        parts = [f"{scores.last.describe()} at step {scores.last.step}"]
        if scores.best and scores.best != scores.last:
            parts.append(f"best {scores.best.describe()} at step {scores.best.step}")
        if scores.first != scores.last:
            parts.append(f"from {scores.first.describe()}")
        yield "Held-out", Text(plain(", ".join(parts)))
        if passes := scores.last.describe_passes():
            yield "", Text(plain(passes))
        benchmarks = (scores.last.benchmarks or {}).items()
        yield from _labelled("Benchmarks", (f"{name} {benchmark.describe_all()}" for name, benchmark in benchmarks))


def _warnings(status: RLJobStatus) -> Iterator[str]:
    for each in status.conditions:
        holds = each.status == "True"
        if each.message != status.message and (each.type in (*ALERTS, *NOTICES) if holds else each.type == DURABLE):
            yield f"{each.type if holds else each.reason}: {each.message}"


def _use(status: RLJobStatus) -> Iterator[str]:
    parts = []
    if usage := status.usage:
        parts += [f"{usage.gpus} GPUs"] * bool(usage.gpus) + [f"{usage.gpu_hours:,.1f} GPU-hours"]
    if trend := status.trend:
        shares = {"trainer": trend.trainer_idle, "engines": trend.engines_idle}
        parts += [f"{role} idle {share:.0%}" for role, share in shares.items() if share is not None]
    yield from filter(None, [", ".join(parts)])


def _pods(pods: Sequence[PodState], attempt: int) -> Iterator[str]:
    states: dict[str, Counter[str]] = defaultdict(Counter)
    for pod in pods:
        if pod.state != "Completed" and (pod.attempt == attempt or pod.state in ("Running", "Terminating")):
            states[pod.role][pod.state] += 1
    for role in filter(states.__contains__, ROLES):
        yield f"{role:10} " + ", ".join(f"{count} {state}" for state, count in states[role].most_common())


def _attempts(status: RLJobStatus) -> Iterator[str]:
    for each in reversed(status.history):
        yield f"{each.attempt} ended at step {each.step}, {_ago(each.time)}. {each.reason}: {each.message}".rstrip(": ")


def _saved(status: RLJobStatus) -> Iterator[str]:
    if saved := status.checkpoint:
        yield f"latest{' and best' * (saved.best == saved.latest)}, step {saved.latest.step}: {saved.latest.uri}"
        if saved.best and saved.best != saved.latest:
            yield f"best, step {saved.best.step}: {saved.best.uri}"


def _ago(moment: datetime) -> str:
    return f"{duration((now() - moment).total_seconds())} ago"
