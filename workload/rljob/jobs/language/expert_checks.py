"""Decides whether a model's experts can be spread over the trainer's ranks, as spec.trainer.expertParallel asks."""

import math

from rljob.models.shape import ModelShape
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import TrainerSpec

FIELD = "spec.trainer.expertParallel"


def group_sizes(shape: ModelShape, ranks: int) -> list[int]:
    """Returns the values above 1 that the field can have with this model and this number of ranks, in rising order."""
    if not shape.experts or shape.adapts_experts:
        return []
    largest = math.gcd(shape.experts, ranks)
    return [size for size in range(2, largest + 1) if largest % size == 0]


def require_spreadable(trainer: TrainerSpec, shape: ModelShape) -> None:
    """Refuses a value of the field that the model rules out. The spec's own rules have checked it against the ranks."""
    size = trainer.expert_parallel or 1
    sizes = group_sizes(shape, trainer.ranks)
    if size == 1 or size in sizes:
        return
    fix = "Remove the field. ZeRO-3 shards the model without it."
    if not shape.routed_width:
        cause = "the model has no experts"
    elif not shape.experts:
        cause = "the model's experts do not have transformers' common interface, so they cannot be spread over ranks"
    elif shape.adapts_experts:
        cause = "the LoRA adapter includes the experts, and such an adapter cannot be spread over ranks"
        fix = "Remove the field, or merge the adapter into the model first."
    else:
        cause = f"that does not divide the model's {shape.experts} experts"
        if sizes:
            fix = f"With {trainer.ranks} ranks it can be {' or '.join(map(str, sizes))}."
    raise Refusal(Reason.INVALID_SPEC, f"{FIELD} is {size}, but {cause}. {fix}")
