"""Prometheus metrics of the operator itself, and of each job as its status shows it."""

from collections.abc import Callable, Iterable, Iterator

from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rljob_api.base import Json
from rljob_api.conditions import NOTICES
from rljob_api.status import ALERTS, Phase, RLJobStatus, now

RECONCILE_SECONDS = Histogram("rljob_operator_reconcile_duration_seconds", "Time spent on one look at a job.")
RECONCILE_ERRORS = Counter("rljob_operator_reconcile_errors", "Looks at a job that ended in an error.")
API_REQUESTS = Counter(
    "rljob_operator_api_requests", "Calls to the API server, apart from watches.", ["method", "kind"]
)
LEADER = Gauge("rljob_operator_leader", "1 for the replica that holds the Lease.")
STATUS_WRITES = Counter("rljob_operator_status_writes", "Statuses written.")

LABELS = ["namespace", "rljob"]
Reading = Callable[[RLJobStatus], float | None]
GAUGES: dict[str, tuple[str, Reading]] = {
    "step": ("The last finished step.", lambda status: status.step),
    "last_step_timestamp_seconds": (
        "When that step finished.",
        lambda status: status.last_step_time.timestamp() if status.last_step_time else None,
    ),
    "mean_step_seconds": (
        "What a step has taken of late, with evaluations and saves.",
        lambda status: status.trend.seconds_per_step if status.trend else None,
    ),
    "saved_step": (
        "The step in the newest checkpoint.",
        lambda status: status.checkpoint.latest.step if status.checkpoint else 0,
    ),
    "gpus": ("GPUs that the job holds.", lambda status: status.usage.gpus if status.usage else 0),
}
COUNTERS: dict[str, tuple[str, Reading]] = {
    "restarts": ("Attempts after the first.", lambda status: status.restarts),
    "gpu_seconds": ("GPU time held.", lambda status: 3600 * status.usage.hours_at(now()) if status.usage else 0),
}


class Jobs(Collector):
    """Read when it is scraped, so a job's series end with the job."""

    def __init__(self, jobs: Callable[[], Iterable[Json]]) -> None:
        self._jobs = jobs

    def collect(self) -> Iterator[Metric]:
        jobs = list(self._jobs())
        names = [(job["metadata"]["namespace"], job["metadata"]["name"]) for job in jobs]
        statuses = dict(zip(names, (RLJobStatus.model_validate(job.get("status", {})) for job in jobs), strict=True))

        counts = GaugeMetricFamily("rljob_operator_jobs", "RLJobs in each phase.", labels=["phase"])
        for phase in Phase:
            counts.add_metric([phase], sum(status.phase == phase for status in statuses.values()))
        phases = GaugeMetricFamily("rljob_job_phase", "1 for the job's phase.", labels=[*LABELS, "phase"])
        troubles = GaugeMetricFamily("rljob_job_condition", "1 while the trouble holds.", labels=[*LABELS, "condition"])
        steps = GaugeMetricFamily("rljob_job_planned_steps", "spec.steps.", labels=LABELS)
        for name, job in dict(zip(names, jobs, strict=True)).items():
            steps.add_metric(name, job["spec"].get("steps", 0))
            phases.add_metric([*name, (status := statuses[name]).phase], 1)
            holding = {each.type for each in status.conditions if each.status == "True"}
            for kind in (*ALERTS, *NOTICES) if status.phase == Phase.RUNNING else ():
                troubles.add_metric([*name, kind], kind in holding)
        yield from (counts, phases, troubles, steps)

        for kind_of, table in ((GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS)):
            for metric, (meaning, reading) in table.items():
                family = kind_of(f"rljob_job_{metric}", meaning, labels=LABELS)
                for name, status in statuses.items():
                    if (value := reading(status)) is not None:
                        family.add_metric(name, value)
                yield family
