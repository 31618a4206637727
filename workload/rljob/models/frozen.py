"""Describes a frozen model, which a job reads and never trains: a reward model, a judge or a teacher."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from transformers import AutoConfig

from rljob.models.files import ModelFiles
from rljob.models.shape import ModelShape
from rljob_api.errors import Failure
from rljob_api.spec.frozen import FrozenModel


@dataclass(frozen=True)
class FrozenPlan:
    """A frozen model whose files have been found and checked. It holds no weights, and can be sent to an actor."""

    source: FrozenModel
    files: ModelFiles
    shape: ModelShape
    max_length: int
    """The number of tokens that the model reads at once."""
    engine: Literal["vllm", "transformers"] | None
    """What runs the model, or None if the trainer's ranks hold it."""
    labels: tuple[str, ...] = ()
    """The names of a sequence classifier's outputs. Empty for a causal language model."""

    @property
    def is_classifier(self) -> bool:
        return bool(self.labels)

    @property
    def config(self) -> Any:
        return AutoConfig.from_pretrained(self.files.without_weights(), trust_remote_code=self.files.trust_remote_code)


@contextlib.contextmanager
def blaming(field: str) -> Iterator[None]:
    """Makes the errors of code that reads spec.model name `field` instead, in which the user wrote a frozen model."""
    try:
        yield
    except Failure as failure:
        for name in ("name", "revision", "trustRemoteCode"):
            failure.message = failure.message.replace(f"spec.model.{name}", f"{field}.{name}")
        failure.args = (failure.reason, failure.message, failure.final, failure.pod)  # These are what gets pickled.
        raise
