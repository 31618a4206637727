"""Adds the losses of a supervised job to the summary of an evaluation."""

from collections.abc import Collection, Mapping

from rljob.episodes import LossSum
from rljob.runs.metrics import summarise_evaluation
from rljob_api.base import Json


def add_to_summary(summary: Json, losses: Mapping[str, LossSum], benchmarks: Collection[str]) -> Json:
    """Returns the summary with `loss` and `lossTokens`, for each environment in `losses` and overall.

    The overall loss is the mean over all tokens outside the `benchmarks`.
    """
    without_episodes = summarise_evaluation([], has_tokens=False)
    del without_episodes["environments"]
    environments = dict(summary["environments"])
    for name, loss in losses.items():
        environments[name] = environments.get(name, without_episodes) | _metrics(loss)
    overall = sum((loss for name, loss in losses.items() if name not in benchmarks), LossSum())
    return summary | _metrics(overall) | {"environments": environments}


def _metrics(loss: LossSum) -> Json:
    return {"loss": loss.total / loss.tokens, "lossTokens": loss.tokens} if loss.tokens else {}
