"""The driver's Prometheus metrics.

To bound their cardinality, labels take only the names of the spec's environments and a few fixed values.
"""

import logging
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics, start_http_server

from rljob.episodes import LOST_STOP_REASON
from rljob_api.base import Json

log = logging.getLogger(__name__)
PREFIX = "rljob_training"
STOP_REASONS = ("stop", "length", "terminated", "truncated", "maxTurns", "context", "error", "fault")
SANDBOX_STOP_REASONS = ("agentError", "timeout", "output", "processes", "memory", "sandboxDied", LOST_STOP_REASON)
LABELLED_STOP_REASONS = STOP_REASONS + SANDBOX_STOP_REASONS
# The key in metrics.jsonl for each value of the labels `part` and `role`.
SECONDS_KEY_BY_PART = {"sample": "sampleSeconds", "learn": "learnSeconds", "send": "sendSeconds"}
IDLE_KEY_BY_ROLE = {"trainer": "trainerIdleShare", "inference": "enginesIdleShare"}
# The gauges that copy one value of the last step: their name, their key in metrics.jsonl, and their help text.
STEP_GAUGES = {
    "loss": ("loss", "The last step's loss."),
    "gradient_norm": ("gradientNorm", "The last step's gradient norm, before clipping."),
    "entropy": ("entropy", "The mean entropy over the last step's trained tokens."),
    "mismatch": ("mismatch", "How far the engines' probabilities were from the trainer's."),
    "staleness": ("staleness", "The mean age of the weights that episodes were sampled with, in steps."),
    "no_signal_ratio": ("noSignalShare", "The share of the last step's groups whose rewards were all equal."),
    "routing_mismatch_ratio": (
        "routingMismatch",
        "The share of replayed experts that the trainer would not have chosen.",
    ),
    "cache_used_ratio": ("cacheUsedShare", "The mean share of the engines' KV cache that running requests held."),
    "prefix_hit_ratio": ("prefixHitShare", "The share of prompt tokens that the engines found in their cache."),
    "room_wait_seconds": ("roomWaitSeconds", "The mean time that an episode waited for room in an engine's cache."),
}


class PrometheusMetrics:
    """Exports the lines of metrics.jsonl as Prometheus metrics."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        common: Json = {"namespace": PREFIX, "registry": self.registry}
        self._reward = Gauge("reward", "The latest mean reward.", ["environment", "split"], **common)
        self._held_out_loss = Gauge("held_out_loss", "The latest held-out loss of sft.", ["environment"], **common)
        self._episodes = Counter("episodes", "Training episodes run.", ["environment", "stop_reason"], **common)
        self._faults = Counter("episode_faults", "Training episodes that got no reward.", ["environment"], **common)
        self._unscored = Gauge(
            "held_out_unscored",
            "Episodes of the latest evaluation that got no reward.",
            ["environment", "cause"],
            **common,
        )
        self._tokens = Counter("tokens", "Tokens sampled for training.", **common)
        self._transitions = Counter("transitions", "Steps of Gymnasium and PettingZoo environments.", **common)
        self._preemptions = Counter("preemptions", "Requests that a full KV cache made an engine set aside.", **common)
        self._part_seconds = Counter("part_seconds", "Time in each part of a step.", ["part"], **common)
        self._idle_seconds = Counter("idle_seconds", "Step time that a role spent waiting.", ["role"], **common)
        self._step_duration = Histogram(
            "step_duration_seconds",
            "Time from the end of one step to the end of the next.",
            buckets=[2.0**power for power in range(13)],
            **common,
        )
        self._step_gauges = {key: Gauge(name, help_text, **common) for name, (key, help_text) in STEP_GAUGES.items()}
        for gauge in self._step_gauges.values():
            gauge.set(float("nan"))

    def serve(self, address: str, port: int) -> None:
        """Starts the HTTP server, or only logs a warning if the port cannot be bound."""
        try:
            start_http_server(port, address, self.registry)
        except OSError as error:  # For example, two drivers may share a host's network.
            log.warning("Metrics cannot be served on port %d: %s", port, error.strerror)

    def init_counters(self, environments: Sequence[str]) -> None:
        """Exports each environment's counters at 0. Prometheus misses a counter's first increase otherwise."""
        for name in environments:
            self._faults.labels(name)
            for reason in LABELLED_STOP_REASONS:
                self._episodes.labels(name, reason)

    def add(self, line: Json) -> None:
        """Records a line of metrics.jsonl, or the evaluation before the first step, given as a line of step 0."""
        evaluation = line.get("evaluation", {})
        for split, summary in (("train", line), ("eval", evaluation)):
            for name, stats in summary.get("environments", {}).items():
                if stats["reward"] is not None:
                    self._reward.labels(name, split).set(stats["reward"])
        for name, stats in evaluation.get("environments", {}).items():
            if "loss" in stats:
                self._held_out_loss.labels(name).set(stats["loss"])
            for cause in ("faulted", "lost"):
                self._unscored.labels(name, cause).set(stats.get(cause, 0))
        if line["step"]:
            self._add_training_step(line)

    def add_reported(self, line: Json) -> None:
        """Records a step that an entrypoint has reported through `rljob.client`."""
        if line["reward"] is not None:
            self._reward.labels("entrypoint", "train").set(line["reward"])
        self._step_duration.observe(line["seconds"])

    def _add_training_step(self, line: Json) -> None:
        for name, stats in line["environments"].items():
            self._faults.labels(name).inc(stats["faulted"])
            for reason, count in stats["stopReasons"].items():
                self._episodes.labels(name, reason if reason in LABELLED_STOP_REASONS else "other").inc(count)
        self._tokens.inc(line.get("tokens", 0))
        self._transitions.inc(line.get("transitions", 0))
        self._preemptions.inc(line.get("preemptions", 0))
        wall_seconds = line["wallSeconds"]
        self._step_duration.observe(wall_seconds)
        for part, key in SECONDS_KEY_BY_PART.items():
            self._part_seconds.labels(part).inc(line[key])
        self._part_seconds.labels("other").inc(max(wall_seconds - line["seconds"], 0))
        for role, key in IDLE_KEY_BY_ROLE.items():
            self._idle_seconds.labels(role).inc(wall_seconds * line.get(key, 0))
        for key, gauge in self._step_gauges.items():
            gauge.set(float("nan") if line.get(key) is None else line[key])
