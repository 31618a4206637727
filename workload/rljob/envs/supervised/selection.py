"""Selects the episodes of a stored run that are fit to be imitated."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rljob.storage import episode_files
from rljob.storage.folder import RunFolder, RunRecord
from rljob.storage.layout import SUSPECTS_FILE
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import StoredEpisodesSpec
from rljob_api.status import Phase

ANY_STEP = 2**53
# A task, as its environment's name and its id.
TaskKey = tuple[str, str]


class _Candidate(NamedTuple):
    reward: float
    file: str
    line: int


def open_run(folder: RunFolder, settings: StoredEpisodesSpec, field: str) -> RunRecord:
    """Returns the record of the run in `folder`. Refuses one that has no episodes of the kind that `settings` want."""
    try:
        record = folder.record()
    except Refusal:
        record = None
    if record is None:
        raise Refusal(Reason.DATA_NOT_FOUND, f"{field}: {folder.uri} is not a run's folder, or may not be read.")
    if "model" not in record.spec:
        raise Refusal(Reason.INVALID_DATA, f"{field}: {folder.uri} is not the run of a language model.")
    names = [environment["name"] for environment in record.spec["environments"]]
    if settings.environment and settings.environment not in names:
        raise Refusal(
            Reason.INVALID_DATA,
            f"{field}.environment: {folder.uri} has no {settings.environment}. It has: {', '.join(names)}.",
        )
    return record


def select(
    folder: RunFolder, settings: StoredEpisodesSpec, field: str, notice: Callable[[str], None]
) -> Iterator[tuple[str, Json]]:
    """Yields a name and the stored record of each episode to train on, and says how many others are left out, and why.

    Only training episodes are read, because those of an evaluation are about held-out tasks.
    """
    files = _training_files(folder, field, notice)
    suspects = {(line["environment"], line["task"]) for line in folder.lines(SUSPECTS_FILE, ANY_STEP)}
    left_out: Counter[str] = Counter()
    seen: set[bytes] = set()
    by_task: dict[TaskKey, list[_Candidate]] = defaultdict(list)
    for file, line, episode in _episodes(folder, files):
        if settings.environment not in (None, episode["environment"]):
            continue
        task = (episode["environment"], episode["task"])
        digest = hashlib.sha256(json.dumps(episode["messages"]).encode()).digest()[:16]
        cause = _why_unfit(episode, settings, task in suspects) or ("repeated another" if digest in seen else None)
        if cause:
            left_out[cause] += 1
            continue
        seen.add(digest)
        by_task[task].append(_Candidate(episode["reward"], file, line))

    chosen: set[tuple[str, int]] = set()
    for candidates in by_task.values():
        best = sorted(candidates, key=lambda candidate: -candidate.reward)[: settings.max_per_task]
        chosen.update((candidate.file, candidate.line) for candidate in best)
        left_out["were beyond maxPerTask"] += len(candidates) - len(best)
    causes = ", ".join(f"{count} {cause}" for cause, count in left_out.most_common() if count)
    total = len(chosen) + left_out.total()
    if not chosen:
        hint = " To select by reward, set minReward." if settings.min_reward is None else ""
        raise Refusal(
            Reason.INVALID_DATA,
            f"{field}: none of the {total} training episodes in {folder.uri} can be used: {causes or 'none is stored'}."
            f"{hint}",
        )
    others = f" Of the others, {causes}." if causes else ""
    notice(f"{folder.uri}: {len(chosen)} of {total} episodes are used, from {len(by_task)} tasks.{others}")
    for file, line, episode in _episodes(folder, sorted({file for file, _ in chosen})):
        if (file, line) in chosen:
            yield f"{file}, episode {line}", episode


def _training_files(folder: RunFolder, field: str, notice: Callable[[str], None]) -> list[str]:
    """Returns the names of the files of training episodes, with a notice if the run has others, or will have."""
    names = folder.names(episode_files.FOLDER)
    files = [name for name in names if name.startswith("train-") and episode_files.step_of(name) is not None]
    if not files:
        raise Refusal(
            Reason.INVALID_DATA,
            f"{field}: {folder.uri} has no training episodes. To sample some, run the job with mode: rollout.",
        )
    status = folder.status()
    if status and status.phase != Phase.SUCCEEDED:
        notice(f"{folder.uri} has not finished, so only the episodes of its {len(files)} steps so far are read.")
    elif status and len(files) < status.step:
        notice(f"{folder.uri} has kept the episodes of only {len(files)} of its {status.step} steps.")
    return files


def _episodes(folder: RunFolder, files: Sequence[str]) -> Iterator[tuple[str, int, Json]]:
    for file in files:
        for line, episode in enumerate(folder.lines(f"{episode_files.FOLDER}/{file}", ANY_STEP), 1):
            yield file, line, episode


def _why_unfit(episode: Json, settings: StoredEpisodesSpec, is_suspect_task: bool) -> str | None:
    """Returns why an episode is left out, in words that follow a count, or None if it is not."""
    if episode["reward"] is None or episode.get("error"):
        return "were faults"
    if settings.min_reward is not None:
        if episode["reward"] < settings.min_reward:
            return "were below minReward"
    elif not episode.get("success"):
        return "did not succeed" if episode.get("success") is False else "have no measure of success"
    if is_suspect_task or episode.get("suspect"):
        return "are suspect"
    if episode.get("truncated") or episode["stopReason"] in ("length", "context"):
        return "were cut off"
    if episode.get("unparsedToolCalls"):
        return "have a malformed tool call"
    if episode.get("branched"):
        return "are several conversations"
    if not episode.get("tools") and any(message["role"] == "tool" for message in episode["messages"]):
        return "were stored without their tools"
    return None
