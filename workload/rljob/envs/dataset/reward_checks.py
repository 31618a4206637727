"""Decides from the results of `reward_probes` whether a dataset's rewards are fit to train on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rljob.envs.dataset import reward_probes
from rljob.envs.dataset.reward_probes import (
    DESCRIPTIONS,
    EMPTY,
    LONG_PROSE,
    OTHER_ANSWER,
    PROMPT,
    PROSE,
    REFERENCE,
    WRONG_KINDS,
    RewardProbe,
)
from rljob.envs.dataset.scoring import Reward, Scorer, UnitTestReward
from rljob.envs.errors import UNAVOIDABLE_ERRORS, EnvironmentLocation
from rljob.envs.tasks import TaskSplits
from rljob.models.chat import ChatTokenizer
from rljob.sandboxes.errors import Fault
from rljob_api.errors import Failure
from rljob_api.reasons import Reason


@dataclass(frozen=True)
class RewardCheck:
    """The probes of one environment's rewards, and the conclusions from them."""

    scorer: Scorer
    probes: list[RewardProbe]
    location: EnvironmentLocation

    def of_kind(self, kind: str) -> list[RewardProbe]:
        """Returns the probes with one kind of reply, such as `EMPTY`."""
        return [probe for probe in self.probes if probe.kind == kind]

    @property
    def skipped_labels(self) -> list[str]:
        """The labels of the rewards that gave no scores, because their models are not loaded."""
        functions = enumerate(self.scorer.functions)
        return [
            function.label
            for index, function in functions
            if any(probe.results[index].skipped for probe in self.probes)
        ]

    @property
    def pays_only_for_form(self) -> bool:
        """Whether the only reward, which was assumed to decide success, pays for form or length and not correctness."""
        inputs = self.scorer.functions[0].inputs
        if not self.scorer.dataset.success_is_assumed or inputs == "answer" or self._distinguishes_answers:
            return False
        empty_succeeds = any(probe.scored.success for probe in self.of_kind(EMPTY))
        if empty_succeeds and len({probe.scored.reward for probe in self.probes}) == 1:
            return False  # The reward is constant, so it does not pay for form either.
        return inputs == "reply" or empty_succeeds or self._all_succeed(OTHER_ANSWER) or self._all_succeed(PROSE)

    def report(self, notice: Callable[[str], None], already_accepted: bool) -> None:
        """Raises a `Failure` if the rewards are unfit to train on, and gives a notice for whatever is suspicious.

        A loophole is a way for a wrong reply to succeed, or to avoid a low score. It refuses a new job. A run that has
        `already_accepted` these rewards cannot change them, so it gets only a notice.
        """
        for index, function in enumerate(self.scorer.functions):
            if failure := self._failure_if_broken(index, function):
                raise failure
        loopholes = [*self._fault_loopholes(), *self._none_loopholes(), *self._empty_reply_loopholes()]
        if loopholes and not already_accepted:
            raise self.location.refusal(Reason.INVALID_REWARD, loopholes[0])
        for warning in (*loopholes[:1], *self._warnings()):
            notice(self.location.refusal(Reason.INVALID_REWARD, warning).message)

    @property
    def _distinguishes_answers(self) -> bool:
        """Whether every reference answer succeeds, and most answers to other tasks fail."""
        others = self.of_kind(OTHER_ANSWER)
        successes = [probe for probe in others if probe.scored.success]
        return self._all_succeed(REFERENCE) and 2 * len(successes) < len(others)

    def _all_succeed(self, kind: str) -> bool:
        probes = self.of_kind(kind)
        return bool(probes) and all(probe.scored.success for probe in probes)

    def _failure_if_broken(self, index: int, function: Reward) -> Failure | None:
        """Returns a failure if the reward at `index` failed on every probe, for a cause that is not in the replies."""
        errors = [probe.results[index].error for probe in self.probes]
        first_error = errors[0]
        if not first_error or not all(errors):
            return None
        if isinstance(function, UnitTestReward) and first_error.kind not in UNAVOIDABLE_ERRORS:
            fault = Fault(Reason(first_error.kind), f"reward {function.label} {first_error}")
            return self.location.sandbox_failure(fault)
        is_built_in = bool(function.settings.name)
        if is_built_in or all(error and error.kind in UNAVOIDABLE_ERRORS for error in errors):
            return self.location.refusal(
                Reason.INVALID_REWARD, f"reward {function.label}, called on {self.probes[0].task.id}, {first_error}"
            )
        return None

    def _fault_loopholes(self) -> Iterator[str]:
        """Describes the wrong replies that cause a fault, and so avoid a low score.

        A task that faults on every reply gives none of them an advantage, so it counts only if all tasks do.
        """
        scorable = self._scorable_tasks
        for probe in self.probes:
            is_caused_by_reply = probe.task.id in scorable or not scorable
            if probe.kind in WRONG_KINDS and probe.scored.error and not probe.scored.lost and is_caused_by_reply:
                or_on_error = ", or give the reward onError" if any(result.error for result in probe.results) else ""
                yield (
                    f"given {DESCRIPTIONS[probe.kind]} to {probe.task.id}, {probe.scored.error.rstrip('.')}. "
                    f"Such an episode is left out of training, so failing would be a way to escape a low score. "
                    f"Return a low score there{or_on_error}"
                )

    def _none_loopholes(self) -> Iterator[str]:
        """Describes where a reward that decides success scores one wrong reply below 0, and another as None."""
        wrong = [probe for probe in self.probes if probe.kind in WRONG_KINDS]
        for index, function in enumerate(self.scorer.functions):
            if function.label not in self.scorer.success_labels:
                continue
            penalised_tasks = {probe.task.id for probe in wrong if (probe.results[index].score or 0) < 0}
            for probe in wrong:
                if probe.task.id in penalised_tasks and probe.results[index].score is None:
                    yield (
                        f"given {DESCRIPTIONS[probe.kind]} to {probe.task.id}, reward {function.label} returns None, "
                        "which would be a way to escape its low score for a wrong answer. Return that score there"
                    )

    def _empty_reply_loopholes(self) -> Iterator[str]:
        """Describes the tasks on which an empty reply counts as a success."""
        for probe in self.of_kind(EMPTY):
            if probe.scored.success and not self.pays_only_for_form:
                yield (
                    f"an empty reply to {probe.task.id} succeeds by the reward {self._success_rewards}, so the model "
                    "could learn to say nothing. Fix the reward; or if it only pays for form or length, "
                    "give it success: false"
                )

    def _warnings(self) -> Iterator[str]:
        """Describes the results that the user should review, although the job may be sound."""
        scorable = self._scorable_tasks
        for probe in self.probes:
            if probe.scored.error and (probe.task.id not in scorable or probe.kind not in WRONG_KINDS):
                yield f"on {probe.task.id}, {probe.scored.error.rstrip('.')}"
                break
        if scorable and not self.skipped_labels and all(map(self._has_constant_nonzero_reward, scorable)):
            yield "the reference and every wrong reply get the same reward"
        if self.pays_only_for_form:
            return
        for kind in (PROSE, PROMPT, OTHER_ANSWER):
            yield from self._describe_outcome(kind, success=True)
        deciding = [
            function.settings for function in self.scorer.functions if function.label in self.scorer.success_labels
        ]
        if any(reward.checks_answer and reward.name != "regex" for reward in deciding):
            yield from self._describe_outcome(REFERENCE, success=False)

    def _describe_outcome(self, kind: str, *, success: bool) -> Iterator[str]:
        """Yields a sentence that counts the tasks on which this `kind` of reply had this `success`, if any did."""
        probes = self.of_kind(kind)
        matching = [probe for probe in probes if probe.scored.success is success and not probe.scored.error]
        if matching:
            yield (
                f"{DESCRIPTIONS[kind]} {'succeeds' if success else 'fails'} by the reward {self._success_rewards} on "
                f"{len(matching)} of {len(probes)} sampled tasks, such as {matching[0].task.id}"
            )

    def _has_constant_nonzero_reward(self, task_id: str) -> bool:
        rewards = {
            probe.scored.reward for probe in self.probes if probe.task.id == task_id and probe.kind != LONG_PROSE
        }
        return len(rewards) == 1 and rewards != {0}

    @property
    def _scorable_tasks(self) -> set[str]:
        """The ids of the tasks on which at least one reply got a reward."""
        return {probe.task.id for probe in self.probes if probe.scored.reward is not None}

    @property
    def _success_rewards(self) -> str:
        """The labels of the rewards that decide success, for messages."""
        return " and ".join(self.scorer.success_labels)


async def check_rewards(
    scorer: Scorer, splits: TaskSplits, chat: ChatTokenizer, location: EnvironmentLocation
) -> RewardCheck:
    """Probes the rewards on a sample of the tasks. Problems are raised only by the result's `report`."""
    return RewardCheck(scorer, await reward_probes.run(scorer, splits, chat), location)
