"""`rljob score`: what a manifest's rewards give to some replies."""

import json
from collections.abc import Iterator
from pathlib import Path

from rljob.envs.dataset import tables
from rljob.jobs.inputs.workspace import Workspace
from rljob.jobs.language import score_replies
from rljob.jobs.language.score_replies import GivenReply, ReplyScore
from rljob_api import redaction
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.manifest import RLJob
from rljob_api.reasons import Reason
from rljob_cli import terminal

STOP_REASONS = ("stop", "length")


def replies_of(reply: str | None, file: Path | None, task: int | None) -> list[GivenReply]:
    """From the command's options. `task` is for replies that name none."""
    if reply is not None and file is None:
        return [GivenReply(reply.encode(errors="replace").decode(), task or 0)]
    if reply is not None or file is None:
        raise Refusal(Reason.INVALID_OPTION, "Give either --reply TEXT or --replies FILE.")
    if not (replies := list(_read(file, task))):
        raise Refusal(Reason.INVALID_OPTION, f"--replies: there are no replies in {file}.")
    return replies


def score(job: RLJob, file: Path, environment: str | None, replies: list[GivenReply], as_json: bool) -> None:
    workspace = Workspace(file.absolute().parent, local=True)
    verdicts = score_replies.score(job.spec, workspace, environment, replies, terminal.notice)
    results = [_result(reply, verdict) for reply, verdict in zip(replies, verdicts, strict=True)]
    if as_json:
        print(json.dumps(results, indent=2))
        return
    for reply, result in zip(replies, results, strict=True):
        terminal.say(_line(reply, result), "red" if result["error"] else "")


def _read(file: Path, default_task: int | None) -> Iterator[GivenReply]:
    try:
        stream = file.open("rb")
    except OSError as error:
        raise Refusal(Reason.INVALID_OPTION, f"--replies: {file} cannot be read: {error.strerror}.") from None
    with stream:
        for number, row in enumerate(tables.read(stream, str(file), ("reply", "task"), terminal.notice), 1):
            task, stop_reason = row.get("task", default_task or 0), row.get("stopReason") or "stop"
            if not isinstance(row.get("reply"), str):
                raise Refusal(
                    Reason.INVALID_OPTION, f"{file}, row {number} has no text under reply, only {', '.join(row)}."
                )
            if not str(task).isdecimal():
                raise Refusal(
                    Reason.INVALID_OPTION, f"{file}, row {number}: task is {task!r:.80}, not a position from 0."
                )
            if stop_reason not in STOP_REASONS:
                raise Refusal(Reason.INVALID_OPTION, f"{file}, row {number}: stopReason is neither stop nor length.")
            yield GivenReply(row["reply"].encode(errors="replace").decode(), int(task), stop_reason)


def _result(reply: GivenReply, verdict: ReplyScore) -> Json:
    scored = verdict.scored
    return {
        "task": reply.task,
        "rowId": verdict.row_id,
        "reference": verdict.reference,
        "reward": scored.reward,
        "rewards": scored.parts,
        "success": scored.success,
        "error": scored.error and redaction.hide(scored.error),
    }


def _line(reply: GivenReply, result: Json) -> str:
    about = f"task {reply.task}, reply {_short(reply.text)}"
    about += f", reference {_short(result['reference'])}" if result["reference"] else ""
    if result["error"]:
        return f"{about}: fault, {result['error']}"
    parts = ", ".join(f"{label} {score:.3g}" for label, score in result["rewards"].items())
    outcome = {True: ", a success", False: ", no success", None: ""}[result["success"]]
    return f"{about}: reward {result['reward']:.3g} ({parts}){outcome}"


def _short(text: str) -> str:
    return repr(text if len(text) <= 40 else f"…{text[-39:]}")
