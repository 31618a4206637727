"""Shows in `rljob check` which tokens of a demonstration are trained."""

import itertools
from collections.abc import Sequence

import numpy as np

from rljob.envs.supervised.demonstrations import Demonstration
from rljob.envs.supervised.table import MEASURED_ROWS
from rljob.envs.tasks import TaskSplits
from rljob.episodes import Row
from rljob.models.chat import ChatTokenizer
from rljob_api.base import Json

# The most characters that are shown of one stretch of trained or untrained tokens, and the most stretches of a task.
MAX_SHOWN_CHARACTERS = 600
MAX_SHOWN_SPANS = 12
TRAINED_START = "[["
TRAINED_END = "]]"


def describe_first_task(
    splits: TaskSplits, chat: ChatTokenizer, max_length: int, tools: Sequence[Json] = ()
) -> list[list[Json]]:
    """Returns each row of the first usable task, as stretches of `text` that are all `trained` or all not."""
    tasks = splits.train or splits.held_out
    if not tasks:
        return []
    demonstration = Demonstration.of(tasks[0]).with_default_tools(tools)
    return [_spans(row, chat) for row in demonstration.rows(chat, max_length)]


def _spans(row: Row, chat: ChatTokenizer) -> list[Json]:
    spans = []
    for trained, pairs in itertools.groupby(
        zip(row.sampled_T.tolist(), row.tokens_T.tolist(), strict=True), lambda pair: pair[0]
    ):
        tokens = [token for _, token in pairs]
        text = chat.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        spans.append({"trained": trained, "tokens": len(tokens), "text": text})
    return spans


def report(rows: Sequence[Sequence[Json]], splits: TaskSplits) -> Json:
    """Returns the fields that `rljob check --json` has for demonstrations. `rows` are from `describe_first_task`."""
    percentiles = np.percentile(splits.prompt_tokens[:MEASURED_ROWS], [50, 90, 99, 100], method="higher").tolist()
    return {"rowTokens": dict(zip(("p50", "p90", "p99", "max"), percentiles, strict=True)), "trainedRows": rows}


def report_lines(report: Json) -> list[str]:
    """Returns the lines that `rljob check` prints for the fields of `report`."""
    lines = ["Tokens in a row: median {p50}, 90% {p90}, 99% {p99}, longest {max}.".format(**report["rowTokens"])]
    rows = report["trainedRows"]
    if not rows:
        return lines
    if len(rows) > 1:
        lines.append(f"The template rewrites earlier turns, so the first task is {len(rows)} rows. This is the last.")
    lines.append(f"Only the tokens between {TRAINED_START} and {TRAINED_END} are trained:")
    text = "".join(map(_format_span, rows[-1][:MAX_SHOWN_SPANS]))
    if len(rows[-1]) > MAX_SHOWN_SPANS:
        text += "\n[... --json has all of it]"
    return [*lines, *(f"  {line}" for line in text.splitlines())]


def _format_span(span: Json) -> str:
    text: str = span["text"]
    if len(text) > MAX_SHOWN_CHARACTERS:
        half = MAX_SHOWN_CHARACTERS // 2
        text = f"{text[:half]}[...]{text[-half:]}"
    return f"{TRAINED_START}{text}{TRAINED_END}" if span["trained"] else text
