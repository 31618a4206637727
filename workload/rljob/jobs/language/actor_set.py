"""Starts a language-model job's actors, and keeps the engines supplied with the trainer's weights."""

import contextlib
import logging
import statistics
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import replace
from typing import Any, Concatenate, Literal

from rljob_api.reasons import Reason

from rljob import machine
from rljob.actors import watchdog
from rljob.actors.base import Future, Handle, Location, P, R
from rljob.actors.pool import ActorPool
from rljob.actors.supervisor import ActorLost, ActorSupervisor
from rljob.algorithms.distribution import Distribution
from rljob.inference.engine import EngineConfig
from rljob.jobs.inputs import resume_checks
from rljob.jobs.language import memory, placement
from rljob.jobs.language.actors import EngineActor, EngineKind, RolloutActor, TrainerActor
from rljob.jobs.language.plan import LanguagePlan
from rljob.rollout.worker import RolloutConfig
from rljob.runs.degraded import DegradedCondition
from rljob.runs.phases import PhaseTimer
from rljob.sandboxes.broker import BrokerAddress
from rljob.training.messages import TrainerConfig
from rljob.weights.broadcast import BroadcastFailed, GroupRank
from rljob_api.errors import Failure

log = logging.getLogger(__name__)
Turn = Literal["trainer", "transfer", "engines"]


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

        phases.start(Reason.WAITING_FOR_WORKERS)
        actors = placement.place(spec, supervisor)
        self.ranks = [rank.actor for rank in actors.ranks]
        self._serving = [engine.actor for engine in actors.engines]
        describing = [*self.call_ranks(TrainerActor.describe), *self.call_engines(EngineActor.describe)]
        machines = self._wait(describing)
        of_ranks, of_engines = machines[: len(self.ranks)], machines[len(self.ranks) :]
        for role, own in (("trainer", of_ranks), ("inference", of_engines)):
            if size := min((each.gpu_bytes for each in own), default=0):
                memory.require_on_gpu(plan.job, role, size, bf16=all(each.quick_bf16 for each in own))
        machine.require_lockable_memory(machines if self._nccl else of_ranks)
        self.bf16 = all(each.quick_bf16 for each in of_ranks)
        self.ranks_on_a_node = max(Counter(each.boot_id for each in of_ranks).values(), default=0)

        phases.start(Reason.LOADING_MODEL)
        self._of_worker = RolloutConfig(
            resume_checks.scored_as_it_was_meant(spec, plan.resolved.rules),
            plan.model,
            plan.resolved.max_length,
            plan.bundle,
            broker,
        )
        self._of_engines = list(self._engine_configs(of_engines))
        starting = [
            supervisor.staggered(worker.call(RolloutActor.start, self._of_worker, self._serving))
            for worker in actors.workers
        ]
        starting += [
            supervisor.staggered(engine.call(EngineActor.start, self._engine_kind, config))
            for engine, config in zip(self._serving, self._of_engines, strict=True)
        ]
        if spec.colocated:
            self._wait(starting)  # vLLM counts all memory that a GPU loses while it starts as its own.
            self._wait(self.call_engines(EngineActor.sleep))
        self._turn: Turn = "trainer"
        if self.ranks:
            self._start_trainer(of_ranks, distribution, phases)

        phases.start(Reason.CONNECTING_ENGINES)
        self._wait(starting)
        self.engines = ActorPool("engine", self._serving, supervisor, troubles.note, spec.timeouts.startup)
        self.workers = ActorPool("rollout worker", actors.workers, supervisor, troubles.note, spec.timeouts.startup)
        self._generation = 0
        self._version = 0
        self._told = (self._serving, actors.workers)
        if self.ranks:
            self._connect()

    def start_healing(self) -> None:
        """What fails during the start would fail again. A colocated engine could not start beside the trainer."""
        spec, supervisor = self._spec, self._supervisor

        def spawn_engine(slot: int) -> tuple[Handle[EngineActor], Future[Location]]:
            engine = placement.spawn_engine(spec, supervisor, slot)
            start = engine.call(EngineActor.start_as_replacement, self._engine_kind, self._of_engines[slot])
            return engine, supervisor.staggered(start)

        def spawn_worker(slot: int) -> tuple[Handle[RolloutActor], Future[Location]]:
            worker = placement.spawn_worker(supervisor, slot)
            return worker, supervisor.staggered(worker.call(RolloutActor.start_as_replacement, self._of_worker))

        self.engines.spawn = None if spec.colocated else spawn_engine
        self.workers.spawn = spawn_worker

    def tend(self) -> None:
        """The ranks must be idle. A new engine gets requests only once it has the current weights."""
        self.engines.poll()
        if not self.ranks:
            self._serving = self.engines.members
        elif any(engine not in self._serving for engine in self.engines.members):
            self.send_weights(self._version)
        self.workers.poll()
        if (now := (self._serving, self.workers.members)) != self._told:
            self._told = now
            for worker in self.workers.members:
                worker.call(RolloutActor.use, self._serving)

    def send_weights(self, version: int) -> None:
        """To the engines that there are. Any other gets them as it arrives."""
        self._version = version
        self.give_turn("transfer")
        self.engines.health_check()
        if not (engines := self.engines.members):
            return
        # Should one be lost while the group is made, or under NCCL, a rank may wait for ever. That ends the attempt.
        if engines != self._serving:
            self._serving, self._generation = engines, self._generation + 1
            self._connect()
        sending = self.call_ranks(TrainerActor.send_weights, self._plan.resolved.engine == "vllm")
        try:
            self._wait([*sending, *self.call_engines(EngineActor.receive_weights, version)])
        except Failure as failure:
            if self._nccl:
                raise
            self._give_up_transfer(sending, failure)

    def _give_up_transfer(self, sending: list[Future[None]], cause: Failure) -> None:
        """Each engine may have only some of the weights, or wait for the one that is gone. So none goes on serving."""
        self._await_senders(self._supervisor.ready(sending, timeout=0))
        receiving, self._serving = self._serving, []
        for engine in receiving:
            self.engines.replace(engine, cause)
        self._await_senders(sending)

    def _await_senders(self, calls: list[Future[None]]) -> None:
        """Raises if a rank has failed of itself."""
        while calls:
            for call in self._supervisor.ready(calls):
                calls = [each for each in calls if each != call]
                with contextlib.suppress(BroadcastFailed):
                    self._supervisor.result(call)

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
        return [engine.call(method, *args, **kwargs) for engine in self._serving]

    def wait_for_passes(self, calls: list[Future[R]]) -> R:
        """The first rank's result. Each forward pass of any rank counts as progress."""
        return watchdog.wait_while_advancing(self._supervisor, self.ranks, calls)[0]

    def abandon_episodes(self) -> None:
        """Frees the trainer's GPUs without waiting for the replies under way. No episode can be played afterwards."""
        if self._spec.colocated and self._turn != "trainer":
            for worker in self.workers.members:
                self._supervisor.runtime.kill(worker)
            self._wait(self.call_engines(EngineActor.abort_and_sleep))
            self._wait(self.call_ranks(TrainerActor.fetch))
            self._turn = "trainer"

    def give_turn(self, turn: Turn) -> None:
        """One side always leaves before the other comes. For a transfer, the trainer leaves only what it sends."""
        if not self._spec.colocated or turn == self._turn:
            return
        if turn == "trainer":
            self._wait(self.call_engines(EngineActor.sleep))
            self._wait(self.call_ranks(TrainerActor.fetch))
        else:
            assert self._turn != "engines"
            self._wait(self.call_ranks(TrainerActor.park, turn == "transfer"))
            self._wait(self.call_engines(EngineActor.wake, turn == "transfer"))
        self._turn = turn

    def _start_trainer(self, machines: list[machine.Machine], distribution: Distribution, phases: PhaseTimer) -> None:
        self._place = self._supervisor.get(self.ranks[0].call(TrainerActor.open_meeting_point))
        self._wait(list(self._start_ranks(machines, distribution)))
        phases.start(Reason.REHEARSING)
        for notice in self.wait_for_passes(self.call_ranks(TrainerActor.rehearse)):
            log.warning("%s", notice)
        self._report_transport(len({each.boot_id for each in machines}))

    def _start_ranks(self, machines: list[machine.Machine], distribution: Distribution) -> Iterator[Future[None]]:
        spec, plan = self._spec, self._plan
        log.info("Trainer: %d ranks, ZeRO-%d, %s", len(machines), plan.resolved.zero, "bf16" if self.bf16 else "fp32")
        runs_code = spec.algorithm.advantage.function or spec.algorithm.loss.function
        for number, (rank, threads) in enumerate(zip(self.ranks, machine.share_cores(machines), strict=True)):
            config = TrainerConfig(
                model=plan.model,
                algorithm=spec.recipe,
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
            yield rank.call(TrainerActor.start, config, GroupRank(self._place, number, len(machines)))

    def _engine_configs(self, machines: list[machine.Machine]) -> Iterator[EngineConfig]:
        spec, plan = self._spec, self._plan
        log.info("Engines: %d (%s)", len(machines), plan.resolved.engine)
        for each, threads in zip(machines, machine.share_cores(machines), strict=True):
            yield EngineConfig(
                model=plan.model,
                max_length=plan.resolved.max_length,
                bf16=each.quick_bf16,
                threads=threads,
                gpus=spec.inference.tensor_parallel if spec.engines_have_gpus else 0,
                gpu_memory_utilization=plan.job.gpu_share,
                lora=plan.job.shape.lora,
                sleeps=spec.colocated,
                arguments=spec.inference.engine_args,
            )

    @property
    def _nccl(self) -> bool:
        """NCCL refuses two members on one GPU. An adapter goes to the engine's disk, so not to each of its GPUs."""
        spec = self._spec
        apart = spec.trainer.gpus > 0 and spec.inference.gpus > 0
        return apart and self._plan.resolved.engine == "vllm" and not spec.model.lora

    def _connect(self) -> None:
        width, engines = 1 if self._spec.model.lora else self._spec.inference.tensor_parallel, self._serving
        first = GroupRank(self._place, 0, 1 + len(engines) * width, self._nccl, self._generation)
        log.info("Weights go to the engines over %s", "NCCL" if self._nccl else "gloo")
        joining = [each.call(EngineActor.join, replace(first, rank=1 + n * width)) for n, each in enumerate(engines)]
        self._wait([*joining, *self.call_ranks(TrainerActor.open_channel, first)])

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
