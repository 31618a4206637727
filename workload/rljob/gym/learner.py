"""PPO (Schulman et al., 2017). It alone changes the weights and the running statistics."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from rljob import seeds
from rljob.algorithms import losses, schedules
from rljob.gym import fragments
from rljob.gym.actions import SampledAction
from rljob.gym.adam import MOMENTS, Adam
from rljob.gym.fragments import End, Fragment
from rljob.gym.observations import Observations
from rljob.gym.policy import ActorCritic, Policies, as_file
from rljob.gym.policy_mapping import PolicyMapping
from rljob.gym.spaces import Array
from rljob_api.base import Json
from rljob_api.errors import Failure
from rljob_api.reasons import Reason
from rljob_api.spec import GymSpec

VALUE_WEIGHT, WEIGHTS = 0.5, "weights"


class PpoBatch(NamedTuple):
    choices_NK: Tensor
    numbers_ND: Tensor
    log_mu_N: Tensor
    advantages_N: Tensor
    targets_N: Tensor


class PpoLearner:
    def __init__(self, spec: GymSpec, roster: PolicyMapping, device: str = "cpu") -> None:
        self._spec, self._device, self._recipe = spec, device, spec.algorithm.for_control(roster.has_images)
        self.policies = Policies.of(roster, spec.network, spec.seed)
        self._optimizers = {name: Adam(policy.to(device)) for name, policy in self.policies.items()}
        self._chunks: dict[tuple[str, str], list[list[Array]]] = defaultdict(list)
        self.passes = 0
        """Forward and backward passes so far."""
        self.rate_scale = 1.0
        """A factor on the schedule, for a run whose steps were edited."""

    def receive(self, ticket: str, policy: str, chunk: list[Array]) -> None:
        self._chunks[ticket, policy].append([each.copy() for each in chunk])  # The original is in Ray's small store.

    def forget(self, ticket: str) -> None:
        for name in self.policies:
            self._chunks.pop((ticket, name), None)

    def learn(self, played: dict[str, dict[str, Fragment]], step: int) -> Json:
        """By ticket. Whatever came under another was a lost runner's, and is dropped."""
        chunks, self._chunks = self._chunks, defaultdict(list)
        schedule = self._recipe.schedule
        share = schedules.share(schedule.name, schedule.warmup_steps, step, self._spec.steps)
        rate = (self._recipe.learning_rate or 0) * share * self.rate_scale
        found: dict[str, list[float]] = defaultdict(list)
        for name, policy in self.policies.items():
            own = {ticket: each[name] for ticket, each in played.items() if name in each}
            if sum((each.ends_N != End.UNKNOWN).sum() for each in own.values()) > 1:
                observations = Observations(
                    [each for ticket in own for each in chunks.pop((ticket, name))], self._device
                )
                self._optimizers[name].rate = rate
                for key, value in self._update(name, policy, observations, list(own.values()), step):
                    found[key].append(value)
        return {key: statistics.fmean(values) for key, values in found.items()} | {
            "learningRate": rate,
            "rowsTrained": int(sum(found["rowsTrained"] or [0])),
        }

    def checkpoint(self) -> tuple[dict[str, bytes], Json]:
        """Its files by kind, and how many optimizer steps each parameter has had."""
        states = {f"{name}.{key}": own for name, each in self._optimizers.items() for key, own in each.state.items()}
        files = {kind: as_file({key: state[kind] for key, state in states.items()}) for kind in MOMENTS}
        return files | {WEIGHTS: self.policies.dump()}, {key: int(state["step"]) for key, state in states.items()}

    def restore(self, files: dict[str, bytes], updates: Json) -> None:
        self.policies.load(files[WEIGHTS])
        moments = {kind: safetensors.torch.load(files[kind]) for kind in MOMENTS if updates}
        for name, optimizer in self._optimizers.items():
            for key in optimizer.parameters:
                if count := updates.get(full := f"{name}.{key}"):
                    optimizer.restore(key, {kind: each[full] for kind, each in moments.items()}, count)

    def _update(
        self, name: str, policy: ActorCritic, observations: Observations, played: list[Fragment], step: int
    ) -> Iterator[tuple[str, float]]:
        def column(values: Iterator[Array] | str) -> Tensor:
            arrays = [getattr(each, values) for each in played] if isinstance(values, str) else list(values)
            return torch.from_numpy(np.concatenate(arrays)).to(self._device)

        recipe, known_N = self._recipe, column("ends_N") != End.UNKNOWN
        rows = known_N.nonzero()[:, 0]
        for some in rows.split(observations.rows_a_pass) if policy.features.moments else ():
            policy.features.observe(observations[some])
        scale = 1.0
        if recipe.normalize_rewards:
            policy.returns.add(column("returns_N")[rows])
            # Returns that hardly vary, as while every reward is the same, would else be blown up without bound.
            scale = 1 / max(math.sqrt(policy.returns.variance), abs(float(policy.returns.mean)) / 10, 1e-4)
        gamma, trace = recipe.advantage.gamma or 1, recipe.advantage.gae_lambda or 0
        advantages_N = column(fragments.advantages(each, scale, gamma, trace) for each in played).float()
        targets_N = advantages_N + column("values_N")
        yield "explainedVariance", float(1 - advantages_N[rows].var() / (targets_N[rows].var() + 1e-8))
        if recipe.advantage.whiten:
            advantages_N = (advantages_N - advantages_N[rows].mean()) / (advantages_N[rows].std() + 1e-8)
        if limit := recipe.advantage.clip:
            advantages_N = advantages_N.clamp(-limit, limit)
        features = observations.features(policy.features)
        batch = PpoBatch(column("choices_NK"), column("numbers_ND"), column("log_mu_N"), advantages_N, targets_N)

        chance = torch.Generator().manual_seed(seeds.derive(self._spec.seed, name, step))
        figures = []
        for _ in range(recipe.epochs):
            order = rows[torch.randperm(len(rows), generator=chance)]
            figures.append(self._epoch(name, features, batch, order, observations.rows_a_pass))
        means = torch.stack(figures).mean(0).tolist()
        if not all(map(math.isfinite, means)):
            raise Failure(
                Reason.DIVERGED, f"In step {step} the loss was not finite. Lower spec.algorithm.learningRate."
            )
        yield from zip(
            ("loss", "valueLoss", "entropy", "clipShare", "policyChange", "gradientNorm"), means, strict=True
        )
        yield "rowsTrained", len(rows)

    def _epoch(
        self, name: str, features: Callable[[Tensor], Tensor], batch: PpoBatch, order: Tensor, rows_a_pass: int
    ) -> Tensor:
        """Returns its figures. A small network's time goes by the number of operations, so a minibatch has few."""
        policy, settings = self.policies[name], self._recipe.loss
        low, high = 1 - (settings.clip_low or 0), 1 + (settings.clip_high or 0)
        shuffled, seen, norms = PpoBatch(*(each[order] for each in batch)), [], []
        count = min(self._recipe.minibatches, len(order))
        for minibatch in zip(*(each.tensor_split(count) for each in (order, *shuffled)), strict=True):
            size = len(minibatch[0])
            passes = (
                zip(*(each.split(rows_a_pass) for each in minibatch), strict=True)
                if size > rows_a_pass
                else [minibatch]
            )
            for rows, choices_BK, numbers_BD, log_mu_B, advantages_B, targets_B in passes:
                outputs_BW, values_B = policy.heads(features(rows))
                log_pi_B = policy.actions.log_probability(outputs_BW, SampledAction(choices_BK, numbers_BD))
                with torch.no_grad():
                    ratio_B = (log_pi_B - log_mu_B).clamp_(max=losses.MAX_LOG_RATIO).exp_()
                    gain_B, error_B = ratio_B * advantages_B, values_B - targets_B
                    # The slope of -min(r·A, clip(r)·A) in log π: -r·A, or none where the clipped one is the lesser.
                    slope_B = gain_B * (gain_B <= ratio_B.clamp(low, high) * advantages_B) / -size
                ends, slopes = [log_pi_B, values_B], [slope_B, error_B * (2 * VALUE_WEIGHT / size)]
                if settings.entropy:
                    ends.append(entropy_B := policy.actions.entropy(outputs_BW))
                    slopes.append(torch.full_like(entropy_B, -settings.entropy / size))
                torch.autograd.backward(ends, slopes)
                seen.append((ratio_B, error_B, outputs_BW.detach()))
                self.passes += 1
            norms.append(self._optimizers[name].step())

        ratio_N, error_N, outputs_NW = map(torch.cat, zip(*seen, strict=True))
        clipped_N, advantages_N = ratio_N.clamp(low, high), shuffled.advantages_N
        loss_N = -torch.minimum(ratio_N * advantages_N, clipped_N * advantages_N)
        change_N = ratio_N - 1 - ratio_N.clamp(min=1e-30).log()
        by_row = [loss_N, error_N.square(), policy.actions.entropy(outputs_NW).detach(), clipped_N != ratio_N, change_N]
        return torch.cat([torch.stack(by_row).mean(1), torch.stack(norms).mean()[None]])
