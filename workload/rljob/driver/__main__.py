"""What a preflight or driver pod runs: python -m rljob.driver preflight|train."""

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
from rljob_api.base import seconds
from rljob_api.errors import validate
from rljob_api.launch import (
    CLAIM_MAY_GROW,
    LAUNCH_FILE,
    MAX_OUTCOME,
    OUTCOME_FILE,
    POD_IP,
    TERMINATION_LOG,
    TRYING_EDIT,
    Launch,
    Outcome,
    Result,
)
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec

log = logging.getLogger("rljob.driver")
PREFLIGHT_PATIENCE_SECONDS = 30


def main(command: str) -> NoReturn:
    logs.configure()
    # Short, since Ray puts its sockets here. Whoever started this process removes it.
    scratch = Path(tempfile.gettempdir())
    if POD_IP in os.environ and not os.access(Path.home(), os.W_OK):  # OpenShift picks a user whom the image lacks.
        os.environ.setdefault("PYTHONUSERBASE", str(Path.home() / ".local"))
        os.environ["HOME"] = str(scratch)
    try:
        launch = Launch.model_validate_json(Path(os.environ[LAUNCH_FILE]).read_bytes())
        redaction.remember(launch.spec)
        spec = validate(RLJobSpec, launch.spec, "spec")
        if command == "preflight":
            leave(_preflight(launch, spec, scratch))
        from rljob.driver.on_ray import RayAttemptHost

        RayAttemptHost(launch, spec, scratch, leave).run()
    except Exception as error:
        leave(Outcome.of_error(error))


def _preflight(launch: Launch, spec: RLJobSpec, scratch: Path) -> Outcome:
    folder = RunFolder(launch.folder, launch.uri, RetryPolicy(PREFLIGHT_PATIENCE_SECONDS))
    trying_edit = TRYING_EDIT in os.environ
    if not trying_edit:
        folder.check_writable()
    from rljob.driver import preflight
    from rljob.jobs.registry import kind_of

    workspace = Workspace.of(launch, folder, scratch / "files", seconds(spec.timeouts.startup))
    plan = preflight.check(spec, replace(workspace, tries_sandboxes=not trying_edit), log.warning, folder)
    if trying_edit:  # The running attempt has the folder.
        return Outcome(result=Result.DONE, reason=Reason.PREFLIGHT_PASSED)
    if CLAIM_MAY_GROW in os.environ and (wanted := capacity.claim_bytes(folder, plan.spec, plan.resolved)):
        message = f"The run may take {wanted / 2**30:.0f} GiB, so its claim is replaced by a larger one."
        return Outcome(result=Result.STOPPED, reason=Reason.ENLARGING_CLAIM, message=message, storage_bytes=wanted)
    preflight.prepare(folder, plan, log.warning)
    for name, prompt in kind_of(plan.spec).first_prompts(plan).items():
        log.info("The first task of %s, as the model sees it:\n%s", name, prompt)
    resolved = plan.resolved.but(movable_ports=True)
    return Outcome(
        result=Result.DONE, reason=Reason.PREFLIGHT_PASSED, resolved=resolved, last_attempt=folder.last_attempt()
    )


def leave(outcome: Outcome) -> NoReturn:
    outcome = logs.concluded(outcome)
    encoded = outcome.encode()
    if OUTCOME_FILE in os.environ:
        Path(os.environ[OUTCOME_FILE]).write_bytes(encoded)
        logs.close()
    else:
        Path(TERMINATION_LOG).write_bytes(encoded[:MAX_OUTCOME])
        logs.close()
        # A pod's containers share the room for termination messages. If this one is cut, the operator reads the log.
        os.write(1, encoded + b"\n")
    # An orderly exit would wait for Ray, which may be the very thing that hangs.
    os._exit(outcome.exit_code)


if __name__ == "__main__":
    main(sys.argv[1])
