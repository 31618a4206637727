"""Finds the runs that a command line names, and reads their logs."""

import contextlib
import json
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from rljob.storage import kept_log
from rljob.storage.backend import lines_of
from rljob.storage.folder import RECORD, RunFolder, RunRecord
from rljob_api import SWEEP_PLURAL
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_cli import jobs

MOST_RUNS = 200


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    record: RunRecord

    @classmethod
    def in_folder(cls, folder: RunFolder) -> Self:
        if (record := folder.record()) is None:
            raise Refusal(Reason.NOTHING_STORED, f"Training has not begun, so {folder.uri} holds nothing yet.")
        return cls(folder, record)

    @property
    def name(self) -> str:
        """Some records of format 1 have this word, which no job can be called, in the place of their name."""
        return self.folder.uri.rpartition("/")[2] if self.record.name == "engineArgs" else self.record.name

    def lines(self, name: str) -> Iterator[Json]:
        """A run that goes on may be in the middle of a line, or remove a file."""
        with contextlib.suppress(FileNotFoundError):
            for number, text in enumerate(lines_of(self.folder.place.read(name)), 1):
                try:
                    line = json.loads(text) if text.strip() else None
                    if line is not None and not isinstance(line["step"], int):
                        raise TypeError
                except (ValueError, TypeError, KeyError):
                    message = f"{self.folder.uri}/{name}: line {number} is not as a run writes it. Remove that line."
                    raise Refusal(Reason.NOT_A_RUN_FOLDER, message) from None
                if line:
                    yield line


def among(
    texts: Sequence[str],
    kubeconfig: Path | None,
    context: str | None,
    namespace: str | None,
    stack: contextlib.ExitStack,
) -> list[Run]:
    """Each is a job, a run's folder, or a folder of those. The runs can be read until `stack` closes."""
    found: dict[str, Run] = {}
    cluster_named = bool(kubeconfig or context or namespace)
    for text in _with_trials(texts, kubeconfig, context, namespace):
        if jobs.job_name(text, cluster_named) and (cluster_named or not _folders(folder_at(text))):
            run = stack.enter_context(jobs.find(text, kubeconfig, context, namespace).stored())
            found[run.folder.uri] = run
            continue
        if not (folders := _folders(folder_at(text))):
            raise Refusal(
                Reason.NOT_A_RUN_FOLDER, f"There is no run in {text}: it has no {RECORD}, nor a folder with one."
            )
        if len(found) + len(folders) > MOST_RUNS:
            raise Refusal(Reason.TOO_MANY_RUNS, f"A report holds at most {MOST_RUNS} runs. Name fewer.")
        found |= {folder.uri: Run(folder, record) for folder in folders if (record := folder.record())}
    return list(found.values())


def _with_trials(
    texts: Sequence[str], kubeconfig: Path | None, context: str | None, namespace: str | None
) -> Iterator[str]:
    for text in texts:
        kind, _, name = text.partition("/")
        if kind not in ("rlsweep", SWEEP_PLURAL) or os.path.exists(text):
            yield text
            continue
        from rljob_cli.cluster import KubeClient

        cluster = KubeClient(kubeconfig, context, namespace)
        sweep = cluster.get(cluster.path(SWEEP_PLURAL, name)) or {}
        trials = [each["job"] for each in sweep.get("status", {}).get("trials", []) if "reward" in each]
        if not sweep:
            from rljob_cli.jobs import kept

            trials = [run.id for run, _ in kept.trials_of(cluster, name) if run.saved_step]
        if not trials:
            raise Refusal(
                Reason.JOB_NOT_FOUND, f"The namespace {cluster.namespace} has no sweep {name} with a saved trial."
            )
        yield from (f"rljob/{each}" for each in trials)


def folder_at(location: str) -> RunFolder:
    if location.startswith("pvc://"):
        raise Refusal(
            Reason.NOT_A_RUN_FOLDER, f"{location} is in a cluster. Give its job's name instead; see: rljob runs"
        )
    if location.startswith("s3://") and not find_spec("botocore"):
        raise Refusal(Reason.NOT_INSTALLED, "Reading from S3 needs botocore: pip install botocore")
    location = location.rstrip("/") if location.startswith("s3://") else os.path.abspath(location)
    if os.path.isdir(location) and not os.access(location, os.R_OK | os.X_OK):
        raise Refusal(Reason.NOT_A_RUN_FOLDER, f"You may not read {location}.")
    return RunFolder(location, location)


def log_in(folder: RunFolder, attempt: int, tail: int | None) -> Iterator[bytes]:
    try:
        yield from last((line[:-1] for line in lines_of(folder.place.read(kept_log.name_of(attempt)))), tail)
    except FileNotFoundError:
        raise Refusal(Reason.NO_LOG, f"{folder.uri} has no log of attempt {attempt}.") from None


def last(lines: Iterable[bytes], count: int | None) -> Iterable[bytes]:
    return lines if count is None else deque(lines, count)


def _folders(folder: RunFolder) -> list[RunFolder]:
    try:
        if RECORD in (names := folder.names()):
            return [folder]
        return [folder_at(f"{folder.uri}/{name}") for name in names if RECORD in folder.names(name)]
    except PermissionError as error:
        raise Refusal(Reason.NOT_A_RUN_FOLDER, f"You may not read {error.filename}.") from None
