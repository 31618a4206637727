"""A run's folder, apart from its checkpoints and export."""

import contextlib
import json
import os
import re
import shutil
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path

from rljob.storage import files
from rljob_api.base import Json, Record
from rljob_api.errors import Failure, Refusal
from rljob_api.spec import RLJobSpec
from rljob_api.status import Phase, Resolved, RLJobStatus, now

FORMAT_VERSION = 1
# For each parameter: its fp32 weight and two moments, and at least a bf16 weight.
CHECKPOINT_BYTES, EXPORT_BYTES = 12, 2
METRICS, EVALUATIONS = "metrics.jsonl", "evaluations.jsonl"
STALL = "stall.txt"
OWN_NAMES = ("status.json", METRICS, EVALUATIONS, "episodes", "checkpoints", "export")


class RunRecord(Record):
    """run.json: what this folder is a run of."""

    format_version: int = FORMAT_VERSION
    name: str
    spec: Json
    """With every default filled in."""
    resolved: Resolved


def require_known_format(path: Path, document: Json) -> None:
    if (version := document.get("formatVersion", 0)) > FORMAT_VERSION:
        raise Refusal("NewerFormat", f"{path} has format {version}, which needs a newer release of rljob.")


class RunFolder:
    def __init__(self, path: Path, uri: str) -> None:
        self.path, self.uri = path, uri
        self.attempt = 0

    def check_writable(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            probe = self.path / f"{files.PARTIAL}probe"
            files.write(probe, [bytes(4096)])
            probe.unlink()
        except OSError as error:
            raise Refusal(
                "StorageNotWritable",
                f"User {os.getuid()} cannot write to {self.uri}: {error.strerror}. "
                "Check the permissions and the free space there.",
            ) from None

    def check_room(self, spec: RLJobSpec, resolved: Resolved, notice: Callable[[str], None]) -> None:
        """A checkpoint is written before an older one goes. Some network file systems report no size at all."""
        total, _, free = shutil.disk_usage(self.path)
        free += sum(file.stat().st_size for file in self.path.glob("checkpoints/*/*"))
        adapter_only = spec.model.lora and not spec.model.lora.merge
        export = EXPORT_BYTES * (resolved.trained_parameters if adapter_only else resolved.parameters)
        least, most = (
            CHECKPOINT_BYTES * resolved.trained_parameters * min(count, spec.steps) + export
            for count in (2, spec.checkpoint.keep + 2)
        )
        has = f"{self.uri} has {free / 2**30:.1f} GiB of room, and the run may take {most / 2**30:.1f} GiB."
        if total and free < least:
            raise Refusal("StorageTooSmall", f"{has} Give the run a larger volume.")
        if total and free < most:
            notice(f"{has} Lower spec.checkpoint.keep, or give the run a larger volume.")

    def record(self) -> RunRecord | None:
        path = self.path / "run.json"
        if not os.path.exists(path):
            if taken := [name for name in OWN_NAMES if os.path.exists(self.path / name) and not self._is_refusal(name)]:
                raise Refusal("NotARunFolder", f"{self.uri} is not a run's folder, but has {taken[0]}. Choose another.")
            return None
        try:
            require_known_format(path, document := json.loads(path.read_bytes()))
            return RunRecord.model_validate(document)
        except (ValueError, AttributeError, OSError):
            raise Refusal("NotARunFolder", f"{path} cannot be read as a run's record. Choose another folder.") from None

    def note_refusal(self, failure: Failure) -> None:
        """Leaves a status that says why a run never began, unless the folder holds something else."""
        with contextlib.suppress(OSError, Refusal):
            if self.record() is None:
                self.path.mkdir(parents=True, exist_ok=True)
                self._write_status(RLJobStatus().in_phase(Phase.FAILED, failure.reason, failure.message, now()))

    def _is_refusal(self, name: str) -> bool:
        status = self.status() if name == "status.json" else None
        return status is not None and status.phase == Phase.FAILED and bool(status.conditions)

    def write_record(self, record: RunRecord) -> None:
        files.replace(self.path / "run.json", json.dumps(record.to_json(), indent=2) + "\n")

    def attempts(self) -> list[int]:
        return [int(path.name) for path in self.path.glob("attempts/*") if path.name.isdigit()]

    def last_attempt(self) -> int:
        return max(self.attempts(), default=0)

    def claim(self, attempt: int) -> None:
        """From now on, any earlier attempt that still runs may write nothing here."""
        (self.path / "attempts").mkdir(parents=True, exist_ok=True)
        try:
            (self.path / "attempts" / str(attempt)).touch(exist_ok=False)
        except FileExistsError:
            raise Failure("Superseded", f"Another driver has run attempt {attempt} of this job.", final=False) from None
        self.attempt = attempt
        self.require_current()
        files.sweep(self.path)

    def is_current(self) -> bool:
        return self.attempt == self.last_attempt() > 0

    def require_current(self) -> None:
        if not self.is_current():
            raise Failure("Superseded", f"A later attempt has taken {self.uri} over.", final=False)

    def status(self) -> RLJobStatus | None:
        with contextlib.suppress(FileNotFoundError, ValueError):
            return RLJobStatus.model_validate_json((self.path / "status.json").read_bytes())
        return None

    def write_status(self, status: RLJobStatus) -> None:
        self.require_current()
        self._write_status(status)

    def _write_status(self, status: RLJobStatus) -> None:
        files.replace(self.path / "status.json", json.dumps(status.to_json(), indent=2) + "\n")

    def add_line(self, name: str, line: Json) -> None:
        self.require_current()
        with (self.path / name).open("a") as file:
            file.write(json.dumps(line) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def last_lines(self, name: str, count: int) -> deque[Json]:
        with contextlib.suppress(FileNotFoundError), (self.path / name).open() as file:
            return deque(map(json.loads, deque(file, count)), count)
        return deque(maxlen=count)

    def write_stall(self, stacks: str) -> None:
        self.require_current()
        files.replace(self.path / STALL, stacks)

    def write_episodes(self, split: str, step: int, episodes: Iterable[Json]) -> None:
        self.require_current()
        (self.path / "episodes").mkdir(exist_ok=True)
        lines = "".join(json.dumps({"step": step, "split": split, **episode}) + "\n" for episode in episodes)
        files.replace(self.path / "episodes" / f"{split}-{step:08d}.jsonl", lines)

    def rewind(self, step: int) -> None:
        """Forgets the steps after `step`, which will be trained again, so that each is recorded once."""
        for log in (self.path / METRICS, self.path / EVALUATIONS):
            if log.exists():
                with log.open() as file:
                    kept = [line for line in file if line.endswith("}\n") and json.loads(line)["step"] <= step]
                files.replace(log, "".join(kept))
        for path in self.path.glob("episodes/*.jsonl"):
            if (match := re.fullmatch(r"\w+-(\d+)", path.stem)) and int(match[1]) > step:
                path.unlink()
