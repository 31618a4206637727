"""Separates a model's thinking from its answer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class ThinkingMarks:
    """The markup around a model's thinking."""

    open: str
    close: str
    answer: str = ""
    """What starts the answer, in a format whose replies are a series of channels, such as gpt-oss's."""


# These are recognised in the replies of every model, because a model may write marks that its chat template lacks.
COMMON_MARKS = (
    *(ThinkingMarks(f"<{tag}>", f"</{tag}>") for tag in ("think", "thinking", "thought", "reasoning", "scratchpad")),
    ThinkingMarks("[THINK]", "[/THINK]"),
    ThinkingMarks("<seed:think>", "</seed:think>"),
    ThinkingMarks("<|START_THINKING|>", "<|END_THINKING|>"),
    ThinkingMarks("<|channel>thought", "<channel|>"),
    ThinkingMarks("<|channel|>analysis<|message|>", "<|end|>", "<|channel|>final<|message|>"),
)


def strip_thinking(reply: str) -> str:
    """Returns the reply without its thinking, in which a model may try out answers that are not final.

    The result is the text after the last closing mark, up to any mark that is opened and never closed.
    """
    return split_thinking(reply)[1]


def split_thinking(reply: str, marks: Sequence[ThinkingMarks] = COMMON_MARKS) -> tuple[str, str]:
    """Returns a reply's thinking, without its marks, and the answer that `strip_thinking` returns."""
    opening = _any_of([mark.open for mark in marks])
    *earlier, last = re.split(_any_of([mark.answer or mark.close for mark in marks]), reply)
    answer, *unclosed = re.split(opening, last)
    thoughts = [re.split(opening, text)[-1] for text in earlier] + unclosed
    for mark in marks:
        if mark.answer and mark.open in reply:  # The next channel's header follows the closing mark.
            thoughts = [thought.partition(mark.close)[0] for thought in thoughts]
    return "\n".join(thought.strip("\n") for thought in thoughts if thought.strip()), answer


def end_of_leading_thinking(reply: str, marks: Sequence[ThinkingMarks], call_opener: re.Pattern[str]) -> int:
    """Returns the position after the thinking that precedes a reply's tool calls.

    Once a call has begun, marks are ordinary text, such as part of an argument. Channels are left to the tool parser,
    because a call is one of them.
    """
    paired = [mark for mark in marks if not mark.answer]
    closers = {mark.open: mark.close for mark in paired}
    any_mark = re.compile(_any_of([*closers, *closers.values()]))
    position = 0
    call = call_opener.search(reply)
    while mark := any_mark.search(reply, position):
        if call and call.start() < position:
            call = call_opener.search(reply, position)
        if call and call.start() < mark.start():
            break
        position = mark.end()
        if closer := closers.get(mark[0]):
            closed_at = reply.find(closer, position)
            if closed_at >= 0:
                position = closed_at + len(closer)
            elif not reply[: mark.start()].strip():  # Anywhere else, a mark that is never closed was only mentioned.
                return len(reply)
    return position


def _any_of(texts: Sequence[str]) -> str:
    return "|".join(map(re.escape, texts))
