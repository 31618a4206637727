"""A run's folder, apart from its checkpoints and export."""

import contextlib
import json
import os
import secrets
from collections.abc import Iterable, Iterator
from functools import partial

from rljob.storage import episodes, kept_log, ownership, writers
from rljob.storage.backend import StorageBackend, StorageError, content_of, lines_of, open_place
from rljob.storage.retry import RetryPolicy
from rljob_api import redaction
from rljob_api.base import Json, Record
from rljob_api.errors import Failure, Refusal
from rljob_api.reasons import Reason
from rljob_api.status import Phase, Resolved, RLJobStatus, now

FORMAT_VERSION = 1
METRICS, EVALUATIONS, VIDEOS = "metrics.jsonl", "evaluations.jsonl", "videos"
RECORD, STATUS, STALL, EXPORT = "run.json", "status.json", "stall.txt", "export"
PROGRAM, CHECKPOINTS, DOWNLOAD_MARK = "program", "checkpoints", ".download.json"
SWEEP, LOCK = "sweep.json", ".lock"
# A run writes these only after its record. Without a record they are someone else's.
OWN_NAMES = (METRICS, EVALUATIONS, episodes.FOLDER, CHECKPOINTS, EXPORT, VIDEOS, PROGRAM, "damaged", SWEEP)


class RunRecord(Record):
    """run.json: what this folder is a run of."""

    format_version: int = FORMAT_VERSION
    name: str
    spec: Json
    """With every default filled in."""
    resolved: Resolved


def require_known_format(path: str, document: Json) -> None:
    if (version := document.get("formatVersion", 0)) > FORMAT_VERSION:
        raise Refusal(Reason.NEWER_FORMAT, f"{path} has format {version}, which needs a newer release of rljob.")


class RunFolder:
    def __init__(
        self, location: str | os.PathLike[str] | StorageBackend, uri: str, patience: RetryPolicy | None = None
    ) -> None:
        """`uri` is the same place, as the user knows it."""
        self.uri, self.attempt = uri, 0
        self._job_uid = ""
        self.patiently = patience or RetryPolicy()
        self.place = (
            open_place(os.fspath(location), self._fence) if isinstance(location, str | os.PathLike) else location
        )
        kind = writers.SyncWriter if self.place.renames else writers.BackgroundWriter
        self.recorder = kind(self.place, self.patiently, self._fence)
        self._episodes = episodes.Ledger({})

    def check_writable(self) -> None:
        try:
            self.place.write(probe := ownership.partial_name(), [bytes(4096)])
            self.place.remove(probe)
        except StorageError as trouble:
            if trouble.reason == Reason.STORAGE_UNREACHABLE:
                raise
            raise Refusal(Reason.STORAGE_NOT_WRITABLE, trouble.message) from None
        except OSError as error:
            raise Refusal(
                Reason.STORAGE_NOT_WRITABLE,
                f"User {os.getuid()} cannot write to {self.uri}: {error.strerror}. Check the permissions there.",
            ) from None

    def names(self, folder: str = "") -> list[str]:
        return self.patiently(self.place.names, folder)

    def content(self, name: str) -> bytes:
        return self.patiently(content_of, self.place, name)

    def record(self) -> RunRecord | None:
        try:
            if RECORD not in (present := self.names()):
                self._require_unused(present)
                return None
            require_known_format(f"{self.uri}/{RECORD}", document := json.loads(self.content(RECORD)))
            return RunRecord.model_validate(document)
        except (ValueError, AttributeError, OSError):
            message = f"{self.uri}/{RECORD} cannot be read as a run's record. Choose another folder."
            raise Refusal(Reason.NOT_A_RUN_FOLDER, message) from None

    def _require_unused(self, present: list[str]) -> None:
        if taken := next(self._foreign_names(present), None):
            raise Refusal(
                Reason.NOT_A_RUN_FOLDER, f"{self.uri} is not a run's folder, but has {taken}. Choose another."
            )

    def _foreign_names(self, present: list[str]) -> Iterator[str]:
        """What a run would write over in a folder without a record. An attempt may have ended before writing one."""
        yield from (name for name in OWN_NAMES if name in present)
        if STATUS in present:
            status = self.status()
            if not (status and status.phase == Phase.FAILED and status.conditions):  # Left by `note_refusal`.
                yield STATUS
        marks = self.patiently(self.place.sizes, "attempts") if "attempts" in present else {}
        for name, size in marks.items():
            if not (name.isdigit() and size < 256 and ownership.is_attempt_mark(self.content(f"attempts/{name}"))):
                yield f"attempts/{name}"
        if STALL in present and not marks:
            yield STALL
        if kept_log.FOLDER in present and not self._was_used(present):
            logs = self.names(kept_log.FOLDER)
            yield from (f"{kept_log.FOLDER}/{name}" for name in logs if ownership.logged_attempt(name))

    def _was_used(self, present: list[str]) -> bool:
        """Whether a run has had the folder. `rljob run` opens a driver's log before that driver leaves its mark."""
        if "attempts" in present:
            return True
        with contextlib.suppress(FileNotFoundError):
            return LOCK in present and not self.content(LOCK)
        return False

    def require_resumable(self, steps: int | None = None) -> None:
        """Refuses a job that would replace the results here instead of going on from them.

        A finished run needs no checkpoint while the job's `steps` are its own, since nothing runs. Without `steps`
        that is assumed, and `claim` has the last word.
        """
        status = self.status() if self.record() else None
        if not (status and status.phase == Phase.SUCCEEDED and steps in (None, status.step)):
            self.require_checkpoint_of_results()

    def require_checkpoint_of_results(self) -> None:
        """Refuses to run steps again over an export, a finished run or a download. Writes nothing."""
        if (record := self.record()) is None:
            return
        present = self.names()
        if "entrypoint" in record.spec and EXPORT not in present:  # A program may keep checkpoints of its own.
            return
        status = self.status()
        if status and status.phase == Phase.SUCCEEDED:
            held, needed = "a finished run", status.step or 0
        elif EXPORT in present:  # An extended run has the export of an earlier step.
            held, needed = "a trained model", 0 if status else record.spec.get("steps", 0)
        elif DOWNLOAD_MARK in present and not self.attempts():
            held, needed = "a downloaded run", 0
        else:
            return
        if any(step >= needed for step in self._checkpoint_steps()):
            return
        wanted = f"no checkpoint of step {needed}" if needed else "no checkpoint"
        ways = ["Choose another folder (--output, or spec.storage.folder)."]
        if DOWNLOAD_MARK in present:
            ways.append("To go on here, first copy a checkpoint: rljob download --checkpoint latest.")
        if EXPORT in present and record.spec.get("model"):
            ways.append("To train the model further in a new run, name its export in spec.model.")
        raise Refusal(
            Reason.FOLDER_IN_USE,
            f"{self.uri} holds {held} and {wanted} to go on from, so this job would overwrite its results. "
            + " ".join(ways),
        )

    def _checkpoint_steps(self) -> Iterator[int]:
        for name in self.names(CHECKPOINTS):
            step = ownership.checkpoint_step(name)
            if step is not None and "manifest.json" in self.names(f"{CHECKPOINTS}/{name}"):
                yield step

    def note_refusal(self, failure: Failure) -> None:
        """Leaves a status that says why a run never began, unless the folder holds something else."""
        with contextlib.suppress(OSError, Failure):
            if self.record() is None:
                self.write_status(
                    RLJobStatus().in_phase(Phase.FAILED, failure.reason, redaction.hide(failure.message), now())
                )

    def write_record(self, record: RunRecord) -> None:
        self.patiently(self.place.write, RECORD, [as_text(record)])

    def attempts(self) -> list[int]:
        return [int(name) for name in self.names("attempts") if name.isdigit()]

    def last_attempt(self) -> int:
        return max(self.attempts(), default=0)

    def claim(self, attempt: int, job_uid: str | None = None) -> None:
        """From now on, any earlier attempt that still runs may write nothing here."""
        self.require_checkpoint_of_results()
        self._job_uid = job_uid or ""
        # By this mark a driver knows its own claim, if the answer to its first try was lost.
        mark = f"{secrets.token_hex(8)} {self._job_uid}".strip().encode()
        self.patiently(self._create_claim, attempt, mark)
        if self.content(f"attempts/{attempt}") != mark:
            self._require_own(attempt)
            raise Failure(Reason.SUPERSEDED, f"Another driver has run attempt {attempt} of this job.", final=False)
        self.attempt = attempt
        self.patiently(self.place.sweep, self.require_current)

    def _create_claim(self, attempt: int, mark: bytes) -> None:
        try:
            self.place.create(f"attempts/{attempt}", mark)
        except StorageError as trouble:
            if (
                trouble.reason == Reason.STORAGE_FULL
            ):  # An earlier attempt's unfinished save may be what fills the volume.
                self.place.sweep(partial(self._require_none_after, attempt - 1))
            raise

    def require_current(self) -> None:
        self._require_none_after(self.attempt)

    def _require_none_after(self, attempt: int) -> None:
        last = max((int(name) for name in self.place.names("attempts") if name.isdigit()), default=0)
        if last > attempt:
            self._require_own(last)
            raise Failure(Reason.SUPERSEDED, f"A later attempt has taken {self.uri} over.", final=False)

    def _require_own(self, attempt: int) -> None:
        """Two jobs with one fixed folder would else take it from each other for ever. The later one keeps it."""
        _, _, job_uid = content_of(self.place, f"attempts/{attempt}").decode(errors="replace").partition(" ")
        if job_uid and self._job_uid and job_uid != self._job_uid:
            raise Failure(
                Reason.FOLDER_TAKEN, f"Another job has taken {self.uri} over. Give each its own storage.folder."
            )

    def _fence(self) -> None:
        """The preflight writes before there is a claim."""
        if self.attempt:
            self.require_current()

    def status(self) -> RLJobStatus | None:
        with contextlib.suppress(FileNotFoundError, ValueError):
            return RLJobStatus.model_validate_json(self.content(STATUS))
        return None

    def write_status(self, status: RLJobStatus) -> None:
        self.recorder.put(STATUS, as_text(status))

    def write_stall(self, stacks: str) -> None:
        self.recorder.put(STALL, stacks.encode())

    def add_line(self, name: str, line: Json) -> None:
        self.recorder.add(name, f"{json.dumps(line)}\n".encode())

    def write_episodes(self, split: str, step: int, records: Iterable[Json], prune: bool = True) -> None:
        content = "".join(json.dumps({"step": step, "split": split, **each}) + "\n" for each in records).encode()
        self.recorder.put(f"{episodes.FOLDER}/{(name := episodes.name_of(split, step))}", content)
        for old in self._episodes.add(name, len(content)) if prune else ():
            self.recorder.remove(f"{episodes.FOLDER}/{old}")

    def flush(self) -> None:
        """Returns once all that was recorded is in storage."""
        self.recorder.flush()

    def lines(self, name: str, up_to: int) -> Iterator[Json]:
        """Of a log, as far as that step."""
        texts = self.patiently(lambda: list(self._kept(name, up_to)))
        return map(json.loads, texts)

    def _kept(self, name: str, step: int) -> Iterator[bytes]:
        with contextlib.suppress(FileNotFoundError):
            yield from (
                text for text in lines_of(self.place.read(name)) if (line := _parsed(text)) and line["step"] <= step
            )

    def rewind(self, step: int) -> None:
        """Forgets the steps after `step`, so that each is recorded once."""
        for name in (EVALUATIONS, METRICS):
            self.recorder.start_log(name, partial(self._kept, name, step))
        kept: dict[str, int] = {}
        for name, size in self.patiently(self.place.sizes, episodes.FOLDER).items():
            if (own_step := episodes.step_of(name)) is None:
                continue
            if own_step > step:
                self.recorder.remove(f"{episodes.FOLDER}/{name}")
            else:
                kept[name] = size
        self._episodes = episodes.Ledger(kept)


def as_text(record: Record) -> bytes:
    return f"{json.dumps(record.to_json(), indent=2)}\n".encode()


def _parsed(text: bytes) -> Json | None:
    """After a power cut, a line that was never synced may hold anything."""
    with contextlib.suppress(ValueError):
        if isinstance(line := json.loads(text), dict) and "step" in line:
            return line
    return None
