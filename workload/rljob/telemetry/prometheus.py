"""A driver's Prometheus metrics. Their labels take only the spec's environments and a few fixed words."""

import logging
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics, start_http_server

from rljob_api.base import Json

log = logging.getLogger(__name__)
PREFIX = "rljob_training"
STOP_REASONS = ("stop", "length", "terminated", "truncated", "maxTurns", "context", "error", "fault")
PARTS = {"sample": "sampleSeconds", "learn": "learnSeconds", "send": "sendSeconds"}
IDLE = {"trainer": "trainerIdleShare", "inference": "enginesIdleShare"}
FIGURES = {
    "loss": ("loss", "The last step's loss."),
    "gradient_norm": ("gradientNorm", "The last step's, before clipping."),
    "entropy": ("entropy", "The last step's mean over its trained tokens."),
    "mismatch": ("mismatch", "How far the engines' probabilities were from the trainer's."),
    "staleness": ("staleness", "The mean age of the weights that episodes were sampled with, in updates."),
    "no_signal_ratio": ("noSignalShare", "The share of the last step's groups whose rewards were all equal."),
}


class PrometheusMetrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        own: Json = {"namespace": PREFIX, "registry": self.registry}
        self._reward = Gauge("reward", "The newest mean reward.", ["environment", "split"], **own)
        self._episodes = Counter("episodes", "Episodes played for training.", ["environment", "stop_reason"], **own)
        self._faults = Counter("episode_faults", "Those of them that got no reward.", ["environment"], **own)
        unscored = "Episodes of the newest evaluation that got no reward."
        self._unscored = Gauge("held_out_unscored", unscored, ["environment", "cause"], **own)
        self._tokens = Counter("tokens", "Tokens sampled for training.", **own)
        self._transitions = Counter("transitions", "Steps of Gymnasium and PettingZoo environments.", **own)
        self._parts = Counter("part_seconds", "Time in each part of a step.", ["part"], **own)
        self._idle = Counter("idle_seconds", "Of the steps' time, what a role spent waiting.", ["role"], **own)
        buckets = [2.0**power for power in range(13)]
        self._steps = Histogram("step_duration_seconds", "From one step's end to the next.", buckets=buckets, **own)
        self._figures = {key: Gauge(name, meaning, **own) for name, (key, meaning) in FIGURES.items()}
        for gauge in self._figures.values():
            gauge.set(float("nan"))

    def serve(self, address: str, port: int) -> None:
        try:
            start_http_server(port, address, self.registry)
        except OSError as error:  # As when two drivers share a host's network.
            log.warning("Metrics cannot be served on port %d: %s", port, error.strerror)

    def expect(self, environments: Sequence[str]) -> None:
        """Prometheus sees a counter's first rise only if it has seen it at 0."""
        for name in environments:
            self._faults.labels(name)
            for reason in STOP_REASONS:
                self._episodes.labels(name, reason)

    def add(self, line: Json) -> None:
        """A line of metrics.jsonl, or an evaluation before the first."""
        for split, summary in (("train", line), ("eval", line.get("evaluation", {}))):
            for name, own in summary.get("environments", {}).items():
                if own["reward"] is not None:
                    self._reward.labels(name, split).set(own["reward"])
        for name, own in line.get("evaluation", {}).get("environments", {}).items():
            for cause in ("faulted", "lost"):
                self._unscored.labels(name, cause).set(own.get(cause, 0))
        if line["step"]:
            self._count(line)

    def add_reported(self, line: Json) -> None:
        """Of an entrypoint."""
        if line["reward"] is not None:
            self._reward.labels("entrypoint", "train").set(line["reward"])
        self._steps.observe(line["seconds"])

    def _count(self, line: Json) -> None:
        for name, own in line["environments"].items():
            self._faults.labels(name).inc(own["faulted"])
            for reason, count in own["stopReasons"].items():
                self._episodes.labels(name, reason if reason in STOP_REASONS else "other").inc(count)
        self._tokens.inc(line.get("tokens", 0))
        self._transitions.inc(line.get("transitions", 0))
        self._steps.observe(wall := line["wallSeconds"])
        for part, key in PARTS.items():
            self._parts.labels(part).inc(line[key])
        self._parts.labels("other").inc(max(wall - line["seconds"], 0))
        for role, key in IDLE.items():
            self._idle.labels(role).inc(wall * line.get(key, 0))
        for key, gauge in self._figures.items():
            gauge.set(float("nan") if line.get(key) is None else line[key])
