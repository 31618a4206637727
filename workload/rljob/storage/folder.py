"""A run's folder, apart from its checkpoints and export."""

import contextlib
import json
import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from rljob.storage import episodes, recorders
from rljob.storage.patience import Patience
from rljob.storage.place import PARTIAL, Place, StorageTrouble, content_of, lines_of, open_place
from rljob_api import redaction
from rljob_api.base import Json, Record
from rljob_api.errors import Failure, Refusal
from rljob_api.status import Phase, Resolved, RLJobStatus, now

if TYPE_CHECKING:  # rljob status starts sooner without it.
    from rljob_api.spec import RLJobSpec

FORMAT_VERSION = 1
# For each parameter: its fp32 weight and two moments, and at least a bf16 weight.
CHECKPOINT_BYTES, EXPORT_BYTES = 12, 2
METRICS, EVALUATIONS, VIDEOS = "metrics.jsonl", "evaluations.jsonl", "videos"
RECORD, STATUS, STALL, EXPORT = "run.json", "status.json", "stall.txt", "export"
PROGRAM = "program"
OWN_NAMES = (STATUS, METRICS, EVALUATIONS, episodes.FOLDER, "checkpoints", EXPORT)


class RunRecord(Record):
    """run.json: what this folder is a run of."""

    format_version: int = FORMAT_VERSION
    name: str
    spec: Json
    """With every default filled in."""
    resolved: Resolved


def require_known_format(path: str, document: Json) -> None:
    if (version := document.get("formatVersion", 0)) > FORMAT_VERSION:
        raise Refusal("NewerFormat", f"{path} has format {version}, which needs a newer release of rljob.")


class RunFolder:
    def __init__(self, location: str | os.PathLike[str] | Place, uri: str, patience: Patience | None = None) -> None:
        """`uri` is the same place, as the user knows it."""
        self.uri, self.attempt = uri, 0
        self.patiently = patience or Patience()
        self.place = (
            open_place(os.fspath(location), self._fence) if isinstance(location, str | os.PathLike) else location
        )
        kind = recorders.Prompt if self.place.renames else recorders.Deferred
        self.recorder = kind(self.place, self.patiently, self._fence)
        self._episodes = episodes.Ledger({})

    def check_writable(self) -> None:
        try:
            self.place.write(probe := f"{PARTIAL}probe", [bytes(4096)])
            self.place.remove(probe)
        except StorageTrouble as trouble:
            if trouble.reason == "StorageUnreachable":
                raise
            raise Refusal("StorageNotWritable", trouble.message) from None
        except OSError as error:
            raise Refusal(
                "StorageNotWritable",
                f"User {os.getuid()} cannot write to {self.uri}: {error.strerror}. Check the permissions there.",
            ) from None

    def check_room(self, spec: "RLJobSpec", resolved: Resolved, notice: Callable[[str], None]) -> None:
        """A checkpoint is written before an older one goes."""
        if spec.mode != "train" or (free := self.place.room()) is None:
            return
        reused = [name for name in self.names() if name == "checkpoints" or name.startswith(PARTIAL)]
        free += sum(size for name in reused for size in self.place.sizes(name).values())
        adapter_only = spec.model and spec.model.lora and not spec.model.lora.merge
        export = EXPORT_BYTES * (resolved.trained_parameters if adapter_only else resolved.parameters)
        least, most = (
            CHECKPOINT_BYTES * resolved.trained_parameters * min(count, spec.steps) + export
            for count in (2, spec.checkpoint.keep + 2)
        )
        has = f"{self.uri} has {free / 2**30:.1f} GiB of room, and the run may take {most / 2**30:.1f} GiB."
        if free < least:
            raise Refusal("StorageTooSmall", f"{has} Give the run a larger volume.")
        if free < most:
            notice(f"{has} Lower spec.checkpoint.keep, or give the run a larger volume.")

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
            raise Refusal("NotARunFolder", message) from None

    def _require_unused(self, present: list[str]) -> None:
        status = self.status() if STATUS in present else None
        only_a_refusal = status is not None and status.phase == Phase.FAILED and bool(status.conditions)
        if taken := [name for name in OWN_NAMES if name in present and not (name == STATUS and only_a_refusal)]:
            raise Refusal("NotARunFolder", f"{self.uri} is not a run's folder, but has {taken[0]}. Choose another.")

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

    def claim(self, attempt: int) -> None:
        """From now on, any earlier attempt that still runs may write nothing here."""
        # By this mark a driver knows its own claim, if the answer to its first try was lost.
        self.patiently(self._create_claim, attempt, mark := secrets.token_hex(8).encode())
        if self.content(f"attempts/{attempt}") != mark:
            raise Failure("Superseded", f"Another driver has run attempt {attempt} of this job.", final=False)
        self.attempt = attempt
        self.patiently(self.place.sweep, self.require_current)

    def _create_claim(self, attempt: int, mark: bytes) -> None:
        try:
            self.place.create(f"attempts/{attempt}", mark)
        except StorageTrouble as trouble:
            if trouble.reason == "StorageFull":  # An earlier attempt's unfinished save may be what fills the volume.
                self.place.sweep(partial(self._require_none_after, attempt - 1))
            raise

    def require_current(self) -> None:
        self._require_none_after(self.attempt)

    def _require_none_after(self, attempt: int) -> None:
        if any(name.isdigit() and int(name) > attempt for name in self.place.names("attempts")):
            raise Failure("Superseded", f"A later attempt has taken {self.uri} over.", final=False)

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
        sizes = self.patiently(self.place.sizes, episodes.FOLDER)
        for name in [name for name in sizes if (own := episodes.step_of(name)) is not None and own > step]:
            self.recorder.remove(f"{episodes.FOLDER}/{name}")
            del sizes[name]
        self._episodes = episodes.Ledger(sizes)


def as_text(record: Record) -> bytes:
    return f"{json.dumps(record.to_json(), indent=2)}\n".encode()


def _parsed(text: bytes) -> Json | None:
    """After a power cut, a line that was never synced may hold anything."""
    with contextlib.suppress(ValueError):
        if isinstance(line := json.loads(text), dict) and "step" in line:
            return line
    return None
