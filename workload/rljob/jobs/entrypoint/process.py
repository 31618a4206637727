"""Starts the program on the job's Ray, follows its output, and says what its end means."""

import codecs
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from rljob.actors import ray_node
from rljob.jobs.entrypoint.client_api import ClientApi
from rljob.jobs.entrypoint.http_server import ClientApiServer
from rljob.jobs.entrypoint.outputs import Outputs
from rljob.jobs.entrypoint.plan import EntrypointPlan, search_path, working_folder
from rljob.jobs.entrypoint.recorder import EntrypointRecorder
from rljob.jobs.inputs.workspace import Workspace
from rljob.runs.phases import PhaseTimer
from rljob.sandboxes.broker import SandboxBroker
from rljob.storage.folder import PROGRAM, RunFolder
from rljob.usercode.tracebacks import frames_in_dump, users_line
from rljob_api import reports
from rljob_api.base import seconds
from rljob_api.errors import Failure
from rljob_api.launch import POD_IP, Result
from rljob_api.reasons import Reason

KEPT_CHARACTERS = 2**16


class EntrypointProcess:
    def __init__(
        self, plan: EntrypointPlan, workspace: Workspace, phases: PhaseTimer, lending: SandboxBroker | None
    ) -> None:
        self._plan, self._workspace, self._phases, self._lending = plan, workspace, phases, lending
        self._process: subprocess.Popen[bytes] | None = None
        self._tail = self._folder = ""
        self._outputs: Outputs | None = None

    def run(
        self, diary: EntrypointRecorder, run_folder: str, scratch: Path, stop_requested: Callable[[], bool]
    ) -> bool:
        """Whether it has done all its work."""
        if 0 < diary.steps <= diary.step and diary.checkpoint:
            return True
        home, settings = self._plan.bundle.install(scratch), self._plan.entrypoint.sandbox
        self._phases.start(Reason.WAITING_FOR_WORKERS)
        ray_node.await_workers(self._plan.spec)
        sandboxes = (self._lending.contact, settings.egress) if self._lending and settings else None
        desk = ClientApi(diary, self._phases, stop_requested, sandboxes)
        shared = ClientApiServer(desk).start("127.0.0.1" if self._workspace.local else os.environ[POD_IP])
        shared |= {reports.FOLDER: f"{run_folder}/{PROGRAM}", reports.SEED: str(self._plan.spec.seed)}
        if "://" not in run_folder:
            Path(shared[reports.FOLDER]).mkdir(exist_ok=True)
        os.environ.update(shared)  # So the token is hidden in the log.
        variables = _for_ray(
            home.folder, home.packages, shared | ({"HOME": str(Path.home())} if self._workspace.local else {})
        )
        self._phases.start(Reason.RUNNING_PROGRAM)
        diary.begin_steps()
        self._folder = str(working_folder(home, self._workspace))
        if home.folder and not home.in_process:  # Any other working folder is not a copy.
            self._outputs = Outputs(home.folder)
        self._process = subprocess.Popen(
            self._plan.entrypoint.command,
            cwd=self._folder,
            env=os.environ | variables | {"PATH": search_path(home), "PYTHONFAULTHANDLER": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        (reader := threading.Thread(target=self._follow, args=[desk], name="output", daemon=True)).start()
        code = self._wait(desk)
        reader.join(2)  # What it left running may keep the pipe open.
        with desk.lock:
            if desk.failure:
                raise desk.failure
            desk.settle(code)
            if desk.verdict or desk.told_to_stop:
                return desk.verdict == Result.DONE
        if code:
            raise Failure(Reason.PROGRAM_FAILED, _explained(code, self._tail), final=False)
        return True

    def wind_up(self, diary: EntrypointRecorder, folder: RunFolder) -> str:
        """Keeps the files of a program that has succeeded. Returns the job's last message, which says what is lost."""
        losses = [diary.unsaved()]
        if self._outputs:
            self._phases.enter(Reason.SAVING)
            losses.append(self._outputs.keep(folder, self._phases.progressed))
        return " ".join(filter(None, losses))

    def inquest(self) -> tuple[str, str]:
        """Where it stands, in a few words and in full. Python tells that only as it is aborted."""
        if not self._process:
            return "The program had not been started.", ""
        self._tail = ""
        self._process.send_signal(signal.SIGABRT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        time.sleep(0.5)
        where = users_line(frames_in_dump(self._tail.rpartition("Current thread")[2]), self._folder)
        return f"The program stood{where}." if where else "The program gave no stack.", self._tail

    def _wait(self, desk: ClientApi) -> int | None:
        assert self._process
        while self._process.poll() is None and not (desk.verdict or desk.failure):
            time.sleep(0.1)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if desk.failure else seconds(self._plan.spec.timeouts.call))
        if self._phases.stalled:
            threading.Event().wait()  # The thread that found the stall has the last word.
        return self._process.returncode

    def _follow(self, desk: ClientApi) -> None:
        assert self._process and self._process.stdout
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        while piece := os.read(self._process.stdout.fileno(), 2**16):
            sys.stdout.write(text := decoder.decode(piece))
            self._tail = (self._tail + text)[-KEPT_CHARACTERS:]
            if not desk.reported:  # Of a program that does not use the client, this is the only sign of life.
                self._phases.progressed()
        sys.stdout.write("\n")


def _for_ray(code: Path | None, packages: Path | None, shared: dict[str, str]) -> dict[str, str]:
    """As Ray's own job server does, so that a plain ray.init() connects, and ships the code to the workers."""
    if code and packages:
        shutil.copytree(packages, code, dirs_exist_ok=True, copy_function=_link_unless_there)
    shipped = code or packages
    settings = {"env_vars": shared} | ({"working_dir": str(shipped)} if shipped else {})
    return {
        "RAY_ADDRESS": ray_node.address(),
        "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": settings}),
        "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(shipped or ""), os.environ.get("PYTHONPATH")])),
    }


def _link_unless_there(source: str, target: str) -> None:
    with contextlib.suppress(FileExistsError):
        os.link(source, target)


def _explained(code: int, output: str) -> str:
    how = (
        f"was killed by signal {-code}, perhaps for want of memory"
        if code == -signal.SIGKILL
        else f"ended with code {code}"
    )
    lines = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", output, re.MULTILINE) or output.strip().splitlines()
    return f"The program {how}" + (f": {lines[-1][:600]}" if lines else ".")
