"""The rewards that compare text: `exact` and `regex`."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rljob.rewards import marks
from rljob.rewards.answers import as_text, final_answer
from rljob.rewards.references import accepted_answers

_TYPOGRAPHY = str.maketrans({"\u2019": "'", "\u2212": "-"})
_WRAPPED = re.compile(
    r"(\*{1,3}|_{1,2}|`|\$|\"|')(.+)\1|[\u201c\u2018](.+)[\u201d\u2019]|\\[(\[](.+)\\[)\]]|```\w* (.+) ```"
)
# What would make a match part of a longer word or number.
_BEFORE = r"(?<![A-Za-z0-9]_)(?<![A-Za-z0-9\u00c0-\u052f])"
_AFTER = r"(?![A-Za-z0-9\u00c0-\u052f+#]|_[A-Za-z0-9]|'t)"
_BEFORE_NUMBER = r"(?<!\d[.,/:])(?<![-.^\u221a])(?<![a-z}^_]\{)"
_AFTER_NUMBER = r"(?![.,/:^]\d|\\[a-z]|[\u221a\u03c0])"


def exact(
    completion: str,
    row: Mapping[str, Any],
    ignore_case: bool = False,
    *,
    literal: bool = False,
    stop_reason: str = "stop",
    stop_string: str = "",
) -> float:
    """1 if the reply, or what it marks as its answer, is `row["answer"]`, or one of them if that is a list.

    Spacing, emphasis, quotes and a full stop do not count. With `literal`, an answer is never taken for a list.
    """
    reply = marks.MarkedReply.of(completion, stop_reason, stop_string)
    answers = text_answers(row, literal)
    readings = [reply.text] * (not reply.cut_off) + _marked(reply.undecorated())
    return float(any(is_answer(stated, answers, ignore_case) for stated in readings))


def regex(
    completion: str,
    row: Mapping[str, Any],
    pattern: str | None = None,
    ignore_case: bool = False,
    *,
    literal: bool = False,
    answer_is_pattern: bool = False,
    messages: Sequence[Mapping[str, Any]] = (),
    stop_reason: str = "stop",
    stop_string: str = "",
) -> float:
    """1 if the reply holds `pattern`, whose group, if it has one, must capture the answer in its last match.

    Without a pattern, the reply must hold `row["answer"]` as a whole word or number.
    """
    flags = re.DOTALL | re.IGNORECASE * ignore_case
    if pattern is None:
        reply = marks.MarkedReply.of(completion, stop_reason, stop_string, marks.last_prompt(messages))
        texts = _marked(reply.undecorated()) or [reply.text] * (not reply.cut_off)
        if answer_is_pattern:
            return float(any(re.search(as_text(row["answer"]), text, flags) for text in texts))
        return float(any(_holds(text, answer, flags) for text in texts[:1] for answer in text_answers(row, literal)))

    # A pattern may or may not spell the stop string, as one for a closing tag does.
    compiled = re.compile(pattern, flags)
    matches = list(compiled.finditer(completion.removesuffix(stop_string))) or list(compiled.finditer(completion))
    if not compiled.groups:
        return float(bool(matches))
    if stop_reason in marks.CUT_OFF:
        matches = [match for match in matches if match.end(1) < len(completion)]
    captured = (matches[-1][1] or "").strip() if matches else ""
    # A dot matches a line break too, so a group at the pattern's end takes all further lines.
    readings = (
        (captured, captured.partition("\n")[0]) if matches and matches[-1].end(1) == matches[-1].end() else (captured,)
    )
    return float(bool(matches) and any(is_answer(text, text_answers(row, literal), ignore_case) for text in readings))


def text_answers(row: Mapping[str, Any], literal: bool) -> list[str]:
    """What `exact` and `regex` accept. A cell that spells a list or an object also counts as it stands."""
    answer = row["answer"]
    if literal:
        return [final_answer(each) for each in (answer if isinstance(answer, list) else [answer])]
    return accepted_answers(answer) + ([answer.strip()] if isinstance(answer, str) else [])


def is_answer(stated: str, answers: Sequence[str], ignore_case: bool) -> bool:
    def tidy(text: str) -> str:
        text = " ".join(unicodedata.normalize("NFC", text).translate(_TYPOGRAPHY).split())
        text = text.replace(",", "") if re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+", text) else text
        text = re.sub(r"^(-?\d+)\.00?$|^(-?0\.\d*[1-9]|-?\d+\.[5-9])0+$", r"\1\2", text)
        return text.casefold() if ignore_case else text

    accepted = {tidy(re.sub(r"(?<=\w)\.$", "", answer)) for answer in answers} | set(map(tidy, answers))
    return any(tidy(variant) in accepted for variant in _undressed(" ".join(stated.split())))


def _undressed(text: str) -> Iterator[str]:
    """The text, and what is left of it as a full stop, emphasis and quotes come off one by one."""
    for _ in range(8):
        yield text
        if wrapped := _WRAPPED.fullmatch(text):
            text = wrapped[wrapped.lastindex or 0].strip()
        else:
            text = re.sub(r"(?<!\.)\.$|(?<=[^\W\d])!$|\u3002$", "", text)


def _marked(reply: marks.MarkedReply) -> list[str]:
    """The readings of what a reply marks, from the longest. A full stop may belong to the answer, as in E. coli."""
    if (correction := reply.corrected()) and (corrected := _marked(correction)):
        return corrected
    if boxes := reply.boxed()[0]:
        text = marks.without_text_commands(", ".join(boxes))
        return [re.sub(r"\\([ %$&_#])|\{(,)\}", r"\1\2", text), text]
    if line := reply.after_hashes():
        return [line]
    for rest in reply.announced()[:1]:
        line = rest.partition("\n")[0]
        sentence = marks.first_sentence(re.sub(r"\b([A-Z])\. ", "\\1.\0", rest)).replace("\0", " ")
        closed = line[: len(sentence) + 3].strip()
        return [line, sentence, closed, closed[:-1], re.split(r",? (?:because|since) ", sentence)[0]]
    return []


def _holds(text: str, answer: str, flags: int) -> bool:
    answer = re.sub(r"^(-?\d+)\.0$", r"\1", unicodedata.normalize("NFC", answer))
    before = _BEFORE + _BEFORE_NUMBER * answer[0].isdigit()
    after = r"(?:\.0+)?" * answer.lstrip("-").isdigit() + _AFTER + _AFTER_NUMBER * answer[-1].isdigit()
    words = r"\s+".join(map(re.escape, answer.split()))
    text = unicodedata.normalize("NFC", text).translate(_TYPOGRAPHY)
    matches = re.finditer(before + words + after, text, flags)
    return any(not re.search(r"(?i)(?:\bnot|\bnever|n't) \W*$", text[: match.start()][-20:]) for match in matches)
