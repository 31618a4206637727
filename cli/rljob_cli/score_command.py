"""Implements `rljob score`, which scores replies that the user supplies with a manifest's rewards."""

import json
from collections.abc import Iterator
from pathlib import Path

from rljob.driver import score_replies
from rljob.driver.score_replies import GivenReply, ReplyScore
from rljob.envs.dataset import tables
from rljob.jobs.inputs.workspace import Workspace
from rljob_api import redaction
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.manifest import RLJob
from rljob_api.reasons import Reason
from rljob_cli import terminal

STOP_REASONS = ("stop", "length")


def read_replies(reply: str | None, file: Path | None, task: int | None) -> list[GivenReply]:
    """Returns the replies from --reply or --replies. `task` is the position of the task for replies that name none."""
    if reply is not None and file is None:
        return [GivenReply(reply.encode(errors="replace").decode(), task or 0)]
    if reply is not None or file is None:
        raise Refusal(Reason.INVALID_OPTION, "Give either --reply TEXT or --replies FILE.")
    replies = list(_read_file(file, task))
    if not replies:
        raise Refusal(Reason.INVALID_OPTION, f"--replies: there are no replies in {file}.")
    return replies


def score(job: RLJob, file: Path, environment: str | None, replies: list[GivenReply], as_json: bool) -> None:
    """Scores the replies with the rewards of `environment` in the manifest `file`, and prints the results."""
    workspace = Workspace(file.absolute().parent, local=True)
    reply_scores = score_replies.score(job.spec, workspace, environment, replies, terminal.notice)
    results = [_to_json(reply, reply_score) for reply, reply_score in zip(replies, reply_scores, strict=True)]
    if as_json:
        print(json.dumps(results, indent=2))
        return
    for reply, result in zip(replies, results, strict=True):
        terminal.echo(_format_result(reply, result), "red" if result["error"] else "")


def _read_file(file: Path, default_task: int | None) -> Iterator[GivenReply]:
    try:
        stream = file.open("rb")
    except OSError as error:
        raise Refusal(Reason.INVALID_OPTION, f"--replies: {file} cannot be read: {error.strerror}.") from None
    with stream:
        for number, row in enumerate(tables.read(stream, str(file), ("reply", "task"), terminal.notice), 1):
            task = row.get("task", default_task or 0)
            stop_reason = row.get("stopReason") or "stop"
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


def _to_json(reply: GivenReply, reply_score: ReplyScore) -> Json:
    scored = reply_score.scored
    return {
        "task": reply.task,
        "rowId": reply_score.row_id,
        "reference": reply_score.reference,
        "reward": scored.reward,
        "rewards": scored.parts,
        "success": scored.success,
        "error": scored.error and redaction.redact(scored.error),
    }


def _format_result(reply: GivenReply, result: Json) -> str:
    subject = f"task {reply.task}, reply {_quote_tail(reply.text)}"
    if result["reference"]:
        subject += f", reference {_quote_tail(result['reference'])}"
    if result["error"]:
        return f"{subject}: fault, {result['error']}"
    parts = ", ".join(f"{label} {value:.3g}" for label, value in result["rewards"].items())
    outcome = {True: ", a success", False: ", no success", None: ""}[result["success"]]
    return f"{subject}: reward {result['reward']:.3g} ({parts}){outcome}"


def _quote_tail(text: str) -> str:
    return repr(text if len(text) <= 40 else f"…{text[-39:]}")
