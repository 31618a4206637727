"""Rewards that compare a reply with the task's answer."""

import logging
import re
import string
import unicodedata
from collections.abc import Mapping
from typing import Any

from rljob.envs.answers import after_thinking, as_text, final_answer, marked_answer

_NUMBER = re.compile(r"-?\d[\d,]*\.?\d*")


def math(completion: str, row: Mapping[str, Any]) -> float:
    """1 if the reply's final answer equals `row["answer"]` as mathematics, else 0."""
    from math_verify import parse, verify

    logging.getLogger("math_verify").setLevel(logging.CRITICAL)
    answer = final_answer(row["answer"])
    if _NUMBER.fullmatch(answer) or "$" in answer or "\\boxed" in answer or re.search(r"[A-Za-z]{2,} \S+ \S", answer):
        expected = parse(answer) or parse(f"${answer}$")
    else:
        expected = parse(f"${answer}$") or parse(answer)
    if not expected:
        raise ValueError(f"the reference answer {answer[:80]!r} cannot be read as mathematics")
    return float(verify(expected, parse(_stated_answer(after_thinking(completion)))))


def _stated_answer(reply: str) -> str:
    """GSM8K's prompts ask for the answer after ####. In Markdown, the same marks begin a heading."""
    stated = re.findall(r"####[ \t]*(\$?-?[\d\\.][^\n]{0,40})\s*$", reply)
    return stated[-1] if stated and "\\boxed" not in reply else reply


def exact(completion: str, row: Mapping[str, Any], ignore_case: bool = False) -> float:
    """1 if the reply's answer is `row["answer"]`, or one of them if that is a list. Spacing does not count."""
    return _is_answer(marked_answer(completion), row, ignore_case)


def regex(completion: str, row: Mapping[str, Any], pattern: str | None = None, ignore_case: bool = False) -> float:
    """1 if the reply holds the pattern, which by default is `row["answer"]`.

    If a given pattern has a group, that must also capture the answer, in its last match.
    """
    compiled = re.compile(
        as_text(row["answer"]) if pattern is None else pattern, re.DOTALL | re.IGNORECASE * ignore_case
    )
    matches = list(compiled.finditer(completion))
    if matches and pattern is not None and compiled.groups:
        return _is_answer(matches[-1][1] or "", row, ignore_case)
    return float(bool(matches))


def choice(completion: str, row: Mapping[str, Any]) -> float:
    """1 if the reply picks the right letter and no other.

    `row["answer"]` is a letter; or, beside a list in `choices` or `options`, a position from 0 or an option's text.
    """
    listed = row.get("choices") or row.get("options")
    options = [as_text(option) for option in listed] if isinstance(listed, list) else []
    reply = marked_answer(completion).replace("*", "").strip()
    stated = re.findall(r"(?i:answer|option|choice)(?i: is)?\W*([A-Z])\b(\)?\s*(?:,|/|or|and)\s*\(?[A-Z]\b)?", reply)
    if alone := re.fullmatch(r"\(?([A-Za-z])[).:]?|\(?([A-Z])[).:] [^\n]*", reply):
        picked = None if re.search(r"\s\(?[A-Z][).]\s", reply) else (alone[1] or alone[2]).upper()
    elif stated:
        picked = None if stated[-1][1] else stated[-1][0]
    else:
        picked = string.ascii_uppercase[options.index(reply)] if reply in options else None
    return float(picked == _right_letter(row["answer"], options))


def _right_letter(answer: Any, options: list[str]) -> str:
    text = as_text(answer)
    if letter := re.fullmatch(r"\(?([A-Za-z])[).]?", text):
        return letter[1].upper()
    if text in options and not isinstance(answer, int):
        return string.ascii_uppercase[options.index(text)]
    if text.isdecimal() and int(text) < len(options):
        return string.ascii_uppercase[int(text)]
    raise ValueError(f"the answer {text[:80]!r} is neither a letter, nor in a list in the column choices or options")


def _is_answer(given: str, row: Mapping[str, Any], ignore_case: bool) -> float:
    def tidy(text: str) -> str:
        text = " ".join(unicodedata.normalize("NFC", text).split())
        return text.casefold() if ignore_case else text

    answers = row["answer"] if isinstance(row["answer"], list) else [row["answer"]]
    return float(tidy(given) in {tidy(final_answer(answer)) for answer in answers})
