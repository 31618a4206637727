"""Lets the trainer and the engines take turns on the GPUs that they share."""

from typing import Literal

from rljob.actors.supervisor import ActorSupervisor
from rljob.jobs.language.actors import LanguageActors
from rljob.jobs.language.engine_actor import EngineActor
from rljob.jobs.language.trainer_actor import TrainerActor

# What the shared GPUs are being used for. During a "transfer" of weights, both sides have only their weights there.
GpuUser = Literal["trainer", "transfer", "engines"]


class Colocation:
    """Switches the shared GPUs between the trainer and the engines. Unless `enabled`, every method does nothing."""

    def __init__(self, actors: LanguageActors, supervisor: ActorSupervisor, enabled: bool) -> None:
        self._actors = actors
        self._supervisor = supervisor
        self._enabled = enabled
        self._user: GpuUser = "trainer"

    def switch_to(self, user: GpuUser) -> None:
        """Gives the GPUs to `user`. One side's memory is always freed before the other side's is loaded."""
        if not self._enabled or user == self._user:
            return
        actors = self._actors
        wait = self._supervisor.wait
        if user == "trainer":
            wait(actors.call_engines(EngineActor.sleep))
            wait(actors.call_ranks(TrainerActor.onload))
        else:
            assert self._user != "engines"
            only_weights = user == "transfer"
            wait(actors.call_ranks(TrainerActor.offload, only_weights))
            wait(actors.call_engines(EngineActor.wake, only_weights))
        self._user = user

    def abort_episodes(self) -> None:
        """Gives the GPUs to the trainer without waiting for the replies in flight. No episode can run afterwards."""
        if not self._enabled or self._user == "trainer":
            return
        for worker in self._actors.workers.members:
            self._supervisor.runtime.kill(worker)
        self._supervisor.wait(self._actors.call_engines(EngineActor.abort_and_sleep))
        self._supervisor.wait(self._actors.call_ranks(TrainerActor.onload))
        self._user = "trainer"
