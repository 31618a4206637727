"""Users' own advantage and loss functions. They run in the trainer's process, as a loss must for its gradient."""

import inspect
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rljob.algorithms.estimators import Experience, peers_of
from rljob.algorithms.losses import Tokens
from rljob.usercode.process import Misuse
from rljob.usercode.tracebacks import users_line
from rljob_api import redaction
from rljob_api.base import Json
from rljob_api.errors import Failure
from rljob_api.reasons import Reason


class UsersAdvantage:
    """Calls the function once for each group."""

    def __init__(self, function: Callable[..., Any], config: Json) -> None:
        self._call = _by_name(function, ("rewards", "turn_rewards", "lengths", "environment"), config)

    def __call__(self, episodes: Sequence[Experience]) -> list[Tensor]:
        found: dict[int, Tensor] = {}
        for peers in peers_of(episodes, "group"):
            group = [episodes[index] for index in peers]
            scores = self._call(
                rewards=torch.stack([each.rewards_K.sum() for each in group]),
                turn_rewards=[each.rewards_K.clone() for each in group],
                lengths=torch.stack([each.lengths_K.sum() for each in group]),
                environment=group[0].environment,
            )
            if not hasattr(scores, "__len__") or getattr(scores, "ndim", 1) == 0 or len(scores) != len(group):
                raise Misuse(f"must return one advantage for each of the group's {len(group)} episodes")
            for index, each, score in zip(peers, group, scores, strict=True):
                scores_K = torch.as_tensor(score, dtype=torch.float64).flatten()
                if len(scores_K) not in (1, len(each.lengths_K)) or not scores_K.isfinite().all():
                    raise Misuse(f"must give an episode a finite number, or one for each turn, not {score!r:.80}")
                found[index] = each.spread(scores_K)
        return [found[index] for index in range(len(episodes))]

    def trial(self) -> None:
        rewards, lengths = torch.tensor([[0.0, 1], [0.5, 0], [0, 0]], dtype=torch.float64), torch.tensor([3, 2])
        self([Experience("trial", 0, each, lengths) for each in rewards])


class UsersLoss:
    """Calls the function once for each row, so that it may work on whole sequences."""

    def __init__(self, function: Callable[..., Any], config: Json) -> None:
        self._names = ("log_probs", "old_log_probs", "sampled_log_probs", "advantages", "entropy")
        self._call = _by_name(function, self._names, config)

    def __call__(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        columns = (tokens.log_pi_N, tokens.log_pi_old_N, tokens.log_mu_N, tokens.advantages_N, tokens.entropy_N)
        losses = []
        for row in zip(*(column.split(tokens.row_lengths) for column in columns), strict=True):
            losses.append(loss_N := self._call(**dict(zip(self._names, row, strict=True))))
            if not isinstance(loss_N, Tensor) or loss_N.shape != row[0].shape:
                raise Misuse(
                    "must return a tensor of the shape of log_probs, with each token's loss. Do not average it"
                )
            if row[0].requires_grad and not loss_N.requires_grad:
                raise Misuse("returns a loss without a gradient. Compute it from log_probs, with torch")
        return torch.cat(losses), torch.zeros_like(tokens.log_mu_N, dtype=torch.bool)

    def trial(self) -> None:
        log_p_N = torch.tensor([-0.5, -1.0, -2.0, -0.1, -3.0])
        self(Tokens(log_p_N.clone().requires_grad_(), log_p_N, log_p_N, log_p_N + 1, -log_p_N, [3, 2]))


def blaming(call: Callable[..., Any], field: str, folder: str | None) -> Callable[..., Any]:
    """An error in it would come back in every attempt, so it ends the run, with the user's line."""

    def guarded(*arguments: Any) -> Any:
        try:
            return call(*arguments)
        except Misuse as error:
            raise Failure(Reason.INVALID_FUNCTION, f"{field} {error}.") from None
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            frames = [
                (each.filename, each.lineno or 0, each.name) for each in traceback.extract_tb(error.__traceback__)
            ]
            where = users_line(reversed(frames), folder)
            message = redaction.hide(f"{field} raised {type(error).__name__}: {error}{where}")
            raise Failure(Reason.INVALID_FUNCTION, message) from None

    return guarded


def _by_name(function: Callable[..., Any], offered: Sequence[str], config: Json) -> Callable[..., Any]:
    signature = inspect.signature(function)
    takes_all = any(each.kind == each.VAR_KEYWORD for each in signature.parameters.values())
    wanted = [name for name in offered if takes_all or name in signature.parameters]
    try:
        signature.bind(**dict.fromkeys(wanted), **config)
    except TypeError as error:
        raise Misuse(f"cannot be called: {error}. It may take {', '.join(offered)}, and what is in config") from None
    return lambda **given: function(**{name: given[name] for name in wanted}, **config)
