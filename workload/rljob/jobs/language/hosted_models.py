"""Starts the actors that host a job's frozen models, and replaces those that are lost."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

from rljob import machine
from rljob.actors.base import Future, Handle, Location, Placement
from rljob.actors.hardware_check import DeviceUser
from rljob.actors.pool import ActorPool
from rljob.actors.supervisor import ActorRecord, ActorSupervisor
from rljob.hardware.messages import DeviceNeeds
from rljob.inference.classifier_engine import ClassifierConfig
from rljob.inference.engine import EngineConfig
from rljob.jobs.language import frozen_memory
from rljob.jobs.language.classifier_actor import ClassifierActor
from rljob.jobs.language.engine_actor import EngineActor
from rljob.jobs.language.memory import BF16_BYTES
from rljob.machine import Machine
from rljob.models.classifier import MIN_BF16_PARAMETERS
from rljob.models.frozen import FrozenPlan
from rljob.runs.degraded import DegradedCondition
from rljob_api.errors import Failure

log = logging.getLogger(__name__)


class HostedModels:
    """The driver's handles to the copies of each hosted model: `ClassifierActor`s, or else `EngineActor`s.

    The constructor spawns the actors and waits until each has been scheduled. Then call `start`, and once its calls
    have finished, `supervise`.

    Attributes:
        pools: Each model's pool of actors, by the model's key.
    """

    def __init__(self, plans: Sequence[FrozenPlan], supervisor: ActorSupervisor) -> None:
        self._supervisor = supervisor
        self._models = [_ModelCopies(plan, supervisor) for plan in plans if plan.source.hosting]
        self.pools: dict[str, ActorPool[Any]] = {}
        for model in self._models:
            model.claim_devices()

    @property
    def members(self) -> dict[str, list[Handle[Any]]]:
        """The actors that are ready for work, by their model's key."""
        return {key: pool.members for key, pool in self.pools.items()}

    @property
    def bad_node(self) -> Failure | None:
        """The failure of an actor whose GPU is broken, for which the attempt must end."""
        return next((pool.bad_node for pool in self.pools.values() if pool.bad_node), None)

    def device_users(self) -> list[DeviceUser]:
        return [user for model in self._models for user in model.device_users()]

    def start(self) -> list[Future[Location]]:
        """Begins to load every copy, and returns the calls to wait for. Refuses a model whose GPUs are too small."""
        return [call for model in self._models for call in model.start()]

    def supervise(self, degraded: DegradedCondition, timeout: str) -> None:
        """Puts the started actors into pools. `timeout` limits the time that a model may have no working copy."""
        for model in self._models:
            pool = ActorPool(model.noun, model.actors, self._supervisor, degraded.set_failure, timeout)
            self.pools[model.plan.source.key] = pool

    def enable_replacement(self) -> None:
        for model in self._models:
            self.pools[model.plan.source.key].spawn = model.spawn_replacement

    def poll(self) -> None:
        """Replaces the actors that have failed, and admits the replacements that are ready."""
        for pool in self.pools.values():
            pool.poll()

    def step_done(self) -> None:
        for pool in self.pools.values():
            pool.step_done()


class _ModelCopies:
    """Spawns and starts the actors of one hosted model."""

    def __init__(self, plan: FrozenPlan, supervisor: ActorSupervisor) -> None:
        source = plan.source
        assert source.hosting
        self.plan = plan
        self.noun = source.key.replace("reward-", "reward model ", 1)
        self._hosting = source.hosting
        self._supervisor = supervisor
        self._class: Any = ClassifierActor if plan.is_classifier else EngineActor
        self.actors = [self._spawn(slot) for slot in range(self._hosting.copies)]

    def claim_devices(self) -> None:
        locations = self._supervisor.wait([actor.call(self._class.claim_devices) for actor in self.actors])
        for actor, location in zip(self.actors, locations, strict=True):
            self._supervisor.set_location(actor, location)

    def device_users(self) -> list[DeviceUser]:
        gpus = self._hosting.gpus_per_copy
        uses_vllm = self.plan.engine == "vllm"
        needs = DeviceNeeds(
            gpus=gpus,
            free_bytes=int(frozen_memory.device_bytes(self.plan, BF16_BYTES)) if gpus else 0,
            free_fraction=frozen_memory.gpu_memory_utilization(self.plan) if uses_vllm else 0,
        )
        return [DeviceUser(actor, needs, in_child=uses_vllm and gpus > 0) for actor in self.actors]

    def start(self) -> list[Future[Location]]:
        machines: list[Machine] = self._supervisor.wait(
            [actor.call(self._class.describe_machine) for actor in self.actors]
        )
        for hardware in machines:
            if hardware.gpu_bytes:
                frozen_memory.require_fit_on_gpu(self.plan, hardware.gpu_bytes, hardware.native_bf16)
        log.info("Loading %s as the %s: %d (%s)", self.plan.files.name, self.noun, len(machines), self.plan.engine)
        self._starters = [
            partial(self._start_actor, hardware, threads)
            for hardware, threads in zip(machines, machine.thread_counts(machines), strict=True)
        ]
        return [start(actor) for start, actor in zip(self._starters, self.actors, strict=True)]

    def spawn_replacement(self, slot: int) -> tuple[Handle[Any], Future[Location]]:
        actor = self._spawn(slot)
        return actor, self._starters[slot](actor)

    def _spawn(self, slot: int) -> Handle[Any]:
        source = self.plan.source
        record = ActorRecord(f"Copy {slot} of the {self.noun}", source.role)
        return self._supervisor.spawn_as(record, self._class, Placement(source.key, self._hosting.gpus_per_copy))

    def _start_actor(self, hardware: Machine, threads: int, actor: Handle[Any]) -> Future[Location]:
        plan = self.plan
        gpus = self._hosting.gpus_per_copy
        if plan.is_classifier:
            bf16 = gpus > 0 and hardware.native_bf16 and plan.shape.parameters >= MIN_BF16_PARAMETERS
            config = ClassifierConfig(plan.files, gpu=gpus > 0, bf16=bf16, threads=threads)
            return self._supervisor.serialize_start(actor.call(ClassifierActor.start, config, plan.source.field))
        assert plan.engine
        engine_config = EngineConfig(
            model=plan.files,
            max_length=plan.max_length,
            # vLLM has no fp32 kernels for linear attention.
            bf16=hardware.native_bf16 or (plan.engine == "vllm" and plan.shape.has_linear_attention),
            threads=threads,
            gpus=gpus,
            gpu_memory_utilization=frozen_memory.gpu_memory_utilization(plan),
            arguments=self._hosting.engine_args or {},
        )
        return self._supervisor.serialize_start(
            actor.call(EngineActor.start_as_replacement, plan.engine, engine_config)
        )
