"""Decides which policies a job has, and which of them acts for each agent."""

import re
from collections.abc import Iterable

from rljob.gym import spaces
from rljob.gym.env_adapters import Agent, EnvAdapter
from rljob.usercode.user_object import Misuse
from rljob_api.base import ApiModel, Json
from rljob_api.spec import EnvironmentSpec

MAX_POLICIES = 256


class PolicySpaces(ApiModel):
    """The observation space and action space of a policy or an agent, as from `spaces.to_json`."""

    observations: Json
    actions: Json


class PolicyMapping(ApiModel):
    """A job's policies, and the agents that each of them acts for."""

    policies: dict[str, PolicySpaces]
    agents: dict[str, dict[str, str]]
    """The name of each agent's policy, as `agents[environment][agent]`."""

    @property
    def has_images(self) -> bool:
        """Whether any policy observes images."""
        observation_spaces = (spaces.from_json(policy.observations) for policy in self.policies.values())
        return any(spaces.is_image(leaf) for space in observation_spaces for leaf in spaces.leaves(space))

    def policy_of(self, environment: EnvironmentSpec, env: EnvAdapter, agent: Agent) -> str:
        """Returns the name of an agent's policy.

        An agent that the preflight did not see uses the first policy whose spaces equal its own. Raises `Misuse` if
        there is none, or if the environment asks for separate policies.
        """
        if name := self.agents[environment.name].get(str(agent)):
            return name
        agent_spaces = spaces_of(env, agent)
        name = next((name for name, policy_spaces in self.policies.items() if policy_spaces == agent_spaces), None)
        if name is None or _has_separate_policies(environment):
            raise Misuse(f"added the agent {agent!r:.60}, for which there is no policy. List it in possible_agents")
        return name


def spaces_of(env: EnvAdapter, agent: Agent) -> PolicySpaces:
    return PolicySpaces(
        observations=spaces.to_json(env.space("observation", agent)),
        actions=spaces.to_json(env.space("action", agent)),
    )


def assign(environments: Iterable[tuple[EnvironmentSpec, dict[str, PolicySpaces]]]) -> PolicyMapping:
    """Builds the mapping from each environment and its agents' spaces.

    Agents with equal spaces share a policy, unless their environment asks for separate policies. A policy is named
    after its first agent.
    """
    policies: dict[str, PolicySpaces] = {}
    names: dict[tuple[str, str], str] = {}
    agents: dict[str, dict[str, str]] = {}
    for environment, spaces_by_agent in environments:
        for agent, agent_spaces in spaces_by_agent.items():
            owner = agent if _has_separate_policies(environment) else ""
            key = (owner, agent_spaces.model_dump_json())
            if key not in names:
                name = re.sub(r"[^A-Za-z0-9_-]", "_", agent)[:60] or "agent"
                names[key] = f"{name}-{len(names)}" if name in policies else name
                policies[names[key]] = agent_spaces
            agents.setdefault(environment.name, {})[agent] = names[key]
    return PolicyMapping(policies=policies, agents=agents)


def _has_separate_policies(environment: EnvironmentSpec) -> bool:
    return environment.pettingzoo is not None and environment.pettingzoo.policies == "separate"
