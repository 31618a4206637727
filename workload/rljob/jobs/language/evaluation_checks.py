"""Refuses a language-model job whose evaluation settings cannot give a meaningful result."""

from collections.abc import Sequence

from rljob.envs import registry
from rljob.runs import metrics
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import EnvironmentSpec, LanguageSpec


def check_metric(spec: LanguageSpec) -> None:
    """Refuses a spec.evaluation.metric that the evaluation would not report."""
    environment_name, _, metric = spec.evaluation.metric.rpartition("/")
    by_name = registry.create_all(spec)
    # A metric without the prefix "environment/" is computed over all environments except the benchmarks.
    names = [environment_name] if environment_name else [name for name in by_name if name not in spec.benchmarks]
    environments = [by_name[name] for name in names if name in by_name]
    if not environments:
        raise Refusal(Reason.INVALID_SPEC, f"spec.evaluation.metric: there is no environment {environment_name}.")
    if metric.startswith("pass@"):
        for environment in environments:
            if cause := environment.why_no_success():
                problem = f"environment {environment.settings.name} has no {metric}: {cause}"
                raise Refusal(Reason.INVALID_SPEC, f"spec.evaluation.metric: {problem}")
    samples = min(spec.evaluation_samples(environment.settings) for environment in environments)
    reported = ["reward", *(f"pass@{k}" for k in metrics.reported_k_values(samples))]
    if spec.is_supervised:
        settings = [environment.settings for environment in environments]
        reported = reported if any(one.has_rewards for one in settings) else []
        if not environment_name or settings[0].weight or not settings[0].has_rewards:
            reported.append("loss")
    for environment in environments:
        reward_names = environment.reward_names()
        if reward_names is None:  # The names are not known in advance, so any metric may turn out to exist.
            return
        reported += reward_names
    if metric not in reported:
        choices = ", ".join(dict.fromkeys(reported))
        raise Refusal(Reason.INVALID_SPEC, f"spec.evaluation.metric: {metric} is not one of {choices}.")


def require_varied_samples(spec: LanguageSpec, environments: Sequence[EnvironmentSpec]) -> None:
    """Refuses an evaluation that takes several samples of each task at temperature 0, where all are identical."""
    for environment in environments:
        if spec.evaluation_samples(environment) > 1 and spec.evaluation_sampling(environment).temperature == 0:
            raise Refusal(
                Reason.INVALID_SPEC,
                f"Environment {environment.name} is evaluated at temperature 0, where all samples of a task are "
                "identical. Remove samples, or raise the temperature.",
            )


def require_rewards_for_distill(spec: LanguageSpec) -> None:
    """Refuses evaluation settings of a distillation job that could not take effect, for lack of rewards."""
    if spec.algorithm.name != "distill":
        return
    for environment in spec.environments:
        if environment.evaluation and not environment.has_rewards:
            raise Refusal(
                Reason.INVALID_SPEC,
                f"Environment {environment.name} has no rewards to evaluate with. "
                "Give it some, or remove its evaluation.",
            )
    has_rewards = any(environment.has_rewards for environment in spec.environments)
    if not has_rewards and (spec.mode == "evaluate" or spec.evaluation.every):
        field = "spec.evaluation.every" if spec.mode == "train" else "mode evaluate"
        raise Refusal(Reason.INVALID_SPEC, f"{field} needs an environment with rewards to evaluate with.")
