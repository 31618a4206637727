"""Fills in the settings that a job with from.resume leaves out of its manifest.

They come from the spec that is stored in its origin, the checkpoint that spec.from names.
"""

from collections.abc import Sequence

from pydantic.alias_generators import to_camel

from rljob_api.base import Json
from rljob_api.spec import RLJobSpec
from rljob_api.spec.algorithm import ADVANTAGE_PRESETS, LOSS_PRESETS


def resumed_settings(spec: RLJobSpec, origin_spec: Json, environments: Sequence[Json]) -> Json:
    """Returns the job's seed, algorithm, sampling and evaluation: each field as written, or else as in the origin.

    `environments` are the job's, including those that it inherits.
    """
    written = spec.as_written()
    if origin_spec["algorithm"]["name"] == "sft":
        inherited = _inherited_by_sft(origin_spec, samples=any(map(has_rewards, environments)))
    elif "model" in origin_spec:
        inherited = {
            "algorithm": _inherited_algorithm(spec, origin_spec),
            "evaluation": _inherited_evaluation(origin_spec),
            "sampling": origin_spec["sampling"],
        }
    else:  # The origin is a Gymnasium job.
        inherited = {"algorithm": origin_spec["algorithm"], "evaluation": origin_spec["evaluation"]}
    # The API server stores the default seed of 0 as if it had been written, so 0 counts as unset.
    completed: Json = {"seed": spec.seed or origin_spec["seed"]}
    return completed | {part: _merge(settings, written.get(part, {})) for part, settings in inherited.items()}


def has_rewards(environment: Json) -> bool:
    """Whether an environment's stored or written settings let it score a reply."""
    return "rewards" in environment["dataset"] if "dataset" in environment else "episodes" not in environment


def _inherited_by_sft(origin_spec: Json, samples: bool) -> Json:
    """Returns what an sft job inherits. The settings for sampling would be refused unless it `samples`."""
    inherited = {"algorithm": origin_spec["algorithm"], "evaluation": _inherited_evaluation(origin_spec)}
    if samples:
        return inherited | {"sampling": origin_spec["sampling"]}
    del inherited["evaluation"]["samples"], inherited["evaluation"]["sampling"]
    return inherited


def _inherited_algorithm(spec: RLJobSpec, origin_spec: Json) -> Json:
    """Returns the origin's `algorithm`, without the advantage and loss settings that equal their defaults.

    A stored spec has the defaults of its algorithm and loss filled in. If those were inherited, they would override
    the defaults of another algorithm.name or loss.name that this job sets, or conflict with its own `function`.
    """
    algorithm: Json = dict(origin_spec["algorithm"])
    advantage = algorithm["advantage"]
    loss = algorithm["loss"]
    default_loss_name = algorithm["name"] if algorithm["name"] in LOSS_PRESETS else "clip"
    advantage_preset = {} if "function" in advantage else ADVANTAGE_PRESETS[algorithm["name"]]
    loss_preset = {"name": default_loss_name, "max_importance": 2.0} | LOSS_PRESETS.get(loss.get("name"), {})
    algorithm["advantage"] = _without_defaults(
        advantage, {to_camel(name): value for name, value in advantage_preset.items()}
    )
    algorithm["loss"] = _without_defaults(loss, {to_camel(name): value for name, value in loss_preset.items()})
    if spec.colocated:  # Colocated engines cannot sample while the trainer runs, so any staleness would be refused.
        algorithm.pop("maxStaleness", None)
    return algorithm


def _inherited_evaluation(origin_spec: Json) -> Json:
    """Returns the origin's `evaluation`, without the sampling settings that equal their defaults.

    Those default to spec.sampling, so they then follow this job's spec.sampling, and not the origin's.
    """
    evaluation: Json = origin_spec["evaluation"]
    defaults = origin_spec["sampling"] | ({"temperature": 0.0} if evaluation["samples"] == 1 else {})
    return evaluation | {"sampling": _without_defaults(evaluation["sampling"], defaults)}


def _without_defaults(settings: Json, defaults: Json) -> Json:
    return {name: value for name, value in settings.items() if name not in defaults or defaults[name] != value}


def _merge(inherited: Json, written: Json) -> Json:
    """Merges `written` over `inherited`, recursively. A `config` is not merged, but taken whole from one of them."""
    merged = inherited | written
    for name, value in written.items():
        if isinstance(value, dict) and isinstance(inherited.get(name), dict) and name != "config":
            merged[name] = _merge(inherited[name], value)
    return merged
