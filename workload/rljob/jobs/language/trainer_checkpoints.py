"""Saves and restores the state of a job's trainer, through its actors."""

from collections.abc import Callable, Mapping
from typing import Concatenate

from rljob.actors.base import P, R
from rljob.actors.supervisor import ActorSupervisor
from rljob.jobs.language.actors import LanguageActors
from rljob.jobs.language.trainer_actor import TrainerActor
from rljob.storage.checkpoints import Checkpoint
from rljob.storage.folder import RunFolder
from rljob.training.checkpoints import loading
from rljob.training.checkpoints.rank_state import RankState
from rljob.training.checkpoints.ranks import CheckpointRanks
from rljob.training.checkpoints.saving import Save
from rljob.training.messages import NetworkRole


class TrainerCheckpoints:
    """Runs `rljob.training.checkpoints` on the trainer's actors. A colocated trainer must have the GPUs."""

    def __init__(self, actors: LanguageActors, supervisor: ActorSupervisor, folder: RunFolder) -> None:
        self._actors = actors
        self._supervisor = supervisor
        self._ranks = CheckpointRanks(self._call, len(actors.ranks), folder)
        self._saves: dict[frozenset[NetworkRole], Save] = {}

    def plan_save(self, optimizer_steps: Mapping[NetworkRole, int]) -> Save:
        """Returns the plan of a save. It is reused, because making it takes seconds with hundreds of ranks."""
        roles_with_moments = frozenset(role for role, steps in optimizer_steps.items() if steps)
        if roles_with_moments not in self._saves:
            self._saves[roles_with_moments] = Save(self._ranks, optimizer_steps)
        return self._saves[roles_with_moments]

    def restore(
        self, checkpoint: Checkpoint, optimizer_steps: dict[NetworkRole, int], learning_rate_scale: float
    ) -> None:
        """Loads the networks that `optimizer_steps` names. Raises `DamagedCheckpoint` before any of it is used."""
        self._supervisor.wait(self._actors.call_ranks(TrainerActor.start_restore, optimizer_steps, learning_rate_scale))
        loading.load(self._ranks, checkpoint, optimizer_steps)
        self._supervisor.wait(self._actors.call_ranks(TrainerActor.finish_restore))

    def _call(
        self, rank: int, method: Callable[Concatenate[RankState, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        result: R = self._supervisor.get(self._actors.ranks[rank].call(TrainerActor.call_state, method, args, kwargs))
        return result
