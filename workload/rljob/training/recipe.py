"""Turns spec.algorithm into the functions that it names."""

import functools
import site
from collections.abc import Callable
from typing import Any

from rljob.algorithms import estimators, losses
from rljob.training import plugins
from rljob.usercode import imports
from rljob.usercode.base import CodeLocation
from rljob.usercode.process import find
from rljob_api import redaction
from rljob_api.spec import Algorithm
from rljob_api.spec.algorithm import AdvantageSpec, LossSpec

LOSSES = {"clip": losses.clipped, "gspo": losses.gspo, "cispo": losses.cispo}


def estimator(algorithm: Algorithm, home: CodeLocation) -> estimators.Estimator:
    given: Any = algorithm.advantage
    if given.function:
        return _users(plugins.UsersAdvantage, given, "spec.algorithm.advantage.function", home)
    if algorithm.critic:
        return functools.partial(
            estimators.with_critic,
            gamma=given.gamma,
            turn_gamma=given.turn_gamma,
            trace=given.gae_lambda,
            bi_level=given.bi_level,
        )
    if given.baseline is None:
        return functools.partial(estimators.returns, gamma=given.gamma)
    return functools.partial(
        estimators.relative, baseline=given.baseline, divide_by_std=given.divide_by_std, turn_gamma=given.turn_gamma
    )


def policy_loss(algorithm: Algorithm, home: CodeLocation) -> losses.PolicyLoss:
    given: Any = algorithm.loss
    if given.function:
        return _users(plugins.UsersLoss, given, "spec.algorithm.loss.function", home)
    clipping = losses.Clipping(given.clip_low, given.clip_high, given.max_importance, given.dual_clip)
    return functools.partial(LOSSES[given.name], clipping=clipping)


def _users(kind: Any, given: AdvantageSpec | LossSpec, field: str, home: CodeLocation) -> Callable[..., Any]:
    if home.packages:
        site.addsitedir(str(home.packages))  # Last on the path, so that none takes the place of the trainer's own.
    folder, named = str(home.folder) if home.folder else None, f"{field} {given.function}"
    config = redaction.revealed(given.config)
    plugin = plugins.blaming(lambda: kind(_imported(given.function or "", folder), config), named, folder)()
    return plugins.blaming(plugin, named, folder)


def _imported(name: str, folder: str | None) -> Any:
    with imports.folder_first(folder):
        return find(name)
