"""Checks that a model's rows can be split as spec.trainer.sequenceParallel asks."""

from rljob.models.shape import ModelShape
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec.pods import TrainerSpec

FIELD = "spec.trainer.sequenceParallel"


def group_sizes(shape: ModelShape, ranks: int) -> list[int]:
    """Returns the numbers of ranks above 1, in ascending order, that could share a row of this model."""
    if shape.split_obstacle:
        return []
    return [size for size in range(2, ranks + 1) if ranks % size == 0 and _divides_heads(shape, size)]


def require_splittable(trainer: TrainerSpec, shape: ModelShape) -> None:
    """Refuses a model whose rows the trainer's groups of ranks cannot share."""
    size = trainer.sequence_parallel or 1
    if size == 1:
        return
    if shape.split_obstacle:
        raise Refusal(
            Reason.INVALID_SPEC, f"{FIELD}: this model's rows cannot be split, as {shape.split_obstacle}. Remove it."
        )
    if not _divides_heads(shape, size):
        sizes = group_sizes(shape, trainer.ranks)
        fix = f"Set it to {' or '.join(map(str, sizes))}." if sizes else "Remove it, or use another number of ranks."
        raise Refusal(
            Reason.INVALID_SPEC,
            f"{FIELD} is {size}. It must divide the model's {shape.heads} attention heads, and either divide or be a "
            f"multiple of its {shape.key_heads} key-value heads. {fix}",
        )


def _divides_heads(shape: ModelShape, size: int) -> bool:
    return shape.heads % size == 0 and (shape.key_heads % size == 0 or size % shape.key_heads == 0)
