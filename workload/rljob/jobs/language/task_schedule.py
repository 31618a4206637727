"""Keeps a language job's tasks and its position in them, and stores both in checkpoints."""

import logging
from collections.abc import Callable

from rljob.envs.mixture import Mixture, TaskRef
from rljob.jobs.language import origin_tasks, resumed_tasks
from rljob.jobs.language.dispatcher import InflightGroup
from rljob.jobs.language.plan import LanguagePlan
from rljob.rollout.staleness import StalenessWindow, state_for_environments
from rljob.storage.backend import PendingFile
from rljob.storage.checkpoints import Checkpoint
from rljob.storage.layout import TRAINED_PROMPTS_FILE
from rljob_api.base import Json

log = logging.getLogger(__name__)


class TaskSchedule:
    """The tasks of one attempt. A resumed run keeps the training tasks of its checkpoint.

    Attributes:
        splits: Each environment's training and held-out tasks.
        mixture: Draws the training tasks.
        window: Decides when their groups start, and which step trains on them.
    """

    def __init__(
        self, plan: LanguagePlan, checkpoint: Checkpoint | None, start_group: Callable[[TaskRef, int], InflightGroup]
    ) -> None:
        spec = plan.spec
        self._plan = plan
        self._weights = {
            environment.name: environment.weight for environment in spec.environments if environment.weight
        }
        self._state_before_step: Json | None = None
        self.splits = resumed_tasks.restore_splits(plan, checkpoint, log.warning) if checkpoint else plan.splits
        self.mixture = Mixture({name: splits.train for name, splits in self.splits.items()}, self._weights, spec.seed)
        self.window = StalenessWindow(
            self.mixture,
            groups_per_step=spec.full_algorithm.groups_per_step,
            max_staleness=spec.full_algorithm.max_staleness or 0,
            total_steps=spec.steps,
            start_group=start_group,
        )

    def begin_step(self) -> None:
        """Freezes the position that `state` returns, so that a save does not count this step's tasks as trained on."""
        self._state_before_step = self.window.state()

    def end_step(self) -> None:
        """Lets `state` count the step's tasks, once the trainer has their groups."""
        self._state_before_step = None

    def state(self) -> Json:
        """Returns a checkpoint's state about tasks: which there are, and how far the last finished step got in them."""
        training_tasks = resumed_tasks.checkpoint_state(self.splits)
        task_history = origin_tasks.checkpoint_state(self.splits, self._plan.origin_task_hashes)
        position = self._state_before_step or self.window.state()
        return position | training_tasks | task_history

    def files(self) -> list[PendingFile]:
        """Returns a checkpoint's files about tasks. Only an sft job has one, as its forks read other data."""
        if not self._plan.spec.is_supervised:
            return []
        hashes = origin_tasks.trained_prompt_hashes(self.splits, self._plan.origin_task_hashes)
        return [PendingFile.of(TRAINED_PROMPTS_FILE, hashes.astype("<i8").tobytes())]

    def restore_position(self, checkpoint: Checkpoint) -> None:
        """Continues each environment where the checkpoint left it, or from its first task if its data has changed."""
        manifest = checkpoint.manifest
        same_data = resumed_tasks.environments_with_same_data(self._plan, manifest)
        self.window.restore(state_for_environments(manifest.state, same_data))
        if manifest.weights != self._weights or same_data != manifest.trained:
            self.mixture.restart_shares()
