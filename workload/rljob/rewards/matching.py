"""The rewards that compare text: `exact` and `regex`."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rljob.models.thinking import strip_thinking
from rljob.rewards import markers
from rljob.rewards.answers import as_text, final_answer
from rljob.rewards.references import accepted_answers

_ASCII_PUNCTUATION = str.maketrans({"\u2019": "'", "\u2212": "-"})
# Matches text inside emphasis, quotes, math delimiters or a code fence. The last group that matched is the text.
_WRAPPED = re.compile(
    r"(\*{1,3}|_{1,2}|`|\$|\"|')(.+)\1|[\u201c\u2018](.+)[\u201d\u2019]|\\[(\[](.+)\\[)\]]|```\w* (.+) ```"
)
# These lookarounds reject a match that is part of a longer word, such as "C" in "C++" or "can" in "can't".
_WORD_START = r"(?<![A-Za-z0-9]_)(?<![A-Za-z0-9\u00c0-\u052f])"
_WORD_END = r"(?![A-Za-z0-9\u00c0-\u052f+#]|_[A-Za-z0-9]|'t)"
# These reject a match that is part of a longer number or a formula, such as "5" in "1.5", "-5", "5/8" or "5\pi".
_NUMBER_START = r"(?<!\d[.,/:])(?<![-.^\u221a])(?<![a-z}^_]\{)"
_NUMBER_END = r"(?![.,/:^]\d|\\[a-z]|[\u221a\u03c0])"

_NAMES_THINKING = re.compile(r"[</\[|:](think|thought|reasoning|scratchpad|channel)", re.IGNORECASE)


def exact(
    completion: str,
    row: Mapping[str, Any],
    ignore_case: bool = False,
    *,
    literal: bool = False,
    stop_reason: str = "stop",
    stop_string: str = "",
) -> float:
    """Returns 1 if the whole reply or its marked answer equals `row["answer"]`, or any element if that is a list.

    Whitespace, emphasis, quotes and a final full stop are ignored. With `literal`, a reference that is text is never
    parsed as a list or an object.
    """
    reply = markers.MarkedReply.from_completion(completion, stop_reason, stop_string)
    answers = text_answers(row, literal)
    candidates = _whole_text(reply) + _marked_candidates(reply.without_decoration())
    return float(any(_equals_any(candidate, answers, ignore_case) for candidate in candidates))


def regex(
    completion: str,
    row: Mapping[str, Any],
    pattern: str | None = None,
    ignore_case: bool = False,
    *,
    literal: bool = False,
    answer_is_pattern: bool = False,
    completion_answer: str | None = None,
    messages: Sequence[Mapping[str, Any]] = (),
    stop_reason: str = "stop",
    stop_string: str = "",
) -> float:
    """Returns 1 if the reply matches `pattern`. If that has a group, its last match must capture `row["answer"]`.

    A pattern with a group reads the thinking only if it names the marks around it.

    Without a pattern, the reply must contain `row["answer"]` as a whole word or number. With `answer_is_pattern`, the
    reference itself is the regular expression to search for.
    """
    # Multiplying, unlike an `if`, raises for a mistyped config value such as the string "false".
    flags = re.DOTALL | re.IGNORECASE * ignore_case
    answer_text = strip_thinking(completion) if completion_answer is None else completion_answer
    if pattern is None:
        reply = markers.MarkedReply.from_completion(
            answer_text, stop_reason, stop_string, markers.last_prompt(messages)
        )
        texts = _marked_candidates(reply.without_decoration()) or _whole_text(reply)
        if not texts:
            return 0.0
        if answer_is_pattern:
            return float(any(re.search(as_text(row["answer"]), text, flags) for text in texts))
        return float(any(_contains(texts[0], reference, flags) for reference in text_answers(row, literal)))

    compiled = re.compile(pattern, flags)
    if compiled.groups and not _NAMES_THINKING.search(pattern):
        completion = answer_text
    # The pattern may include the stop string, for example a closing tag, so it is also tried with that left in.
    matches = list(compiled.finditer(completion.removesuffix(stop_string))) or list(compiled.finditer(completion))
    if not compiled.groups:
        return float(bool(matches))
    if stop_reason in markers.TRUNCATED_STOP_REASONS:
        matches = [match for match in matches if match.end(1) < len(completion)]
    if not matches:
        return 0.0
    last_match = matches[-1]
    captured = (last_match[1] or "").strip()
    candidates = [captured]
    if last_match.end(1) == last_match.end():
        # A dot also matches line breaks, so a group at the end of the pattern captures all further lines.
        candidates.append(captured.partition("\n")[0])
    return float(any(_equals_any(candidate, text_answers(row, literal), ignore_case) for candidate in candidates))


def text_answers(row: Mapping[str, Any], literal: bool) -> list[str]:
    """Returns the answers that `exact` and `regex` accept.

    A reference that is the text of a list or an object gives both the answers inside it and that whole text. With
    `literal`, it gives only the whole text.
    """
    reference = row["answer"]
    if literal:
        return [final_answer(answer) for answer in (reference if isinstance(reference, list) else [reference])]
    return accepted_answers(reference) + ([reference.strip()] if isinstance(reference, str) else [])


def _equals_any(candidate: str, answers: Sequence[str], ignore_case: bool) -> bool:
    """Returns whether a candidate equals one of the answers, apart from formatting."""

    def normalize(text: str) -> str:
        text = " ".join(unicodedata.normalize("NFC", text).translate(_ASCII_PUNCTUATION).split())
        if re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+", text):  # Thousands separators.
            text = text.replace(",", "")
        # Drops trailing zeros, as in 5.00, 0.250 or 2.50. Text such as 3.10, which may be a version, keeps them.
        text = re.sub(r"^(-?\d+)\.00?$|^(-?0\.\d*[1-9]|-?\d+\.[5-9])0+$", r"\1\2", text)
        return text.casefold() if ignore_case else text

    accepted = {normalize(re.sub(r"(?<=\w)\.$", "", answer)) for answer in answers} | set(map(normalize, answers))
    return any(normalize(variant) in accepted for variant in _unwrapped_variants(" ".join(candidate.split())))


def _unwrapped_variants(text: str) -> Iterator[str]:
    """Yields the text, and then what remains as final punctuation, emphasis and quotes are removed layer by layer."""
    for _ in range(8):
        yield text
        if wrapped := _WRAPPED.fullmatch(text):
            text = wrapped[wrapped.lastindex or 0].strip()
        else:
            # An ellipsis stays, and so does the "!" of a factorial.
            text = re.sub(r"(?<!\.)\.$|(?<=[^\W\d])!$|\u3002$", "", text)


def _whole_text(reply: markers.MarkedReply) -> list[str]:
    """Returns the whole reply as the only candidate, or no candidate if the reply was truncated."""
    return [] if reply.truncated else [reply.text]


def _marked_candidates(reply: markers.MarkedReply) -> list[str]:
    """Returns the possible extents of the reply's marked answer, the fullest first, or [] if it marks none.

    There are several because a full stop may either end the answer or belong to it, as in "E. coli".
    """
    if correction := reply.after_retraction():
        corrected_candidates = _marked_candidates(correction)
        if corrected_candidates:
            return corrected_candidates
    boxes, _ = reply.boxed()
    if boxes:
        text = markers.strip_text_commands(", ".join(boxes))
        unescaped = re.sub(r"\\([ %$&_#])|\{(,)\}", r"\1\2", text)
        return [unescaped, text]
    if hash_line := reply.after_hashes():
        return [hash_line]
    remainders = reply.after_announcements()
    if not remainders:
        return []
    line = remainders[0].partition("\n")[0]
    # The space after an initial is replaced by NUL meanwhile, so that its full stop does not end the sentence.
    sentence = markers.first_sentence(re.sub(r"\b([A-Z])\. ", "\\1.\0", remainders[0])).replace("\0", " ")
    # The sentence with its full stop, and with any quote or emphasis that closes after it.
    with_punctuation = line[: len(sentence) + 3].strip()
    without_reason = re.split(r",? (?:because|since) ", sentence)[0]
    return [line, sentence, with_punctuation, with_punctuation[:-1], without_reason]


def _contains(text: str, answer: str, flags: int) -> bool:
    """Returns whether the text contains the answer as a whole word or number, and not directly after a negation."""
    answer = re.sub(r"^(-?\d+)\.0$", r"\1", unicodedata.normalize("NFC", answer))
    pattern = _WORD_START
    if answer[0].isdigit():
        pattern += _NUMBER_START
    pattern += r"\s+".join(map(re.escape, answer.split()))
    if answer.lstrip("-").isdigit():
        pattern += r"(?:\.0+)?"
    pattern += _WORD_END
    if answer[-1].isdigit():
        pattern += _NUMBER_END
    text = unicodedata.normalize("NFC", text).translate(_ASCII_PUNCTUATION)
    matches = re.finditer(pattern, text, flags)
    return any(not re.search(r"(?i)(?:\bnot|\bnever|n't) \W*$", text[: match.start()][-20:]) for match in matches)
