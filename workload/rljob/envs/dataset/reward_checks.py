"""Decides from their trials whether a data set's rewards are fit to train on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rljob.envs.dataset import reward_probes
from rljob.envs.dataset.reward_probes import (
    DESCRIPTIONS,
    EMPTY,
    OTHER_ANSWER,
    PROMPT,
    PROSE,
    RAMBLE,
    REFERENCE,
    WRONG,
    RewardProbe,
)
from rljob.envs.dataset.scoring import RewardFunction, Scorer, UnitTests
from rljob.envs.errors import UNAVOIDABLE_ERRORS, EnvironmentLocation
from rljob.envs.tasks import TaskSplits
from rljob.models.chat import Chat
from rljob.sandboxes.errors import Fault
from rljob_api.errors import Failure
from rljob_api.reasons import Reason


@dataclass(frozen=True)
class RewardCheck:
    """The trials of one environment's rewards."""

    scorer: Scorer
    trials: list[RewardProbe]
    place: EnvironmentLocation

    def of_kind(self, kind: str) -> list[RewardProbe]:
        return [trial for trial in self.trials if trial.kind == kind]

    @property
    def only_shapes(self) -> bool:
        """Whether a lone reward pays for a reply's form or length, and not for a right answer."""
        sight = self.scorer.functions[0].sight
        if not self.scorer.dataset.success_is_assumed or sight == "answer" or self._checks_answer:
            return False
        passes_empty = any(trial.scored.success for trial in self.of_kind(EMPTY))
        if passes_empty and len({trial.scored.reward for trial in self.trials}) == 1:
            return False  # It pays for nothing at all.
        return sight == "reply" or passes_empty or self._all_succeed(OTHER_ANSWER) or self._all_succeed(PROSE)

    def report(self, notice: Callable[[str], None], resumes: bool) -> None:
        """Raises what makes the job unfit to run. A run that `resumes` cannot change its rewards, and is only told."""
        for index, function in enumerate(self.scorer.functions):
            if failure := self._cannot_work(index, function):
                raise failure
        problems = [*self._escapes(), *self._abstentions(), *self._free_successes()]
        if problems and not resumes:
            raise self.place.refusal(Reason.INVALID_REWARD, problems[0])
        for doubt in (*problems[:1], *self._doubts()):
            notice(self.place.refusal(Reason.INVALID_REWARD, doubt).message)

    @property
    def _checks_answer(self) -> bool:
        others = [trial.scored.success for trial in self.of_kind(OTHER_ANSWER)]
        return self._all_succeed(REFERENCE) and bool(others) and 2 * sum(map(bool, others)) < len(others)

    def _all_succeed(self, kind: str) -> bool:
        return bool(trials := self.of_kind(kind)) and all(trial.scored.success for trial in trials)

    def _cannot_work(self, index: int, function: RewardFunction | UnitTests) -> Failure | None:
        """The failure of a reward that scored no reply at all, for a cause that no reply has."""
        errors = [trial.results[index].error for trial in self.trials]
        if not (first := errors[0]) or not all(errors):
            return None
        if isinstance(function, UnitTests) and first.kind not in UNAVOIDABLE_ERRORS:
            return self.place.sandbox_failure(Fault(Reason(first.kind), f"reward {function.label} {first}"))
        if function.settings.name or all(error and error.kind in UNAVOIDABLE_ERRORS for error in errors):
            return self.place.refusal(
                Reason.INVALID_REWARD, f"reward {function.label}, tried on {self.trials[0].task.id}, {first}"
            )
        return None

    def _escapes(self) -> Iterator[str]:
        """Faults that the reply causes. A task that faults whatever the reply is gives none of them an advantage."""
        scorable = self._scorable
        for trial in self.trials:
            is_by_reply = trial.task.id in scorable or not scorable
            if trial.kind in WRONG and trial.scored.error and not trial.scored.lost and is_by_reply:
                or_on_error = ", or give the reward onError" if any(result.error for result in trial.results) else ""
                yield (
                    f"given {DESCRIPTIONS[trial.kind]} to {trial.task.id}, {trial.scored.error.rstrip('.')}. "
                    f"Such an episode is left out of training, so failing would be a way to escape a low score. "
                    f"Return a low score there{or_on_error}"
                )

    def _abstentions(self) -> Iterator[str]:
        """A deciding reward that punishes some wrong replies, and returns None for others."""
        for index, function in enumerate(self.scorer.functions):
            wrong = [
                trial for trial in self.trials if trial.kind in WRONG and function.label in self.scorer.success_labels
            ]
            punished = {trial.task.id for trial in wrong if (trial.results[index].score or 0) < 0}
            for trial in wrong:
                if trial.task.id in punished and trial.results[index].score is None:
                    yield (
                        f"given {DESCRIPTIONS[trial.kind]} to {trial.task.id}, reward {function.label} returns None, "
                        "which would be a way to escape its low score for a wrong answer. Return that score there"
                    )

    def _free_successes(self) -> Iterator[str]:
        for trial in self.of_kind(EMPTY):
            if trial.scored.success and not self.only_shapes:
                yield (
                    f"an empty reply to {trial.task.id} succeeds by the reward {self._deciders}, so the model could "
                    "learn to say nothing. Mend the reward; or if it only pays for form or length, "
                    "give it success: false"
                )

    def _doubts(self) -> Iterator[str]:
        """What the user should look at, though the job may be sound."""
        for trial in self.trials:
            if trial.scored.error and (trial.task.id not in self._scorable or trial.kind not in WRONG):
                yield f"on {trial.task.id}, {trial.scored.error.rstrip('.')}"
                break
        if self._scorable and all(map(self._pays_all_alike, self._scorable)):
            yield "the reference and every wrong reply get the same reward"
        if self.only_shapes:
            return
        for kind in (PROSE, PROMPT, OTHER_ANSWER):
            yield from self._count(kind, success=True)
        deciding = [part.settings for part in self.scorer.functions if part.label in self.scorer.success_labels]
        if any(reward.checks_answer and reward.name != "regex" for reward in deciding):
            yield from self._count(REFERENCE, success=False)

    def _count(self, kind: str, success: bool) -> Iterator[str]:
        """Says on how many tasks that kind of reply had this outcome, if on any."""
        trials = self.of_kind(kind)
        if found := [trial for trial in trials if trial.scored.success is success and not trial.scored.error]:
            yield (
                f"{DESCRIPTIONS[kind]} {'succeeds' if success else 'fails'} by the reward {self._deciders} on "
                f"{len(found)} of {len(trials)} sampled tasks, such as {found[0].task.id}"
            )

    def _pays_all_alike(self, task_id: str) -> bool:
        rewards = {trial.scored.reward for trial in self.trials if trial.task.id == task_id and trial.kind != RAMBLE}
        return len(rewards) == 1 and rewards != {0}

    @property
    def _scorable(self) -> set[str]:
        """The tasks on which some reply got a reward."""
        return {trial.task.id for trial in self.trials if trial.scored.reward is not None}

    @property
    def _deciders(self) -> str:
        return " and ".join(self.scorer.success_labels)


async def prove(scorer: Scorer, supply: TaskSplits, chat: Chat, place: EnvironmentLocation) -> RewardCheck:
    return RewardCheck(scorer, await reward_probes.run(scorer, supply, chat), place)
