"""Runs the RL algorithm for one step: computes targets and advantages, then updates the policy and the critic.

π is the policy now, π_old the policy at the start of the step, and μ the engine's policy when it sampled.
Tensor suffix: N sampled token.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from rljob import seeds
from rljob.algorithms import advantages, distillation, estimators, losses, schedules
from rljob.algorithms.distribution import Distribution
from rljob.episodes import Row, Trajectory
from rljob.training import recipe
from rljob.training.batch import Batch, Minibatch
from rljob.training.messages import TrainerConfig
from rljob.training.networks import Policy
from rljob.training.trainer import MetricSums, Trainer, sum_metrics
from rljob.usercode.base import CodeLocation
from rljob_api.base import Json


@dataclass(frozen=True)
class Targets:
    """The per-token quantities that stay fixed for a whole step. Those that the algorithm does not need are None."""

    advantages_N: Tensor
    """The advantages from the rewards, without the teacher's term."""
    log_pi_old_N: Tensor | None
    log_reference_N: Tensor | None
    values_N: Tensor | None
    returns_N: Tensor | None
    log_teacher_N: Tensor | None
    log_untempered_N: Tensor | None
    """π_old at temperature 1 without top-k and top-p, to compare with the teacher. None if π_old is that already."""


class Learner:
    """Applies spec.algorithm to the networks. Every rank runs the same code on the same episodes.

    `reference` returns the reference model's log-probabilities for some rows, and is None if nothing needs them.
    `teacher` does the same for a teacher that the ranks hold.
    """

    def __init__(
        self,
        config: TrainerConfig,
        code: CodeLocation,
        policy: Trainer,
        critic: Trainer | None,
        reference: Callable[[Sequence[Row]], Tensor] | None,
        teacher: Callable[[Sequence[Row]], Tensor] | None,
    ) -> None:
        self._config = config
        self._algorithm = config.algorithm
        self._policy = policy
        self._critic = critic
        self._reference = reference
        self._teacher = teacher
        self._estimator = recipe.build_estimator(config.algorithm, code)
        self._policy_loss = recipe.build_policy_loss(config.algorithm, code)
        self.learning_rate_scale = 1.0
        """A factor on the scheduled learning rate that keeps the rate from jumping when spec.steps is edited."""

    def learn(self, groups: Sequence[Sequence[Trajectory]], step: int) -> Json:
        """Trains on one step's groups, and returns the step's metrics."""
        algorithm = self._algorithm
        config = self._config
        rate_factor = schedules.rate_fraction(
            algorithm.schedule.name, algorithm.schedule.warmup_steps, step, config.steps
        )
        rate_factor *= self.learning_rate_scale
        learning_rate = rate_factor * (algorithm.learning_rate or 0.0)
        groups = [group for group in groups if group]
        if groups and algorithm.advantage.keep_share:
            rewards = [[sum(episode.turn_rewards) for episode in group] for group in groups]
            groups = [
                groups[index] for index in advantages.highest_variance_groups(rewards, algorithm.advantage.keep_share)
            ]
        if not groups:
            return _policy_metrics(sum_metrics([]), tokens=0, rows=0, learning_rate=learning_rate)

        batch = Batch(groups, self._policy.network.device)
        targets = self._compute_targets(batch)
        minibatches = self._minibatches(batch, step, mask_truncated=bool(algorithm.loss.mask_truncated))
        unmasked_rows = {row for minibatch in minibatches for row in minibatch}
        trained_rows = self._rows_with_gradient(batch, targets, step) & unmasked_rows
        sums = self._train_policy(batch, targets, minibatches, trained_rows, learning_rate)
        metrics = _policy_metrics(sums, len(batch.log_mu_N), len(trained_rows), learning_rate)
        if targets.log_pi_old_N is not None:
            metrics["mismatch"] = losses.approx_kl(batch.log_mu_N, targets.log_pi_old_N).mean().item()
        if self._critic:
            critic_minibatches = self._minibatches(batch, step, mask_truncated=False)
            metrics |= self._train_critic(batch, targets, critic_minibatches, rate_factor)
        return metrics

    def _minibatches(self, batch: Batch, step: int, mask_truncated: bool) -> list[Minibatch]:
        """Returns the step's minibatches in order. Each of the spec.algorithm.epochs reshuffles the same episodes."""
        by_episode = self._algorithm.loss.average == "episode"
        minibatches: list[Minibatch] = []
        for epoch in range(self._algorithm.epochs):
            seed = seeds.derive(self._config.seed, step, epoch)
            minibatches += batch.minibatches(self._algorithm.minibatches, by_episode, seed, mask_truncated)
        return minibatches

    def _compute_targets(self, batch: Batch) -> Targets:
        algorithm = self._algorithm
        # With only one optimizer step π_old equals π, so the loss needs no extra pass for it.
        several_updates = algorithm.epochs * algorithm.minibatches > 1
        log_pi_old_N = self._policy.predict(batch.rows) if several_updates or algorithm.advantage.kl else None
        log_reference_N = self._reference(batch.rows) if self._reference else None
        log_teacher_N = self._teacher(batch.rows) if self._teacher else batch.log_teacher_N()
        assert log_teacher_N is not None or not algorithm.teacher_weight
        log_untempered_N = None if log_teacher_N is None else self._predict_untempered(batch)
        penalties_N = None
        if algorithm.advantage.kl and log_pi_old_N is not None and log_reference_N is not None:
            penalties_N = algorithm.advantage.kl * (log_pi_old_N - log_reference_N)
        values_N, last_values = self._predict_values(batch)

        episode_advantages = self._estimator(batch.experience(penalties_N, values_N, last_values))
        raw_N = torch.cat(episode_advantages).to(batch.log_mu_N.device)
        dist.broadcast(raw_N, 0)  # The ranks may differ, since a user's function may draw random numbers.
        mask_N = batch.untruncated_N() if algorithm.loss.mask_truncated else torch.ones_like(raw_N, dtype=torch.bool)
        advantages_N = torch.zeros_like(raw_N, dtype=torch.float32)
        if mask_N.any():
            whiten = bool(algorithm.advantage.whiten)
            advantages_N[mask_N] = estimators.whiten_and_clip(raw_N[mask_N], whiten, algorithm.advantage.clip).float()
        returns_N = None if values_N is None else raw_N.float() + values_N
        return Targets(
            advantages_N, log_pi_old_N, log_reference_N, values_N, returns_N, log_teacher_N, log_untempered_N
        )

    def _predict_untempered(self, batch: Batch) -> Tensor | None:
        """Returns `Targets.log_untempered_N`.

        A tempered or truncated policy would differ even from a teacher with the same weights, and drift away from it.
        """
        if self._config.distribution == Distribution():
            return None
        policy = self._policy.network
        assert isinstance(policy, Policy)
        with policy.scoring_with(Distribution()):
            return self._policy.predict(batch.rows)

    def _predict_values(self, batch: Batch) -> tuple[Tensor | None, list[float]]:
        """Returns the critic's value before each token, or None without a critic, and its value after each episode.

        The value after an episode is 0, unless the episode was cut off before its task had ended.
        """
        if not self._critic:
            return None, [0.0] * len(batch.episodes)
        cut_off_rows = [episode.cut_off for episode in batch.episodes if episode.cut_off]
        values = self._critic.predict([*batch.rows, *cut_off_rows])
        tokens = len(batch.log_mu_N)
        cut_off_values = iter(values[tokens:].tolist())
        last_values = [next(cut_off_values) if episode.cut_off else 0.0 for episode in batch.episodes]
        return values[:tokens], last_values

    def _rows_with_gradient(self, batch: Batch, targets: Targets, step: int) -> set[int]:
        """Returns the rows whose policy gradient may be nonzero. There are none while the critic warms up."""
        loss = self._algorithm.loss
        critic = self._algorithm.critic
        if critic and step <= critic.warmup_steps:
            return set()
        if loss.kl or loss.entropy or loss.function or self._algorithm.teacher_weight:
            return set(range(len(batch.rows)))
        return batch.nonzero_rows(targets.advantages_N)

    def _train_policy(
        self, batch: Batch, targets: Targets, minibatches: list[Minibatch], trained_rows: set[int], learning_rate: float
    ) -> MetricSums:
        """Takes an optimizer step for each minibatch that has any of `trained_rows`, and skips all other rows."""
        if not trained_rows:
            # A forward pass over a few rows still measures the mismatch between the engine and the trainer.
            sample = dict.fromkeys(range(min(len(batch.rows), dist.get_world_size())), 0.0)
            objective = functools.partial(self._policy_objective, batch, targets, sample)
            with torch.no_grad():
                return self._policy.accumulate(batch.rows, list(sample), objective)
        results = []
        for minibatch in minibatches:
            selected = [row for row in minibatch if row in trained_rows]
            if selected:
                objective = functools.partial(self._policy_objective, batch, targets, minibatch)
                results.append(self._policy.optimize(batch.rows, selected, objective, learning_rate))
        return sum_metrics(results)

    def _policy_objective(
        self, batch: Batch, targets: Targets, minibatch: Minibatch, output: Tensor, rows: list[int]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the loss of one micro-batch, and the sums over its tokens from which the metrics are computed."""
        settings = self._algorithm.loss
        indices = batch.token_indices(rows)
        log_pi_N, entropy_N = output.unbind(1)
        log_pi_old_N = log_pi_N.detach() if targets.log_pi_old_N is None else targets.log_pi_old_N[indices]
        log_mu_N = batch.log_mu_N[indices]
        lengths = [batch.row_lengths[row] for row in rows]
        log_reference_N = None if targets.log_reference_N is None else targets.log_reference_N[indices]
        log_teacher_N = None if targets.log_teacher_N is None else targets.log_teacher_N[indices]
        per_token = {
            "tokenCount": torch.ones_like(entropy_N),
            "entropy": entropy_N,
            "mismatch": losses.approx_kl(log_mu_N, log_pi_old_N),
        }
        advantages_N = targets.advantages_N[indices]
        if log_teacher_N is not None:
            # The term is added only here, since with one optimizer step π_old is not known before this pass.
            log_pupil_N = log_pi_old_N if targets.log_untempered_N is None else targets.log_untempered_N[indices]
            per_token["teacherKl"] = log_pupil_N - log_teacher_N
            advantages_N = distillation.add_teacher(
                advantages_N, per_token["teacherKl"], self._algorithm.teacher_weight, self._algorithm.advantage.clip
            )
        loss_N, per_token["clipShare"] = self._policy_loss(
            losses.LossInputs(
                log_pi_N=log_pi_N,
                log_pi_old_N=log_pi_old_N,
                log_mu_N=log_mu_N,
                advantages_N=advantages_N,
                entropy_N=entropy_N,
                row_lengths=lengths,
                tokens_N=batch.tokens_N[indices],
                log_teacher_N=log_teacher_N,
                log_reference_N=log_reference_N,
            )
        )
        loss_N = loss_N - settings.entropy * entropy_N
        if log_reference_N is not None:
            per_token["kl"] = losses.approx_kl(log_pi_N, log_reference_N)
            loss_N = loss_N + settings.kl * per_token["kl"]
        loss = batch.weighted_sum(loss_N, rows, minibatch)
        return loss, {name: values_N.sum() for name, values_N in per_token.items()}

    def _train_critic(self, batch: Batch, targets: Targets, minibatches: list[Minibatch], rate_factor: float) -> Json:
        """Takes an optimizer step for each minibatch, and returns the critic's metrics."""
        critic = self._critic
        settings = self._algorithm.critic
        values_N = targets.values_N
        returns_N = targets.returns_N
        assert critic and settings and settings.learning_rate and values_N is not None and returns_N is not None

        def objective(minibatch: Minibatch, output: Tensor, rows: list[int]) -> tuple[Tensor, dict[str, Tensor]]:
            indices = batch.token_indices(rows)
            loss_N = losses.value_loss(output[:, 0], values_N[indices], returns_N[indices], settings.clip)
            return batch.weighted_sum(loss_N, rows, minibatch), {}

        learning_rate = rate_factor * settings.learning_rate
        sums = sum_metrics(
            critic.optimize(batch.rows, list(minibatch), functools.partial(objective, minibatch), learning_rate)
            for minibatch in minibatches
        )
        variance = returns_N.var(correction=0).item()
        return {
            "valueLoss": sums["loss"] / sums["updates"],
            "valueGradientNorm": sums["gradientNorm"] / sums["updates"],
            "explainedVariance": 1 - (returns_N - values_N).var(correction=0).item() / variance if variance else None,
        }


def _policy_metrics(sums: MetricSums, tokens: int, rows: int, learning_rate: float) -> Json:
    """Turns the step's sums into means, over optimizer steps or over tokens."""
    per_token = ["mismatch", "entropy", "clipShare"]
    per_token += [name for name in ("kl", "teacherKl") if name in sums]
    return {
        **{name: sums[name] / max(sums["updates"], 1) for name in ("loss", "gradientNorm")},
        **{name: sums[name] / max(sums["tokenCount"], 1) for name in per_token},
        "learningRate": learning_rate,
        "tokens": tokens,
        "rowsTrained": rows,
    }
