"""The inputs that a preflight or driver is started with: its `Launch`, environment variables, mounts and labels."""

import json
import operator
from typing import Annotated, Literal

from pydantic import Field

from rljob_api import GROUP
from rljob_api.base import ApiModel, Json, ObjectName, StringPattern
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

# The names of the environment variables that a preflight or driver is started with.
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
# Set for a preflight that validates an edit while the current attempt keeps running.
TRYING_EDIT = "RLJOB_TRYING_EDIT"
# Set for a preflight whose PersistentVolumeClaim is still empty, and so can be replaced by a larger one.
CLAIM_MAY_GROW = "RLJOB_CLAIM_MAY_GROW"
# Set for a driver that should save extra checkpoints after an eviction. See `AttemptStatus.saves_early`.
SAVE_EARLY = "RLJOB_SAVE_EARLY"
# The folder of the model cache, in a pod that mounts one.
MODEL_CACHE = "RLJOB_MODEL_CACHE"
# Set to a `ModelCacheOffer` for a preflight, which decides whether the job uses that cache.
MODEL_CACHE_OFFER = "RLJOB_MODEL_CACHE_OFFER"
# With either of these, a job has a Hugging Face cache of its own.
HUB_CACHE_VARIABLES = frozenset({"HF_HOME", "HF_HUB_CACHE"})

# Environment variables that turn off the telemetry of the libraries that a job uses.
NO_USAGE_REPORTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_ERROR_REPORTING": "false",
}

RAY_SETTINGS = {
    # Ray's default timeouts mistake a busy or slow machine for a dead one. The job's own timeouts catch real stalls.
    "RAY_agent_register_timeout_ms": "600000",
    "RAY_raylet_start_wait_time_s": "120",
    "RAY_worker_register_timeout_seconds": "600",
    "RAY_NUM_REDIS_GET_RETRIES": "150",  # Retries, two seconds apart, while a worker waits for the head node.
    # Otherwise a killed actor's child processes, such as vLLM's workers, would hold the GPUs that its successor needs.
    "RAY_process_group_cleanup_enabled": "true",
    # In a week, Ray's logs would grow to 3 GB per process. Its task events, which nothing reads, would use memory.
    "RAY_ROTATION_MAX_BYTES": str(16 * 2**20),
    "RAY_ROTATION_BACKUP_COUNT": "1",
    "RAY_task_events_report_interval_ms": "0",
    # These turn off colour codes in the log, and Ray's advice about the autoscaler, which is not in use.
    "RAY_COLOR_PREFIX": "0",
    "RAY_SCHEDULER_EVENTS": "0",
}

# The container's name and the mount paths in the preflight and driver pods.
CONTAINER = "main"
STORAGE_MOUNT = "/rljob/storage"
ORIGIN_MOUNT = "/rljob/origin"
# Other runs' claims, whose episodes a job trains on, are mounted in numbered folders below this.
EPISODES_MOUNT = "/rljob/episodes"
CODE_MOUNT = "/rljob/code"
FILES_MOUNT = "/rljob/files"
CREDENTIALS_MOUNT = "/rljob/credentials"
TERMINATION_LOG = "/dev/termination-log"
# The model cache's folder on its claim.
MODEL_CACHE_FOLDER = "rljob-models"

JOB_UID_LABEL = f"{GROUP}/job-uid"
ROLE_LABEL = f"{GROUP}/role"
EDIT_LABEL = f"{GROUP}/edit"
FILES_ANNOTATION = f"{GROUP}/files"
# A new value of this annotation of a job clears its status.badNodes.
FORGET_NODES_ANNOTATION = f"{GROUP}/forget-bad-nodes"
FILES_ARCHIVE = "files.tar.gz"
CREDENTIALS_ARCHIVE = "credentials.tar.gz"

# A launch must fit in a ConfigMap, and the job with its status must fit in etcd.
MAX_SPEC_BYTES = 900 * 2**10


def check_spec_size(spec: Json) -> None:
    """Raises a `Refusal` if the spec is too large to store."""
    size = len(json.dumps(spec, ensure_ascii=False, separators=(",", ":")).encode())
    if size > MAX_SPEC_BYTES:
        raise Refusal(
            Reason.INVALID_SPEC,
            f"The spec has {size // 2**10} KiB, but the limit is {MAX_SPEC_BYTES // 2**10} KiB. "
            "Move long texts into files.",
        )


class ShippedFiles(ApiModel):
    """The local files that `rljob submit` uploaded, as described by its annotation on the job."""

    version: Literal[1] = 1
    sha256: Annotated[str, StringPattern("^[0-9a-f]{64}$", "a SHA-256 digest", 64)]
    folder: str
    """The manifest's folder within the archive."""
    config_map: ObjectName | None = None
    """The ConfigMap that holds the archive. If this is None, the archive is uploaded into the run folder."""
    archive: Annotated[str, StringPattern(r"^files[-0-9a-f]*\.tar\.gz$", "an archive's name", 80)] = FILES_ARCHIVE
    """The archive's file name. It varies, because jobs that share a fixed run folder may ship different files."""
    secret: ObjectName | None = None
    """The Secret that holds the credential files, which are left out of the archive."""


class OriginFolder(ApiModel):
    """Another run's folder, which `spec.from` or an environment's `episodes` resolves to."""

    folder: str
    """The folder's path as the preflight sees it."""
    uri: str
    """The same folder, as it is shown to the user."""
    claim: str | None = None
    """The PersistentVolumeClaim that the preflight must mount to read the folder, in addition to the job's own."""


class ModelCacheOffer(ApiModel):
    """A ReadWriteMany claim on which a job may cache its model."""

    claim: str
    source: Literal["job", "chart", "storage"]
    """What names the claim: spec.modelCache, the chart's default for that, or the job's storage."""
    holds_run: bool = False
    """Whether the run is stored on the same claim."""


class Launch(ApiModel):
    """A job's spec and storage location, together with the Helm chart's defaults at the time when the job started."""

    version: Literal[1] = 1
    name: str
    uid: str | None = None
    """The RLJob's UID, or None in a local run."""
    spec: Json
    pod_defaults: Json = Field(default_factory=dict)
    resource_defaults: dict[str, Json] = Field(default_factory=dict)
    """The chart's default resources for each role."""
    model_cache_defaults: Json = Field(default_factory=dict)
    """The chart's default for spec.modelCache."""
    claim_defaults: Json | None = None
    """The chart's leastSize, size, storageClassName and retain if the operator creates the job's claim, else None."""
    folder: str
    """The run folder's path as the driver sees it."""
    uri: str
    """The same folder, as it is shown to the user."""
    base: str | None = None
    """In a local run, the folder from which relative paths are resolved."""
    files: ShippedFiles | None = None
    claim: str | None = None
    """The PersistentVolumeClaim that holds the run folder."""
    source: OriginFolder | None = None
    """The folder that `spec.from` resolves to."""
    episode_sources: dict[str, OriginFolder] = Field(default_factory=dict, exclude_if=operator.not_)
    """The folder that `episodes` resolves to, for each environment that has it."""

    @property
    def durable(self) -> bool:
        """Whether the run folder is on a PersistentVolumeClaim or in S3, and so outlives the job's pods."""
        return self.claim is not None or self.folder.startswith("s3://")
