"""Small environments for Gymnasium and PettingZoo jobs.

This module imports nothing from the tests, so that it can be copied into a job's code.
"""

import os
import time

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

SCALAR_SPACE = spaces.Box(-100, 100, (1,), np.float32)


class Counter(gym.Env):
    """An environment whose observation and reward are the turn number.

    It overwrites the array that it returned earlier. With `fault` set to "raise" or "nan", its second turn fails.
    """

    observation_space = SCALAR_SPACE
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, ending="terminated", fault=None):
        self.length = length
        self.ending = ending
        self.fault = fault
        self.observation = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.observation[0] = 0
        return self.observation, {}

    def step(self, action):
        self.observation += 1
        turn = float(self.observation[0])
        if turn == 2 and self.fault == "raise":
            raise ZeroDivisionError("division by zero")
        if turn == 2 and self.fault == "nan":
            return self.observation, np.nan, False, False, {}
        terminated = turn == self.length and self.ending == "terminated"
        truncated = turn == self.length and self.ending == "truncated"
        return self.observation, turn, terminated, truncated, {}


class Mirror(gym.Env):
    """An environment with every kind of space. Each of four action parts earns 0.25 if it matches an observed bit."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (3, 12, 10), np.uint8),
        rest=spaces.Tuple(
            (
                spaces.Discrete(2, start=5),
                spaces.MultiBinary(2),
                spaces.MultiDiscrete([2, 3]),
                spaces.Box(900, 1100, ()),
            )
        ),
    )
    action_space = spaces.Dict(
        a=spaces.Tuple((spaces.Discrete(3, start=-1), spaces.MultiDiscrete([[2, 5]], start=[[0, 10]]))),
        bits=spaces.MultiBinary(2),
        push=spaces.Box(np.array([10, -np.inf], np.float32), np.array([10.5, 0], np.float32)),
        whole=spaces.Box(0, 3, (1,), np.int32),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        bits = self.np_random.integers(2, size=4)
        self.bits = bits
        rest = (
            5 + bits[1],
            np.array([bits[2], 0], np.int8),
            np.array([0, 2]),
            np.array(990 + 20 * bits[3], np.float32),
        )
        self.observation = {"image": np.full((3, 12, 10), 255 * bits[0], np.uint8), "rest": rest}
        return self.observation, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        action_bits = (action["a"][0] == 1, action["a"][1][0, 1] == 14, action["bits"][1], action["push"][0] > 10.25)
        return self.observation, float(np.mean(np.array(action_bits, int) == self.bits)), True, False, {}


class Turns:
    """A multi-agent environment with RLlib's interface.

    Two agents take turns, and each gets its reward one turn late. The agent `late` joins after `early` has left.
    """

    def __init__(self, config):
        assert config.worker_index == 0
        self.possible_agents = ["early", "steady"]
        self.observation_space = SCALAR_SPACE
        self.action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.turn = 0
        return {"early": [0]}, {}

    def step(self, actions):
        self.turn += 1
        assert list(actions) == [["early", "steady", "early", "steady", "late"][self.turn - 1]]
        return [
            ({"steady": [1]}, {}, {"__all__": False}, {}, {}),
            ({"early": [2]}, {"early": 1}, {"__all__": False}, {}, {}),
            ({"steady": [3]}, {"steady": 10, "early": 2}, {"early": True, "__all__": False}, {}, {}),
            ({"late": [4]}, {}, {"__all__": False}, {}, {}),
            ({"late": [5], "steady": [6]}, {"steady": 20, "late": 300}, {"__all__": False}, {"__all__": True}, {}),
        ][self.turn - 1]


class Pair:
    """A PettingZoo environment whose two agents get the same observation, but are rewarded for different actions.

    If `tricks` names a folder, every evaluation raises. A file `slow` in that folder slows each step, and a file `hang`
    makes one step hang.
    """

    possible_agents = ("left", "right")

    def __init__(self, tricks=None):
        self.tricks = tricks

    def observation_space(self, agent):
        return SCALAR_SPACE

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        if self.tricks and options["split"] == "eval":
            raise RuntimeError("no evaluation today")
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, np.zeros(1)), {}

    def step(self, actions):
        if self.tricks and os.path.exists(f"{self.tricks}/slow"):
            time.sleep(0.005)
        if self.tricks and os.path.exists(f"{self.tricks}/hang"):
            os.rename(f"{self.tricks}/hang", f"{self.tricks}/hung")
            time.sleep(999)
        rewards = {"left": float(actions["left"] == 0), "right": float(actions["right"] == 1)}
        return (
            dict.fromkeys(actions, np.zeros(1)),
            rewards,
            dict.fromkeys(actions, False),
            dict.fromkeys(actions, False),
            {},
        )


class Wide(torch.nn.Module):
    """A custom encoder network with dropout."""

    def __init__(self, observation_space, width):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(observation_space.shape[0], width), torch.nn.Dropout(0.5))

    def forward(self, observations):
        return self.layers(observations)
