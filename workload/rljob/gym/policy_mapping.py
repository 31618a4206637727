"""Which policy acts for which agent."""

import re
from collections.abc import Iterable

from rljob.gym import spaces
from rljob.gym.env_adapters import Agent, EnvAdapter
from rljob.usercode.process import Misuse
from rljob_api.base import Json, Record
from rljob_api.spec import EnvironmentSpec

MOST_POLICIES = 256


class PolicySpaces(Record):
    observations: Json
    actions: Json


class PolicyMapping(Record):
    policies: dict[str, PolicySpaces]
    agents: dict[str, dict[str, str]]
    """For each environment, each agent's policy."""

    @property
    def has_images(self) -> bool:
        found = (spaces.leaves(spaces.from_json(each.observations)) for each in self.policies.values())
        return any(spaces.is_image(leaf) for leaves in found for leaf in leaves)

    def policy_of(self, environment: EnvironmentSpec, world: EnvAdapter, agent: Agent) -> str:
        """An agent that nothing had named joins a shared policy with its spaces."""
        if name := self.agents[environment.name].get(str(agent)):
            return name
        role = role_of(world, agent)
        name = next((name for name, each in self.policies.items() if each == role), None)
        if name is None or _separate(environment):
            raise Misuse(
                f"brought in the agent {agent!r:.60}, for which there is no policy. List it in possible_agents"
            )
        return name


def role_of(world: EnvAdapter, agent: Agent) -> PolicySpaces:
    return PolicySpaces(
        observations=spaces.to_json(world.space("observation", agent)),
        actions=spaces.to_json(world.space("action", agent)),
    )


def assign(found: Iterable[tuple[EnvironmentSpec, dict[str, PolicySpaces]]]) -> PolicyMapping:
    """From each environment's agents. A policy is called after the first that has it."""
    policies: dict[str, PolicySpaces] = {}
    names: dict[tuple[str, str], str] = {}
    agents: dict[str, dict[str, str]] = {}
    for environment, roles in found:
        for agent, role in roles.items():
            if (key := (agent * _separate(environment), role.model_dump_json())) not in names:
                name = re.sub(r"[^A-Za-z0-9_-]", "_", agent)[:60] or "agent"
                names[key] = f"{name}-{len(names)}" if name in policies else name
                policies[names[key]] = role
            agents.setdefault(environment.name, {})[agent] = names[key]
    return PolicyMapping(policies=policies, agents=agents)


def _separate(environment: EnvironmentSpec) -> bool:
    return environment.pettingzoo is not None and environment.pettingzoo.policies == "separate"
