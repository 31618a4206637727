"""Starts a language-model job's trainer ranks, engines and rollout workers, and replaces those that are lost."""

import contextlib
import logging
import statistics
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import replace
from typing import Any, Concatenate

from rljob import machine
from rljob.actors import watchdog
from rljob.actors.base import Future, Handle, Location, P, R
from rljob.actors.pool import ActorPool
from rljob.actors.supervisor import ActorLost, ActorSupervisor
from rljob.algorithms.distribution import Distribution
from rljob.inference.engine import EngineConfig
from rljob.jobs.language import memory, placement, resuming
from rljob.jobs.language.actors import EngineActor, EngineKind, RolloutActor, TrainerActor
from rljob.jobs.language.plan import LanguagePlan
from rljob.rollout.worker import RolloutConfig
from rljob.runs.degraded import DegradedCondition
from rljob.runs.phases import PhaseTimer
from rljob.sandboxes.broker import BrokerAddress
from rljob.training.messages import TrainerConfig
from rljob.weights.rendezvous import GroupRank
from rljob_api.reasons import Reason

log = logging.getLogger(__name__)


class LanguageActors:
    def __init__(
        self,
        plan: LanguagePlan,
        phases: PhaseTimer,
        supervisor: ActorSupervisor,
        troubles: DegradedCondition,
        distribution: Distribution,
        broker: BrokerAddress | None,
        rate_scale: float,
    ) -> None:
        self._plan = plan
        self._rate_scale = rate_scale
        self._spec = spec = plan.spec
        self._supervisor = supervisor
        self._wait = supervisor.wait
        self._engine_kind: EngineKind = "vllm" if plan.resolved.engine == "vllm" else "transformers"

        phases.enter_startup(Reason.WAITING_FOR_WORKERS)
        actors = placement.place(spec, supervisor)
        self.ranks = [rank.actor for rank in actors.ranks]
        self.serving = [engine.actor for engine in actors.engines]
        describing = [*self.call_ranks(TrainerActor.describe), *self.call_engines(EngineActor.describe)]
        machines = self._wait(describing)
        of_ranks, of_engines = machines[: len(self.ranks)], machines[len(self.ranks) :]
        for role, own in (("trainer", of_ranks), ("inference", of_engines)):
            if size := min((each.gpu_bytes for each in own), default=0):
                memory.require_on_gpu(plan.job, role, size, bf16=all(each.native_bf16 for each in own))
        machine.require_lockable_memory(machines if plan.sends_over_nccl else of_ranks)
        self.bf16 = all(each.native_bf16 for each in of_ranks)
        self.ranks_on_a_node = max(Counter(each.boot_id for each in of_ranks).values(), default=0)

        phases.enter_startup(Reason.LOADING_MODEL)
        self._of_worker = RolloutConfig(
            resuming.scored_under(spec, plan.resolved.rules),
            plan.model,
            plan.resolved.max_length,
            plan.bundle,
            broker,
        )
        self._of_engines = list(self._engine_configs(of_engines))
        starting = [
            supervisor.serialize_start(worker.call(RolloutActor.start, self._of_worker, self.serving))
            for worker in actors.workers
        ]
        starting += [
            supervisor.serialize_start(engine.call(EngineActor.start, self._engine_kind, config))
            for engine, config in zip(self.serving, self._of_engines, strict=True)
        ]
        if spec.colocated:
            self._wait(starting)  # vLLM counts all memory that a GPU loses while it starts as its own.
            self._wait(self.call_engines(EngineActor.sleep))
        if self.ranks:
            self._start_trainer(of_ranks, distribution, phases)

        phases.enter_startup(Reason.CONNECTING_ENGINES)
        self._wait(starting)
        self.engines = ActorPool("engine", self.serving, supervisor, troubles.set_failure, spec.timeouts.startup)
        self.workers = ActorPool(
            "rollout worker", actors.workers, supervisor, troubles.set_failure, spec.timeouts.startup
        )
        self._announced = (self.serving, actors.workers)

    def start_healing(self) -> None:
        """What fails during the start would fail again. A colocated engine could not start beside the trainer."""
        spec, supervisor = self._spec, self._supervisor

        def spawn_engine(slot: int) -> tuple[Handle[EngineActor], Future[Location]]:
            engine = placement.spawn_engine(spec, supervisor, slot)
            start = engine.call(EngineActor.start_as_replacement, self._engine_kind, self._of_engines[slot])
            return engine, supervisor.serialize_start(start)

        def spawn_worker(slot: int) -> tuple[Handle[RolloutActor], Future[Location]]:
            worker = placement.spawn_worker(supervisor, slot)
            return worker, supervisor.serialize_start(worker.call(RolloutActor.start_as_replacement, self._of_worker))

        self.engines.spawn = None if spec.colocated else spawn_engine
        self.workers.spawn = spawn_worker

    def update_workers(self) -> None:
        """Replaces lost rollout workers, and tells all workers of any change in the serving engines."""
        self.workers.poll()
        current = (self.serving, self.workers.members)
        if current != self._announced:
            self._announced = current
            for worker in self.workers.members:
                worker.call(RolloutActor.use, self.serving)

    def engines_idle_share(self) -> float | None:
        """Since it was last asked. An engine that is slow to answer, or lost, is left out."""
        shares, deadline = list[float](), time.monotonic() + 1
        for call in [engine.call(EngineActor.idle_share) for engine in self.engines.members]:
            with contextlib.suppress(ActorLost):
                shares += map(
                    self._supervisor.result, self._supervisor.ready([call], max(deadline - time.monotonic(), 0))
                )
        return round(statistics.fmean(shares), 3) if shares else None

    def call_ranks(
        self, method: Callable[Concatenate[TrainerActor, P], Coroutine[Any, Any, R]], *args: P.args, **kwargs: P.kwargs
    ) -> list[Future[R]]:
        return [rank.call(method, *args, **kwargs) for rank in self.ranks]

    def call_engines(
        self, method: Callable[Concatenate[EngineActor, P], Coroutine[Any, Any, R]], *args: P.args, **kwargs: P.kwargs
    ) -> list[Future[R]]:
        return [engine.call(method, *args, **kwargs) for engine in self.serving]

    def wait_for_passes(self, calls: list[Future[R]]) -> R:
        """The first rank's result. Each forward pass of any rank counts as progress."""
        return watchdog.wait_while_advancing(self._supervisor, self.ranks, calls)[0]

    def _start_trainer(self, machines: list[machine.Machine], distribution: Distribution, phases: PhaseTimer) -> None:
        self.rendezvous = self._supervisor.get(self.ranks[0].call(TrainerActor.open_meeting_point))
        self._wait(list(self._start_ranks(machines, distribution)))
        phases.enter_startup(Reason.REHEARSING)
        for notice in self.wait_for_passes(self.call_ranks(TrainerActor.rehearse)):
            log.warning("%s", notice)
        self._report_transport(len({each.boot_id for each in machines}))

    def _start_ranks(self, machines: list[machine.Machine], distribution: Distribution) -> Iterator[Future[None]]:
        spec, plan = self._spec, self._plan
        log.info("Trainer: %d ranks, ZeRO-%d, %s", len(machines), plan.resolved.zero, "bf16" if self.bf16 else "fp32")
        runs_code = spec.algorithm.advantage.function or spec.algorithm.loss.function
        for number, (rank, threads) in enumerate(zip(self.ranks, machine.thread_counts(machines), strict=True)):
            config = TrainerConfig(
                model=plan.model,
                algorithm=spec.full_algorithm,
                distribution=distribution,
                sharding=replace(plan.job.sharding, bf16=self.bf16),
                lora=plan.job.shape.lora,
                max_length=plan.resolved.max_length,
                steps=spec.steps,
                rate_scale=self._rate_scale,
                seed=spec.seed,
                gpu=spec.trainer.gpus > 0,
                threads=threads,
                code=plan.bundle if runs_code else None,
            )
            yield rank.call(TrainerActor.start, config, GroupRank(self.rendezvous, number, len(machines)))

    def _engine_configs(self, machines: list[machine.Machine]) -> Iterator[EngineConfig]:
        spec, plan = self._spec, self._plan
        log.info("Engines: %d (%s)", len(machines), plan.resolved.engine)
        for each, threads in zip(machines, machine.thread_counts(machines), strict=True):
            yield EngineConfig(
                model=plan.model,
                max_length=plan.resolved.max_length,
                bf16=each.native_bf16,
                threads=threads,
                gpus=spec.inference.tensor_parallel if spec.engines_have_gpus else 0,
                gpu_memory_utilization=plan.job.gpu_share,
                lora=plan.job.shape.lora,
                sleeps=spec.colocated,
                arguments=spec.inference.engine_args,
            )

    def _report_transport(self, nodes: int) -> None:
        found = {name for name in self._wait(self.call_ranks(TrainerActor.transport)) if name}
        if "Socket" in found and nodes > 1:
            log.warning(
                "NCCL joins the trainer's %d nodes over TCP. For InfiniBand, the pods need its devices: "
                "see docs/gpus.md.",
                nodes,
            )
        elif found:
            log.info("NCCL's network: %s", ", ".join(sorted(found)))
