"""Rules that reject Gymnasium fields in a language model job, and language model fields in a Gymnasium job."""

from collections.abc import Callable, Iterator
from typing import Any

from rljob_api.base import ValidationRule

LANGUAGE_ONLY_FIELDS = (
    "model",
    "modelCache",
    "teacher",
    "rewardModels",
    "sampling",
    "inference",
    "trainer.deepspeed",
    "trainer.microBatchTokens",
    "trainer.gradientCheckpointing",
    "trainer.routingReplay",
    "trainer.sequenceParallel",
    "trainer.mountStorage",
    "trainer.expertParallel",
    "evaluation.samples",
    "evaluation.sampling",
    "algorithm.groupSize",
    "algorithm.groupsPerStep",
    "algorithm.maxRefills",
    "algorithm.maxStaleness",
    "algorithm.critic",
    "algorithm.weightDecay",
    "algorithm.loss.maskTruncated",
    "algorithm.advantage.turnGamma",
    "algorithm.advantage.biLevel",
    "algorithm.advantage.kl",
    "algorithm.advantage.teacherWeight",
    "algorithm.advantage.keepShare",
    "algorithm.advantage.function",
    "algorithm.advantage.config",
    "algorithm.advantage.baseline",
    "algorithm.advantage.divideByStd",
    "algorithm.loss.name",
    "algorithm.loss.dualClip",
    "algorithm.loss.maxImportance",
    "algorithm.loss.average",
    "algorithm.loss.kl",
    "algorithm.loss.function",
    "algorithm.loss.config",
)
GYM_ONLY_FIELDS = ("network", "algorithm.transitionsPerStep", "algorithm.normalizeRewards", "evaluation.video")

# The CEL counterparts of `RLJobSpec.is_gym` and `RLJobSpec.is_language`.
CEL_IS_GYM = "(has(self.environments) && self.environments.exists(e, has(e.gymnasium) || has(e.pettingzoo)))"
CEL_IS_LANGUAGE = (
    "(has(self.environments) && self.environments.exists(e,"
    " has(e.dataset) || has(e.text) || has(e.agent) || has(e.episodes)))"
)


def _cel_has(path: str) -> str:
    """Returns a CEL expression that is true if the field at a dotted path is set."""
    parts = path.split(".")
    return " && ".join(f"has(self.{'.'.join(parts[: depth + 1])})" for depth in range(len(parts)))


def _is_set(settings: Any, path: str) -> bool:
    """Returns whether the user set the field at a dotted path. This is the Python counterpart of `_cel_has`."""
    for alias in path.split("."):
        name = next(name for name, field in type(settings).model_fields.items() if field.alias == alias)
        if name not in settings.model_fields_set:
            return False
        settings = getattr(settings, name)
    return True


def forbid_field(path: str, cel: str, predicate: Callable[[Any], bool], applies_to: str) -> ValidationRule:
    """Returns a rule that rejects the field at `path` in one kind of job.

    `cel` and `predicate` both test for that kind. `applies_to` names, for the message, the jobs that take the field.
    """
    return ValidationRule(
        f"{path} applies only to {applies_to}",
        f"!({_cel_has(path)}) || !{cel}",
        lambda self: not (_is_set(self, path) and predicate(self)),
    )


def rules() -> Iterator[ValidationRule]:
    """Yields the rules that depend on whether a job trains a language model or a Gymnasium network."""
    yield ValidationRule(
        "gymnasium and pettingzoo environments cannot be mixed with those of a language model",
        f"!({CEL_IS_GYM} && {CEL_IS_LANGUAGE})",
        lambda self: not (self.is_gym and self.is_language),
    )
    yield ValidationRule(
        "gymnasium and pettingzoo environments are trained with ppo: set algorithm.name to ppo, or remove it",
        f"!({_cel_has('algorithm.name')}) || self.algorithm.name == 'ppo' || !{CEL_IS_GYM}",
        lambda self: not (self.is_gym and _is_set(self, "algorithm.name")) or self.algorithm.name == "ppo",
    )
    yield ValidationRule(
        "gymnasium and pettingzoo environments have one learner: trainer takes one replica, and at most one GPU",
        f"!has(self.trainer) || (self.trainer.replicas == 1 && self.trainer.gpus <= 1) || !{CEL_IS_GYM}",
        lambda self: not self.is_gym or self.trainer.ranks == 1,
    )
    yield ValidationRule(
        "there are more minibatches than episodes in a step",
        f"!({_cel_has('algorithm.minibatches')}) || !{CEL_IS_LANGUAGE} || self.algorithm.minibatches <="
        " (has(self.algorithm.groupSize) ? self.algorithm.groupSize : 8)"
        " * (has(self.algorithm.groupsPerStep) ? self.algorithm.groupsPerStep : 16)",
        lambda self: not self.is_language or self.algorithm.minibatches <= self.algorithm.episodes,
    )
    for path in LANGUAGE_ONLY_FIELDS:
        yield forbid_field(path, CEL_IS_GYM, lambda spec: spec.is_gym, "a language model")
    for path in GYM_ONLY_FIELDS:
        yield forbid_field(
            path, CEL_IS_LANGUAGE, lambda spec: spec.is_language, "gymnasium and pettingzoo environments"
        )
