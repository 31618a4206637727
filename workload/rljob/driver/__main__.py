"""The main module of a preflight, download or driver process: python -m rljob.driver preflight|download|train."""

import logging
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from rljob.jobs.inputs.workspace import Workspace
from rljob.storage import capacity
from rljob.storage.folder import RunFolder
from rljob.storage.retry import RetryPolicy
from rljob.telemetry import logs
from rljob_api import redaction
from rljob_api.base import parse_duration
from rljob_api.errors import validate
from rljob_api.launch import CLAIM_MAY_GROW, LAUNCH_FILE, OUTCOME_FILE, POD_IP, TERMINATION_LOG, TRYING_EDIT, Launch
from rljob_api.outcome import MAX_OUTCOME_BYTES, AttemptResult, Outcome
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec

log = logging.getLogger("rljob.driver")
PREFLIGHT_STORAGE_RETRY_SECONDS = 30


def main(command: str) -> NoReturn:
    logs.configure()
    # The path must be short, because Ray puts its Unix sockets here. Whoever started this process removes the folder.
    scratch = Path(tempfile.gettempdir())
    # OpenShift runs a pod as an arbitrary user, who cannot write to the image's home folder.
    if POD_IP in os.environ and not os.access(Path.home(), os.W_OK):
        os.environ.setdefault("PYTHONUSERBASE", str(Path.home() / ".local"))
        os.environ["HOME"] = str(scratch)
    try:
        launch = Launch.model_validate_json(Path(os.environ[LAUNCH_FILE]).read_bytes())
        redaction.register_secrets(launch.spec)
        spec = validate(RLJobSpec, launch.spec, "spec")
        if command == "preflight":
            _exit_with(_run_preflight(launch, spec, scratch))
        if command == "download":
            from rljob.driver import download

            _exit_with(download.run(spec, _exit_with))
        from rljob.driver.on_ray import RayAttemptHost

        RayAttemptHost(launch, spec, scratch, _exit_with).run()
    except Exception as error:
        _exit_with(Outcome.from_error(error))


def _run_preflight(launch: Launch, spec: RLJobSpec, scratch: Path) -> Outcome:
    """Checks the job and prepares its run folder. For an edit of a running job, the folder is left untouched."""
    folder = RunFolder(launch.folder, launch.uri, RetryPolicy(PREFLIGHT_STORAGE_RETRY_SECONDS))
    checking_edit = TRYING_EDIT in os.environ
    if not checking_edit:
        folder.check_writable()
    from rljob.driver import preflight
    from rljob.jobs.registry import kind_of

    workspace = Workspace.from_launch(launch, folder, scratch / "files", parse_duration(spec.timeouts.startup))
    plan = preflight.check(spec, replace(workspace, may_start_sandboxes=not checking_edit), log.warning, folder)
    if checking_edit:  # The folder belongs to the running attempt.
        return Outcome(result=AttemptResult.DONE, reason=Reason.PREFLIGHT_PASSED)
    new_size = capacity.required_claim_bytes(folder, plan.spec, plan.resolved) if CLAIM_MAY_GROW in os.environ else None
    if new_size:
        message = f"The run may take {new_size / 2**30:.0f} GiB, so its claim is replaced by a larger one."
        return Outcome(
            result=AttemptResult.STOPPED, reason=Reason.ENLARGING_CLAIM, message=message, storage_bytes=new_size
        )
    preflight.prepare(folder, plan, log.warning)
    for name, prompt in kind_of(plan.spec).first_prompts(plan).items():
        log.info("The first task of %s, as the model sees it:\n%s", name, prompt)
    resolved = plan.resolved.updated(movable_ports=True, ranks_use_storage=plan.resolved.zero > 0)
    return Outcome(
        result=AttemptResult.DONE, reason=Reason.PREFLIGHT_PASSED, resolved=resolved, last_attempt=folder.last_attempt()
    )


def _exit_with(outcome: Outcome) -> NoReturn:
    """Writes the outcome where `rljob run` or the operator reads it, and ends the process at once."""
    outcome = logs.log_outcome(outcome)
    encoded = outcome.encode()
    if OUTCOME_FILE in os.environ:
        Path(os.environ[OUTCOME_FILE]).write_bytes(encoded)
        logs.close()
    else:
        Path(TERMINATION_LOG).write_bytes(encoded[:MAX_OUTCOME_BYTES])
        logs.close()
        # A pod's containers share a size limit for termination messages. If this one is truncated, the operator reads
        # the outcome from the log.
        os.write(1, encoded + b"\n")
    # An orderly exit would wait for Ray, which may be the very thing that hangs.
    os._exit(outcome.exit_code)


if __name__ == "__main__":
    main(sys.argv[1])
