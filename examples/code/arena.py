"""A TextArena game for one player as a text environment."""

import textarena


class TextArena:
    def __init__(self, game, **settings):
        # Without "-raw", every observation would repeat the whole game, which the conversation already holds.
        self.env = textarena.make(f"{game}-raw", **settings)

    def reset(self, *, seed, options):
        self.env.reset(num_players=1, seed=seed)
        return self.new_messages(), {}

    def step(self, action):
        # Games play the first move that they find, which must not be one that the model only thought about.
        done, _ = self.env.step(action.rpartition("</think>")[2])
        reward = self.env.close()[0][0] if done else 0.0
        return self.new_messages(), reward, done, False, {}

    def new_messages(self):
        _, messages = self.env.get_observation()
        return "\n".join(text for _, text, kind in messages if kind != textarena.ObservationType.PLAYER_ACTION)
