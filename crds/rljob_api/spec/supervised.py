"""Rules for `algorithm.name: sft`, which trains on the data's own replies, and samples only to evaluate."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

from rljob_api.base import Json, ValidationRule
from rljob_api.spec import kinds

# The fields that only an algorithm which trains on sampled replies has.
REINFORCEMENT_FIELDS = (
    "algorithm.groupSize",
    "algorithm.maxRefills",
    "algorithm.maxStaleness",
    "algorithm.minibatches",
    "algorithm.advantage",
    "algorithm.loss.name",
    "algorithm.loss.clipLow",
    "algorithm.loss.clipHigh",
    "algorithm.loss.dualClip",
    "algorithm.loss.maxImportance",
    "algorithm.loss.maskTruncated",
    "algorithm.loss.kl",
    "algorithm.loss.entropy",
    "algorithm.loss.function",
    "trainer.routingReplay",
)
# The fields that only a job with an inference engine has.
ENGINE_FIELDS = ("inference", "sampling", "evaluation.samples", "evaluation.sampling")

# The CEL counterpart of `RLJobSpec.is_supervised`.
CEL_IS_SUPERVISED = "(has(self.algorithm) && has(self.algorithm.name) && self.algorithm.name == 'sft')"
# The CEL counterpart of `not RLJobSpec.has_engines`, for a spec as it is written.
_CEL_LACKS_ENGINES = (
    f"({CEL_IS_SUPERVISED} && !has(self.from) && has(self.environments) && !self.environments.exists(e,"
    " has(e.text) || has(e.agent) || has(e.dataset) && has(e.dataset.rewards)))"
)
# With from.resume, the algorithm may be inherited, so only the preflight knows it.
_CEL_RESUMES = "(has(self.from) && has(self.from.resume) && self.from.resume)"
# The algorithms that can train on a dataset without rewards.
_WITHOUT_REWARDS = ["sft", "distill"]


def _may_inherit_algorithm(spec: Any) -> bool:
    return bool(spec.inherits and spec.from_.resume)


def rules() -> Iterator[ValidationRule]:
    """Yields the rules that depend on whether a job's algorithm is sft."""
    yield ValidationRule(
        "a dataset needs rewards, unless algorithm.name is sft or distill",
        f"!has(self.environments) || {_CEL_RESUMES}"
        f" || (has(self.algorithm) && has(self.algorithm.name) && self.algorithm.name in {_WITHOUT_REWARDS})"
        " || self.environments.all(e, !has(e.dataset) || has(e.dataset.rewards))",
        lambda self: (
            _may_inherit_algorithm(self)
            or self.algorithm.name in _WITHOUT_REWARDS
            or all(environment.dataset.rewards for environment in self.environments if environment.dataset)
        ),
    )
    yield ValidationRule(
        "an environment's episodes and dataset.completionColumn apply only to algorithm.name sft",
        f"!has(self.environments) || {_CEL_RESUMES} || {CEL_IS_SUPERVISED} || !self.environments.exists(e,"
        " has(e.episodes) || has(e.dataset) && has(e.dataset.completionColumn))",
        lambda self: (
            _may_inherit_algorithm(self)
            or self.is_supervised
            or not any(
                environment.episodes or (environment.dataset and environment.dataset.completion_column)
                for environment in self.environments
            )
        ),
    )
    yield ValidationRule(
        "a text or agent environment has no replies for sft to train on: give it weight 0 to only evaluate, "
        "or train on the episodes of a run of it",
        f"!has(self.environments) || !{CEL_IS_SUPERVISED}"
        " || !self.environments.exists(e, (has(e.text) || has(e.agent)) && e.weight > 0.0)",
        lambda self: (
            not self.is_supervised
            or not any(environment.weight for environment in self.environments if environment.text or environment.agent)
        ),
    )
    yield ValidationRule(
        "mode rollout samples episodes, which sft does not: remove algorithm.name",
        f"self.mode != 'rollout' || !{CEL_IS_SUPERVISED}",
        lambda self: self.mode != "rollout" or not self.is_supervised,
    )
    yield ValidationRule(
        "algorithm.epochs does not apply to sft: raise steps to pass over the data again",
        f"!{CEL_IS_SUPERVISED} || !has(self.algorithm.epochs)",
        lambda self: not self.is_supervised or "epochs" not in self.algorithm.model_fields_set,
    )
    for path in REINFORCEMENT_FIELDS:
        yield kinds.forbid_field(path, CEL_IS_SUPERVISED, lambda spec: spec.is_supervised, "algorithms other than sft")
    for path in ENGINE_FIELDS:
        yield kinds.forbid_field(
            path, _CEL_LACKS_ENGINES, lambda spec: not spec.has_engines, "a job that samples, as sft does for rewards"
        )


def remove_reinforcement_fields(stored_spec: Json) -> None:
    """Removes from a supervised job's spec, with its defaults filled in, the fields that it could not have written."""
    for path in (*REINFORCEMENT_FIELDS, "algorithm.epochs"):
        *parents, name = path.split(".")
        functools.reduce(operator.getitem, parents, stored_spec).pop(name, None)
