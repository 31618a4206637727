"""Rewards that compare a reply with the task's answer."""

import logging
import re
import string
import unicodedata
from collections.abc import Mapping
from typing import Any

from rljob.envs.answers import after_thinking, as_text, final_answer, marked_answer
from rljob.envs.numbers import readings

# A word that is no LaTeX command, or a sign that the formula within is marked.
_PROSE = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{2}|[\n$:]|\\boxed|\\[(\[]")


def math(completion: str, row: Mapping[str, Any]) -> float:
    """1 if the reply's final answer equals `row["answer"]` as mathematics, or one of them if that is a list."""
    from math_verify import parse, verify

    logging.getLogger("math_verify").setLevel(logging.CRITICAL)
    stated = _stated_answer(after_thinking(completion).replace("\u2212", "-"))
    is_formula = stated and not _PROSE.search(stated)
    given = (parse(f"${readings(stated)[-1]}$") if is_formula else None) or parse(stated)
    answers = row["answer"] if isinstance(row["answer"], list) else [row["answer"]]
    references = [_parse_reference(each) for answer in answers for each in readings(final_answer(answer))]
    return float(any(verify(reference, given) for reference in references))


def _parse_reference(answer: str) -> Any:
    from math_verify import parse

    # A bare answer is LaTeX. In a worked solution, the answer must first be found.
    is_solution = "$" in answer or "\\boxed" in answer or re.search(r"[A-Za-z]{2,} \S+ \S", answer)
    first, second = (answer, f"${answer}$") if is_solution else (f"${answer}$", answer)
    if not (parsed := parse(first) or parse(second)):
        raise ValueError(f"the reference answer {answer[:80]!r} cannot be read as mathematics")
    return parsed


def _stated_answer(reply: str) -> str:
    """What stands in <answer> tags, or after #### as GSM8K's prompts ask. In Markdown, those marks begin a heading."""
    if "<answer>" in reply:
        reply = reply.rpartition("<answer>")[2].partition("</answer>")[0]
    _, mark, rest = reply.rpartition("####")
    line, _, below = rest.strip().partition("\n")
    is_answer = mark and "\\boxed" not in reply and not (below and _PROSE.search(line.replace("$", "")))
    return (line if is_answer else reply).strip().removesuffix(".")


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
    letters = string.ascii_uppercase[: len(options) or 26]
    return float(
        _picked_letter(marked_answer(completion), options, letters) == _right_letter(row["answer"], options, letters)
    )


def _picked_letter(reply: str, options: list[str], letters: str) -> str | None:
    reply = reply.replace("*", "").strip()
    # As a word, I is seldom a choice.
    letter = f"(?!I [a-z])[{letters}]"
    if alone := re.fullmatch(rf"\(?((?i:{letter}))[).:]?|\(?({letter})[).:] [^\n]*", reply):
        return None if re.search(rf"\s\(?{letter}[).:]\s", reply) else (alone[1] or alone[2]).upper()
    for word in ("answer", "option|choice"):
        pattern = (
            rf"(?i:(?:{word})(?: is)?\W*(?:option |choice )?)\(?({letter})\b(\)?\s*(?:,|/|or|and)\s*\(?{letter}\b)?"
        )
        if stated := re.findall(pattern, reply):
            hedged = stated[-1][1] or (word != "answer" and len({each for each, _ in stated}) > 1)
            return None if hedged else str(stated[-1][0])
    return letters[options.index(reply)] if reply in options[: len(letters)] else None


def _right_letter(answer: Any, options: list[str], letters: str) -> str:
    text = as_text(answer)
    if (letter := re.fullmatch(r"\(?([A-Za-z])[).]?", text)) and letter[1].upper() in letters:
        return letter[1].upper()
    if isinstance(answer, str) and text in options:
        return letters[options.index(text)]
    if text.isdecimal() and int(text) < len(options):
        return letters[int(text)]
    raise ValueError(f"the answer {text[:80]!r} is neither a letter, nor in a list in the column choices or options")


def _is_answer(given: str, row: Mapping[str, Any], ignore_case: bool) -> float:
    def tidy(text: str) -> str:
        text = " ".join(unicodedata.normalize("NFC", text).split())
        return text.casefold() if ignore_case else text

    answers = row["answer"] if isinstance(row["answer"], list) else [row["answer"]]
    return float(tidy(given) in {tidy(final_answer(answer)) for answer in answers})
