"""Finds the formula that a reply in prose gives as its answer, for the `math` reward.

An answer is a list of formulas. It has several if the reply lists parts or alternatives, and none if the reply negates
its answer or asks a question.
"""

import re

from rljob.rewards import markers
from rljob.rewards.spans import Span, find_spans

# Matches the words between two formulas that are parts or alternatives of one answer: "and", "or", "to", "hours".
_CONNECTIVE = re.compile(
    rf"(?i)(?:\S+ ){{0,2}}\(?(?:and|{markers.HEDGE_WORDS}),?|to|\w+,|(?:hour|minute|f[eo]{{2}}t|dollar|pound)s?"
)
# Matches the words between two formulas that form an unevaluated calculation, such as "5 choose 2".
_CALCULATION = re.compile(
    r"(?i)\b(?:choose|raised|power|multiplied|divided|remainder|root|percent of|(?:less|more) than)\b|^to the$"
)
# Matches the words before a formula that is not itself the answer: a negation, a bound or an operation such as "twice".
_DENIAL_BEFORE = re.compile(
    r"(?i)(?:\b(?:not|cannot|never|nor|except|than|equal to|at least|at most|up to|between|above|below"
    r"|under|over|twice|nearly"
    r"|almost|anything but|divisible by|instead of|mentions|(?:root|factorial|half|multiple) of)"
    r"|n['\u2019]t)(?: be| equal)?$"
    r"|\bI (?:do not|don't) (?:think|know|believe)\b"
)
# Matches the words after such a formula: "is wrong", "or more", "and a half".
_DENIAL_AFTER = (
    r"(?i)(?:is|would be|seems) (?:not\b|wrong|incorrect)|isn.t|or (?:more|less|fewer|higher|lower)|and a half"
)
# Matches the preposition before a formula that only gives context, such as "in" before "3 days".
_PREPOSITION = re.compile(
    r"(?i)\b(?:in|after|for|per|on|during|from|with|within|across|among|step|by|into)(?: (?:the|all|each|those))?$"
)
# Matches a word that starts a side remark after the answer, as in "12 left after she sold 3".
_SIDE_REMARK = re.compile(
    r"(?i)\b(?:after|before|when|where|while|if|to|because|since|including|attained|over|for|in|at)\b|^and$"
)
_CONCLUSION = re.compile(r"(?i)\b(?:so|therefore|thus|which is|(?<!after )giving|to get|in total is|we get)\b")
# Matches an explanation after the answer: a remark in parentheses, a breakdown ("7: 3 red and 4 blue"), or a
# precision ("to 2 decimal places").
_EXPLANATION = (
    r"(?<=[\w$%]) \((?!or )[^()\\]*\b[a-z]{2,} [^()]*\)|(?<=\d)(?:[;:] | \u2014 )\d+ [a-z]{2}.*| to \d+ "
    r"(?:decimal|sig|s\.f|d\.p).*"
)
# Matches a sentence that poses a problem ("Find x", "What is ..."), unless it goes on to a result ("... to get 5").
_PROBLEM_STATEMENT = re.compile(
    r"(?i)(?:^|[,:$]\s*|\b(?:then|and)\s+)[\s*]*(?:find|compute|calculate|evaluate|determine|solve|simplify|factor|expand"
    r"|express|convert|give|enter|write|prove|round)\b(?!.*(?:to get|: (?:\w = )?[-\d.]+$))|^[\s*]*(?:what|which|how)\b"
)
# Matches a polite closing, such as "Let me know if ..." or "Does this help?".
_COURTESY = re.compile(r"(?i)\b(?:would you|let me know|can I|do you|hope th)|\b(?:does|is) (?:this|that)\b")


def announced_answer(remainder: str) -> list[str] | None:
    """Returns the answer at the start of `remainder`, which is the text after a phrase such as "the answer is".

    Returns None if its first sentence contains no formula.
    """
    sentence = markers.first_sentence(remainder)
    spans = find_spans(sentence)
    if not spans:
        return None
    # "Answer:" may introduce a whole worked solution, whose result is then at the end.
    starts_with_working = len(spans[0].before.split()) > 1 or re.match(r"1\. \w|Step ", remainder)
    concludes_later = re.search(r"[.\n]\s*(?:\d\. )?(?:So|Therefore|Thus)\b", remainder)
    if _trailing_number_lines(remainder) or (starts_with_working and concludes_later):
        return unmarked_answer(remainder)
    return [] if sentence.endswith("?") else _sentence_answer(sentence)


def unmarked_answer(reply: str) -> list[str]:
    """Returns the answer in the last sentence that has a formula. A reply that ends by posing a problem has none."""
    if numbers := _trailing_number_lines(reply):
        return numbers
    reply = re.sub(r"(?s)\[asy\].*?\[/asy\]", "", reply)[-4000:]  # Asymptote diagrams, as in the MATH dataset.
    reply = re.sub(r"\\(?:begin|end)\{(?:align|equation|gather)\w*\*?\}|&(?==)", "", reply)
    # Splitting consumes the punctuation. Question marks are doubled, so that one remains to identify a question.
    reply = re.sub(r"\?(?=\s|\Z)", "??", reply)
    reply = re.sub(r"[.\n]\s*Or ", " or ", reply)
    for sentence in reversed(markers.SENTENCE_END.split(reply)):
        if _COURTESY.search(sentence):
            continue
        if sentence.endswith("?") or _PROBLEM_STATEMENT.search(sentence):
            return []
        if find_spans(sentence):
            return _sentence_answer(sentence)
    return []


def _trailing_number_lines(text: str) -> list[str]:
    """Returns the last three lines if they contain only numbers, so that a list of guesses counts as a hedge."""
    lines = text.strip().splitlines()[-3:]
    return lines if len(lines) == 3 and all(re.fullmatch(r"[-\s\d.]+", line) for line in lines) else []


def _sentence_answer(sentence: str) -> list[str]:
    """Returns the answer in a sentence that has a formula: its main formula, and those connected to it, with units."""
    spans = find_spans(re.sub(_EXPLANATION, "", sentence)) or find_spans(sentence)
    first = last = _main_span_index(spans, sentence)
    while first > 0 and _CONNECTIVE.fullmatch(spans[first].before) and not spans[first - 1].before.endswith("from"):
        first -= 1
    while last + 1 < len(spans) and _CONNECTIVE.fullmatch(spans[last + 1].before):
        last += 1
    # The words that separate the answer from the neighbouring formula on either side.
    gaps = [spans[index].before for index in (first, last + 1) if 0 < index < len(spans)]
    is_unevaluated = any(_CALCULATION.search(gap) and len(gap.split()) < 6 and not gap.endswith("is") for gap in gaps)
    if is_unevaluated or _DENIAL_BEFORE.search(spans[first].before) or re.match(_DENIAL_AFTER, spans[last].after):
        return []
    return [span.with_unit() for span in spans[first : last + 1]]


def _main_span_index(spans: list[Span], sentence: str) -> int:
    """Returns the index of the formula that is most likely to be the answer.

    That is the last bold one; or else the sentence's subject ("So 42 is ..."); or else the last outside a side remark.
    """
    indices = range(len(spans))
    bold_texts = re.findall(r"\*\*(.+?)\*\*", sentence)
    bold = [index for index in indices if any(spans[index].formula.rstrip(",") in text for text in bold_texts)]
    if bold:
        return bold[-1]
    starts_with_formula = re.fullmatch(r"(?i)((so|thus|therefore|the number),? ?)*", spans[0].before)
    if starts_with_formula and re.match(r"is \w", spans[0].after):
        return 0
    affirmed = [index for index in indices if not _DENIAL_BEFORE.search(spans[index].before)]
    in_main_clause: list[int] = []
    for index in affirmed:
        words = spans[index].before
        is_predicate = re.search(r"(?<!that )(?<!it )\b(?:is|are)$", words) and "because" not in words
        is_aside = in_main_clause and _SIDE_REMARK.search(words) and not (is_predicate or _CONCLUSION.search(words))
        if not (is_aside or _PREPOSITION.search(words)):
            in_main_clause.append(index)
    return (in_main_clause or affirmed or indices)[-1]
