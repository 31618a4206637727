"""The preflight's checks of a job with spec.entrypoint."""

import ast
import asyncio
import contextlib
import shutil
from pathlib import Path

from rljob.jobs.base import Notice
from rljob.jobs.entrypoint.plan import EntrypointPlan, search_path, working_folder
from rljob.jobs.inputs.workspace import Workspace
from rljob.sandboxes import broker
from rljob.sandboxes.bubblewrap import BubblewrapProvider
from rljob.sandboxes.client import SandboxClient
from rljob.sandboxes.errors import Fault, Gone
from rljob_api.errors import Failure, Refusal
from rljob_api.reasons import Reason
from rljob_api.sandboxes import SandboxTemplate
from rljob_api.spec import RLJobSpec
from rljob_api.spec.entrypoint import ENTRYPOINT_ENVIRONMENT


def check(plan: EntrypointPlan, workspace: Workspace, notice: Notice, scratch: Path) -> None:
    """Refuses the job unless its command exists, its Python script parses, and any sandbox that it needs can start.

    With `workspace.check_only`, a missing program or script gives only a notice, and no sandbox is started.
    """
    code = plan.bundle.install(scratch)
    folder = working_folder(code, workspace)
    executable, *arguments = plan.entrypoint.command
    if not shutil.which(folder / executable if "/" in executable else executable, path=search_path(code)):
        problem = f"there is no program {executable} that can be run."
        if " " in executable:
            problem += " It is run without a shell, so give each word as an item of the list."
        _report_missing(problem, workspace, notice)
    elif Path(executable).name.startswith("python") and arguments and arguments[0].endswith(".py"):
        script = arguments[0]
        try:
            ast.parse((folder / script).read_bytes(), script)
        except OSError:
            code_spec = plan.spec.code
            location = f"in {code_spec.path or code_spec.config_map}" if code_spec and code.folder else "here"
            _report_missing(f"there is no {script} {location}. Name its folder in spec.code.path.", workspace, notice)
        except SyntaxError as error:
            raise Refusal(Reason.INVALID_PROGRAM, f"{script}:{error.lineno}: {error.msg}") from None
    if plan.entrypoint.sandbox and workspace.may_start_sandboxes and not workspace.check_only:
        _check_sandbox(plan.spec, workspace)


def _report_missing(problem: str, workspace: Workspace, notice: Notice) -> None:
    """Refuses the job for a missing file. Under `rljob check` it only warns, since the job's image may have it."""
    if not workspace.check_only:
        raise Refusal(Reason.INVALID_PROGRAM, f"spec.entrypoint.command: {problem}")
    notice(f"spec.entrypoint.command: {problem} In a cluster, the image may have it.")


def _check_sandbox(spec: RLJobSpec, workspace: Workspace) -> None:
    """Leases one sandbox and releases it."""
    template = SandboxTemplate(environment=ENTRYPOINT_ENVIRONMENT)

    async def lease_and_release(address: broker.BrokerAddress) -> None:
        with contextlib.closing(SandboxClient(address)) as client:
            async with client.lease(template):
                pass

    if workspace.local:
        BubblewrapProvider(spec, workspace.base).require_supported(template)
    sandbox_broker = broker.start(spec, workspace.base if workspace.local else None)
    assert sandbox_broker
    with contextlib.closing(sandbox_broker):
        try:
            asyncio.run(lease_and_release(sandbox_broker.address))
        except Fault as fault:
            message = f"spec.entrypoint.sandbox: {fault}"
            if isinstance(fault, Gone):  # The sandbox was lost, so a retry may succeed.
                raise Failure(fault.reason, message, final=False) from None
            raise Refusal(fault.reason, message, final=True) from None
