"""The answers that a row accepts."""

from typing import Any

from rljob.rewards import cells
from rljob.rewards.answers import as_text, final_answer

# Where public sets keep the answer within an object: SQuAD, TriviaQA, Search-R1 and verl.
ANSWER_KEYS = (
    *("answer", "answers", "ground_truth", "golden_answers", "target", "targets", "text", "value", "aliases"),
    "normalized_aliases",
)


class UnclearReference(ValueError):
    """A reward cannot tell what a row's answer means. The message says how to settle it."""


def accepted_answers(value: Any, number_lists: bool = False) -> list[str]:
    """Unwraps lists and objects, also from text. With `number_lists`, text such as [1, 2] is one answer."""
    found = [answer for answer in _unwrapped(value, number_lists) if answer]
    if not found:
        raise UnclearReference(f"the answer {value!r:.80} is empty")
    return list(dict.fromkeys(found))


def _unwrapped(value: Any, number_lists: bool) -> list[str]:
    content = cells.parsed(value)
    if isinstance(content, dict):
        keys = [key for key in content if key.lower() in ANSWER_KEYS] or list(content)[: len(content) == 1]
        if not keys:
            way_out = "set config.literal" if isinstance(value, str) else "store it as text, and set config.literal"
            raise UnclearReference(
                f"the answer {value!r:.80} is an object. Name the part that is the answer in answerColumn, with a dot; "
                f"or for exact and regex to compare all of it, {way_out}"
            )
        content = [content[key] for key in keys]
    if not isinstance(content, list):
        return [] if content is None else [final_answer(content)]
    if isinstance(value, str) and not _holds_text(content) and len(content) != 1:
        if number_lists:
            return [as_text(value)]
        raise UnclearReference(
            f"the answer {value!r:.80} could be several answers, or one that is a list. "
            "For several, store them as strings; for one, set config.literal"
        )
    return [answer for item in content for answer in _unwrapped(item, number_lists)]


def _holds_text(items: list[Any]) -> bool:
    return any(_holds_text(item) if isinstance(item, list) else isinstance(item, str | dict) for item in items)
