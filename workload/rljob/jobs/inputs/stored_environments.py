"""A language model's environments, as a run's record holds them."""

from rljob.envs.dataset.sources import shown
from rljob_api.base import Json
from rljob_api.spec import EnvironmentSpec


def stored_environment(environment: EnvironmentSpec) -> Json:
    """With its defaults, except those that would be refused if a fork had written them."""
    stored = environment.to_json()
    for source in filter(None, (stored.get("dataset"), stored.get("agent", {}).get("tasks"))):
        source.update({key: shown(source[key]) for key in ("path", "evalPath") if key in source})
    if environment.dataset and not environment.dataset.tools:
        del stored["dataset"]["maxTurns"]
    if environment.evaluation:
        stored["evaluation"]["sampling"] = environment.evaluation.sampling.as_written()
    return stored


def without_success(environment: EnvironmentSpec) -> EnvironmentSpec:
    """The environment with its only reward marked as not deciding success."""
    if not (environment.dataset and environment.dataset.success_is_assumed):
        return environment
    rewards = [reward.but(success=False) for reward in environment.dataset.rewards]
    return environment.but(dataset=environment.dataset.but(rewards=rewards))
