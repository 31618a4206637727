"""One step of learning: measure, estimate advantages, then take optimizer steps. Every rank runs it alike."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from rljob import seeds
from rljob.algorithms import advantages, estimators, losses, schedules
from rljob.episodes import Row, Trajectory
from rljob.training import recipe
from rljob.training.batch import Batch
from rljob.training.messages import TrainerConfig
from rljob.training.trainer import Sums, Trainer, total
from rljob.usercode.base import CodeLocation
from rljob_api.base import Json


@dataclass(frozen=True)
class Targets:
    """What is fixed for the whole step, by token. What the algorithm does not need is never computed."""

    advantages_N: Tensor
    log_pi_old_N: Tensor | None
    log_reference_N: Tensor | None
    values_N: Tensor | None
    returns_N: Tensor | None


class Learner:
    def __init__(
        self,
        config: TrainerConfig,
        home: CodeLocation,
        policy: Trainer,
        critic: Trainer | None,
        reference: Callable[[Sequence[Row]], Tensor] | None,
    ) -> None:
        self._config, self._algorithm = config, config.algorithm
        self._policy, self._critic, self._reference = policy, critic, reference
        self._estimate, self._loss = (
            recipe.estimator(config.algorithm, home),
            recipe.policy_loss(config.algorithm, home),
        )

    def learn(self, groups: Sequence[Sequence[Trajectory]], step: int) -> Json:
        """Returns the step's figures."""
        algorithm, config = self._algorithm, self._config
        share = schedules.share(algorithm.schedule.name, algorithm.schedule.warmup_steps, step, config.steps)
        share *= config.rate_scale
        rate = share * (algorithm.learning_rate or 0.0)
        groups = [group for group in groups if group]
        if groups and algorithm.advantage.keep_share:
            rewards = [[sum(episode.turn_rewards) for episode in group] for group in groups]
            groups = [groups[index] for index in advantages.most_varied(rewards, algorithm.advantage.keep_share)]
        if not groups:
            return _figures(total([]), tokens=0, rows=0, rate=rate)

        batch = Batch(groups, self._policy.network.device)
        targets = self._targets(batch)
        minibatches = self._minibatches(batch, step, bool(algorithm.loss.mask_truncated))
        teaching = self._teaching(batch, targets, step) & {row for weights in minibatches for row in weights}
        sums = self._train_policy(batch, targets, minibatches, teaching, rate)
        figures = _figures(sums, len(batch.log_mu_N), len(teaching), rate)
        if targets.log_pi_old_N is not None:
            figures["mismatch"] = losses.divergence(batch.log_mu_N, targets.log_pi_old_N).mean().item()
        if self._critic:
            figures |= self._train_critic(batch, targets, self._minibatches(batch, step, mask_truncated=False), share)
        return figures

    def _minibatches(self, batch: Batch, step: int, mask_truncated: bool) -> list[dict[int, float]]:
        count, by_episode = self._algorithm.minibatches, self._algorithm.loss.average == "episode"
        epoch_seeds = [seeds.derive(self._config.seed, step, epoch) for epoch in range(self._algorithm.epochs)]
        return [
            weights for seed in epoch_seeds for weights in batch.minibatches(count, by_episode, seed, mask_truncated)
        ]

    def _targets(self, batch: Batch) -> Targets:
        algorithm, rows = self._algorithm, batch.rows
        # With one optimizer step π_old is π, and needs no pass of its own.
        moves = algorithm.epochs * algorithm.minibatches > 1
        log_pi_old_N = self._policy.measure(rows) if moves or algorithm.advantage.kl else None
        log_reference_N = self._reference(rows) if self._reference else None
        penalties_N = None
        if algorithm.advantage.kl and log_pi_old_N is not None and log_reference_N is not None:
            penalties_N = algorithm.advantage.kl * (log_pi_old_N - log_reference_N)
        values_N, last_values = self._values(batch)

        raw_N = torch.cat(self._estimate(batch.experience(penalties_N, values_N, last_values))).to(
            batch.log_mu_N.device
        )
        dist.broadcast(raw_N, 0)  # A user's function may draw random numbers.
        trained_N = batch.untruncated_N() if algorithm.loss.mask_truncated else torch.ones_like(raw_N, dtype=torch.bool)
        finished_N = torch.zeros_like(raw_N, dtype=torch.float32)
        if trained_N.any():
            whiten = bool(algorithm.advantage.whiten)
            finished_N[trained_N] = estimators.finish(raw_N[trained_N], whiten, algorithm.advantage.clip).float()
        returns_N = None if values_N is None else raw_N.float() + values_N
        return Targets(finished_N, log_pi_old_N, log_reference_N, values_N, returns_N)

    def _values(self, batch: Batch) -> tuple[Tensor | None, list[float]]:
        """Before each token, and after each episode."""
        if not self._critic:
            return None, [0.0] * len(batch.episodes)
        measured = self._critic.measure([*batch.rows, *(each.cut_off for each in batch.episodes if each.cut_off)])
        beyond = iter(measured[len(batch.log_mu_N) :].tolist())
        return measured[: len(batch.log_mu_N)], [next(beyond) if each.cut_off else 0.0 for each in batch.episodes]

    def _teaching(self, batch: Batch, targets: Targets, step: int) -> set[int]:
        """The rows whose gradient may be other than zero."""
        loss, critic = self._algorithm.loss, self._algorithm.critic
        if critic and step <= critic.warmup_steps:
            return set()
        if loss.kl or loss.entropy or loss.function:
            return set(range(len(batch.rows)))
        return batch.rows_with_any(targets.advantages_N)

    def _train_policy(
        self, batch: Batch, targets: Targets, minibatches: list[dict[int, float]], teaching: set[int], rate: float
    ) -> Sums:
        def objective(weights: dict[int, float], output: Tensor, rows: list[int]) -> tuple[Tensor, dict[str, Tensor]]:
            at, given = batch.tokens_of(rows), self._algorithm.loss
            log_pi_N, entropy_N = output.unbind(1)
            log_pi_old_N = log_pi_N.detach() if targets.log_pi_old_N is None else targets.log_pi_old_N[at]
            lengths = [batch.row_lengths[row] for row in rows]
            loss_N, clipped_N = self._loss(
                losses.Tokens(log_pi_N, log_pi_old_N, batch.log_mu_N[at], targets.advantages_N[at], entropy_N, lengths)
            )
            by_token = {
                "seen": torch.ones_like(entropy_N),
                "entropy": entropy_N,
                "clipShare": clipped_N,
                "mismatch": losses.divergence(batch.log_mu_N[at], log_pi_old_N),
            }
            loss_N = loss_N - given.entropy * entropy_N
            if targets.log_reference_N is not None:
                by_token["kl"] = losses.divergence(log_pi_N, targets.log_reference_N[at])
                loss_N = loss_N + given.kl * by_token["kl"]
            return batch.weighted_sum(loss_N, rows, weights), {name: each.sum() for name, each in by_token.items()}

        if not teaching:
            # A few rows still show whether the engine and the trainer agree.
            with torch.no_grad():
                few = dict.fromkeys(range(min(len(batch.rows), dist.get_world_size())), 0.0)
                return self._policy.accumulate(batch.rows, list(few), functools.partial(objective, few))
        return total(
            self._policy.optimize(batch.rows, chosen, functools.partial(objective, weights), rate)
            for weights in minibatches
            if (chosen := [row for row in weights if row in teaching])
        )

    def _train_critic(self, batch: Batch, targets: Targets, minibatches: list[dict[int, float]], share: float) -> Json:
        critic, given, values_N, returns_N = self._critic, self._algorithm.critic, targets.values_N, targets.returns_N
        assert critic and given and given.learning_rate and values_N is not None and returns_N is not None

        def objective(weights: dict[int, float], output: Tensor, rows: list[int]) -> tuple[Tensor, dict[str, Tensor]]:
            at = batch.tokens_of(rows)
            errors_N = losses.value_error(output[:, 0], values_N[at], returns_N[at], given.clip)
            return batch.weighted_sum(errors_N, rows, weights), {}

        sums = total(
            critic.optimize(
                batch.rows, list(weights), functools.partial(objective, weights), share * given.learning_rate
            )
            for weights in minibatches
        )
        spread = returns_N.var(correction=0).item()
        return {
            "valueLoss": sums["loss"] / sums["updates"],
            "valueGradientNorm": sums["gradientNorm"] / sums["updates"],
            "explainedVariance": 1 - (returns_N - values_N).var(correction=0).item() / spread if spread else None,
        }


def _figures(sums: Sums, tokens: int, rows: int, rate: float) -> Json:
    by_token = ("mismatch", "entropy", "clipShare", *(["kl"] if "kl" in sums else []))
    return {
        **{name: sums[name] / max(sums["updates"], 1) for name in ("loss", "gradientNorm")},
        **{name: sums[name] / max(sums["seen"], 1) for name in by_token},
        "learningRate": rate,
        "tokens": tokens,
        "rowsTrained": rows,
    }
