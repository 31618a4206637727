"""Adapters for users' own advantage and loss functions.

Unlike rewards and tools, these run in the trainer's own process, because a loss must be part of the autograd graph.

Tensor suffixes: K turn of an episode, N sampled token.
"""

import inspect
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rljob.algorithms.estimators import Experience, baseline_groups
from rljob.algorithms.losses import LossInputs
from rljob.usercode.tracebacks import format_user_line
from rljob.usercode.user_object import Misuse
from rljob_api import redaction
from rljob_api.base import Json
from rljob_api.errors import Failure
from rljob_api.reasons import Reason

# The keyword arguments that a user's function may declare.
ADVANTAGE_ARGUMENTS = ("rewards", "turn_rewards", "lengths", "environment")
LOSS_ARGUMENTS = ("log_probs", "old_log_probs", "sampled_log_probs", "advantages", "entropy")
# A loss gets these only if it names them, and not through **kwargs, since it may take a second model to compute them.
NAMED_LOSS_ARGUMENTS = ("token_ids", "teacher_log_probs", "reference_log_probs")


class UsersAdvantage:
    """An `Estimator` that calls the user's function once for each group, and validates its result."""

    def __init__(self, function: Callable[..., Any], config: Json) -> None:
        self._function = _with_declared_arguments(function, ADVANTAGE_ARGUMENTS, config)

    def __call__(self, episodes: Sequence[Experience]) -> list[Tensor]:
        advantages: dict[int, Tensor] = {}
        for indices in baseline_groups(episodes, "group"):
            group = [episodes[index] for index in indices]
            scores = self._function(
                rewards=torch.stack([episode.rewards_K.sum() for episode in group]),
                turn_rewards=[episode.rewards_K.clone() for episode in group],
                lengths=torch.stack([episode.lengths_K.sum() for episode in group]),
                environment=group[0].environment,
            )
            if not hasattr(scores, "__len__") or getattr(scores, "ndim", 1) == 0 or len(scores) != len(group):
                raise Misuse(f"must return one advantage for each of the group's {len(group)} episodes")
            for index, episode, score in zip(indices, group, scores, strict=True):
                scores_K = torch.as_tensor(score, dtype=torch.float64).flatten()
                if len(scores_K) not in (1, len(episode.lengths_K)) or not scores_K.isfinite().all():
                    raise Misuse(f"must give an episode a finite number, or one for each turn, not {score!r:.80}")
                advantages[index] = episode.expand_to_tokens(scores_K)
        return [advantages[index] for index in range(len(episodes))]

    def probe(self) -> None:
        """Calls the function on a made-up group. The preflight calls this method by name."""
        rewards = torch.tensor([[0.0, 1], [0.5, 0], [0, 0]], dtype=torch.float64)
        lengths_K = torch.tensor([3, 2])
        self([Experience("trial", 0, rewards_K, lengths_K) for rewards_K in rewards])


class UsersLoss:
    """A `PolicyLoss` that calls the user's function once for each row, so that it can work on whole sequences."""

    def __init__(self, function: Callable[..., Any], config: Json) -> None:
        self._named = _named_parameters(function, NAMED_LOSS_ARGUMENTS, config)
        self._function = _with_declared_arguments(function, LOSS_ARGUMENTS, config, NAMED_LOSS_ARGUMENTS)

    def __call__(self, tokens: LossInputs) -> tuple[Tensor, Tensor]:
        columns = {
            "log_probs": tokens.log_pi_N,
            "old_log_probs": tokens.log_pi_old_N,
            "sampled_log_probs": tokens.log_mu_N,
            "advantages": tokens.advantages_N,
            "entropy": tokens.entropy_N,
            "token_ids": tokens.tokens_N,
            "teacher_log_probs": tokens.log_teacher_N,
            "reference_log_probs": tokens.log_reference_N,
        }
        by_row = {name: column.split(tokens.row_lengths) for name, column in columns.items() if column is not None}
        row_losses = []
        for row in zip(*by_row.values(), strict=True):
            arguments = dict(zip(by_row, row, strict=True))
            log_pi_N = arguments["log_probs"]
            loss_N = self._function(**arguments)
            if not isinstance(loss_N, Tensor) or loss_N.shape != log_pi_N.shape:
                raise Misuse(
                    "must return a tensor of the shape of log_probs, with each token's loss. Do not average it"
                )
            if log_pi_N.requires_grad and not loss_N.requires_grad:
                raise Misuse("returns a loss without a gradient. Compute it from log_probs, with torch")
            row_losses.append(loss_N)
        return torch.cat(row_losses), torch.zeros_like(tokens.log_mu_N, dtype=torch.bool)

    def probe(self) -> list[str]:
        """Calls the function on made-up rows, and returns the `NAMED_LOSS_ARGUMENTS` that it takes.

        The preflight calls this method by name.
        """
        log_p_N = torch.tensor([-0.5, -1.0, -2.0, -0.1, -3.0])
        self(
            LossInputs(
                log_pi_N=log_p_N.clone().requires_grad_(),
                log_pi_old_N=log_p_N,
                log_mu_N=log_p_N,
                advantages_N=log_p_N + 1,
                entropy_N=-log_p_N,
                row_lengths=[3, 2],
                tokens_N=torch.arange(len(log_p_N)),
                log_teacher_N=log_p_N / 2,
                log_reference_N=2 * log_p_N,
            )
        )
        return self._named


def fail_run_on_error(function: Callable[..., Any], label: str, folder: str | None) -> Callable[..., Any]:
    """Wraps user code so that its errors fail the job without a restart, since they would recur in every attempt.

    The message begins with `label`, and points to the line of the user's code in `folder` that raised. Only torch's
    OutOfMemoryError passes through unchanged.
    """

    def guarded(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Misuse as error:
            raise Failure(Reason.INVALID_FUNCTION, f"{label} {error}.") from None
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            stack = traceback.extract_tb(error.__traceback__)
            frames = [(frame.filename, frame.lineno or 0, frame.name) for frame in stack]
            location = format_user_line(reversed(frames), folder)
            message = redaction.redact(f"{label} raised {type(error).__name__}: {error}{location}")
            raise Failure(Reason.INVALID_FUNCTION, message) from None

    return guarded


def _with_declared_arguments(
    function: Callable[..., Any], offered: Sequence[str], config: Json, by_name: Sequence[str] = ()
) -> Callable[..., Any]:
    """Returns a wrapper that takes all `offered` keywords, and passes on those that `function` declares, plus `config`.

    Those in `by_name` are never passed to `**kwargs`. Raises `Misuse` if the function cannot be called that way.
    """
    signature = inspect.signature(function)
    takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    declared = [name for name in offered if takes_all or name in signature.parameters]
    declared += _named_parameters(function, by_name, config)
    try:
        signature.bind(**dict.fromkeys(declared), **config)
    except TypeError as error:
        choices = ", ".join([*offered, *by_name])
        raise Misuse(f"cannot be called: {error}. It may take {choices}, and what is in config") from None
    return lambda **arguments: function(**{name: arguments[name] for name in declared}, **config)


def _named_parameters(function: Callable[..., Any], names: Sequence[str], config: Json) -> list[str]:
    """Returns those of `names` that are parameters of the function, and that `config` gives no value."""
    parameters = inspect.signature(function).parameters
    return [name for name in names if name in parameters and name not in config]
