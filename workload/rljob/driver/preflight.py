"""Checks a job without Ray or a GPU."""

import tempfile
from dataclasses import replace
from pathlib import Path

from rljob.jobs.base import AnyJobKind, JobInputs, Notice, Plan
from rljob.jobs.inputs import fork, resume_checks
from rljob.jobs.inputs.previous_run import PreviousRun
from rljob.jobs.inputs.workspace import Workspace
from rljob.jobs.registry import kind_of
from rljob.runs import input_files
from rljob.storage import capacity
from rljob.storage.folder import RunFolder
from rljob.storage.full_record import FullRecord
from rljob.storage.origin import copy_origin
from rljob.telemetry import tracking
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.spec_secrets import redacted_paths, without_secrets


def check(written_spec: RLJobSpec, workspace: Workspace, notice: Notice, folder: RunFolder | None = None) -> Plan:
    """Runs the preflight's checks, which need no GPU, and returns the job's plan.

    It raises a `Refusal` if the job cannot work, or cannot resume the run that `folder` has saved.
    """
    previous = None
    if folder:
        folder.require_resumable(kind_of(written_spec).required_steps(written_spec))
        previous = PreviousRun.from_folder(folder)
    origin = fork.find_origin(written_spec, workspace, folder)
    workspace = workspace.with_run_folders(folder, origin)
    if previous is None and origin and written_spec.from_ and written_spec.from_.resume:
        previous = PreviousRun(origin.manifest, origin)
    kind = kind_of(written_spec, origin)
    with tempfile.TemporaryDirectory(prefix="rljob-code-") as scratch:
        spec = kind.complete(written_spec, origin, Path(scratch, "inherited"))
        _warn_about_secrets(spec, notice)
        if spec.tracking:
            tracking.check(spec.tracking, folder)
        bundle = workspace.bundle(spec)
        pins = previous.pinned_requirements(spec) if previous else None
        bundle = bundle.resolve(Path(scratch)) if pins is None else replace(bundle, pins=pins)
        plan: Plan = kind.check(spec, JobInputs(workspace, bundle, origin, Path(scratch), notice), previous)
    for name in input_files.oversized_folders(plan.input_files):
        notice(f"{name} has over {input_files.MAX_WALKED_FILES:,} files, so a resume does not notice if they change.")
    if previous:
        _check_resume(kind, plan, previous, folder, notice)
    return plan


def prepare(folder: RunFolder, plan: Plan, notice: Notice) -> None:
    """Copies into the run folder what the job needs of other runs. Refuses a volume that is too small."""
    if plan.origin:
        copy_origin(plan.origin, folder)
    kind_of(plan.spec).copy_inputs(plan, folder)
    capacity.check(folder, plan.spec, plan.resolved, notice)


def _check_resume(
    kind: AnyJobKind, plan: Plan, previous: PreviousRun, folder: RunFolder | None, notice: Notice
) -> None:
    """Refuses a job that cannot continue `previous`, and warns about what the user may not expect if it does."""
    spec = plan.spec
    record = plan.record(previous.record.name)
    if folder and not previous.is_origin:
        resume_checks.require_same_run(
            previous.record,
            record,
            folder.uri,
            last_attempt_environments=FullRecord.read(folder).environments,
            data_noun=kind.data_noun,
            can_fork=kind.can_be_forked,
        )
        checkpoint = previous.checkpoint
        if checkpoint and spec.last_step is not None and checkpoint.step > spec.steps:
            message = f"spec.steps is {spec.steps}, but {folder.uri} is already at step {checkpoint.step}."
            raise Refusal(Reason.INVALID_SPEC, message)
    previous.warn_about_files(record, notice)
    kind.check_resume(plan, previous, notice)


def _warn_about_secrets(spec: RLJobSpec, notice: Notice) -> None:
    """Gives a notice for each secret in the parts of the spec that a fork inherits, since checkpoints omit secrets."""
    written = spec.as_written()
    inheritable = {part: written.get(part) for part in ("model", "network", "environments", "algorithm")}
    for path in redacted_paths(without_secrets(inheritable)):
        advice = " With {fromEnv: NAME} in its place, a fork can inherit it." if ".config." in path else ""
        notice(f"{path} holds a secret, which is not stored with the run.{advice}")
