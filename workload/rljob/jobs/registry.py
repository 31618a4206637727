"""Picks the kind of a job."""

from rljob.jobs.base import AnyJobKind, Plan
from rljob.jobs.entrypoint.kind import EntrypointKind
from rljob.jobs.gym.kind import GymKind
from rljob.jobs.language.kind import LanguageKind
from rljob.storage.checkpoints import Checkpoint
from rljob_api.spec import RLJobSpec


def kind_of(spec: RLJobSpec, origin: Checkpoint | None = None) -> AnyJobKind:
    """Returns the job's kind. A fork is of the same kind as its `origin`, since its own spec may not tell."""
    if spec.entrypoint:
        return EntrypointKind()
    is_gym = "model" not in origin.manifest.spec if origin else spec.is_gym
    return GymKind() if is_gym else LanguageKind()


def headline(plan: Plan) -> str:
    """Says in a few lines what the job is about to do, and which checkpoint it starts from."""
    text = kind_of(plan.spec).headline(plan)
    origin = plan.resolved.origin
    return f"{text}\nStarting from {origin.uri}" if origin else text
