"""Settings of the teacher in on-policy distillation, and the rules that tie it to the algorithm."""

from collections.abc import Iterator
from typing import Any

from rljob_api.base import ValidationRule
from rljob_api.spec.frozen import FrozenModel, FrozenModelSpec, HostingSpec

# The teacher's `FrozenModel.key`.
TEACHER_KEY = "teacher"
_CEL_DISTILLS = (
    "(has(self.algorithm) && (has(self.algorithm.name) && self.algorithm.name == 'distill'"
    " || has(self.algorithm.advantage) && has(self.algorithm.advantage.teacherWeight)))"
)
_CEL_HAS_LOSS_FUNCTION = "(has(self.algorithm) && has(self.algorithm.loss) && has(self.algorithm.loss.function))"
# With from.resume, the algorithm and the teacher may be inherited, so only the preflight knows them.
_CEL_RESUMES = "(has(self.from) && has(self.from.resume) && self.from.resume)"


class TeacherSpec(FrozenModelSpec):
    """A frozen language model that scores each token that the policy samples."""

    inference: HostingSpec | None = None
    """Gives the teacher inference engines in pods of its own, for a model that is too large to sit beside the policy.
    By default the trainer's ranks hold the teacher.
    """

    @property
    def as_frozen_model(self) -> FrozenModel:
        return FrozenModel(TEACHER_KEY, "teacher", "spec.teacher", self, self.inference, "spec.teacher.inference")


def _may_inherit(spec: Any) -> bool:
    return bool(spec.inherits and spec.from_.resume)


def rules() -> Iterator[ValidationRule]:
    """Yields the rules of the whole spec that require a teacher where one is used, and a use where there is one."""
    yield ValidationRule(
        "algorithm.name distill and algorithm.advantage.teacherWeight need a teacher: set teacher.name",
        f"self.mode != 'train' || {_CEL_RESUMES} || has(self.teacher) || !{_CEL_DISTILLS}",
        lambda self: (
            self.mode != "train" or _may_inherit(self) or bool(self.teacher) or not self.algorithm.teacher_weight
        ),
    )
    yield ValidationRule(
        "nothing uses teacher: set algorithm.name to distill, "
        "or set algorithm.advantage.teacherWeight to add the teacher to the rewards",
        f"!has(self.teacher) || {_CEL_RESUMES} || {_CEL_DISTILLS} || {_CEL_HAS_LOSS_FUNCTION}",
        lambda self: (
            not self.teacher
            or _may_inherit(self)
            or bool(self.algorithm.teacher_weight or self.algorithm.loss.function)
        ),
    )
