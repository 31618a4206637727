"""A runner, a learner and an evaluator in this process."""

import functools

import torch

from rljob.gym import policy_mapping
from rljob.gym.evaluator import GymEvaluator
from rljob.gym.learner import PpoLearner
from rljob.gym.probe import GymProbe
from rljob.gym.runner import GymRunner
from tests.support import jobs


def world(name, kind="gymnasium", **settings):
    return {"name": name.lower(), kind: {"class": f"tests.support.worlds:{name}", **settings}}


class Loop:
    def __init__(self, *environments, transitions=256, **changes):
        torch.set_num_threads(1)
        changes["algorithm"] = {"name": "ppo", "transitionsPerStep": transitions} | changes.get("algorithm", {})
        self.spec = spec = jobs.spec(model=None, environments=list(environments), **changes)
        self.transitions, self.step = transitions, 0
        self.roster = policy_mapping.assign((each, self._roles(each)) for each in spec.environments)
        self.runner, self.learner = GymRunner(spec, self.roster, None), PpoLearner(spec, self.roster)

    @staticmethod
    def _roles(environment):
        found = GymProbe(None).environment(environment.to_json(), 1, turns=0)["roles"]
        return {agent: policy_mapping.PolicySpaces.model_validate(role) for agent, role in found.items()}

    def play(self):
        self.step += 1
        send = functools.partial(self.learner.receive, str(self.step))
        self.episodes, self.fragments = self.runner.collect(
            self.learner.policies.dump(), self.transitions, 1000 * self.spec.seed + self.step, send
        )
        return next(iter(self.fragments.values()))

    def train(self, steps=1):
        for _ in range(steps):
            self.play()
            figures = self.learner.learn({str(self.step): self.fragments}, self.step)
        return figures

    def evaluate(self):
        episodes, self.videos = GymEvaluator(self.spec, self.roster, None).evaluate(self.learner.policies.dump())
        assert [each.error for each in episodes if each.error] == []
        return sum(each.reward for each in episodes) / len(episodes)
