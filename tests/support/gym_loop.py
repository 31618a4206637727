"""Trains a Gymnasium job in the test's process, without actors."""

import functools

import torch

from rljob.gym import policy_mapping
from rljob.gym.evaluator import GymEvaluator
from rljob.gym.learner import PpoLearner
from rljob.gym.probe import GymProbe
from rljob.gym.runner import GymRunner
from tests.support import jobs


def gym_environment(name, kind="gymnasium", **settings):
    """Returns the spec of an environment that uses the class `name` of tests.support.gym_envs."""
    return {"name": name.lower(), kind: {"class": f"tests.support.gym_envs:{name}", **settings}}


class GymLoop:
    """A minimal training loop around the real runner, learner and evaluator."""

    def __init__(self, *environments, transitions=256, **changes):
        torch.set_num_threads(1)
        changes["algorithm"] = {"name": "ppo", "transitionsPerStep": transitions} | changes.get("algorithm", {})
        spec = jobs.spec(model=None, environments=list(environments), **changes)
        self.spec = spec
        self.transitions = transitions
        self.step = 0
        self.policy_mapping = policy_mapping.assign(
            (environment, self._spaces_by_agent(environment)) for environment in spec.environments
        )
        self.runner = GymRunner(spec, self.policy_mapping, None)
        self.learner = PpoLearner(spec, self.policy_mapping)

    @staticmethod
    def _spaces_by_agent(environment):
        spaces_by_agent = GymProbe(None).environment(environment.to_json(), 1, turns=0)["roles"]
        return {agent: policy_mapping.PolicySpaces.model_validate(spaces) for agent, spaces in spaces_by_agent.items()}

    def collect(self):
        """Collects one step's transitions, and returns the first policy's fragment.

        The finished episodes and all fragments are left in `episodes` and `fragments`.
        """
        self.step += 1
        send = functools.partial(self.learner.receive, str(self.step))
        self.episodes, self.fragments = self.runner.collect(
            self.learner.policies.dump(), self.transitions, 1000 * self.spec.seed + self.step, send
        )
        return next(iter(self.fragments.values()))

    def train(self, steps=1):
        """Collects and learns for `steps` steps, and returns the last step's metrics."""
        for _ in range(steps):
            self.collect()
            metrics = self.learner.learn({str(self.step): self.fragments}, self.step)
        return metrics

    def evaluate(self):
        """Returns the mean held-out reward, and leaves any videos in `videos`."""
        evaluator = GymEvaluator(self.spec, self.policy_mapping, None)
        episodes, self.videos = evaluator.evaluate(self.learner.policies.dump())
        assert [episode.error for episode in episodes if episode.error] == []
        return sum(episode.reward for episode in episodes) / len(episodes)
