"""Keeps the engines supplied with the trainer's weights."""

import contextlib
import logging
from dataclasses import replace

from rljob.actors.base import Future
from rljob.actors.supervisor import ActorSupervisor
from rljob.jobs.language.actor_set import LanguageActors
from rljob.jobs.language.actors import EngineActor, TrainerActor
from rljob.jobs.language.colocation import Colocation
from rljob.jobs.language.plan import LanguagePlan
from rljob.weights.broadcast import BroadcastFailed
from rljob.weights.rendezvous import GroupRank
from rljob_api.errors import Failure

log = logging.getLogger(__name__)


class WeightSync:
    """Broadcasts weights from the first trainer rank, and decides which engines may serve requests.

    The broadcast group has a fixed size, so it is formed again whenever an engine comes or goes.
    """

    def __init__(
        self, plan: LanguagePlan, actors: LanguageActors, colocation: Colocation, supervisor: ActorSupervisor
    ) -> None:
        self._plan = plan
        self._actors = actors
        self._colocation = colocation
        self._supervisor = supervisor
        self._generation = 0
        self._version = 0

    def connect(self) -> None:
        """Forms the broadcast group of the first rank and the serving engines."""
        actors, spec = self._actors, self._plan.spec
        # An adapter goes to the engine's disk, and whole weights go to each of its GPUs.
        ranks_per_engine = 1 if spec.model.lora else spec.inference.tensor_parallel
        size = 1 + len(actors.serving) * ranks_per_engine
        sender = GroupRank(actors.rendezvous, 0, size, self._plan.sends_over_nccl, self._generation)
        log.info("Weights go to the engines over %s", "NCCL" if self._plan.sends_over_nccl else "gloo")
        joining = [
            engine.call(EngineActor.join, replace(sender, rank=1 + index * ranks_per_engine))
            for index, engine in enumerate(actors.serving)
        ]
        self._supervisor.wait([*joining, *actors.call_ranks(TrainerActor.join_broadcast, sender)])

    def send(self, version: int) -> None:
        """Sends the weights to the live engines. An engine that starts later gets them from `admit_new_engines`."""
        actors = self._actors
        self._version = version
        self._colocation.switch_to("transfer")
        actors.engines.health_check()
        engines = actors.engines.members
        if not engines:
            return
        # An engine that is lost while the group forms, or under NCCL, may leave a rank waiting. That ends the attempt.
        if engines != actors.serving:
            actors.serving = engines
            self._generation += 1
            self.connect()
        sending = actors.call_ranks(TrainerActor.send_weights, self._plan.resolved.engine == "vllm")
        try:
            self._supervisor.wait([*sending, *actors.call_engines(EngineActor.receive_weights, version)])
        except Failure as failure:
            if self._plan.sends_over_nccl:
                raise
            self._abort_transfer(sending, failure)

    def admit_new_engines(self) -> None:
        """Replaces lost engines, and lets a new one serve once it has the current weights. The ranks must be idle."""
        actors = self._actors
        actors.engines.poll()
        if not actors.ranks:
            actors.serving = actors.engines.members
        elif any(engine not in actors.serving for engine in actors.engines.members):
            self.send(self._version)

    def _abort_transfer(self, sending: list[Future[None]], cause: Failure) -> None:
        """Replaces all engines, since each may have only part of the weights, or be waiting for the lost one."""
        self._wait_for_senders(self._supervisor.ready(sending, timeout=0))
        receiving = self._actors.serving
        self._actors.serving = []
        for engine in receiving:
            self._actors.engines.replace(engine, cause)
        self._wait_for_senders(sending)

    def _wait_for_senders(self, calls: list[Future[None]]) -> None:
        """Waits for the ranks' calls, and raises if one has failed for another cause than the broken broadcast."""
        while calls:
            for finished in self._supervisor.ready(calls):
                calls = [call for call in calls if call != finished]
                with contextlib.suppress(BroadcastFailed):
                    self._supervisor.result(finished)
