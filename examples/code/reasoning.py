"""A reasoning-gym task generator as a text environment of one turn."""

import reasoning_gym
from reasoning_gym.utils import extract_answer


class ReasoningGym:
    def __init__(self, task, **settings):
        self.task = task
        self.settings = settings

    def reset(self, *, seed, options):
        self.dataset = reasoning_gym.create_dataset(self.task, size=1, seed=seed, **self.settings)
        return self.dataset[0]["question"], {}

    def step(self, action):
        # The scorer pays any text that contains the answer, and the more the shorter that text is. So it gets only
        # what is inside the answer tags, and only its full score counts.
        score = self.dataset.score_answer(extract_answer(action), self.dataset[0])
        return "", float(score == 1), True, False, {}
