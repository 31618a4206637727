"""Makes a user's environment, and gives every kind one interface: that of several agents."""

import contextlib
import functools
import importlib
import inspect
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium

from rljob.gym import spaces
from rljob.gym.spaces import OLD_GYM, Array, Space
from rljob.usercode import config_check
from rljob.usercode.process import Misuse, find
from rljob_api import redaction
from rljob_api.base import Json
from rljob_api.spec import Gymnasium, PettingZoo
from rljob_api.spec.gym import MOST_TURNS

Agent = Hashable
ALONE, EVERYONE = "agent", "__all__"
CONFIG_NAMES = ("config", "env_config", "cfg", "env_context")


@dataclass(slots=True)
class AgentStep:
    observations: dict[Agent, list[Array]]
    """Of those who act next, and of those who were cut off."""
    rewards: dict[Agent, float]
    terminated: set[Agent]
    truncated: set[Agent]
    stop_reason: str | None
    """Set once the episode is over."""


class EnvAdapter:
    def __init__(self, given: Gymnasium, video: bool = False) -> None:
        self._several, self._own = isinstance(given, PettingZoo), given.class_ is not None
        self._env = env = _make(given, video)
        if hasattr(env, "agent_iter"):
            raise Misuse("takes turns in PettingZoo's AEC way. Name its parallel_env, or wrap it in aec_to_parallel")
        if not self._several and hasattr(env, "possible_agents"):
            raise Misuse("has several agents: name it under pettingzoo, not gymnasium")
        if not (hasattr(env, "reset") and hasattr(env, "step")):
            raise Misuse("is not an environment with the methods reset and step")
        try:
            inspect.signature(env.reset).bind(seed=0, options=None)
        except TypeError:
            raise Misuse(OLD_GYM) from None
        self._limit = given.max_turns or getattr(getattr(env, "spec", None), "max_episode_steps", None) or MOST_TURNS
        self._known: dict[Agent, tuple[Space, list[spaces.Leaf]]] = {}
        self._present: set[Agent] = set()
        self.turns = 0

    def agents(self) -> list[Agent]:
        """All that it names beforehand, and those of an episode's start."""
        named = getattr(self._env, "possible_agents", None) or sorted(getattr(self._env, "_agent_ids", ()), key=str)
        return list(dict.fromkeys([*named, *sorted(self._present, key=str)])) if self._several else [ALONE]

    def space(self, kind: str, agent: Agent) -> Space:
        """`kind` is observation or action."""
        found: Any = getattr(self._env, f"{kind}_space", None)
        if self._several:
            if callable(found):
                found = found(agent)
            elif by_agent := getattr(self._env, f"{kind}_spaces", None):
                found = by_agent[agent]
            elif isinstance(found, Mapping) and agent in found.keys():  # noqa: SIM118 (a space's `in` is of samples)
                found = found[agent]
        if found is None:
            raise Misuse(f"has no {kind}_space")
        spaces.leaves(found)
        space: Space = found
        return space

    def reset(self, seed: int, split: str) -> dict[Agent, list[Array]]:
        result = self._env.reset(seed=seed, options={"split": split} if self._own else None)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise Misuse(OLD_GYM)
        seen = self._read(result[0] if self._several else {ALONE: result[0]})
        if not seen:
            raise Misuse("has no agent that can act after a reset")
        self.turns, self._present = 0, set(seen)
        return seen

    def step(self, actions: dict[Agent, Any]) -> AgentStep:
        result = self._env.step(actions if self._several else actions[ALONE])
        if len(result) != 5:
            raise Misuse(OLD_GYM)
        if (
            not (self._several or result[2] or result[3])
            and self.turns + 1 < self._limit
            and math.isfinite(reward := float(result[1]))
        ):
            self.turns += 1  # The usual step, which needs none of the bookkeeping below.
            return AgentStep(self._read({ALONE: result[0]}), {ALONE: reward}, set(), set(), None)
        parts: list[dict[Agent, Any]] = result[:4] if self._several else [{ALONE: each} for each in result[:4]]
        seen, given, *flags = parts
        rewards = {agent: float(reward) for agent, reward in given.items()}
        if not all(map(math.isfinite, rewards.values())):
            raise Misuse("returned a reward that is NaN or infinite")
        self.turns += 1
        self._present.update(seen)
        terminated, truncated = (
            {agent for agent in self._present if each.get(agent) or each.get(EVERYONE)} for each in flags
        )
        # One that was cut off by itself stays so, though all the others then terminate.
        terminated -= {agent for agent in truncated if not flags[0].get(agent) and flags[1].get(agent)}
        truncated -= terminated
        self._present -= terminated | truncated
        if (
            flags[0].get(EVERYONE) is flags[1].get(EVERYONE) is None
            and self._several
            and not getattr(self._env, "agents", True)
        ):
            truncated, self._present = truncated | self._present, set()
        reason = None if self._present else "truncated" if truncated else "terminated"
        if self._present and self.turns >= self._limit:
            truncated, reason = truncated | self._present, "maxTurns"
        observations = self._read({agent: each for agent, each in seen.items() if agent not in terminated})
        return AgentStep(observations, rewards, terminated, truncated, reason)

    def frame(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()

    def _read(self, seen: Any) -> dict[Agent, list[Array]]:
        if not isinstance(seen, Mapping):
            raise Misuse("must return its observations as a dict by agent")
        for agent in seen.keys() - self._known.keys():
            self._known[agent] = (space := self.space("observation", agent)), spaces.leaves(space)
        return {agent: spaces.arrays_of(*self._known[agent], each) for agent, each in seen.items()}


class RllibConfig(dict[str, Any]):
    """With the attributes that environments for RLlib read."""

    worker_index = vector_index = num_workers = 0


def _make(given: Gymnasium, video: bool) -> Any:
    config = redaction.revealed(given.config)
    try:
        if given.class_:
            return _call(find(given.class_), config, video)
        assert given.id
        if isinstance(given, PettingZoo):
            importlib.import_module(given.id)
            return _call(find(f"{given.id}:parallel_env"), config, video)
        make = functools.partial(gymnasium.make, given.id, given.max_turns, disable_env_checker=True, **config)
        if video:
            with contextlib.suppress(TypeError, gymnasium.error.Error):  # It cannot be filmed, and is still evaluated.
                return make(render_mode="rgb_array")
        return make()
    except ModuleNotFoundError as error:
        if error.name == "gym":
            raise Misuse(OLD_GYM) from None
        raise
    except gymnasium.error.UnregisteredEnv as error:
        raise Misuse(f"is not registered: {error} If a module registers it, write the id as MODULE:ID") from None


def _call(kind: Callable[..., Any], config: Json, video: bool) -> Any:
    parameters = inspect.signature(kind).parameters
    first = next(iter(parameters.values()), None)
    named = first is not None and first.kind in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD)
    if first and named and first.name in CONFIG_NAMES and first.name not in config:
        return kind(RllibConfig(config | ({"render_mode": "rgb_array"} if video else {})))
    renders = video and ("render_mode" in parameters or config_check.takes_anything(kind))
    return kind(**config_check.keywords(kind, config | ({"render_mode": "rgb_array"} if renders else {})))
