"""Chooses the class of a reward that names a hosted model."""

from rljob.envs.dataset.hosted.base import HostedReward
from rljob.envs.dataset.hosted.classifier import ClassifierReward, FunctionOfClassifier
from rljob.envs.dataset.hosted.judge import HostedJudge
from rljob.usercode.base import CodeLocation
from rljob_api.spec import RewardSpec


def create_hosted_reward(reward: RewardSpec, label: str, code: CodeLocation, timeout: float) -> HostedReward:
    """Returns the reward for settings that have `model`."""
    if reward.function:
        return FunctionOfClassifier(reward, label, code, timeout)
    return HostedJudge(reward, label) if reward.name == "judge" else ClassifierReward(reward, label)
