"""Proposes a trial's parameters with Optuna. The study is rebuilt from the status each time, so it holds no state."""

from collections.abc import Iterator, Sequence

import optuna
from optuna import distributions
from optuna.trial import TrialState

from rljob_api.base import Json
from rljob_api.sweep import RLSweepSpec, SweepParameterSpec, TrialStatus

MAX_RANDOM_DRAWS = 500
optuna.logging.set_verbosity(optuna.logging.ERROR)


def propose(spec: RLSweepSpec, trials: Sequence[TrialStatus]) -> Json:
    """Returns the next trial's value for each parameter, by the parameter's path."""
    space = {parameter.path: _distribution(parameter) for parameter in spec.parameters}
    seed = (spec.seed * 1009 + len(trials)) % 2**32
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=min(max(spec.trials // 4, 3), 10))
    study = optuna.create_study(direction="maximize", sampler=sampler)
    # Trials that are unfinished or have no score get the worst score, which steers the next trial away from them.
    worst = min((trial.merit for trial in trials if trial.merit is not None and not trial.active), default=None)
    if worst is not None:
        for trial in trials:
            params = {
                parameter.path: _to_optuna_value(parameter, trial.parameters.get(parameter.path))
                for parameter in spec.parameters
            }
            score = worst if trial.active or trial.merit is None else trial.merit
            study.add_trial(
                optuna.trial.create_trial(state=TrialState.COMPLETE, value=score, params=params, distributions=space)
            )

    def candidates() -> Iterator[Json]:
        yield study.ask(space).params
        study.sampler = optuna.samplers.RandomSampler(seed)
        for _ in range(MAX_RANDOM_DRAWS):
            yield study.ask(space).params

    # The same values would give the same run, so they are repeated only if no random draw finds new ones.
    used_values = [trial.parameters for trial in trials]
    for drawn in candidates():
        values = {parameter.path: _to_spec_value(parameter, drawn[parameter.path]) for parameter in spec.parameters}
        if values not in used_values:
            break
    return values


def _distribution(parameter: SweepParameterSpec) -> distributions.BaseDistribution:
    if parameter.values:
        return distributions.CategoricalDistribution(range(len(parameter.values)))
    distribution_type = distributions.IntDistribution if parameter.integer else distributions.FloatDistribution
    low, high = parameter.ends
    return distribution_type(low, high, log=parameter.scale == "log")


def _to_optuna_value(parameter: SweepParameterSpec, value: object) -> object:
    """Converts a value from a spec to Optuna's, where a categorical value is an index into `parameter.values`."""
    return parameter.values.index(value) if parameter.values else value


def _to_spec_value(parameter: SweepParameterSpec, drawn: float) -> object:
    """Converts a value from Optuna to a spec's. Floats are rounded, because people copy them into manifests."""
    if parameter.values:
        return parameter.values[int(drawn)]
    low, high = parameter.ends
    rounded = float(f"{drawn:.4g}")
    range_is_narrow = high - low < abs(drawn) / 10
    return drawn if parameter.integer or range_is_narrow or not low < rounded < high else rounded
