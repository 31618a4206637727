"""Turns the rewards of a text environment's turns into a rollout."""

from collections.abc import Sequence

from rljob.envs.conversation import PROMPT_TOO_LONG, Conversation
from rljob.envs.success import is_full_score
from rljob.envs.tasks import Task
from rljob.episodes import Rollout
from rljob_api.spec import LanguageSpec

# After these stop reasons the task could have gone on, so a critic values the state that was reached.
CUT_SHORT = ("maxTurns", "truncated", "context")


def scored_rollout(
    conversation: Conversation,
    task: Task,
    stop_reason: str,
    rewards: Sequence[float],
    spec: LanguageSpec,
    success: bool | None,
    success_is_stated: bool = False,
) -> Rollout:
    """Returns the rollout of an episode that is no fault. If `success` is None, a reward of at least 1 is one."""
    if not conversation.turns:
        return conversation.to_rollout(task, "context", reward=None, error=PROMPT_TOO_LONG)
    # A reply that the context cut short was never acted on, and earns nothing.
    turn_rewards = (*rewards, *[0.0] * (len(conversation.turns) - len(rewards)))
    return conversation.to_rollout(
        task,
        stop_reason,
        cut_off=spec.full_algorithm.critic is not None and stop_reason in CUT_SHORT,
        reward=sum(turn_rewards),
        turn_rewards=turn_rewards,
        success=is_full_score(sum(turn_rewards)) if success is None else success,
        success_is_stated=success_is_stated,
    )
