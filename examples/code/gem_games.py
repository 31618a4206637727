"""A game from GEM as a text environment."""

import gem


def with_board(observation, info):
    """Adds the text that GEM keeps in `info`. For many games, that is the board."""
    return "\n".join(filter(None, [info.get("prefix"), observation, info.get("suffix")]))


class Gem:
    def __init__(self, game, **settings):
        self.env = gem.make(game, **settings)

    def reset(self, *, seed, options):
        return with_board(*self.env.reset(seed=seed)), {}

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return with_board(observation, info), reward, terminated, truncated, info
