"""What can be known of a program before it runs."""

import ast
import asyncio
import contextlib
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rljob.jobs.inputs.workspace import Workspace
from rljob.runs import input_files
from rljob.sandboxes import broker
from rljob.sandboxes.bubblewrap import BubblewrapProvider
from rljob.sandboxes.client import SandboxClient
from rljob.sandboxes.errors import Fault, Gone
from rljob.storage.full_record import FullRecord, InputFiles
from rljob.usercode.base import CodeLocation
from rljob.usercode.bundle import Bundle
from rljob_api import archive, editing
from rljob_api.errors import Failure, Refusal
from rljob_api.groups import PROGRAM_MIB, ROLES, worker_groups
from rljob_api.reasons import Reason
from rljob_api.sandboxes import SandboxTemplate
from rljob_api.spec import Entrypoint, RLJobSpec
from rljob_api.spec.entrypoint import FOR_OUR_TRAINER, NAME
from rljob_api.status import Need, Resolved


@dataclass(frozen=True)
class EntrypointPlan:
    spec: RLJobSpec
    entrypoint: Entrypoint
    bundle: Bundle

    @property
    def origin(self) -> None:
        """An entrypoint cannot start from a checkpoint of another run."""

    @property
    def resolved(self) -> Resolved:
        return Resolved(
            parameters=0,
            trained_parameters=0,
            needs={group.role: Need(memory_mib=PROGRAM_MIB) for group in worker_groups(self.spec)},
            model_digest="",
            code_digest=self.bundle.digest,
            requirements=list(self.bundle.pins),
            data_digests=[],
        )

    def record(self, name: str) -> FullRecord:
        spec, absent = self.spec.to_json(), set(ROLES) - self.resolved.needs.keys()
        for path in (*FOR_OUR_TRAINER, "pod", *(f"{role}.pod" for role in ("driver", *ROLES)), *absent):
            editing.put(spec, path, None)
        return FullRecord.of(name, spec, self.resolved, self.input_files)

    @cached_property
    def input_files(self) -> InputFiles:
        """A program runs in a copy of its folder, so it writes to none of them."""
        if self.bundle.code is None:
            return InputFiles()
        with tempfile.TemporaryDirectory(prefix="rljob-code-") as scratch:
            archive.unpack(io.BytesIO(self.bundle.code), copy := Path(scratch))
            return input_files.of(self.spec, copy, copy).but(paths={})


def search_path(home: CodeLocation) -> str:
    """`python` is the one that runs this, also in a virtual environment that was not activated."""
    added = [home.packages / "bin"] if home.packages else []
    return os.pathsep.join(map(str, [*added, Path(sys.executable).parent, os.environ.get("PATH", os.defpath)]))


def working_folder(home: CodeLocation, workspace: Workspace) -> Path:
    return home.folder or workspace.base


def check(plan: EntrypointPlan, workspace: Workspace, notice: Callable[[str], None], scratch: Path) -> None:
    home = plan.bundle.install(scratch)
    folder, (program, *arguments) = working_folder(home, workspace), plan.entrypoint.command
    where = f"in {plan.spec.code.path or plan.spec.code.config_map}" if plan.spec.code and home.folder else "here"
    if not shutil.which(folder / program if "/" in program else program, path=search_path(home)):
        shell = " It is run without a shell, so give each word as an item of the list." * (" " in program)
        _missing(f"there is no program {program} that can be run.{shell}", workspace, notice)
    elif Path(program).name.startswith("python") and arguments and arguments[0].endswith(".py"):
        try:
            ast.parse((folder / arguments[0]).read_bytes(), arguments[0])
        except OSError:
            _missing(f"there is no {arguments[0]} {where}. Name its folder in spec.code.path.", workspace, notice)
        except SyntaxError as error:
            raise Refusal(Reason.INVALID_PROGRAM, f"{arguments[0]}:{error.lineno}: {error.msg}") from None
    if plan.entrypoint.sandbox and workspace.tries_sandboxes and not workspace.for_check:
        _try_a_sandbox(plan.spec, workspace)


def _missing(what: str, workspace: Workspace, notice: Callable[[str], None]) -> None:
    """What this machine lacks may be in the job's image."""
    if not workspace.for_check:
        raise Refusal(Reason.INVALID_PROGRAM, f"spec.entrypoint.command: {what}")
    notice(f"spec.entrypoint.command: {what} In a cluster, the image may have it.")


def _try_a_sandbox(spec: RLJobSpec, workspace: Workspace) -> None:
    async def lease(contact: broker.BrokerAddress) -> None:
        with contextlib.closing(SandboxClient(contact)) as lender:
            async with lender.lease(shape):
                pass

    shape = SandboxTemplate(environment=NAME)
    if workspace.local:
        BubblewrapProvider(spec, workspace.base).require_possible(shape)
    lending = broker.start(spec, workspace.base if workspace.local else None)
    assert lending
    with contextlib.closing(lending):
        try:
            asyncio.run(lease(lending.contact))
        except Fault as fault:
            kind = Failure if isinstance(fault, Gone) else Refusal
            raise kind(fault.reason, f"spec.entrypoint.sandbox: {fault}", kind is Refusal) from None
