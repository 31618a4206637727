"""Sends the trainer's weights to the inference engines."""

import contextlib
import logging
from dataclasses import replace

from rljob.actors.base import Future
from rljob.actors.supervisor import ActorSupervisor
from rljob.jobs.language.actors import LanguageActors
from rljob.jobs.language.colocation import Colocation
from rljob.jobs.language.engine_actor import EngineActor
from rljob.jobs.language.plan import LanguagePlan
from rljob.jobs.language.trainer_actor import TrainerActor
from rljob.weights.broadcast import BroadcastFailed
from rljob.weights.rendezvous import GroupRank
from rljob_api.errors import Failure

log = logging.getLogger(__name__)


class WeightSync:
    """Has the trainer send its weights, and decides which engines may serve requests.

    A colocated engine gets them from the ranks on its own devices. Other engines get a broadcast from the first rank.
    The broadcast's process group has a fixed size, so it is formed again whenever an engine comes or goes.
    """

    def __init__(
        self, plan: LanguagePlan, actors: LanguageActors, colocation: Colocation, supervisor: ActorSupervisor
    ) -> None:
        self._plan = plan
        self._actors = actors
        self._colocation = colocation
        self._supervisor = supervisor
        self._generation = 0
        """The number of times that the broadcast group has been formed again."""
        self._version = 0
        """The policy version of the last `send`."""

    def connect(self) -> None:
        """Connects the serving engines to the trainer."""
        actors = self._actors
        spec = self._plan.spec
        # An engine receives a LoRA adapter once, and writes it to disk. It receives full weights on each of its GPUs.
        ranks_per_engine = 1 if spec.model.lora else spec.inference.tensor_parallel
        size = 1 + len(actors.serving_engines) * ranks_per_engine
        sender = GroupRank(actors.rendezvous, 0, size, self._plan.sends_over_nccl, self._generation, spec.colocated)
        engine_calls = [
            engine.call(EngineActor.join, replace(sender, rank=1 + index * ranks_per_engine))
            for index, engine in enumerate(actors.serving_engines)
        ]
        if spec.colocated:
            # The ranks are in the order of the engines' GPUs. Of an engine's ranks, only the first sends an adapter.
            senders = actors.ranks[:: spec.inference.tensor_parallel // ranks_per_engine]
            members = [replace(sender, rank=number) for number in range(1, size)]
        else:
            senders = actors.ranks[:1]
            members = [sender]
        rank_calls = [
            rank.call(TrainerActor.connect_engines, member) for rank, member in zip(senders, members, strict=True)
        ]
        calls: list[Future[str | None]] = [*engine_calls, *rank_calls]
        for transport in dict.fromkeys(filter(None, self._supervisor.wait(calls))):
            log.info("Weights go to the engines %s", transport)

    def send(self, version: int) -> None:
        """Sends the weights to the live engines. An engine that starts later gets them from `admit_new_engines`."""
        actors = self._actors
        self._version = version
        self._colocation.switch_to("transfer")
        actors.engines.health_check()
        engines = actors.engines.members
        if not engines:
            return
        # Losing an engine while the group forms, or during an NCCL broadcast, may leave a rank waiting forever, and so
        # ends the attempt. Only a failed gloo broadcast can be recovered from.
        if engines != actors.serving_engines:
            actors.serving_engines = engines
            self._generation += 1
            self.connect()
        file_layout = self._plan.resolved.engine == "vllm"
        send_calls = actors.call_ranks(TrainerActor.send_weights, file_layout)
        try:
            self._supervisor.wait([*send_calls, *actors.call_engines(EngineActor.receive_weights, version)])
        except Failure as failure:
            if self._plan.sends_over_nccl:
                raise
            self._abort_transfer(send_calls, failure)

    def admit_new_engines(self) -> None:
        """Replaces lost engines, and lets a new one serve once it has the current weights. The ranks must be idle."""
        actors = self._actors
        actors.engines.poll()
        if not actors.ranks:  # Without a trainer there are no weights to wait for.
            actors.serving_engines = actors.engines.members
        elif any(engine not in actors.serving_engines for engine in actors.engines.members):
            self.send(self._version)

    def _abort_transfer(self, send_calls: list[Future[None]], cause: Failure) -> None:
        """Replaces all engines, since each may have only part of the weights, or be waiting for the lost one."""
        self._wait_for_senders(self._supervisor.ready(send_calls, timeout=0))
        receivers = self._actors.serving_engines
        self._actors.serving_engines = []
        for engine in receivers:
            self._actors.engines.replace(engine, cause)
        self._wait_for_senders(send_calls)

    def _wait_for_senders(self, calls: list[Future[None]]) -> None:
        """Waits for the ranks' calls, and raises if one has failed for any reason but the broken broadcast."""
        while calls:
            for finished in self._supervisor.ready(calls):
                calls = [call for call in calls if call != finished]
                with contextlib.suppress(BroadcastFailed):
                    self._supervisor.result(finished)
