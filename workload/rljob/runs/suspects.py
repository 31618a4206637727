"""Keeps the findings of the reward audit in the run folder, and knows which tasks they have set aside."""

import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Literal

from pydantic import ValidationError

from rljob.episodes import RewardFinding
from rljob.runs import edits
from rljob.storage import episode_images
from rljob.storage.checkpoints import Checkpoint
from rljob.storage.folder import RunFolder
from rljob.storage.full_record import FullRecord
from rljob.storage.layout import SUSPECTS_FILE, SUSPECTS_FOLDER
from rljob_api import redaction
from rljob_api.base import ApiModel, Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec.editable import TUNABLE_FIELDS
from rljob_api.status import MAX_LISTED_SUSPECTS, MAX_SUSPECT_NAME, SuspectTask, SuspectTasks, sanitize_text

log = logging.getLogger(__name__)
MAX_FINDINGS_PER_TASK = 3
MAX_EPISODE_BYTES = 256 * 2**20
"""The total size of the findings' episodes. Once it is reached, a finding is stored without its episode."""
# The key under which a checkpoint's state lists the suspect tasks, for a run that continues it with from.resume.
SUSPECTS_KEY = "suspectTasks"
Split = Literal["train", "eval"]


class StoredFinding(ApiModel):
    """A line of suspects.jsonl."""

    step: int
    """The step during which, or in whose evaluation, the finding was reported."""
    split: Split
    environment: str
    task: str
    cause: str
    message: str = ""
    episode: str | None = None
    """The path of the episode's file within the run folder, if it was stored."""


class SuspectLedger:
    """The findings of all of a run's attempts, by task.

    A resume does not rewind the findings, because a flaky test may not fail again. A finding sets its task aside only
    after its own step, so the steps that a resume repeats draw the same tasks as they did before.

    Args:
        is_training: Whether the job trains. Otherwise tasks are only listed, and none is set aside.
        on_change: Called after findings have been added.
    """

    def __init__(self, folder: RunFolder, is_training: bool, on_change: Callable[[], None]) -> None:
        self._folder = folder
        self._is_training = is_training
        self._on_change = on_change
        self._findings: dict[tuple[Split, str, str], list[StoredFinding]] = defaultdict(list)
        self._episode_bytes = 0
        self._is_log_open = False

    def open(self, checkpoint: Checkpoint | None, record: FullRecord) -> None:
        """Reads the folder's findings, and takes over those that still hold of the run that from.resume continues."""
        names = self._folder.names()
        if SUSPECTS_FOLDER in names:
            self._episode_bytes = sum(self._folder.with_retries(self._folder.backend.sizes, SUSPECTS_FOLDER).values())
        if SUSPECTS_FILE in names:
            for line in self._folder.lines(SUSPECTS_FILE, up_to=2**53):
                finding = self._parse(line)
                self._findings[finding.split, finding.environment, finding.task].append(finding)
        if checkpoint and checkpoint.is_origin:
            for finding in map(self._parse, _inherited_findings(checkpoint, record)):
                if (finding.split, finding.environment, finding.task) not in self._findings:
                    self._append(finding)

    def add(self, step: int, split: Split, finding: RewardFinding) -> None:
        """Stores and logs a finding about a task of `split`, unless that task has enough of them or this very one."""
        episode = finding.episode
        earlier = self._findings.get((split, episode.environment, episode.task), [])
        if len(earlier) >= MAX_FINDINGS_PER_TASK:
            return
        # The images are stored, and pruned, with the step's episodes.
        record = episode_images.to_stored({"step": step, "split": split, "group": 0, **episode.to_json()}, files={})
        stored_episode = redaction.redact_known_secrets(record)
        content = f"{json.dumps(stored_episode)}\n".encode()
        path = f"{SUSPECTS_FOLDER}/{hashlib.sha256(content).hexdigest()[:16]}.jsonl"
        if any((other.episode, other.cause) == (path, finding.cause) for other in earlier):
            return  # A resume has repeated the step.
        has_room = self._episode_bytes + len(content) <= MAX_EPISODE_BYTES
        if has_room:
            self._folder.writer.put(path, content)
            self._episode_bytes += len(content)
        stored = StoredFinding(
            step=step,
            split=split,
            environment=episode.environment,
            task=episode.task,
            cause=finding.cause,
            message=sanitize_text(redaction.redact(finding.message)),
            episode=path if has_room else None,
        )
        self._append(stored)
        log.warning("RewardSuspect: %s. %s", self._status_entry(stored).describe(), stored.message.replace("\n", " "))
        self._on_change()

    def set_aside(self, steps_done: int) -> dict[str, set[str]]:
        """Returns the ids of the tasks that must not be drawn once `steps_done` steps are done, by environment."""
        ids = defaultdict(set)
        for finding in self._first_findings(up_to=steps_done):
            if self._sets_aside(finding):
                ids[finding.environment].add(finding.task)
        return dict(ids)

    def metrics(self, step: int) -> Json:
        """Returns what a step's line of metrics says about suspect tasks, which is nothing until there is one."""
        count = len(self._first_findings(up_to=step))
        return {"suspectTasks": count} if count else {}

    def checkpoint_state(self, step: int) -> Json:
        """Returns what a checkpoint stores of the suspect tasks. Messages and episodes stay in the run folder."""
        lines = [finding.model_dump(exclude={"message", "episode"}) for finding in self._first_findings(up_to=step)]
        return {SUSPECTS_KEY: lines} if lines else {}

    def summary(self) -> SuspectTasks | None:
        """Returns status.suspectTasks."""
        findings = self._first_findings()
        if not findings:
            return None
        return SuspectTasks(
            count=len(findings),
            set_aside=sum(map(self._sets_aside, findings)),
            latest=[self._status_entry(finding) for finding in findings[-MAX_LISTED_SUSPECTS:]],
        )

    def _first_findings(self, up_to: float = float("inf")) -> list[StoredFinding]:
        """Returns the earliest finding about each task, if it is from step `up_to` or before."""
        earliest = (min(findings, key=lambda finding: finding.step) for findings in self._findings.values())
        return [finding for finding in earliest if finding.step <= up_to]

    def _sets_aside(self, finding: StoredFinding) -> bool:
        return self._is_training and finding.split == "train"

    def _status_entry(self, finding: StoredFinding) -> SuspectTask:
        def shorten(name: str) -> str:
            return sanitize_text(redaction.redact(name).replace("\n", " "), MAX_SUSPECT_NAME)

        return SuspectTask(
            environment=shorten(finding.environment),
            task=shorten(finding.task),
            cause=finding.cause,
            step=finding.step,
            held_out=finding.split == "eval",
        )

    def _append(self, finding: StoredFinding) -> None:
        if not self._is_log_open:  # A run without findings has no such file.
            lines = [_encode(earlier) for findings in self._findings.values() for earlier in findings]
            self._folder.writer.start_log(SUSPECTS_FILE, lambda: lines)
            self._is_log_open = True
        self._folder.writer.append(SUSPECTS_FILE, _encode(finding))
        self._findings[finding.split, finding.environment, finding.task].append(finding)

    def _parse(self, line: Json) -> StoredFinding:
        try:
            return StoredFinding.model_validate(line)
        except ValidationError:
            message = f"{self._folder.uri}/{SUSPECTS_FILE} has a line that is no finding: {json.dumps(line):.200}"
            raise Refusal(Reason.NOT_A_RUN_FOLDER, message) from None


def _encode(finding: StoredFinding) -> bytes:
    return f"{json.dumps(finding.model_dump(exclude_none=True))}\n".encode()


def _inherited_findings(origin: Checkpoint, record: FullRecord) -> Iterable[Json]:
    """Returns the origin's findings about the environments whose data, settings and code this job has left alone."""
    edited = {
        difference.environment
        for difference in edits.differences_between(origin.manifest, record)
        if difference.is_within(("environments", "code")) and not difference.is_within(TUNABLE_FIELDS)
    }
    if None in edited:  # The code has changed, which any environment may use.
        return []
    unchanged = record.environments.keys() - edited
    return [line for line in origin.manifest.state.get(SUSPECTS_KEY, []) if line["environment"] in unchanged]
