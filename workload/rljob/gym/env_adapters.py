"""Creates a user's environment, and adapts Gymnasium, PettingZoo and RLlib environments to one multi-agent API."""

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
from rljob.gym.spaces import OLD_GYM_MESSAGE, Array, Space
from rljob.usercode import config_check
from rljob.usercode.user_object import Misuse, import_object
from rljob_api import redaction
from rljob_api.base import Json
from rljob_api.spec import GymnasiumEnvSpec, PettingZooEnvSpec
from rljob_api.spec.gym import DEFAULT_MAX_TURNS

Agent = Hashable
# The name given to the only agent of a Gymnasium environment.
SINGLE_AGENT = "agent"
# The key with which an RLlib environment terminates or truncates all agents at once.
ALL_AGENTS = "__all__"
# A constructor whose first parameter has one of these names takes its whole config as one dict, as in RLlib.
CONFIG_PARAMETER_NAMES = ("config", "env_config", "cfg", "env_context")


@dataclass(slots=True)
class AgentStep:
    """The outcome of one environment step, by agent."""

    observations: dict[Agent, list[Array]]
    """The observations of the agents that act next, and the final observations of those that were truncated."""
    rewards: dict[Agent, float]
    terminated: set[Agent]
    truncated: set[Agent]
    stop_reason: str | None
    """Why the episode has ended, or None if it continues."""


class EnvAdapter:
    """Wraps a user's environment, validates what it returns, and enforces the limit on turns.

    Observations come as one array for each leaf of their space. An environment that breaks its API raises `Misuse`,
    whose message continues a sentence that begins with the environment's name.
    """

    def __init__(self, settings: GymnasiumEnvSpec, video: bool = False) -> None:
        self._multi_agent = isinstance(settings, PettingZooEnvSpec)
        self._is_user_class = settings.class_ is not None
        env = _make_env(settings, video)
        self._env = env
        if hasattr(env, "agent_iter"):
            raise Misuse("uses PettingZoo's turn-based AEC API. Name its parallel_env, or wrap it in aec_to_parallel")
        if not self._multi_agent and hasattr(env, "possible_agents"):
            raise Misuse("has several agents: name it under pettingzoo, not gymnasium")
        if not (hasattr(env, "reset") and hasattr(env, "step")):
            raise Misuse("is not an environment with the methods reset and step")
        try:
            inspect.signature(env.reset).bind(seed=0, options=None)
        except TypeError:
            raise Misuse(OLD_GYM_MESSAGE) from None
        self._max_turns = (
            settings.max_turns or getattr(getattr(env, "spec", None), "max_episode_steps", None) or DEFAULT_MAX_TURNS
        )
        self._observation_spaces: dict[Agent, tuple[Space, list[spaces.Leaf]]] = {}
        """A cache of each agent's observation space and its leaves."""
        self._live_agents: set[Agent] = set()
        self.turns = 0

    def agents(self) -> list[Agent]:
        """Returns the agents that the environment declares, followed by any others that are in the current episode."""
        declared = getattr(self._env, "possible_agents", None) or sorted(getattr(self._env, "_agent_ids", ()), key=str)
        if not self._multi_agent:
            return [SINGLE_AGENT]
        return list(dict.fromkeys([*declared, *sorted(self._live_agents, key=str)]))

    def space(self, kind: str, agent: Agent) -> Space:
        """Returns one of an agent's spaces. `kind` is "observation" or "action"."""
        declared: Any = getattr(self._env, f"{kind}_space", None)
        if self._multi_agent:
            if callable(declared):
                declared = declared(agent)
            elif by_agent := getattr(self._env, f"{kind}_spaces", None):
                declared = by_agent[agent]
            elif isinstance(declared, Mapping) and agent in declared.keys():  # noqa: SIM118 (`in` would test a sample)
                declared = declared[agent]
        if declared is None:
            raise Misuse(f"has no {kind}_space")
        spaces.leaves(declared)  # Raises if the space is not supported.
        space: Space = declared
        return space

    def reset(self, seed: int, split: str) -> dict[Agent, list[Array]]:
        """Starts an episode, and returns its first observations.

        `split` is "train" or "eval". Only an environment that the spec names by `class` receives it, in `options`.
        """
        result = self._env.reset(seed=seed, options={"split": split} if self._is_user_class else None)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise Misuse(OLD_GYM_MESSAGE)
        observations = self._to_arrays(result[0] if self._multi_agent else {SINGLE_AGENT: result[0]})
        if not observations:
            raise Misuse("has no agent that can act after a reset")
        self.turns = 0
        self._live_agents = set(observations)
        return observations

    def step(self, actions: dict[Agent, Any]) -> AgentStep:
        result = self._env.step(actions if self._multi_agent else actions[SINGLE_AGENT])
        if len(result) != 5:
            raise Misuse(OLD_GYM_MESSAGE)
        if self._multi_agent:
            return self._multi_agent_outcome(*result[:4])
        observation, reward, terminated, truncated = result[:4]
        # The usual turn, in which a single agent continues, needs none of the multi-agent bookkeeping.
        if not (terminated or truncated) and self.turns + 1 < self._max_turns and math.isfinite(float(reward)):
            self.turns += 1
            observations = self._to_arrays({SINGLE_AGENT: observation})
            return AgentStep(observations, {SINGLE_AGENT: float(reward)}, set(), set(), None)
        by_agent: list[dict[Agent, Any]] = [{SINGLE_AGENT: value} for value in result[:4]]
        return self._multi_agent_outcome(*by_agent)

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()

    def _multi_agent_outcome(
        self,
        raw_observations: dict[Agent, Any],
        raw_rewards: dict[Agent, Any],
        terminations: dict[Agent, Any],
        truncations: dict[Agent, Any],
    ) -> AgentStep:
        """Works out from a turn's results which agents are done, and whether the episode has ended."""
        rewards = {agent: float(reward) for agent, reward in raw_rewards.items()}
        if not all(map(math.isfinite, rewards.values())):
            raise Misuse("returned a reward that is NaN or infinite")
        self.turns += 1
        self._live_agents.update(raw_observations)
        terminated = {agent for agent in self._live_agents if terminations.get(agent) or terminations.get(ALL_AGENTS)}
        truncated = {agent for agent in self._live_agents if truncations.get(agent) or truncations.get(ALL_AGENTS)}
        # An agent that is truncated individually stays truncated, even if ALL_AGENTS terminates in the same turn.
        terminated -= {agent for agent in truncated if not terminations.get(agent) and truncations.get(agent)}
        truncated -= terminated
        self._live_agents -= terminated | truncated
        # A PettingZoo environment may instead end its episode by emptying its list of agents.
        reports_all_agents = terminations.get(ALL_AGENTS) is not None or truncations.get(ALL_AGENTS) is not None
        if not reports_all_agents and self._multi_agent and not getattr(self._env, "agents", True):
            truncated = truncated | self._live_agents
            self._live_agents = set()
        stop_reason = None
        if not self._live_agents:
            stop_reason = "truncated" if truncated else "terminated"
        elif self.turns >= self._max_turns:
            truncated = truncated | self._live_agents
            stop_reason = "maxTurns"
        observations = self._to_arrays(
            {agent: observation for agent, observation in raw_observations.items() if agent not in terminated}
        )
        return AgentStep(observations, rewards, terminated, truncated, stop_reason)

    def _to_arrays(self, observations: Any) -> dict[Agent, list[Array]]:
        """Validates each agent's observation, and copies it into arrays."""
        if not isinstance(observations, Mapping):
            raise Misuse("must return its observations as a dict by agent")
        for agent in observations.keys() - self._observation_spaces.keys():
            space = self.space("observation", agent)
            self._observation_spaces[agent] = (space, spaces.leaves(space))
        return {
            agent: spaces.observation_arrays(*self._observation_spaces[agent], observation)
            for agent, observation in observations.items()
        }


class RllibConfig(dict[str, Any]):
    """Stands in for RLlib's `EnvContext`: a dict with the attributes that environments written for RLlib read."""

    worker_index = 0
    vector_index = 0
    num_workers = 0


def _make_env(settings: GymnasiumEnvSpec, video: bool) -> Any:
    """Creates the environment from the user's class, a PettingZoo module or a Gymnasium id."""
    config = redaction.resolve_config(settings.config)
    try:
        if settings.class_:
            return _construct(import_object(settings.class_), config, video)
        assert settings.id
        if isinstance(settings, PettingZooEnvSpec):
            importlib.import_module(settings.id)
            return _construct(import_object(f"{settings.id}:parallel_env"), config, video)
        make = functools.partial(gymnasium.make, settings.id, settings.max_turns, disable_env_checker=True, **config)
        if video:
            # An environment that cannot render is still evaluated, without a video.
            with contextlib.suppress(TypeError, gymnasium.error.Error):
                return make(render_mode="rgb_array")
        return make()
    except ModuleNotFoundError as error:
        if error.name == "gym":
            raise Misuse(OLD_GYM_MESSAGE) from None
        raise
    except gymnasium.error.UnregisteredEnv as error:
        raise Misuse(f"is not registered: {error} If a module registers it, write the id as MODULE:ID") from None


def _construct(factory: Callable[..., Any], config: Json, video: bool) -> Any:
    """Calls a class or function with the config, as one dict if it follows RLlib's convention, or else as keywords."""
    parameters = inspect.signature(factory).parameters
    first = next(iter(parameters.values()), None)
    takes_config_dict = (
        first is not None
        and first.kind in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD)
        and first.name in CONFIG_PARAMETER_NAMES
        and first.name not in config
    )
    if takes_config_dict:
        return factory(RllibConfig(config | ({"render_mode": "rgb_array"} if video else {})))
    renders = video and ("render_mode" in parameters or config_check.accepts_any_keyword(factory))
    return factory(
        **config_check.to_keyword_arguments(factory, config | ({"render_mode": "rgb_array"} if renders else {}))
    )
