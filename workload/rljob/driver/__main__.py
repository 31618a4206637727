"""What a preflight or driver pod runs: python -m rljob.driver preflight|train."""

import logging
import os
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from rljob.driver.workspace import Workspace
from rljob.storage.folder import RunFolder
from rljob.storage.patience import Patience
from rljob.telemetry import logs
from rljob_api.base import seconds
from rljob_api.errors import validate
from rljob_api.launch import LAUNCH_FILE, OUTCOME_FILE, TERMINATION_LOG, Launch, Outcome, Result
from rljob_api.spec import RLJobSpec

log = logging.getLogger("rljob.driver")
PREFLIGHT_PATIENCE_SECONDS = 30


def main(command: str) -> NoReturn:
    logs.configure()
    # Short, since Ray puts its sockets here. Whoever started this process removes it.
    scratch = Path(tempfile.gettempdir())
    try:
        launch = Launch.model_validate_json(Path(os.environ[LAUNCH_FILE]).read_bytes())
        spec = validate(RLJobSpec, launch.spec, "spec")
        if command == "preflight":
            leave(_preflight(launch, spec, scratch))
        from rljob.driver.on_ray import RayAttemptHost

        RayAttemptHost(launch, spec, scratch, leave).run()
    except Exception as error:
        leave(Outcome.of_error(error))


def _preflight(launch: Launch, spec: RLJobSpec, scratch: Path) -> Outcome:
    folder = RunFolder(launch.folder, launch.uri, Patience(PREFLIGHT_PATIENCE_SECONDS))
    folder.check_writable()
    from rljob.driver import preflight

    workspace = Workspace.of(launch, folder, scratch / "files", seconds(spec.timeouts.startup))
    plan, samples = preflight.check(spec, workspace, log.warning, folder)
    preflight.prepare(folder, plan, log.warning)
    for name, sample in samples.items():
        log.info("The first task of %s, as the model sees it:\n%s", name, sample.rendered)
    return Outcome(result=Result.DONE, reason="PreflightPassed", resolved=plan.resolved.but(movable_ports=True))


def leave(outcome: Outcome) -> NoReturn:
    outcome = logs.concluded(outcome)
    Path(os.environ.get(OUTCOME_FILE, TERMINATION_LOG)).write_bytes(outcome.encode())
    logs.close()
    # An orderly exit would wait for Ray, which may be the very thing that hangs.
    os._exit(outcome.exit_code)


if __name__ == "__main__":
    main(sys.argv[1])
