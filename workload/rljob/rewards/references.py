"""Reads the accepted answers out of a dataset row's reference, which may be a list or an object."""

from typing import Any

from rljob.rewards import cells
from rljob.rewards.answers import as_text, final_answer

# The keys under which public datasets (SQuAD, TriviaQA, Search-R1 and verl's) store the answer inside an object.
ANSWER_KEYS = (
    "answer",
    "answers",
    "ground_truth",
    "golden_answers",
    "target",
    "targets",
    "text",
    "value",
    "aliases",
    "normalized_aliases",
)


class UnclearReference(ValueError):
    """A row's reference answer is empty or ambiguous. The message says how to fix that."""


def accepted_answers(value: Any, number_lists: bool = False) -> list[str]:
    """Returns the distinct answers in a reference, by unwrapping lists and objects, even if they are stored as text.

    Text such as "[1, 2]" is ambiguous, and raises `UnclearReference`. With `number_lists`, it is a single answer.
    """
    answers = [answer for answer in _unwrap(value, number_lists) if answer]
    if not answers:
        raise UnclearReference(f"the answer {value!r:.80} is empty")
    return list(dict.fromkeys(answers))


def _unwrap(value: Any, number_lists: bool) -> list[str]:
    content = cells.parse_structured(value)
    if isinstance(content, dict):
        keys = [key for key in content if key.lower() in ANSWER_KEYS or len(content) == 1]
        if not keys:
            fix = "set config.literal" if isinstance(value, str) else "store it as text, and set config.literal"
            raise UnclearReference(
                f"the answer {value!r:.80} is an object. Name the part that is the answer in answerColumn, with a dot; "
                f"or for exact and regex to compare all of it, {fix}"
            )
        content = [content[key] for key in keys]
    if not isinstance(content, list):
        return [] if content is None else [final_answer(content)]
    if isinstance(value, str) and not _contains_text(content) and len(content) != 1:
        if number_lists:
            return [as_text(value)]
        raise UnclearReference(
            f"the answer {value!r:.80} could be several answers, or one that is a list. "
            "For several, store them as strings; for one, set config.literal"
        )
    return [answer for element in content for answer in _unwrap(element, number_lists)]


def _contains_text(elements: list[Any]) -> bool:
    """Returns whether a list contains a string or an object at any depth."""
    return any(
        _contains_text(element) if isinstance(element, list) else isinstance(element, str | dict)
        for element in elements
    )
