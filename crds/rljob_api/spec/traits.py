"""The properties in which kinds of job differ. The operator reads these, so that it has no case for each kind."""

from dataclasses import dataclass

from rljob_api.spec.entrypoint import EntrypointSpec


@dataclass(frozen=True)
class JobTraits:
    """The properties of one kind of job. The defaults are those of a job that runs the built-in training loop."""

    has_fixed_roles: bool = True
    """Whether each worker role has its usual task: a save needs only trainer pods, and only rollout pods use sandboxes.
    """
    evaluates: bool = True
    """Whether the job can report a held-out reward."""
    may_end_early: bool = False
    """Whether the job may succeed before spec.steps."""
    writes_own_files: bool = False
    """Whether the run folder may hold files that the status does not show."""
    workers_mount_storage: bool = False
    full_ray: bool = False
    """Whether Ray has its dashboard and an object store of its usual size."""


def of_entrypoint(entrypoint: EntrypointSpec) -> JobTraits:
    """Returns the traits of a job that runs the user's own program, which may use Ray in any way."""
    return JobTraits(
        has_fixed_roles=False,
        evaluates=False,
        may_end_early=True,
        writes_own_files=True,
        workers_mount_storage=entrypoint.mount_storage,
        full_ray=True,
    )
