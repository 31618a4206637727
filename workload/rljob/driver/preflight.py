"""Checks a job without Ray or a GPU. Each kind of job imports only its own libraries."""

from __future__ import annotations

import asyncio
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from rljob.driver import continuity, inheritance
from rljob.driver.workspace import Workspace
from rljob.storage import room
from rljob.storage.checkpoints import CheckpointStore
from rljob.storage.folder import PROGRAM, RunFolder
from rljob.storage.origin import keep
from rljob.telemetry import tracking
from rljob_api import redaction
from rljob_api.errors import Refusal
from rljob_api.spec import ControlSpec, LanguageSpec, RLJobSpec
from rljob_api.status import Phase

if TYPE_CHECKING:
    from rljob.driver.control.plan import ControlPlan
    from rljob.driver.language_checks import Sample
    from rljob.driver.plan import Plan
    from rljob.driver.program.plan import ProgramPlan

    AnyPlan = Plan | ControlPlan | ProgramPlan

Notice = Callable[[str], None]


def check(
    written: RLJobSpec, workspace: Workspace, notice: Notice, folder: RunFolder | None = None
) -> tuple[AnyPlan, dict[str, Sample]]:
    """Everything that can be known before a GPU is taken, and that the job can go on from what `folder` has saved."""
    record, store = (folder.record(), CheckpointStore(folder)) if folder else (None, None)
    evaluated = (
        folder and record and (status := folder.status()) and status.phase == Phase.SUCCEEDED and not status.step
    )
    # An entrypoint may keep checkpoints of its own.
    earlier = record if evaluated or (store and store.exist()) or (folder and folder.names(PROGRAM)) else None
    origin = inheritance.origin_of(written, workspace, folder)
    with tempfile.TemporaryDirectory(prefix="rljob-code-") as scratch:
        spec = written if written.entrypoint else inheritance.complete(written, origin, Path(scratch, "inherited"))
        _warn_of_secrets(spec, notice)
        if spec.tracking:
            tracking.check(spec.tracking, folder)
        # Another model or other requirements are refused below, by name. The old ones' versions would only hide that.
        kept = earlier.resolved if earlier and continuity.resolves_alike(earlier, spec) else None
        bundle = workspace.bundle(spec)
        bundle = replace(bundle, pins=tuple(kept.requirements)) if kept else bundle.resolve(Path(scratch))
        plan: AnyPlan
        samples: dict[str, Sample] = {}
        if spec.entrypoint:
            from rljob.driver.program import plan as program

            program.check(plan := program.ProgramPlan(spec, spec.entrypoint, bundle), workspace, notice, Path(scratch))
        elif isinstance(spec, ControlSpec):
            from rljob.driver.control.plan import read

            plan = read(spec, workspace, notice, bundle, None, origin, Path(scratch))
        else:
            from rljob.driver import language_checks

            assert isinstance(spec, LanguageSpec)
            plan, samples = asyncio.run(
                language_checks.check(spec, workspace, notice, bundle, kept, origin, Path(scratch))
            )
    if folder and store and earlier:
        continuity.require_same_run(earlier, plan.record(earlier.name), spec, folder.uri)
        if (saved := store.summary()) and spec.last_step is not None and saved.latest.step > spec.steps:
            raise Refusal(
                "InvalidSpec", f"spec.steps is {spec.steps}, but {folder.uri} is already at step {saved.latest.step}."
            )
    return plan, samples


def prepare(folder: RunFolder, plan: AnyPlan, notice: Notice) -> None:
    """The preflight's last act, and the only one that leaves something in the folder."""
    if plan.origin:
        keep(plan.origin, folder)
    room.check(folder, plan.spec, plan.resolved, notice)


def _warn_of_secrets(spec: RLJobSpec, notice: Notice) -> None:
    written = spec.as_written()
    for part in ("model", "network", "environments", "algorithm"):
        for path in redaction.secrets_in(written.get(part), f"spec.{part}"):
            notice(f"{path} looks like a secret, and is kept in every checkpoint. Read it from a variable instead.")
