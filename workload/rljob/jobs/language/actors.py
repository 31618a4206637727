"""Starts a language-model job's trainer ranks, engines and rollout workers, and replaces those that are lost."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import replace
from typing import Any, Concatenate

from rljob import machine
from rljob.actors import watchdog
from rljob.actors.base import Future, Handle, Location, P, R
from rljob.actors.hardware_check import HardwareCheck
from rljob.actors.pool import ActorPool
from rljob.actors.supervisor import ActorLost, ActorSupervisor
from rljob.algorithms.distribution import Distribution
from rljob.inference.engine import EngineConfig
from rljob.jobs.language import cache_room, device_users, fit_checks, placement, resuming
from rljob.jobs.language.engine_actor import EngineActor, EngineKind
from rljob.jobs.language.engine_usage import EngineUsage
from rljob.jobs.language.hosted_models import HostedModels
from rljob.jobs.language.plan import LanguagePlan
from rljob.jobs.language.rollout_actor import RolloutActor
from rljob.jobs.language.trainer_actor import TrainerActor
from rljob.machine import Machine
from rljob.rollout.worker import RolloutConfig
from rljob.runs.degraded import DegradedCondition
from rljob.runs.phases import PhaseTimer
from rljob.sandboxes.broker import BrokerAddress
from rljob.training.messages import TrainerConfig
from rljob.weights.rendezvous import GroupRank
from rljob_api.reasons import Reason

log = logging.getLogger(__name__)
USAGE_TIMEOUT_SECONDS = 1


class LanguageActors:
    """The driver's handles to all actors of a language-model job. The constructor returns once all have started.

    Attributes:
        ranks: The trainer's ranks, in rank order. Empty if the job has no trainer. A lost rank ends the attempt.
        engines: The pool of inference engines. A lost engine is replaced, unless it is colocated.
        serving_engines: The engines that the rollout workers may sample from. `WeightSync` updates this list, and
            adds a replacement only together with the current weights.
        workers: The pool of rollout workers.
        hosted: The actors of the reward models, and of a teacher with engines of its own.
        rendezvous: The address through which process groups form. It is set only if the job has a trainer.
        gpus_with_engines: Each rank's GPU as it was with only its engine started. It is set only if they share GPUs.
        bf16: Whether the trainer computes in bf16. It does if every rank's hardware supports that, and else in fp32.
        any_bf16: Whether the trainer or any engine computes in bf16.
        ranks_per_node: The largest number of ranks that share one node.
    """

    def __init__(
        self,
        plan: LanguagePlan,
        phases: PhaseTimer,
        supervisor: ActorSupervisor,
        degraded: DegradedCondition,
        distribution: Distribution,
        broker: BrokerAddress | None,
    ) -> None:
        """Starts the actors. `TrainerConfig` explains `distribution`."""
        self._plan = plan
        self._spec = plan.spec
        self._supervisor = supervisor
        self._distribution = distribution
        self._engine_kind: EngineKind = "vllm" if plan.resolved.engine == "vllm" else "transformers"

        phases.enter_startup(Reason.WAITING_FOR_WORKERS)
        placed = placement.spawn_all(self._spec, supervisor)
        self.ranks = [rank.actor for rank in placed.ranks]
        self.serving_engines = [engine.actor for engine in placed.engines]
        self.hosted = HostedModels(list(plan.frozen.values()), supervisor)

        phases.enter_startup(Reason.TESTING_DEVICES)
        hardware_check = HardwareCheck(supervisor, self._spec.timeouts.startup)
        hardware_check.test_devices(
            device_users.of(plan, self.ranks, self.serving_engines) + self.hosted.device_users()
        )
        rank_machines, engine_machines = self._describe_machines()
        self._check_machines(rank_machines, engine_machines)
        self.bf16 = all(hardware.native_bf16 for hardware in rank_machines)
        self.ranks_per_node = max(Counter(hardware.boot_id for hardware in rank_machines).values(), default=0)

        phases.enter_startup(Reason.LOADING_MODEL)
        self._worker_config = self._make_worker_config(broker)
        self._engine_configs = list(self._make_engine_configs(engine_machines))
        self.any_bf16 = self.bf16 or any(config.bf16 for config in self._engine_configs)
        hosted_calls = self.hosted.start()
        start_calls = self._start_workers(placed.workers)
        if not self._spec.colocated:
            start_calls += self._start_engines()
        if self.ranks:
            self._connect_ranks(hardware_check)
        if self._spec.colocated:
            start_calls += self._start_engines()
            # The trainer must wait: vLLM counts all GPU memory that is allocated during its start as its own.
            supervisor.wait(start_calls)
        if self._spec.colocated and self._spec.trainer.gpus:
            self.gpus_with_engines = supervisor.wait(self.call_ranks(TrainerActor.gpu_memory))
            supervisor.wait(self.call_engines(EngineActor.sleep))
        if self.ranks:
            self._start_trainer(rank_machines)
            phases.enter_startup(Reason.REHEARSING)
            self._rehearse()
            self._log_nccl_transport(rank_machines)

        phases.enter_startup(Reason.CONNECTING_ENGINES)
        supervisor.wait(start_calls)
        supervisor.wait(hosted_calls)
        if engine_machines:
            self._log_cache_room(engine_machines[0])
        timeout = self._spec.timeouts.startup
        self.engines = ActorPool("engine", self.serving_engines, supervisor, degraded.set_failure, timeout)
        self.workers = ActorPool("rollout worker", placed.workers, supervisor, degraded.set_failure, timeout)
        self._last_announced = (self.serving_engines, placed.workers)
        """The engines that the workers were last given, and the workers that were given them."""
        self.hosted.supervise(degraded, timeout)
        self._announce_hosted_models()

    def enable_replacement(self) -> None:
        """Lets the pools replace lost engines and rollout workers from now on.

        Call it once the job has started, because an actor that fails before then would only fail again. A colocated
        engine is never replaced, because it could not start while the trainer uses its GPUs.
        """
        self.engines.spawn = None if self._spec.colocated else self._spawn_replacement_engine
        self.workers.spawn = self._spawn_replacement_worker
        self.hosted.enable_replacement()

    def update_workers(self) -> None:
        """Replaces lost rollout workers and hosted models, and tells all workers of new engines and hosted models.

        The engines take back the room of a lost worker's episodes.
        """
        self.workers.poll()
        self.hosted.poll()
        if (self.hosted.members, self.workers.members) != self._last_announced_hosted:
            self._announce_hosted_models()
        current = (self.serving_engines, self.workers.members)
        if current != self._last_announced:
            for lost in set(self._last_announced[1]) - set(self.workers.members):
                self.call_engines(EngineActor.forget_worker, lost.id)
            self._last_announced = current
            for worker in self.workers.members:
                worker.call(RolloutActor.set_engines, self.serving_engines)

    def pop_engine_usage(self) -> list[EngineUsage]:
        """Returns each engine's measurements since the last call. One that is lost or slow to answer is left out."""
        deadline = time.monotonic() + USAGE_TIMEOUT_SECONDS
        calls = [engine.call(EngineActor.pop_usage) for engine in self.engines.members]
        usages = []
        for call in calls:
            with contextlib.suppress(ActorLost):
                if self._supervisor.ready([call], timeout=max(deadline - time.monotonic(), 0)):
                    usages.append(self._supervisor.result(call))
        return usages

    def call_ranks(
        self, method: Callable[Concatenate[TrainerActor, P], Coroutine[Any, Any, R]], *args: P.args, **kwargs: P.kwargs
    ) -> list[Future[R]]:
        """Starts the same call on every trainer rank."""
        return [rank.call(method, *args, **kwargs) for rank in self.ranks]

    def call_engines(
        self, method: Callable[Concatenate[EngineActor, P], Coroutine[Any, Any, R]], *args: P.args, **kwargs: P.kwargs
    ) -> list[Future[R]]:
        """Starts the same call on every serving engine."""
        return [engine.call(method, *args, **kwargs) for engine in self.serving_engines]

    def wait_for_ranks(self, calls: list[Future[R]]) -> R:
        """Waits for a long call on all ranks, and returns rank 0's result. Forward passes restart the stall timeout."""
        return watchdog.wait_while_advancing(self._supervisor, self.ranks, calls)[0]

    def _announce_hosted_models(self) -> None:
        """Tells every rollout worker which copies of the hosted models are ready."""
        members = self.hosted.members
        self._last_announced_hosted = (members, self.workers.members)
        if members:
            for worker in self.workers.members:
                worker.call(RolloutActor.set_hosted_models, members)

    def _describe_machines(self) -> tuple[list[Machine], list[Machine]]:
        """Returns the hardware of each rank, and that of each engine."""
        calls = [*self.call_ranks(TrainerActor.describe_machine), *self.call_engines(EngineActor.describe_machine)]
        machines = self._supervisor.wait(calls)
        return machines[: len(self.ranks)], machines[len(self.ranks) :]

    def _check_machines(self, rank_machines: list[Machine], engine_machines: list[Machine]) -> None:
        """Refuses the job, before the model is loaded, if a GPU is too small or NCCL cannot lock enough memory."""
        for role, machines in (("trainer", rank_machines), ("inference", engine_machines)):
            gpu_bytes = min((hardware.gpu_bytes for hardware in machines), default=0)
            if gpu_bytes:
                bf16 = all(hardware.native_bf16 for hardware in machines)
                fit_checks.require_fit_on_gpu(self._plan.memory_inputs, role, gpu_bytes, bf16=bf16)
        nccl_members = rank_machines + engine_machines if self._plan.sends_over_nccl else rank_machines
        machine.require_lockable_memory(nccl_members)

    def _make_worker_config(self, broker: BrokerAddress | None) -> RolloutConfig:
        plan = self._plan
        spec = resuming.spec_under_rules(plan.spec, plan.resolved.rules)
        hosted = {key: model for key, model in plan.frozen.items() if model.source.hosting}
        return RolloutConfig(spec, plan.model, plan.resolved.max_length, plan.bundle, broker, hosted=hosted)

    def _make_engine_configs(self, machines: list[Machine]) -> Iterator[EngineConfig]:
        spec = self._spec
        plan = self._plan
        if machines:
            log.info("Engines: %d (%s)", len(machines), plan.resolved.engine)
        # vLLM has no fp32 kernels for linear attention.
        needs_bf16 = self._engine_kind == "vllm" and plan.model_plan.shape.has_linear_attention
        for hardware, threads in zip(machines, machine.thread_counts(machines), strict=True):
            yield EngineConfig(
                model=plan.model,
                max_length=plan.resolved.max_length,
                bf16=hardware.native_bf16 or needs_bf16,
                threads=threads,
                gpus=spec.inference.tensor_parallel if spec.engines_have_gpus else 0,
                gpu_memory_utilization=plan.memory_inputs.gpu_memory_utilization,
                lora=plan.model_plan.adapter,
                sleeps=spec.colocated,
                arguments=spec.inference.engine_args,
                returns_experts=plan.wants_routing_replay,
            )

    def _make_trainer_config(self, threads: int) -> TrainerConfig:
        spec = self._spec
        plan = self._plan
        runs_user_code = spec.algorithm.advantage.function or spec.algorithm.loss.function
        return TrainerConfig(
            model=plan.model,
            algorithm=spec.full_algorithm,
            distribution=self._distribution,
            backend_settings=replace(plan.memory_inputs.backend_settings, bf16=self.bf16),
            lora=plan.model_plan.adapter,
            max_length=plan.resolved.max_length,
            steps=spec.steps,
            seed=spec.seed,
            gpu=spec.trainer.gpus > 0,
            threads=threads,
            code=plan.bundle if runs_user_code else None,
            loss_reads_reference=plan.memory_inputs.loss_reads_reference,
            teacher=plan.teacher.files if plan.teacher and not plan.teacher.source.hosting else None,
            warm_reference=plan.reference is not None,
        )

    def _start_workers(self, workers: list[Handle[RolloutActor]]) -> list[Future[None]]:
        """Begins to start the rollout workers, and returns the calls to wait for."""
        calls = []
        for worker in workers:
            config = replace(self._worker_config, worker_id=worker.id)
            calls.append(
                self._supervisor.serialize_start(worker.call(RolloutActor.start, config, self.serving_engines))
            )
        return calls

    def _start_engines(self) -> list[Future[None]]:
        """Begins to start the engines, and returns the calls to wait for."""
        return [
            self._supervisor.serialize_start(engine.call(EngineActor.start, self._engine_kind, config))
            for engine, config in zip(self.serving_engines, self._engine_configs, strict=True)
        ]

    def _connect_ranks(self, hardware_check: HardwareCheck) -> None:
        """Opens the rendezvous. If there are several ranks, forms their process group and tests its collectives."""
        self.rendezvous = self._supervisor.get(self.ranks[0].call(TrainerActor.open_rendezvous))
        world_size = len(self.ranks)
        if world_size == 1:
            return
        self._supervisor.wait(self.call_ranks(TrainerActor.import_backend))
        has_gpus = self._spec.trainer.gpus > 0
        calls = [
            rank.call(TrainerActor.test_collectives, GroupRank(self.rendezvous, number, world_size), has_gpus)
            for number, rank in enumerate(self.ranks)
        ]
        hardware_check.wait_for_collectives(self.ranks, calls, nccl=has_gpus)

    def _start_trainer(self, machines: list[Machine]) -> None:
        """Waits until every rank has loaded the model."""
        world_size = len(machines)
        log.info(
            "Trainer: %d ranks, ZeRO-%d, %s", world_size, self._plan.resolved.zero, "bf16" if self.bf16 else "fp32"
        )
        calls = []
        for number, (rank, threads) in enumerate(zip(self.ranks, machine.thread_counts(machines), strict=True)):
            member = GroupRank(self.rendezvous, number, world_size)
            calls.append(rank.call(TrainerActor.start, self._make_trainer_config(threads), member))
        self._supervisor.wait(calls)

    def _rehearse(self) -> None:
        """Has the trainer enable its optimizations and run its largest pass, so that a lack of memory shows now."""
        for notice in self.wait_for_ranks(self.call_ranks(TrainerActor.rehearse)):
            log.warning("%s", notice)

    def _log_cache_room(self, hardware: Machine) -> None:
        """Logs how many episodes fit in the cache that the first engine has allocated, with a warning if few do."""
        tokens = cache_room.longest_episode(self._plan)
        episodes = self._supervisor.get(self.serving_engines[0].call(EngineActor.episodes_that_fit, tokens))
        if not episodes:
            return
        room = cache_room.CacheRoom(episodes, tokens, hardware.gpu_bytes or None)
        if warning := cache_room.warning(self._plan, room):
            log.warning("%s", warning)
        else:
            log.info("%s", room)

    def _log_nccl_transport(self, rank_machines: list[Machine]) -> None:
        """Logs the network that NCCL chose for the trainer, with a warning if that is TCP between several nodes."""
        nodes = len({hardware.boot_id for hardware in rank_machines})
        transports = {name for name in self._supervisor.wait(self.call_ranks(TrainerActor.nccl_transport)) if name}
        if "Socket" in transports and nodes > 1:
            log.warning(
                "NCCL joins the trainer's %d nodes over TCP. For InfiniBand, the pods need its devices: "
                "see docs/gpus.md.",
                nodes,
            )
        elif transports:
            log.info("NCCL's network: %s", ", ".join(sorted(transports)))

    def _spawn_replacement_engine(self, slot: int) -> tuple[Handle[EngineActor], Future[Location]]:
        engine = placement.spawn_engine(self._spec, self._supervisor, slot)
        start = engine.call(EngineActor.start_as_replacement, self._engine_kind, self._engine_configs[slot])
        return engine, self._supervisor.serialize_start(start)

    def _spawn_replacement_worker(self, slot: int) -> tuple[Handle[RolloutActor], Future[Location]]:
        worker = placement.spawn_worker(self._supervisor, slot)
        start = worker.call(RolloutActor.start_as_replacement, replace(self._worker_config, worker_id=worker.id))
        return worker, self._supervisor.serialize_start(start)
