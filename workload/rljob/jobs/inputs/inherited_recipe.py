"""The settings that a job with from.resume takes from its origin, where its own manifest leaves them out."""

from pydantic.alias_generators import to_camel

from rljob_api.base import Json
from rljob_api.spec import RLJobSpec
from rljob_api.spec.algorithm import ADVANTAGES, LOSSES


def complete(spec: RLJobSpec, theirs: Json) -> Json:
    """The job's seed, algorithm, sampling and evaluation, each field as it is written or else as in `theirs`."""
    written = spec.as_written()
    inherited = {"algorithm": theirs["algorithm"], "evaluation": theirs["evaluation"]}
    if "model" in theirs:
        inherited = {"algorithm": _algorithm(spec, theirs), "evaluation": _evaluation(theirs)}
        inherited["sampling"] = theirs["sampling"]
    # The API server stores a seed of 0 as if it had been written.
    recipe: Json = {"seed": spec.seed or theirs["seed"]}
    return recipe | {part: _merged(settings, written.get(part, {})) for part, settings in inherited.items()}


def _algorithm(spec: RLJobSpec, theirs: Json) -> Json:
    """Without what its presets filled in, so that the manifest can name another preset or a function."""
    algorithm: Json = dict(theirs["algorithm"])
    advantage, loss = algorithm["advantage"], algorithm["loss"]
    usual_loss = algorithm["name"] if algorithm["name"] in LOSSES else "clip"
    of_advantage = {} if "function" in advantage else ADVANTAGES[algorithm["name"]]
    of_loss = {"name": usual_loss, "max_importance": 2.0} | LOSSES.get(loss.get("name"), {})
    algorithm["advantage"] = _without(advantage, {to_camel(name): value for name, value in of_advantage.items()})
    algorithm["loss"] = _without(loss, {to_camel(name): value for name, value in of_loss.items()})
    if spec.colocated:
        algorithm.pop("maxStaleness", None)
    return algorithm


def _evaluation(theirs: Json) -> Json:
    """Without the sampling that followed from training's, so that it goes on following."""
    evaluation: Json = theirs["evaluation"]
    usual = theirs["sampling"] | ({"temperature": 0.0} if evaluation["samples"] == 1 else {})
    return evaluation | {"sampling": _without(evaluation["sampling"], usual)}


def _without(settings: Json, defaults: Json) -> Json:
    return {name: value for name, value in settings.items() if name not in defaults or defaults[name] != value}


def _merged(inherited: Json, written: Json) -> Json:
    """A `config` is taken whole, from one or the other."""
    merged = inherited | written
    for name, value in written.items():
        if isinstance(value, dict) and isinstance(inherited.get(name), dict) and name != "config":
            merged[name] = _merged(inherited[name], value)
    return merged
