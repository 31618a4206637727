"""Collects training rollouts from many environment instances, with one batched pass through each policy per turn.

Tensor suffixes: B observation in the batch, F feature, W output of the actor.
"""

import functools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from rljob.episodes import Episode
from rljob.gym.env_adapters import Agent, AgentStep
from rljob.gym.env_instance import EnvInstance
from rljob.gym.fragments import Fragment, FragmentBuilder, TransitionEnd
from rljob.gym.policy import Policies
from rljob.gym.policy_mapping import PolicyMapping
from rljob.gym.spaces import Array
from rljob.seeds import FIRST_TRAINING_SEED
from rljob_api.spec import EnvironmentSpec, GymSpec

# Unless an environment sets `concurrency`, it gets enough instances for each to take about this many turns in a
# training step, up to `MAX_INSTANCES`.
TURNS_PER_INSTANCE = 256
MAX_INSTANCES = 64


@dataclass(slots=True)
class AgentState:
    """The runner's bookkeeping for one agent in one episode."""

    policy: str
    row: int | None = None
    """The row of the agent's latest action, while rewards are still credited to it."""
    observation: list[Array] | None = None
    """The observation that the agent last acted on."""
    discounted_return: float = 0.0


@dataclass(slots=True)
class EnvSlot:
    """An environment instance, and the agents in its current episode."""

    instance: EnvInstance
    agents: dict[Agent, AgentState] = field(default_factory=dict)


def _instance_count(environment: EnvironmentSpec, transitions: float) -> int:
    assert environment.gym
    default = min(max(round(transitions / TURNS_PER_INSTANCE), 1), MAX_INSTANCES)
    return environment.gym.concurrency or default


class GymRunner:
    """Steps one rollout worker's environment instances in lockstep, and records each policy's rows."""

    def __init__(self, spec: GymSpec, mapping: PolicyMapping, code_folder: str | None) -> None:
        self._mapping = mapping
        self._policies = Policies.of(mapping, spec.network)
        algorithm = spec.algorithm.with_gym_defaults(mapping.has_images)
        self._gamma = algorithm.advantage.gamma or 1.0
        transitions = (algorithm.transitions_per_step or 0) / spec.rollout.replicas
        total_weight = sum(environment.weight for environment in spec.environments)
        self._environments: list[tuple[float, list[EnvSlot]]] = []
        """For each training environment, its fraction of the turns and its instances."""
        for environment in spec.environments:
            if environment.weight:
                count = _instance_count(environment, transitions * environment.weight / total_weight)
                slots = [EnvSlot(EnvInstance(environment, code_folder)) for _ in range(count)]
                self._environments.append((environment.weight / total_weight, slots))
        self.calls = 0
        """A count of calls into environments, for the progress watchdog. It stops rising if one of them hangs."""

    @torch.inference_mode()
    def collect(
        self, weights: bytes, transitions: int, seed: int, send: Callable[[str, list[Array]], None]
    ) -> tuple[list[Episode], dict[str, Fragment]]:
        """Takes `transitions` environment steps with those weights. Episodes continue from the previous call.

        Observations are streamed to `send(policy_name, chunk)`. Returns the episodes that ended, and for each policy
        a `Fragment` with the other columns of its rows.
        """
        self._policies.load(weights)
        self._reset_seeds = random.Random(seed)
        self._generator = torch.Generator().manual_seed(seed)
        self._builders = {
            name: FragmentBuilder(policy, functools.partial(send, name)) for name, policy in self._policies.items()
        }
        self._episodes: list[Episode] = []
        for slots in self._rounds(transitions):
            for slot in slots:
                if not slot.instance.running:
                    self._call_environment(slot, self._reset)
            actions = self._act([slot for slot in slots if slot.instance.running])
            for slot in slots:
                if slot.instance.running:
                    self._call_environment(slot, self._step, actions[id(slot)])
        for slot in self._all_slots():
            for agent, state in slot.agents.items():
                self._bootstrap(state, slot.instance.observations.get(agent))
        fragments = {name: builder.finish() for name, builder in self._builders.items()}
        return self._episodes, {name: fragment for name, fragment in fragments.items() if fragment}

    def close(self) -> None:
        for slot in self._all_slots():
            slot.instance.close()

    def _all_slots(self) -> list[EnvSlot]:
        return [slot for _, slots in self._environments for slot in slots]

    def _rounds(self, transitions: int) -> Iterator[list[EnvSlot]]:
        """Yields the instances to step in each round, so that each environment gets its fraction of `transitions`."""
        fractions = [fraction for fraction, _ in self._environments]
        boundaries = np.round(np.cumsum([0, *fractions]) * transitions).astype(int)
        turns = np.diff(boundaries).tolist()
        quotas = [(quota, slots) for quota, (_, slots) in zip(turns, self._environments, strict=True)]
        round_count = max(math.ceil(quota / len(slots)) for quota, slots in quotas)
        for rounds_done in range(round_count):
            active = []
            for quota, slots in quotas:
                remaining = max(quota - rounds_done * len(slots), 0)
                active += slots[:remaining]
            yield active

    def _call_environment(self, slot: EnvSlot, method: Callable[..., AgentStep | None], *arguments: Any) -> None:
        """Calls `_reset` or `_step`, and records the outcome. An error ends the episode as a fault."""
        try:
            outcome = method(slot, *arguments)
        except (Exception, SystemExit) as error:
            # The agents' latest rows keep the end UNKNOWN, and so are not trained on.
            self._episodes.append(slot.instance.abort_episode(error))
            slot.agents.clear()
        else:
            if outcome:
                self._record_outcome(slot, outcome)
        self.calls += 1

    def _reset(self, slot: EnvSlot) -> None:
        slot.instance.reset(self._reset_seeds.randrange(FIRST_TRAINING_SEED, 2**31), "train")
        self._add_new_agents(slot)

    def _step(self, slot: EnvSlot, actions: dict[Agent, Any]) -> AgentStep:
        outcome = slot.instance.step(actions)
        self._add_new_agents(slot)
        return outcome

    def _add_new_agents(self, slot: EnvSlot) -> None:
        instance = slot.instance
        for agent in instance.observations:
            if agent not in slot.agents:
                assert instance.env
                slot.agents[agent] = AgentState(self._mapping.policy_of(instance.environment, instance.env, agent))

    def _act(self, slots: Sequence[EnvSlot]) -> dict[int, dict[Agent, Any]]:
        """Samples an action and starts a row for each agent that acts next. Returns the actions by `id(slot)`."""
        requests_by_policy = defaultdict(list)
        for slot in slots:
            for agent, observation in slot.instance.observations.items():
                requests_by_policy[slot.agents[agent].policy].append((slot, agent, observation))
        actions: dict[int, dict[Agent, Any]] = defaultdict(dict)
        for name, requests in requests_by_policy.items():
            policy = self._policies[name]
            builder = self._builders[name]
            batch = [np.array(leaf) for leaf in zip(*(observation for _, _, observation in requests), strict=True)]
            features_BF = policy.features(list(map(torch.from_numpy, batch)))
            outputs_BW = policy.actor(features_BF)
            sampled = policy.actions.draw(outputs_BW, self._generator)
            rows = builder.add(batch, features_BF, outputs_BW, sampled)
            env_actions = policy.actions_by_row(policy.actions.in_space(sampled))
            for (slot, agent, observation), row, action in zip(requests, rows, env_actions, strict=True):
                state = slot.agents[agent]
                if state.row is not None:
                    builder.ends[state.row] = TransitionEnd.ROW
                    builder.next_rows[state.row] = row
                state.row = row
                state.observation = observation
                state.discounted_return *= self._gamma
                builder.returns[row] = state.discounted_return
                actions[id(slot)][agent] = action
        return actions

    def _record_outcome(self, slot: EnvSlot, outcome: AgentStep) -> None:
        """Credits each reward to its agent's latest row, and closes the rows of the agents that are done."""
        for agent, reward in outcome.rewards.items():
            state = slot.agents.get(agent)
            if state and state.row is not None:
                state.discounted_return += reward
                builder = self._builders[state.policy]
                builder.rewards[state.row] += reward
                builder.returns[state.row] = state.discounted_return
        for agent in outcome.terminated:
            state = slot.agents.pop(agent, None)
            if state and state.row is not None:
                self._builders[state.policy].ends[state.row] = TransitionEnd.TERMINAL
        for agent in outcome.truncated:
            state = slot.agents.pop(agent, None)
            if state:
                # If there is no final observation, the one that the agent last acted on is the closest substitute.
                self._bootstrap(state, outcome.observations.get(agent, state.observation))
        if outcome.stop_reason:
            self._episodes.append(slot.instance.finished_episode(outcome.stop_reason))
            slot.agents.clear()

    def _bootstrap(self, state: AgentState, observation: list[Array] | None) -> None:
        """Closes an agent's latest row with the critic's value of the next observation.

        Without an observation, as while the agent waits for its turn, the row's end stays UNKNOWN.
        """
        if state.row is not None and observation is not None:
            _, value = self._policies[state.policy]([torch.from_numpy(leaf[None]) for leaf in observation])
            builder = self._builders[state.policy]
            builder.ends[state.row] = TransitionEnd.CUT
            builder.last_values[state.row] = float(value)
        state.row = None
