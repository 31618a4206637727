"""Lets the trainer and the engines take turns on the GPUs that they share."""

import logging
from typing import Literal

from rljob.actors.supervisor import ActorSupervisor
from rljob.jobs.language import gpu_sharing
from rljob.jobs.language.actors import LanguageActors
from rljob.jobs.language.engine_actor import EngineActor
from rljob.jobs.language.memory import GIB
from rljob.jobs.language.plan import LanguagePlan
from rljob.jobs.language.trainer_actor import TrainerActor

log = logging.getLogger(__name__)
# What the shared GPUs are being used for. During a "transfer" of weights, both sides have only their weights there.
GpuUser = Literal["trainer", "transfer", "engines"]


class Colocation:
    """Switches the shared GPUs between the trainer and the engines.

    Attributes:
        takes_turns: Whether only one side fits on the GPUs at a time. If not, nothing is ever moved.
        engines_lack_weights: Whether the engines have slept since their last transfer. A sleeping engine drops the
            weights that it was sent, so it needs another transfer even if the policy has not changed.
    """

    def __init__(self, plan: LanguagePlan, actors: LanguageActors, supervisor: ActorSupervisor) -> None:
        """Call it after the trainer's rehearsal, while any engines that share its GPUs are asleep."""
        self._actors = actors
        self._supervisor = supervisor
        self._shares_gpus = plan.spec.colocated and plan.spec.trainer.gpus > 0
        self._user: GpuUser = "trainer"
        self.takes_turns = plan.spec.colocated and not self._both_fit(plan)
        self.engines_lack_weights = self.takes_turns
        if self._shares_gpus and not self.takes_turns:
            supervisor.wait(actors.call_ranks(TrainerActor.release_cached_memory))
            supervisor.wait(actors.call_engines(EngineActor.wake, False))

    def switch_to(self, user: GpuUser) -> None:
        """Gives the GPUs to `user`. One side's memory is always freed before the other side's is loaded."""
        if user == self._user:
            return
        actors = self._actors
        wait = self._supervisor.wait
        if not self.takes_turns:
            if self._shares_gpus and self._user == "trainer":
                # torch's cache can grow beyond what the trainer needs, into memory that the engine has yet to use.
                wait(actors.call_ranks(TrainerActor.release_cached_memory))
        elif user == "trainer":
            wait(actors.call_engines(EngineActor.sleep))
            wait(actors.call_ranks(TrainerActor.onload))
            self.engines_lack_weights = True
        else:
            only_weights = user == "transfer"
            assert self._user == ("trainer" if only_weights else "transfer")
            wait(actors.call_ranks(TrainerActor.offload, only_weights))
            wait(actors.call_engines(EngineActor.wake, only_weights))
            self.engines_lack_weights = False
        self._user = user

    def abort_episodes(self) -> None:
        """Gives the GPUs to the trainer without waiting for the replies in flight. No episode can run afterwards."""
        if not self.takes_turns or self._user == "trainer":
            return
        for worker in self._actors.workers.members:
            self._supervisor.runtime.kill(worker)
        self._supervisor.wait(self._actors.call_engines(EngineActor.abort_and_sleep))
        self._supervisor.wait(self._actors.call_ranks(TrainerActor.onload))
        self._user = "trainer"

    def _both_fit(self, plan: LanguagePlan) -> bool:
        """Returns whether every GPU has room for both sides. On a CPU, moving one of them would free nothing."""
        if not self._shares_gpus:
            return True
        share = plan.memory_inputs.gpu_memory_utilization
        after_rehearsal = self._supervisor.wait(self._actors.call_ranks(TrainerActor.gpu_memory))
        needs = [
            (gpu_sharing.bytes_for_both(awake, rehearsed, share, plan.spec.inference.engine_args), rehearsed.total)
            for awake, rehearsed in zip(self._actors.gpus_with_engines, after_rehearsal, strict=True)
        ]
        needed, total = max(needs, key=lambda need: need[0] - need[1])
        log.info(
            "The trainer and an engine may need %.1f GiB together, and their GPU has %.1f GiB, so they %s.",
            needed / GIB,
            total / GIB,
            "both stay on it" if needed <= total else "take turns",
        )
        return needed <= total
