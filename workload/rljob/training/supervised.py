"""Runs supervised fine-tuning for one step: minimises the cross-entropy of the replies in the data.

Tensor suffix: N trained token.
"""

from collections.abc import Sequence

from torch import Tensor

from rljob.algorithms import schedules
from rljob.episodes import LossSum, Trajectory
from rljob.training.batch import Batch
from rljob.training.messages import TrainerConfig
from rljob.training.trainer import Trainer
from rljob_api.base import Json
from rljob_api.errors import Failure
from rljob_api.reasons import Reason


class SupervisedLearner:
    """Takes the place of `Learner` for algorithm.name sft. A row's sampled tokens are those to train on."""

    def __init__(self, config: TrainerConfig, policy: Trainer) -> None:
        self._config = config
        self._policy = policy
        self.learning_rate_scale = 1.0
        """A factor on the scheduled learning rate that keeps the rate from jumping when spec.steps is edited."""

    def learn(self, groups: Sequence[Sequence[Trajectory]], step: int) -> Json:
        """Takes one optimizer step on all trajectories, however they are grouped, and returns the step's metrics."""
        algorithm = self._config.algorithm
        schedule = algorithm.schedule
        rate_factor = schedules.rate_fraction(schedule.name, schedule.warmup_steps, step, self._config.steps)
        learning_rate = rate_factor * self.learning_rate_scale * (algorithm.learning_rate or 0.0)
        batch = Batch(groups, self._policy.network.device)
        [weights] = batch.minibatches(1, by_episode=algorithm.loss.average == "episode", seed=0)

        def objective(output: Tensor, rows: list[int]) -> tuple[Tensor, dict[str, Tensor]]:
            log_pi_N, entropy_N = output.unbind(1)
            return batch.weighted_sum(-log_pi_N, rows, weights), {"entropy": entropy_N.sum()}

        sums = self._policy.optimize(batch.rows, list(weights), objective, learning_rate)
        tokens = sum(batch.row_lengths)
        return {
            "loss": sums["loss"],
            "gradientNorm": sums["gradientNorm"],
            "entropy": sums["entropy"] / tokens,
            "learningRate": learning_rate,
            "tokens": tokens,
            "rowsTrained": len(batch.rows),
        }


def measure_loss(policy: Trainer, groups: Sequence[Sequence[Trajectory]]) -> LossSum:
    """Returns the summed cross-entropy of the trajectories' replies. It is collective, and changes no weight."""
    log_pi_N = policy.predict([row for group in groups for trajectory in group for row in trajectory.rows])
    if not log_pi_N.isfinite().all():
        raise Failure(Reason.DIVERGED, "The held-out loss is not finite. Lower spec.algorithm.learningRate.")
    return LossSum(-log_pi_N.double().sum().item(), len(log_pi_N))
