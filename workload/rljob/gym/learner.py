"""The PPO learner (Schulman et al., 2017). Only the learner changes the weights and the running statistics.

π is the policy now, and μ the policy that sampled the actions.
Tensor suffixes: N row (one action of one agent) of the training step, B row of one pass, K discrete part of an action,
D continuous part, W output of the actor.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from rljob import seeds
from rljob.algorithms import losses, schedules
from rljob.gym.actions import SampledAction
from rljob.gym.adam import MOMENTS, Adam
from rljob.gym.fragments import Fragment, TransitionEnd, advantages
from rljob.gym.observations import Observations
from rljob.gym.policy import ActorCritic, Policies, to_safetensors
from rljob.gym.policy_mapping import PolicyMapping
from rljob.gym.spaces import Array
from rljob_api.base import Json
from rljob_api.errors import Failure
from rljob_api.reasons import Reason
from rljob_api.spec import GymSpec

VALUE_LOSS_WEIGHT = 0.5
# The kind of checkpoint file that holds the weights. The other kinds are Adam's moments.
WEIGHTS = "weights"
# The metrics that `PpoLearner._train_epoch` returns, in order.
EPOCH_METRICS = ("loss", "valueLoss", "entropy", "clipShare", "policyChange", "gradientNorm")


class PpoBatch(NamedTuple):
    """The columns that PPO's loss needs, apart from the observations."""

    choices_NK: Tensor
    numbers_ND: Tensor
    log_mu_N: Tensor
    advantages_N: Tensor
    value_targets_N: Tensor


class PpoLearner:
    """Trains all of a job's policies, each on its own rows.

    A `rollout_id` identifies one runner's work in one training step, and links its observations to its fragments.
    """

    def __init__(self, spec: GymSpec, mapping: PolicyMapping, device: str = "cpu") -> None:
        self._spec = spec
        self._device = device
        self._algorithm = spec.algorithm.with_gym_defaults(mapping.has_images)
        self.policies = Policies.of(mapping, spec.network, spec.seed)
        self._optimizers = {name: Adam(policy.to(device)) for name, policy in self.policies.items()}
        self._chunks: dict[tuple[str, str], list[list[Array]]] = defaultdict(list)
        """The chunks of observations received for the next step, by rollout id and policy."""
        self.passes = 0
        """The number of forward and backward passes so far, for the progress watchdog."""
        self.learning_rate_scale = 1.0
        """A factor on the scheduled learning rate that keeps the rate from jumping when spec.steps is edited."""

    def receive(self, rollout_id: str, policy: str, chunk: list[Array]) -> None:
        """Stores a chunk of observations. It is copied, because the original occupies Ray's small object store."""
        self._chunks[rollout_id, policy].append([leaf.copy() for leaf in chunk])

    def forget(self, rollout_id: str) -> None:
        """Drops the observations of a rollout that will not be completed."""
        for name in self.policies:
            self._chunks.pop((rollout_id, name), None)

    def learn(self, rollouts: dict[str, dict[str, Fragment]], step: int) -> Json:
        """Trains on `rollouts[rollout_id][policy]`, and returns the step's metrics, averaged over the policies.

        Observations under any other rollout id came from a runner that was lost, and are dropped.
        """
        chunks = self._chunks
        self._chunks = defaultdict(list)
        schedule = self._algorithm.schedule
        factor = schedules.rate_fraction(schedule.name, schedule.warmup_steps, step, self._spec.steps)
        learning_rate = (self._algorithm.learning_rate or 0) * factor * self.learning_rate_scale
        metrics: dict[str, list[float]] = defaultdict(list)
        for name in self.policies:
            fragments = {rollout_id: rollout[name] for rollout_id, rollout in rollouts.items() if name in rollout}
            usable_rows = sum((fragment.ends_N != TransitionEnd.UNKNOWN).sum() for fragment in fragments.values())
            if usable_rows > 1:
                observations = Observations(
                    [chunk for rollout_id in fragments for chunk in chunks.pop((rollout_id, name))], self._device
                )
                self._optimizers[name].learning_rate = learning_rate
                for key, value in self._train_policy(name, observations, list(fragments.values()), step).items():
                    metrics[key].append(value)
        means = {key: statistics.fmean(values) for key, values in metrics.items()}
        return means | {"learningRate": learning_rate, "rowsTrained": int(sum(metrics["rowsTrained"]))}

    def checkpoint(self) -> tuple[dict[str, bytes], Json]:
        """Returns the checkpoint's files by kind, and the number of optimizer steps that each parameter has had."""
        states = {
            f"{name}.{key}": state
            for name, optimizer in self._optimizers.items()
            for key, state in optimizer.state.items()
        }
        files = {kind: to_safetensors({key: state[kind] for key, state in states.items()}) for kind in MOMENTS}
        files[WEIGHTS] = self.policies.dump()
        return files, {key: int(state["step"]) for key, state in states.items()}

    def restore(self, files: dict[str, bytes], updates: Json) -> None:
        """Loads what `checkpoint` returned. If `updates`, the optimizer step counts, is empty, loads only weights."""
        self.policies.load(files[WEIGHTS])
        moments = {kind: safetensors.torch.load(files[kind]) for kind in MOMENTS} if updates else {}
        for name, optimizer in self._optimizers.items():
            for key in optimizer.parameters:
                full_key = f"{name}.{key}"
                if steps := updates.get(full_key):
                    optimizer.set_state(key, {kind: tensors[full_key] for kind, tensors in moments.items()}, steps)

    def _train_policy(
        self, name: str, observations: Observations, fragments: list[Fragment], step: int
    ) -> dict[str, float]:
        """Updates one policy's running statistics, computes its advantages and runs all epochs. Returns its metrics."""
        policy = self.policies[name]
        settings = self._algorithm.advantage
        ends_N = self._concatenate(fragment.ends_N for fragment in fragments)
        rows = (ends_N != TransitionEnd.UNKNOWN).nonzero()[:, 0]
        if policy.features.moments:
            for pass_rows in rows.split(observations.rows_per_pass):
                policy.features.observe(observations[pass_rows])
        reward_scale = 1.0
        if self._algorithm.normalize_rewards:
            policy.returns.add(self._concatenate(fragment.returns_N for fragment in fragments)[rows])
            reward_scale = _reward_scale(policy)

        gamma = settings.gamma or 1
        gae_lambda = settings.gae_lambda or 0
        estimates = [advantages(fragment, reward_scale, gamma, gae_lambda) for fragment in fragments]
        advantages_N = self._concatenate(estimates).float()
        value_targets_N = advantages_N + self._concatenate(fragment.values_N for fragment in fragments)
        explained_variance = float(1 - advantages_N[rows].var() / (value_targets_N[rows].var() + 1e-8))
        if settings.whiten:
            advantages_N = (advantages_N - advantages_N[rows].mean()) / (advantages_N[rows].std() + 1e-8)
        if settings.clip:
            advantages_N = advantages_N.clamp(-settings.clip, settings.clip)
        features = observations.feature_lookup(policy.features)
        batch = PpoBatch(
            self._concatenate(fragment.choices_NK for fragment in fragments),
            self._concatenate(fragment.numbers_ND for fragment in fragments),
            self._concatenate(fragment.log_mu_N for fragment in fragments),
            advantages_N,
            value_targets_N,
        )

        generator = torch.Generator().manual_seed(seeds.derive(self._spec.seed, name, step))
        epoch_metrics = []
        for _ in range(self._algorithm.epochs):
            order = rows[torch.randperm(len(rows), generator=generator)]
            epoch_metrics.append(self._train_epoch(name, features, batch, order, observations.rows_per_pass))
        means = torch.stack(epoch_metrics).mean(0).tolist()
        if not all(map(math.isfinite, means)):
            raise Failure(
                Reason.DIVERGED, f"In step {step} the loss was not finite. Lower spec.algorithm.learningRate."
            )
        return {
            "explainedVariance": explained_variance,
            **dict(zip(EPOCH_METRICS, means, strict=True)),
            "rowsTrained": len(rows),
        }

    def _train_epoch(
        self, name: str, features: Callable[[Tensor], Tensor], batch: PpoBatch, order: Tensor, rows_per_pass: int
    ) -> Tensor:
        """Takes an optimizer step on each minibatch of the rows in `order`. Returns the values of `EPOCH_METRICS`.

        A small network's time depends on the number of tensor operations, so a minibatch uses few of them: the loss's
        gradient is written out by hand, and the metrics are computed once at the end.
        """
        policy = self.policies[name]
        settings = self._algorithm.loss
        min_ratio = 1 - (settings.clip_low or 0)
        max_ratio = 1 + (settings.clip_high or 0)
        shuffled = PpoBatch(*(column[order] for column in batch))
        pass_results = []
        gradient_norms = []
        count = min(self._algorithm.minibatches, len(order))
        for minibatch in zip(*(column.tensor_split(count) for column in (order, *shuffled)), strict=True):
            size = len(minibatch[0])
            passes = [minibatch]
            if size > rows_per_pass:
                passes = list(zip(*(column.split(rows_per_pass) for column in minibatch), strict=True))
            for rows, choices_BK, numbers_BD, log_mu_B, advantages_B, value_targets_B in passes:
                outputs_BW, values_B = policy.heads(features(rows))
                log_pi_B = policy.actions.log_probability(outputs_BW, SampledAction(choices_BK, numbers_BD))
                with torch.no_grad():
                    ratio_B = (log_pi_B - log_mu_B).clamp_(max=losses.MAX_LOG_RATIO).exp_()
                    unclipped_B = ratio_B * advantages_B
                    value_error_B = values_B - value_targets_B
                    # The derivative of -min(r·A, clip(r)·A) by log π is -r·A, or 0 where the clipped term is smaller.
                    has_gradient_B = unclipped_B <= ratio_B.clamp(min_ratio, max_ratio) * advantages_B
                    log_pi_gradient_B = unclipped_B * has_gradient_B / -size
                loss_inputs = [log_pi_B, values_B]
                loss_gradients = [log_pi_gradient_B, value_error_B * (2 * VALUE_LOSS_WEIGHT / size)]
                if settings.entropy:
                    entropy_B = policy.actions.entropy(outputs_BW)
                    loss_inputs.append(entropy_B)
                    loss_gradients.append(torch.full_like(entropy_B, -settings.entropy / size))
                torch.autograd.backward(loss_inputs, loss_gradients)
                pass_results.append((ratio_B, value_error_B, outputs_BW.detach()))
                self.passes += 1
            gradient_norms.append(self._optimizers[name].step())

        ratio_N, value_error_N, outputs_NW = map(torch.cat, zip(*pass_results, strict=True))
        clipped_ratio_N = ratio_N.clamp(min_ratio, max_ratio)
        loss_N = -torch.minimum(ratio_N * shuffled.advantages_N, clipped_ratio_N * shuffled.advantages_N)
        approx_kl_N = ratio_N - 1 - ratio_N.clamp(min=1e-30).log()
        entropy_N = policy.actions.entropy(outputs_NW).detach()
        per_row = [loss_N, value_error_N.square(), entropy_N, clipped_ratio_N != ratio_N, approx_kl_N]
        return torch.cat([torch.stack(per_row).mean(1), torch.stack(gradient_norms).mean()[None]])

    def _concatenate(self, arrays: Iterable[Array]) -> Tensor:
        return torch.from_numpy(np.concatenate(list(arrays))).to(self._device)


def _reward_scale(policy: ActorCritic) -> float:
    """Returns the factor that normalizes rewards: the inverse of the standard deviation of the returns so far."""
    # The floors keep the factor bounded when returns hardly vary, as while every reward is the same.
    return 1 / max(math.sqrt(policy.returns.variance), abs(float(policy.returns.mean)) / 10, 1e-4)
