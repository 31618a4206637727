"""Lets a run that started under edition 1 of `rljob.envs.rules` keep its scoring, as far as settings allow."""

from rljob_api.base import Json
from rljob_api.spec import DatasetSpec

# The config with which each built-in reward reads a row's answer as it did under the first edition.
REWARD_CONFIGS: dict[str, Json] = {
    "exact": {"literal": True},
    "regex": {"literal": True, "answerIsPattern": True},
    "choice": {"key": "firstThatFits"},
}


def equivalent(dataset: DatasetSpec, metric: str) -> DatasetSpec:
    """Returns `dataset` with the reward settings that reproduce edition 1. `metric` is spec.evaluation.metric.

    They are added here because the user cannot edit the rewards of an existing run.
    """
    rewards = [
        reward.updated(config=REWARD_CONFIGS.get(reward.name or "", {}) | reward.config) for reward in dataset.rewards
    ]
    if "pass@" in metric and not dataset.success_labels:
        rewards[0] = rewards[0].updated(success=True)
    return dataset.updated(rewards=rewards)


def changes(dataset: DatasetSpec) -> list[str]:
    """Describes the differences in scoring that no setting undoes."""
    stricter = {reward.name for reward in dataset.rewards if reward.checks_answer and reward.name}
    descriptions = [f"the {name} reward judges more strictly" for name in sorted(stricter)]
    if dataset.success_labels != dataset.reward_labels[:1]:
        descriptions.append("the first reward no longer decides success")
    return descriptions
