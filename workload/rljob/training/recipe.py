"""Builds the advantage estimator and the policy loss that spec.algorithm selects, whether built in or the user's."""

import functools
import site
from collections.abc import Callable
from typing import Any

from rljob.algorithms import distillation, estimators, losses
from rljob.training import plugins
from rljob.usercode import imports
from rljob.usercode.base import CodeLocation
from rljob.usercode.user_object import import_object
from rljob_api import redaction
from rljob_api.spec import AlgorithmSpec
from rljob_api.spec.algorithm import AdvantageSpec, LossSpec

LOSSES = {"clip": losses.ppo_clip, "gspo": losses.gspo, "cispo": losses.cispo}


def build_estimator(algorithm: AlgorithmSpec, code: CodeLocation) -> estimators.Estimator:
    settings: Any = algorithm.advantage  # Typed as Any because its optional fields have been filled in.
    if settings.function:
        return _load_plugin(plugins.UsersAdvantage, settings, "spec.algorithm.advantage.function", code)
    if algorithm.name == "distill":
        return distillation.without_rewards
    if algorithm.critic:
        return functools.partial(
            estimators.gae_with_critic,
            gamma=settings.gamma,
            turn_gamma=settings.turn_gamma,
            gae_lambda=settings.gae_lambda,
            bi_level=settings.bi_level,
        )
    if settings.baseline is None:
        return functools.partial(estimators.token_returns, gamma=settings.gamma)
    return functools.partial(
        estimators.relative_to_baseline,
        baseline=settings.baseline,
        divide_by_std=settings.divide_by_std,
        turn_gamma=settings.turn_gamma,
    )


def build_policy_loss(algorithm: AlgorithmSpec, code: CodeLocation) -> losses.PolicyLoss:
    settings: Any = algorithm.loss  # Typed as Any because its optional fields have been filled in.
    if settings.function:
        return _load_plugin(plugins.UsersLoss, settings, "spec.algorithm.loss.function", code)
    clipping = losses.Clipping(settings.clip_low, settings.clip_high, settings.max_importance, settings.dual_clip)
    return functools.partial(LOSSES[settings.name], clipping=clipping)


def _load_plugin(
    adapter_class: Any, settings: AdvantageSpec | LossSpec, field: str, code: CodeLocation
) -> Callable[..., Any]:
    """Imports and adapts the user's function. An error in the import or in a later call is attributed to `field`."""
    if code.packages:
        # Appended to the path, so that none of the user's packages shadows one of the trainer's.
        site.addsitedir(str(code.packages))
    folder = str(code.folder) if code.folder else None
    label = f"{field} {settings.function}"
    config = redaction.resolve_config(settings.config)

    def load() -> Any:
        with imports.folder_first(folder):
            function = import_object(settings.function or "")
        return adapter_class(function, config)

    plugin = plugins.fail_run_on_error(load, label, folder)()
    return plugins.fail_run_on_error(plugin, label, folder)
