"""Runs the entrypoint as a child process that is connected to the job's Ray cluster, and interprets how it ends."""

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
from rljob.jobs.entrypoint.outputs import OutputFiles
from rljob.jobs.entrypoint.plan import EntrypointPlan, search_path, working_folder
from rljob.jobs.entrypoint.recorder import EntrypointRecorder
from rljob.jobs.inputs.workspace import Workspace
from rljob.runs.phases import PhaseTimer
from rljob.sandboxes.broker import SandboxBroker
from rljob.storage.folder import RunFolder
from rljob.storage.layout import ENTRYPOINT_FOLDER
from rljob.usercode.tracebacks import format_user_line, frames_in_dump
from rljob_api import client_protocol
from rljob_api.base import parse_duration
from rljob_api.errors import Failure
from rljob_api.launch import POD_IP
from rljob_api.outcome import AttemptResult
from rljob_api.reasons import Reason

# How much of the end of the entrypoint's output is kept, to explain a failure or a stall.
OUTPUT_TAIL_CHARACTERS = 2**16


class EntrypointProcess:
    """The entrypoint's process during one attempt."""

    def __init__(
        self, plan: EntrypointPlan, workspace: Workspace, phases: PhaseTimer, sandbox_broker: SandboxBroker | None
    ) -> None:
        self._plan = plan
        self._workspace = workspace
        self._phases = phases
        self._sandbox_broker = sandbox_broker
        self._process: subprocess.Popen[bytes] | None = None
        self._output_tail = ""
        self._working_folder = ""
        self._outputs: OutputFiles | None = None

    def run(
        self, recorder: EntrypointRecorder, run_folder: str, scratch: Path, stop_requested: Callable[[], bool]
    ) -> bool:
        """Runs the entrypoint until it ends. Returns True if it has finished, and False if it stopped on request.

        Raises:
            Failure: The entrypoint exited with an error, or the driver failed during one of its calls.
        """
        if recorder.reached_last_step and recorder.checkpoint:
            return True
        code = self._plan.bundle.install(scratch)
        self._phases.enter_startup(Reason.WAITING_FOR_WORKERS)
        ray_node.wait_for_workers(self._plan.spec)
        sandbox = self._plan.entrypoint.sandbox
        sandboxes = (self._sandbox_broker.address, sandbox.egress) if self._sandbox_broker and sandbox else None
        api = ClientApi(recorder, self._phases, stop_requested, sandboxes)
        worker_variables = self._serve_client_api(api, run_folder)
        if self._workspace.local:
            worker_variables["HOME"] = str(Path.home())
        ray_variables = _prepare_ray_job(code.folder, code.packages, worker_variables)
        self._phases.enter_startup(Reason.RUNNING_PROGRAM)
        recorder.start_step_timer()
        self._working_folder = str(working_folder(code, self._workspace))
        if code.folder and not code.in_process:  # Any other working folder is not a temporary copy.
            self._outputs = OutputFiles(code.folder)
        self._process = subprocess.Popen(
            self._plan.entrypoint.command,
            cwd=self._working_folder,
            env=os.environ | ray_variables | {"PATH": search_path(code), "PYTHONFAULTHANDLER": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        reader = threading.Thread(target=self._forward_output, args=[api], name="output", daemon=True)
        reader.start()
        exit_code = self._wait_for_exit(api)
        reader.join(2)  # A process that the entrypoint left running may keep the pipe open.
        with api.lock:
            if api.failure:
                raise api.failure
            api.commit_exit_checkpoint(exit_code)
            if api.final_result or api.saw_stop_request:
                return api.final_result == AttemptResult.DONE
        if exit_code:
            raise Failure(Reason.PROGRAM_FAILED, _describe_exit(exit_code, self._output_tail), final=False)
        return True

    def save_outputs(self, recorder: EntrypointRecorder, folder: RunFolder) -> str:
        """Stores the files that a successful entrypoint wrote. Returns a message on any steps or files not saved."""
        sentences = [recorder.describe_unsaved_steps()]
        if self._outputs:
            self._phases.enter(Reason.SAVING)
            sentences.append(self._outputs.copy_to(folder, self._phases.mark_progress))
        return " ".join(sentence for sentence in sentences if sentence)

    def abort_and_dump_stack(self) -> tuple[str, str]:
        """Returns where the entrypoint is stuck, as a summary and in full.

        This kills it, because Python's fault handler prints the stacks only on a fatal signal.
        """
        if not self._process:
            return "The entrypoint had not been started.", ""
        self._output_tail = ""
        self._process.send_signal(signal.SIGABRT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        time.sleep(0.5)
        frames = frames_in_dump(self._output_tail.rpartition("Current thread")[2])
        location = format_user_line(frames, self._working_folder)
        summary = f"The entrypoint was stuck{location}." if location else "The entrypoint printed no stack trace."
        return summary, self._output_tail

    def _serve_client_api(self, api: ClientApi, run_folder: str) -> dict[str, str]:
        """Starts the server. Sets the environment variables that `rljob.client` reads, and returns them."""
        variables = ClientApiServer(api).start("127.0.0.1" if self._workspace.local else os.environ[POD_IP])
        variables |= {
            client_protocol.FOLDER_VARIABLE: f"{run_folder}/{ENTRYPOINT_FOLDER}",
            client_protocol.SEED_VARIABLE: str(self._plan.spec.seed),
        }
        if "://" not in run_folder:
            Path(variables[client_protocol.FOLDER_VARIABLE]).mkdir(exist_ok=True)
        os.environ.update(variables)  # The log redacts the secrets in this process's environment, such as the token.
        return variables

    def _wait_for_exit(self, api: ClientApi) -> int | None:
        """Waits for the entrypoint, and returns its exit code.

        It gives up and returns None if the driver has failed, or if the entrypoint is still running spec.timeouts.call
        after it was told to exit.
        """
        assert self._process
        while self._process.poll() is None and not (api.final_result or api.failure):
            time.sleep(0.1)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if api.failure else parse_duration(self._plan.spec.timeouts.call))
        if self._phases.stalled:
            threading.Event().wait()  # Blocks for good: the thread that detected the stall reports the outcome.
        return self._process.returncode

    def _forward_output(self, api: ClientApi) -> None:
        """Copies the entrypoint's output to the driver's, and keeps its tail."""
        assert self._process and self._process.stdout
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        while chunk := os.read(self._process.stdout.fileno(), 2**16):
            text = decoder.decode(chunk)
            sys.stdout.write(text)
            self._output_tail = (self._output_tail + text)[-OUTPUT_TAIL_CHARACTERS:]
            if not api.has_reported:  # If the entrypoint does not use the client, output is its only sign of progress.
                self._phases.mark_progress()
        sys.stdout.write("\n")


def _prepare_ray_job(code: Path | None, packages: Path | None, worker_variables: dict[str, str]) -> dict[str, str]:
    """Links the installed `packages` into the `code` folder, and returns the environment variables for a Ray job.

    Ray's own job server sets the same variables. With them, a plain ray.init() connects to the cluster, and ships that
    folder and `worker_variables` to Ray's worker processes.
    """
    if code and packages:
        shutil.copytree(packages, code, dirs_exist_ok=True, copy_function=_link_if_missing)
    shipped_folder = code or packages
    runtime_env: dict[str, object] = {"env_vars": worker_variables}
    python_path = []
    if shipped_folder:
        runtime_env["working_dir"] = str(shipped_folder)
        python_path.append(str(shipped_folder))
    if inherited_path := os.environ.get("PYTHONPATH"):
        python_path.append(inherited_path)
    return {
        "RAY_ADDRESS": ray_node.cluster_address(),
        "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": runtime_env}),
        "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1",
        "PYTHONPATH": os.pathsep.join(python_path),
    }


def _link_if_missing(source: str, target: str) -> None:
    with contextlib.suppress(FileExistsError):
        os.link(source, target)


def _describe_exit(exit_code: int, output: str) -> str:
    """Describes a failed exit, with the last exception in `output`, or else its last line."""
    if exit_code == -signal.SIGKILL:
        cause = f"was killed by signal {-exit_code}, perhaps because it ran out of memory"
    else:
        cause = f"ended with code {exit_code}"
    lines = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", output, re.MULTILINE) or output.strip().splitlines()
    return f"The entrypoint {cause}: {lines[-1][:600]}" if lines else f"The entrypoint {cause}."
