"""A run folder: its record, status, metrics and episodes, and the fencing between its attempts.

`checkpoints` and `folder_writer` build on this module for checkpoints and the export.
"""

import contextlib
import json
import os
import secrets
from collections.abc import Iterable, Iterator
from functools import partial

from rljob.storage import driver_log, episode_files, episode_images, layout, ownership, writers
from rljob.storage.backend import StorageBackend, StorageError, read_bytes, split_lines
from rljob.storage.factory import open_backend
from rljob.storage.retry import RetryPolicy
from rljob_api import redaction
from rljob_api.base import ApiModel, Json
from rljob_api.errors import Failure, Refusal
from rljob_api.reasons import Reason
from rljob_api.status import Phase, Resolved, RLJobStatus, now

FORMAT_VERSION = 1
# A run writes these only after run.json. In a folder without run.json, they belong to someone else.
RESERVED_NAMES = (
    layout.METRICS_FILE,
    layout.EVALUATIONS_FILE,
    layout.SUSPECTS_FILE,
    layout.SUSPECTS_FOLDER,
    episode_files.FOLDER,
    layout.CHECKPOINTS_FOLDER,
    layout.EXPORT_FOLDER,
    layout.VIDEOS_FOLDER,
    layout.ENTRYPOINT_FOLDER,
    layout.DAMAGED_FOLDER,
    layout.SWEEP_FILE,
)


class RunRecord(ApiModel):
    """The content of run.json: the job's name and spec, and what the preflight resolved for it."""

    format_version: int = FORMAT_VERSION
    name: str
    spec: Json
    """The job's spec, with every default filled in."""
    resolved: Resolved


def require_known_format(path: str, document: Json, newest: int = FORMAT_VERSION) -> None:
    """Refuses a stored document that a newer release wrote in a newer format."""
    version = document.get("formatVersion", 0)
    if version > newest:
        raise Refusal(Reason.NEWER_FORMAT, f"{path} has format {version}, which needs a newer release of rljob.")


class RunFolder:
    """Reads and writes the folder of one run.

    A driver calls `claim` before it writes results. After that its writes are fenced: they raise a `Failure` once a
    later attempt has claimed the folder.

    Args:
        location: The folder as this process reaches it: a path, an s3:// URI or an open backend.
        uri: The same folder as the user knows it, for messages and the status.
        retry_policy: How failed storage operations are retried. By default they are not.
    """

    def __init__(
        self, location: str | os.PathLike[str] | StorageBackend, uri: str, retry_policy: RetryPolicy | None = None
    ) -> None:
        self.uri = uri
        self.attempt = 0
        """The attempt that this object has claimed the folder for, or 0 before `claim`."""
        self._job_uid = ""
        self.with_retries = retry_policy or RetryPolicy()
        """Calls a function under the retry policy, as in `folder.with_retries(function, *args)`."""
        if isinstance(location, str | os.PathLike):
            location = open_backend(os.fspath(location), self._fence)
        self.backend: StorageBackend = location
        writer_class = writers.SyncWriter if self.backend.supports_rename else writers.BackgroundWriter
        self.writer = writer_class(self.backend, self.with_retries, self._fence)
        """Writes the small files that change at every step."""
        self._episode_budget = episode_files.EpisodeFileBudget({})

    def check_writable(self) -> None:
        """Writes and removes a probe file, and refuses the job if that fails for any reason except an outage."""
        probe = ownership.partial_name()
        try:
            self.backend.write(probe, [bytes(4096)])
            self.backend.remove(probe)
        except StorageError as error:
            if error.reason == Reason.STORAGE_UNREACHABLE:
                raise
            raise Refusal(Reason.STORAGE_NOT_WRITABLE, error.message) from None
        except OSError as error:
            raise Refusal(
                Reason.STORAGE_NOT_WRITABLE,
                f"User {os.getuid()} cannot write to {self.uri}: {error.strerror}. Check the permissions there.",
            ) from None

    def names(self, folder: str = "") -> list[str]:
        """Returns the sorted names directly in a subfolder, or by default in the run folder."""
        return self.with_retries(self.backend.names, folder)

    def content(self, name: str) -> bytes:
        """Returns a file's content, or raises FileNotFoundError."""
        return self.with_retries(read_bytes, self.backend, name)

    def record(self) -> RunRecord | None:
        """Returns the content of run.json, or None if no run has started in the folder.

        Raises:
            Refusal: run.json is invalid, or the folder has none and holds files that a run would overwrite.
        """
        try:
            names = self.names()
            if layout.RECORD_FILE not in names:
                self._require_no_foreign_files(names)
                return None
            document = json.loads(self.content(layout.RECORD_FILE))
            require_known_format(f"{self.uri}/{layout.RECORD_FILE}", document)
            return RunRecord.model_validate(document)
        except (ValueError, AttributeError, OSError):
            message = f"{self.uri}/{layout.RECORD_FILE} cannot be read as a run's record. Choose another folder."
            raise Refusal(Reason.NOT_A_RUN_FOLDER, message) from None

    def _require_no_foreign_files(self, names: list[str]) -> None:
        if foreign := next(self._foreign_files(names), None):
            raise Refusal(
                Reason.NOT_A_RUN_FOLDER, f"{self.uri} is not a run's folder, but has {foreign}. Choose another."
            )

    def _foreign_files(self, names: list[str]) -> Iterator[str]:
        """Yields the files in a folder without run.json that rljob did not write, but that a run would overwrite.

        An attempt that ended before it wrote run.json may have left a status, a marker, a stack dump and a log.
        """
        yield from (name for name in RESERVED_NAMES if name in names)
        if layout.STATUS_FILE in names:
            status = self.status()
            is_refusal_status = status and status.phase == Phase.FAILED and status.conditions
            if not is_refusal_status:
                yield layout.STATUS_FILE
        marker_sizes: dict[str, int] = {}
        if layout.ATTEMPTS_FOLDER in names:
            marker_sizes = self.with_retries(self.backend.sizes, layout.ATTEMPTS_FOLDER)
        for name, size in marker_sizes.items():
            path = f"{layout.ATTEMPTS_FOLDER}/{name}"
            if not (name.isdigit() and size < 256 and ownership.is_attempt_marker(self.content(path))):
                yield path
        if layout.STALL_FILE in names and not marker_sizes:
            yield layout.STALL_FILE
        if driver_log.FOLDER in names and not self._was_used_by_rljob(names):
            log_names = self.names(driver_log.FOLDER)
            yield from (f"{driver_log.FOLDER}/{name}" for name in log_names if ownership.logged_attempt(name))

    def _was_used_by_rljob(self, names: list[str]) -> bool:
        """Returns whether the folder has an attempt's marker or the empty lock file of `rljob run`.

        The lock file counts because `rljob run` opens a driver's log before that driver writes its marker.
        """
        if layout.ATTEMPTS_FOLDER in names:
            return True
        with contextlib.suppress(FileNotFoundError):
            return layout.LOCK_FILE in names and not self.content(layout.LOCK_FILE)
        return False

    def require_resumable(self, steps: int | None = None) -> None:
        """Refuses a job that would overwrite the folder's results instead of resuming from them.

        A finished run needs no checkpoint if the job's `steps` equal the run's, because nothing will run. If `steps`
        is None they are assumed to be equal, and `claim` makes the final check.
        """
        status = self.status() if self.record() else None
        is_finished = status and status.phase == Phase.SUCCEEDED and steps in (None, status.step)
        if not is_finished:
            self.require_checkpoint_of_results()

    def require_checkpoint_of_results(self) -> None:
        """Refuses to train over a finished run, an export or a download that has no checkpoint to resume from.

        It writes nothing.
        """
        record = self.record()
        if record is None:
            return
        names = self.names()
        has_export = layout.EXPORT_FOLDER in names
        is_download = layout.DOWNLOAD_MARKER_FILE in names
        if "entrypoint" in record.spec and not has_export:  # An entrypoint may manage its own checkpoints.
            return
        status = self.status()
        if status and status.phase == Phase.SUCCEEDED:
            results = "a finished run"
            min_step = status.step or 0
        elif has_export:
            results = "a trained model"
            # A run that was extended has a status, and the export of an earlier step.
            min_step = 0 if status else record.spec.get("steps", 0)
        elif is_download and not self.attempts():
            results = "a downloaded run"
            min_step = 0
        else:
            return
        if any(step >= min_step for step in self._checkpoint_steps()):
            return
        missing = f"no checkpoint of step {min_step}" if min_step else "no checkpoint"
        fixes = ["Choose another folder (--output, or spec.storage.folder)."]
        if is_download:
            fixes.append("To resume here, first copy a checkpoint: rljob download --checkpoint latest.")
        if has_export and record.spec.get("model"):
            fixes.append("To train the model further in a new run, name its export in spec.model.")
        raise Refusal(
            Reason.FOLDER_IN_USE,
            f"{self.uri} holds {results} and {missing} to resume from, so this job would overwrite its results. "
            + " ".join(fixes),
        )

    def _checkpoint_steps(self) -> Iterator[int]:
        for name in self.names(layout.CHECKPOINTS_FOLDER):
            step = ownership.checkpoint_step(name)
            if step is not None and layout.MANIFEST_FILE in self.names(f"{layout.CHECKPOINTS_FOLDER}/{name}"):
                yield step

    def write_refusal_status(self, failure: Failure) -> None:
        """Writes a status that says why the run never started, unless the folder holds a run or foreign files."""
        with contextlib.suppress(OSError, Failure):
            if self.record() is None:
                message = redaction.redact(failure.message)
                self.write_status(RLJobStatus().in_phase(Phase.FAILED, failure.reason, message, now()))

    def write_record(self, record: RunRecord) -> None:
        self.with_retries(self.backend.write, layout.RECORD_FILE, [to_json_bytes(record)])

    def attempts(self) -> list[int]:
        """Returns the numbers of the attempts that have claimed the folder."""
        return [int(name) for name in self.names(layout.ATTEMPTS_FOLDER) if name.isdigit()]

    def last_attempt(self) -> int:
        return max(self.attempts(), default=0)

    def claim(self, attempt: int, job_uid: str | None = None) -> None:
        """Takes the folder over for an attempt by creating its marker, the file attempts/N.

        Earlier attempts can then no longer write. Raises a `Failure` if another driver has claimed this attempt or a
        later one, and a `Refusal` as `require_checkpoint_of_results` does.
        """
        self.require_checkpoint_of_results()
        self._job_uid = job_uid or ""
        # The random token lets a driver recognize its own marker if a response was lost and the request was retried.
        marker = f"{secrets.token_hex(8)} {self._job_uid}".strip().encode()
        self.with_retries(self._create_marker, attempt, marker)
        if self.content(marker_path(attempt)) != marker:
            self._require_same_job(attempt)
            raise Failure(Reason.SUPERSEDED, f"Another driver has run attempt {attempt} of this job.", final=False)
        self.attempt = attempt
        self.with_retries(self.backend.remove_partial_writes, self.require_current)

    def _create_marker(self, attempt: int, marker: bytes) -> None:
        try:
            self.backend.create_if_absent(marker_path(attempt), marker)
        except StorageError as error:
            # An earlier attempt's unfinished save may be what fills the volume.
            if error.reason == Reason.STORAGE_FULL:
                self.backend.remove_partial_writes(partial(self._require_no_attempt_after, attempt - 1))
            raise

    def require_current(self) -> None:
        """Raises a `Failure` if a later attempt has claimed the folder."""
        self._require_no_attempt_after(self.attempt)

    def _require_no_attempt_after(self, attempt: int) -> None:
        latest = max((int(name) for name in self.backend.names(layout.ATTEMPTS_FOLDER) if name.isdigit()), default=0)
        if latest > attempt:
            self._require_same_job(latest)
            raise Failure(Reason.SUPERSEDED, f"A later attempt has taken {self.uri} over.", final=False)

    def _require_same_job(self, attempt: int) -> None:
        """Raises a final `Failure` if an attempt's marker belongs to another job, which then keeps the folder.

        Otherwise two jobs with the same spec.storage.folder would restart and take it from each other forever.
        """
        marker = read_bytes(self.backend, marker_path(attempt)).decode(errors="replace")
        _, _, job_uid = marker.partition(" ")
        if job_uid and self._job_uid and job_uid != self._job_uid:
            raise Failure(
                Reason.FOLDER_TAKEN, f"Another job has taken {self.uri} over. Give each its own storage.folder."
            )

    def _fence(self) -> None:
        """The `Fence` of every write. It passes before `claim`, because the preflight writes without claiming."""
        if self.attempt:
            self.require_current()

    def status(self) -> RLJobStatus | None:
        """Returns the content of status.json, or None if it is missing or invalid."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            return RLJobStatus.model_validate_json(self.content(layout.STATUS_FILE))
        return None

    def write_status(self, status: RLJobStatus) -> None:
        self.writer.put(layout.STATUS_FILE, to_json_bytes(status))

    def write_stall(self, stacks: str) -> None:
        """Stores the stack dumps that were taken when the run stalled."""
        self.writer.put(layout.STALL_FILE, stacks.encode())

    def add_line(self, name: str, line: Json) -> None:
        """Appends a line to metrics.jsonl or evaluations.jsonl. `rewind` must have opened them first."""
        self.writer.append(name, f"{json.dumps(line)}\n".encode())

    def write_episodes(self, split: str, step: int, records: Iterable[Json], prune: bool = True) -> None:
        """Writes a step's episode file and its images. With `prune`, it deletes older ones to keep the size limit."""
        image_files: dict[str, bytes] = {}
        stored = (episode_images.to_stored(record, image_files) for record in records)
        content = "".join(json.dumps({"step": step, "split": split, **record}) + "\n" for record in stored).encode()
        name = episode_files.name_of(split, step)
        self.writer.put_all(self._episode_budget.images.add(name, image_files))
        self.writer.put(f"{episode_files.FOLDER}/{name}", content)
        if prune:
            for paths in self._episode_budget.add(name, len(content)):
                self.writer.remove_all(paths)

    def flush(self) -> None:
        """Blocks until every earlier write has reached the storage."""
        self.writer.flush()

    def lines(self, name: str, up_to: int) -> Iterator[Json]:
        """Returns the parsed lines of metrics.jsonl or evaluations.jsonl, up to and including step `up_to`."""
        raw_lines = self.with_retries(lambda: list(self._raw_lines_up_to(name, up_to)))
        return map(json.loads, raw_lines)

    def _raw_lines_up_to(self, name: str, step: int) -> Iterator[bytes]:
        with contextlib.suppress(FileNotFoundError):
            for raw_line in split_lines(self.backend.read(name)):
                line = _parse_line(raw_line)
                if line and line["step"] <= step:
                    yield raw_line

    def rewind(self, step: int) -> None:
        """Drops the metrics, evaluations and episodes after `step`, and opens the first two for `add_line`.

        A resumed run repeats those steps, and each step must be recorded only once.
        """
        for name in (layout.EVALUATIONS_FILE, layout.METRICS_FILE):
            self.writer.start_log(name, partial(self._raw_lines_up_to, name, step))
        sizes = self.with_retries(self.backend.sizes, episode_files.FOLDER)
        kept_sizes: dict[str, int] = {}
        for name, size in sizes.items():
            file_step = episode_files.step_of(name)
            if file_step is None:
                continue
            if file_step > step:
                self.writer.remove(f"{episode_files.FOLDER}/{name}")
            else:
                kept_sizes[name] = size
        self._episode_budget = episode_files.EpisodeFileBudget(kept_sizes, self._rewind_images(sizes, kept_sizes))

    def _rewind_images(self, sizes: dict[str, int], kept_files: Iterable[str]) -> episode_images.ImageLedger:
        """Removes the image lists of all but `kept_files`. The images stay, as the repeated steps may show them too."""
        sizes_by_path = {f"{episode_files.FOLDER}/{name}": size for name, size in sizes.items()}
        listed = [name for name in kept_files if episode_images.list_path(name) in sizes_by_path]
        kept_lists = set(map(episode_images.list_path, listed))
        self.writer.remove_all(set(filter(episode_images.is_list_path, sizes_by_path)) - kept_lists)
        image_sizes = {path: size for path, size in sizes_by_path.items() if episode_images.is_image_path(path)}
        read_lists = partial(writers.for_each_file, partial(read_bytes, self.backend), retry_policy=self.with_retries)
        return episode_images.ImageLedger(image_sizes, listed, read_lists)


def marker_path(attempt: int) -> str:
    """Returns the path of the file with which an attempt claims the run folder."""
    return f"{layout.ATTEMPTS_FOLDER}/{attempt}"


def to_json_bytes(record: ApiModel) -> bytes:
    """Serializes a record as indented JSON with a final newline."""
    return f"{json.dumps(record.to_json(), indent=2)}\n".encode()


def _parse_line(raw_line: bytes) -> Json | None:
    """Parses a line of a .jsonl file. Returns None if it is corrupt, as it may be after a power failure."""
    with contextlib.suppress(ValueError):
        line = json.loads(raw_line)
        if isinstance(line, dict) and "step" in line:
            return line
    return None
