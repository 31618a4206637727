"""One instance of an environment, together with the state of its current episode."""

import bdb
import contextlib
import statistics
from collections import defaultdict
from typing import Any

from rljob.episodes import Episode
from rljob.gym.env_adapters import Agent, AgentStep, EnvAdapter
from rljob.gym.spaces import Array
from rljob.usercode.user_object import describe_user_error
from rljob_api.spec import EnvironmentSpec


class EnvInstance:
    """Runs one episode after another. The user's environment is created at the first reset, and again after a fault."""

    def __init__(self, environment: EnvironmentSpec, code_folder: str | None, video: bool = False) -> None:
        self.environment = environment
        self._code_folder = code_folder
        self._video = video
        self.env: EnvAdapter | None = None
        self.observations: dict[Agent, list[Array]] = {}
        """The observations of the agents that act next."""
        self.running = False
        """Whether an episode is in progress."""
        self._seed = 0
        self._turns = 0
        self._total_rewards: dict[Agent, float] = defaultdict(float)

    def reset(self, seed: int, split: str) -> None:
        """Starts an episode. `split` is "train" or "eval"."""
        assert self.environment.gym
        self._seed = seed
        self._turns = 0
        self.env = self.env or EnvAdapter(self.environment.gym, self._video)
        self.observations = self.env.reset(seed, split)
        self.running = True
        self._total_rewards = defaultdict(float, dict.fromkeys(self.observations, 0.0))

    def step(self, actions: dict[Agent, Any]) -> AgentStep:
        assert self.env
        outcome = self.env.step(actions)
        self._turns += 1
        for agent, reward in outcome.rewards.items():
            self._total_rewards[agent] += reward
        self.observations = {
            agent: observation for agent, observation in outcome.observations.items() if agent not in outcome.truncated
        }
        self.running = outcome.stop_reason is None
        return outcome

    def finished_episode(self, stop_reason: str) -> Episode:
        """Returns the record of the episode that has just ended. Its reward is the mean of the agents' totals."""
        totals = self._total_rewards
        parts = {str(agent): total for agent, total in totals.items()} if self.environment.pettingzoo else {}
        return self._episode(stop_reason, statistics.fmean(totals.values()), parts=parts)

    def abort_episode(self, error: BaseException) -> Episode:
        """Discards the environment after an error, and returns the episode's record as a fault."""
        if isinstance(error, bdb.BdbQuit):  # A debugger's `quit` ends the run.
            raise error
        self.close()
        self.observations = {}
        self.running = False
        return self._episode("fault", None, error=f"the environment {describe_user_error(error, self._code_folder)}")

    def close(self) -> None:
        env = self.env
        self.env = None
        if env:
            with contextlib.suppress(Exception):  # This runs the user's code, and the instance is discarded either way.
                env.close()

    def _episode(self, stop_reason: str, reward: float | None, **fields: Any) -> Episode:
        return Episode(
            self.environment.name, f"seed {self._seed}", (), stop_reason, 0, reward, turns=self._turns, **fields
        )
