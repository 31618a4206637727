"""Checks a job without Ray or a GPU. Each kind of job imports only its own libraries."""

from __future__ import annotations

import asyncio
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from rljob.jobs.inputs import fork, resume_checks
from rljob.jobs.inputs.previous_run import PreviousRun
from rljob.jobs.inputs.workspace import Workspace
from rljob.runs import input_files
from rljob.storage import capacity
from rljob.storage.folder import RunFolder
from rljob.storage.full_record import FullRecord, InputFiles
from rljob.storage.origin import keep
from rljob.telemetry import tracking
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import GymSpec, LanguageSpec, RLJobSpec
from rljob_api.spec_secrets import hidden_in, without_secrets

if TYPE_CHECKING:
    from rljob.jobs.entrypoint.plan import EntrypointPlan
    from rljob.jobs.gym.plan import GymPlan
    from rljob.jobs.language.plan import LanguagePlan
    from rljob.jobs.language.preflight import FirstTask

    AnyPlan = LanguagePlan | GymPlan | EntrypointPlan

Notice = Callable[[str], None]


def check(
    written: RLJobSpec, workspace: Workspace, notice: Notice, folder: RunFolder | None = None
) -> tuple[AnyPlan, dict[str, FirstTask]]:
    """Everything that can be known before a GPU is taken, and that the job can go on from what `folder` has saved."""
    if folder:
        folder.require_resumable(None if written.entrypoint else written.steps)
    earlier = PreviousRun.in_folder(folder) if folder else None
    origin = fork.origin_of(written, workspace, folder)
    if earlier is None and origin and written.from_ and written.from_.resume:
        earlier = PreviousRun(origin.manifest, origin)
    with tempfile.TemporaryDirectory(prefix="rljob-code-") as scratch:
        spec = written if written.entrypoint else fork.complete(written, origin, Path(scratch, "inherited"))
        _point_out_secrets(spec, notice)
        if spec.tracking:
            tracking.check(spec.tracking, folder)
        bundle = workspace.bundle(spec)
        pins = earlier.pins(spec) if earlier else None
        bundle = bundle.resolve(Path(scratch)) if pins is None else replace(bundle, pins=pins)
        plan: AnyPlan
        samples: dict[str, FirstTask] = {}
        if spec.entrypoint:
            from rljob.jobs.entrypoint import plan as program

            program.check(
                plan := program.EntrypointPlan(spec, spec.entrypoint, bundle), workspace, notice, Path(scratch)
            )
        elif isinstance(spec, GymSpec):
            from rljob.jobs.gym.plan import read

            paused = earlier.paused(spec) if earlier else []
            plan = read(spec, workspace, notice, bundle, None, origin, Path(scratch), paused)
        else:
            from rljob.jobs.language import preflight

            assert isinstance(spec, LanguageSpec)
            plan, samples = asyncio.run(
                preflight.check(spec, workspace, notice, bundle, earlier, origin, Path(scratch))
            )
    for name in input_files.too_large(getattr(plan, "input_files", InputFiles())):
        notice(f"{name} has over {input_files.MOST_WALKED:,} files, so a resume does not notice if they change.")
    if earlier:
        _check_continuation(plan, earlier, folder, notice)
    return plan, samples


def _check_continuation(plan: AnyPlan, earlier: PreviousRun, folder: RunFolder | None, notice: Notice) -> None:
    spec, checkpoint, record = plan.spec, earlier.checkpoint, plan.record(earlier.record.name)
    if folder and not earlier.is_origin:
        resume_checks.require_same_run(earlier.record, record, spec, folder.uri, FullRecord.read(folder).environments)
        if checkpoint and spec.last_step is not None and checkpoint.step > spec.steps:
            raise Refusal(
                Reason.INVALID_SPEC,
                f"spec.steps is {spec.steps}, but {folder.uri} is already at step {checkpoint.step}.",
            )
    if checkpoint and spec.is_language:
        from rljob.jobs.language import task_sets
        from rljob.jobs.language.plan import LanguagePlan

        assert isinstance(plan, LanguagePlan)
        task_sets.continued(plan, checkpoint, notice)
    earlier.point_out(spec, record, notice)


def prepare(folder: RunFolder, plan: AnyPlan, notice: Notice) -> None:
    """The preflight's last act, and the only one that leaves something in the folder."""
    if plan.origin:
        keep(plan.origin, folder)
    capacity.check(folder, plan.spec, plan.resolved, notice)


def _point_out_secrets(spec: RLJobSpec, notice: Notice) -> None:
    written = spec.as_written()
    inherited = {part: written.get(part) for part in ("model", "network", "environments", "algorithm")}
    for path in hidden_in(without_secrets(inherited)):
        advice = " With {fromEnv: NAME} in its place, a fork can inherit it." if ".config." in path else ""
        notice(f"{path} holds a secret, which is not stored with the run.{advice}")
