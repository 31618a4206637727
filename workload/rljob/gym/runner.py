"""Plays many instances of the environments side by side, with one pass through each policy for all of them."""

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
from rljob.gym.fragments import End, Fragment, Recording
from rljob.gym.policy import Policies
from rljob.gym.policy_mapping import PolicyMapping
from rljob.gym.spaces import Array
from rljob.seeds import FIRST_TRAINING_SEED
from rljob_api.spec import EnvironmentSpec, GymSpec

TURNS_AN_INSTANCE, MOST_INSTANCES = 256, 64


@dataclass(slots=True)
class Track:
    """An agent within an episode."""

    policy: str
    row: int | None = None
    """Its last, while that still takes rewards."""
    seen: list[Array] | None = None
    discounted: float = 0.0


@dataclass(slots=True)
class Slot:
    stage: EnvInstance
    tracks: dict[Agent, Track] = field(default_factory=dict)


def instances(environment: EnvironmentSpec, transitions: float) -> int:
    assert environment.control
    return environment.control.concurrency or min(max(round(transitions / TURNS_AN_INSTANCE), 1), MOST_INSTANCES)


class Runner:
    def __init__(self, spec: GymSpec, roster: PolicyMapping, folder: str | None) -> None:
        self._roster, self._policies = roster, Policies.of(roster, spec.network)
        recipe, whole = spec.algorithm.for_control(roster.has_images), sum(each.weight for each in spec.environments)
        self._gamma = recipe.advantage.gamma or 1.0
        share = (recipe.transitions_per_step or 0) / spec.rollout.replicas
        self._groups = [
            (
                each.weight / whole,
                [Slot(EnvInstance(each, folder)) for _ in range(instances(each, share * each.weight / whole))],
            )
            for each in spec.environments
            if each.weight
        ]
        self.calls = 0
        """It rises for as long as no call into an environment hangs."""

    @torch.inference_mode()
    def play(
        self, weights: bytes, transitions: int, seed: int, send: Callable[[str, list[Array]], None]
    ) -> tuple[list[Episode], dict[str, Fragment]]:
        """Episodes go on from where the last call left them."""
        self._policies.load(weights)
        self._seeds, self._chance = random.Random(seed), torch.Generator().manual_seed(seed)
        self._recordings = {
            name: Recording(each, functools.partial(send, name)) for name, each in self._policies.items()
        }
        self._episodes: list[Episode] = []
        for slots in self._rounds(transitions):
            for slot in slots:
                if not slot.stage.playing:
                    self._guarded(slot, self._begin)
            actions = self._act([slot for slot in slots if slot.stage.playing])
            for slot in slots:
                if slot.stage.playing:
                    self._guarded(slot, self._step, actions[id(slot)])
        for slot in (slot for _, slots in self._groups for slot in slots):
            for agent, track in slot.tracks.items():
                self._cut(track, slot.stage.waiting.get(agent))
        fragments = {name: each.finish() for name, each in self._recordings.items()}
        return self._episodes, {name: each for name, each in fragments.items() if each}

    def close(self) -> None:
        for slot in (slot for _, slots in self._groups for slot in slots):
            slot.stage.close()

    def _rounds(self, transitions: int) -> Iterator[list[Slot]]:
        edges = np.round(np.cumsum([0, *(share for share, _ in self._groups)]) * transitions).astype(int)
        quotas = [(quota, slots) for quota, (_, slots) in zip(np.diff(edges).tolist(), self._groups, strict=True)]
        for done in range(max(math.ceil(quota / len(slots)) for quota, slots in quotas)):
            yield [slot for quota, slots in quotas for slot in slots[: max(quota - done * len(slots), 0)]]

    def _guarded(self, slot: Slot, action: Callable[..., AgentStep | None], *arguments: Any) -> None:
        try:
            outcome = action(slot, *arguments)
        except (Exception, SystemExit) as error:  # The rows that it leaves open stay unknown.
            self._episodes.append(slot.stage.failed(error))
            slot.tracks.clear()
        else:
            if outcome:
                self._note(slot, outcome)
        self.calls += 1

    def _begin(self, slot: Slot) -> None:
        slot.stage.begin(self._seeds.randrange(FIRST_TRAINING_SEED, 2**31), "train")
        self._enrol(slot)

    def _step(self, slot: Slot, actions: dict[Agent, Any]) -> AgentStep:
        outcome = slot.stage.step(actions)
        self._enrol(slot)
        return outcome

    def _enrol(self, slot: Slot) -> None:
        stage = slot.stage
        for agent in stage.waiting:
            if agent not in slot.tracks:
                assert stage.world
                slot.tracks[agent] = Track(self._roster.policy_of(stage.environment, stage.world, agent))

    def _act(self, slots: Sequence[Slot]) -> dict[int, dict[Agent, Any]]:
        asking = defaultdict(list)
        for slot in slots:
            for agent, seen in slot.stage.waiting.items():
                asking[slot.tracks[agent].policy].append((slot, agent, seen))
        actions: dict[int, dict[Agent, Any]] = defaultdict(dict)
        for name, own in asking.items():
            policy, recording = self._policies[name], self._recordings[name]
            batch = [np.array(leaf) for leaf in zip(*(seen for _, _, seen in own), strict=True)]
            outputs_BW = policy.actor(features_BF := policy.features(list(map(torch.from_numpy, batch))))
            rows = recording.add(batch, features_BF, outputs_BW, draw := policy.actions.draw(outputs_BW, self._chance))
            for (slot, agent, seen), row, action in zip(
                own, rows, policy.actions_by_row(policy.actions.in_space(draw)), strict=True
            ):
                if (before := (track := slot.tracks[agent]).row) is not None:
                    recording.ends[before], recording.next_rows[before] = End.ROW, row
                track.row, track.seen, track.discounted = row, seen, track.discounted * self._gamma
                recording.returns[row] = track.discounted
                actions[id(slot)][agent] = action
        return actions

    def _note(self, slot: Slot, outcome: AgentStep) -> None:
        for agent, reward in outcome.rewards.items():
            if (track := slot.tracks.get(agent)) and track.row is not None:
                track.discounted += reward
                recording = self._recordings[track.policy]
                recording.rewards[track.row] += reward
                recording.returns[track.row] = track.discounted
        for agent in outcome.terminated:
            if (track := slot.tracks.pop(agent, None)) and track.row is not None:
                self._recordings[track.policy].ends[track.row] = End.TERMINAL
        for agent in outcome.truncated:
            if track := slot.tracks.pop(agent, None):
                # Without a last observation, the one that it acted on is the nearest there is.
                self._cut(track, outcome.observations.get(agent, track.seen))
        if outcome.stop_reason:
            self._episodes.append(slot.stage.ended(outcome.stop_reason))
            slot.tracks.clear()

    def _cut(self, track: Track, seen: list[Array] | None) -> None:
        """Without an observation to value, as while an agent waits for its turn, the row stays unknown."""
        if track.row is not None and seen is not None:
            _, value = self._policies[track.policy]([torch.from_numpy(each[None]) for each in seen])
            recording = self._recordings[track.policy]
            recording.ends[track.row], recording.last_values[track.row] = End.CUT, float(value)
        track.row = None
