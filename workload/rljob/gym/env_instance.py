"""One episode in one instance of an environment."""

import bdb
import contextlib
import statistics
from collections import defaultdict
from typing import Any

from rljob.episodes import Episode
from rljob.gym.env_adapters import Agent, AgentStep, EnvAdapter
from rljob.gym.spaces import Array
from rljob.usercode.process import explain
from rljob_api.spec import EnvironmentSpec


class EnvInstance:
    """It makes its instance when that is first needed, and again after a fault."""

    def __init__(self, environment: EnvironmentSpec, folder: str | None, video: bool = False) -> None:
        self.environment, self._folder, self._video = environment, folder, video
        self.world: EnvAdapter | None = None
        self.waiting: dict[Agent, list[Array]] = {}
        """What those see who act next."""
        self.playing = False
        self._seed, self._turns = 0, 0
        self._totals: dict[Agent, float] = defaultdict(float)

    def begin(self, seed: int, split: str) -> None:
        assert self.environment.control
        self._seed, self._turns = seed, 0
        self.world = self.world or EnvAdapter(self.environment.control, self._video)
        self.waiting, self.playing = self.world.reset(seed, split), True
        self._totals = defaultdict(float, dict.fromkeys(self.waiting, 0.0))

    def step(self, actions: dict[Agent, Any]) -> AgentStep:
        assert self.world
        outcome = self.world.step(actions)
        self._turns += 1
        for agent, reward in outcome.rewards.items():
            self._totals[agent] += reward
        self.waiting = {agent: seen for agent, seen in outcome.observations.items() if agent not in outcome.truncated}
        self.playing = outcome.stop_reason is None
        return outcome

    def ended(self, stop_reason: str) -> Episode:
        parts = {str(agent): total for agent, total in self._totals.items()} if self.environment.pettingzoo else {}
        return self._episode(stop_reason, statistics.fmean(self._totals.values()), parts=parts)

    def failed(self, error: BaseException) -> Episode:
        if isinstance(error, bdb.BdbQuit):  # A debugger's `quit` ends the run.
            raise error
        self.close()
        self.waiting, self.playing = {}, False
        return self._episode("fault", None, error=f"the environment {explain(error, self._folder)}")

    def close(self) -> None:
        world, self.world = self.world, None
        if world:
            with contextlib.suppress(Exception):  # It is the user's code, and the instance is given up either way.
                world.close()

    def _episode(self, stop_reason: str, reward: float | None, **fields: Any) -> Episode:
        return Episode(
            self.environment.name, f"seed {self._seed}", (), stop_reason, 0, reward, turns=self._turns, **fields
        )
