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
    if origin:
        return kind_of_stored(origin)
    return GymKind() if spec.is_gym else LanguageKind()


def kind_of_stored(checkpoint: Checkpoint) -> AnyJobKind:
    """Returns the kind of the job that saved a checkpoint."""
    spec = checkpoint.manifest.spec
    if "entrypoint" in spec:
        return EntrypointKind()
    return LanguageKind() if "model" in spec else GymKind()


def headline(plan: Plan) -> str:
    """Says in a few lines what the job is about to do, and which checkpoint it starts from."""
    text = kind_of(plan.spec).headline(plan)
    origin = plan.resolved.origin
    return f"{text}\nStarting from {origin.uri}" if origin else text
