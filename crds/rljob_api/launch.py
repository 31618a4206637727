"""What a preflight or driver is started with, and the last word that it leaves."""

import errno
import json
from enum import StrEnum
from typing import Annotated, Literal, Self

from pydantic import Field

from rljob_api import GROUP
from rljob_api.base import Json, Matching, ObjectName, Record
from rljob_api.errors import Failure, Refusal
from rljob_api.reasons import Reason
from rljob_api.status import Phase, Progress, Resolved, plain

# Variables that start a preflight or driver.
LAUNCH_FILE = "RLJOB_LAUNCH_FILE"
ATTEMPT = "RLJOB_ATTEMPT"
RESOLVED = "RLJOB_RESOLVED"
SYNC_KEY = "RLJOB_SYNC_KEY"
SANDBOX_KEY = "RLJOB_SANDBOX_KEY"
RAY_HEAD = "RLJOB_RAY_HEAD"
POD_IP = "RLJOB_POD_IP"
POD_NAME = "RLJOB_POD_NAME"
FIRST_PORT = "RLJOB_FIRST_PORT"
SYNC_SOCKET = "RLJOB_SYNC_SOCKET"
OUTCOME_FILE = "RLJOB_OUTCOME_FILE"
# Set for a preflight that tries an edit beside the running attempt.
TRYING_EDIT = "RLJOB_TRYING_EDIT"
# Set for a preflight whose claim holds nothing yet, and may still be replaced by a larger one.
CLAIM_MAY_GROW = "RLJOB_CLAIM_MAY_GROW"
# Set for a driver that follows an eviction which cost steps.
SAVE_EARLY = "RLJOB_SAVE_EARLY"

NO_USAGE_REPORTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_ERROR_REPORTING": "false",
}

RAY_SETTINGS = {
    # Ray's own limits take a busy or slow machine for a dead one. The job's deadlines end a real stall.
    "RAY_agent_register_timeout_ms": "600000",
    "RAY_raylet_start_wait_time_s": "120",
    "RAY_worker_register_timeout_seconds": "600",
    "RAY_NUM_REDIS_GET_RETRIES": "150",  # Two seconds apart, while a worker waits for the head's own node.
    # What a killed actor had started, such as vLLM's workers, would else keep its GPUs from its replacement.
    "RAY_process_group_cleanup_enabled": "true",
    # Over a week, Ray's logs would take 3 GB a process, and its record of finished calls, which nothing reads, memory.
    "RAY_ROTATION_MAX_BYTES": str(16 * 2**20),
    "RAY_ROTATION_BACKUP_COUNT": "1",
    "RAY_task_events_report_interval_ms": "0",
    # No colours in a log, and no advice on an autoscaler that is not there.
    "RAY_COLOR_PREFIX": "0",
    "RAY_SCHEDULER_EVENTS": "0",
}

# Where things are in the preflight and driver pods.
CONTAINER = "main"
STORAGE_MOUNT = "/rljob/storage"
ORIGIN_MOUNT = "/rljob/origin"
CODE_MOUNT = "/rljob/code"
FILES_MOUNT = "/rljob/files"
CREDENTIALS_MOUNT = "/rljob/credentials"
TERMINATION_LOG = "/dev/termination-log"

JOB_UID_LABEL = f"{GROUP}/job-uid"
ROLE_LABEL = f"{GROUP}/role"
EDIT_LABEL = f"{GROUP}/edit"
FILES_ANNOTATION = f"{GROUP}/files"
FILES_ARCHIVE = "files.tar.gz"
CREDENTIALS_ARCHIVE = "credentials.tar.gz"

# Kubernetes keeps this many bytes of a termination message.
MAX_OUTCOME = 4096
OUTCOME_START = '{"version":1,"result":'
# A launch must fit a ConfigMap, and the job with its status must fit etcd.
MAX_SPEC_BYTES = 900 * 2**10


def require_small(spec: Json) -> None:
    if (size := len(json.dumps(spec, ensure_ascii=False, separators=(",", ":")).encode())) > MAX_SPEC_BYTES:
        raise Refusal(
            Reason.INVALID_SPEC,
            f"The spec has {size // 2**10} KiB, and may have {MAX_SPEC_BYTES // 2**10}. Move long texts into files.",
        )


class ShippedFiles(Record):
    """The local files that `rljob submit` shipped, as its annotation on the job describes them."""

    version: Literal[1] = 1
    sha256: Annotated[str, Matching("^[0-9a-f]{64}$", "a SHA-256 digest", 64)]
    folder: str
    """The manifest's folder within the archive."""
    config_map: ObjectName | None = None
    """Holds the archive. Without one, it is uploaded into the run's folder."""
    archive: Annotated[str, Matching(r"^files[-0-9a-f]*\.tar\.gz$", "an archive's name", 80)] = FILES_ARCHIVE
    """Its name there. Jobs that share a fixed folder may each bring other files."""
    secret: ObjectName | None = None
    """Holds the credential files, which the archive leaves out."""


class OriginFolder(Record):
    """Where spec.from leads."""

    folder: str
    """As the preflight sees it."""
    uri: str
    claim: str | None = None
    """What the preflight must mount for it, beside the job's own."""


class Launch(Record):
    """A job, with the chart's defaults as they were when it started."""

    version: Literal[1] = 1
    name: str
    uid: str | None = None
    """Of the job, in a cluster."""
    spec: Json
    pod_defaults: Json = Field(default_factory=dict)
    resource_defaults: dict[str, Json] = Field(default_factory=dict)
    """By role."""
    claim_defaults: Json | None = None
    """For a claim that the operator makes, the chart's leastSize, size, storageClassName and retain."""
    folder: str
    """The run's folder, as the driver sees it."""
    uri: str
    """The same folder, as the user knows it."""
    base: str | None = None
    """Where relative paths start in a local run."""
    files: ShippedFiles | None = None
    claim: str | None = None
    """The claim that holds the folder."""
    source: OriginFolder | None = None

    @property
    def durable(self) -> bool:
        return self.claim is not None or self.folder.startswith("s3://")


class Result(StrEnum):
    DONE = "Done"
    REFUSED = "Refused"
    """The user's input is at fault, so trying again cannot help."""
    FAILED = "Failed"
    """The run cannot go on, for a reason that would come back."""
    CRASHED = "Crashed"
    """Anything else. Another attempt may succeed."""
    STOPPED = "Stopped"


class Outcome(Record):
    version: Literal[1] = 1
    result: Result
    reason: str
    message: str = ""
    pod: str | None = None
    """The name of the pod whose worker was lost or failed, if that ended the attempt."""
    progress: Progress | None = None
    resolved: Resolved | None = None
    last_attempt: int | None = None
    """The highest that the folder has seen, perhaps of an earlier job."""
    storage_bytes: int | None = None
    """What the run needs, if its claim is too small."""

    @classmethod
    def of_error(cls, error: Exception) -> Self:
        if isinstance(error, Failure):
            final = Result.REFUSED if isinstance(error, Refusal) else Result.FAILED
            result = final if error.final else Result.CRASHED
            return cls(result=result, reason=error.reason, message=error.message, pod=error.pod)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return cls(
                result=Result.CRASHED, reason=Reason.STORAGE_FULL, message=f"{error}. Free some space, or add more."
            )
        return cls(result=Result.CRASHED, reason=Reason.DRIVER_ERROR, message=f"{type(error).__name__}: {error}")

    @property
    def phase(self) -> Phase:
        """The job's phase, if no other attempt follows."""
        return {Result.DONE: Phase.SUCCEEDED, Result.STOPPED: Phase.SUSPENDED}.get(self.result, Phase.FAILED)

    @property
    def exit_code(self) -> int:
        return {Result.DONE: 0, Result.REFUSED: 2}.get(self.result, 1)

    def encode(self) -> bytes:
        """As JSON, with the message cut so that the whole fits a termination message."""
        outcome = self.but(message=plain(self.message))
        while len(data := outcome.model_dump_json(exclude_none=True).encode()) > MAX_OUTCOME and outcome.message:
            outcome = outcome.but(message=outcome.message[: len(outcome.message) * 3 // 4])
        return data
