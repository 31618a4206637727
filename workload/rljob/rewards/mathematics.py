"""The `math` reward: finds a reply's final answer, and judges it by the kind of the reference."""

import math as arithmetic
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rljob.rewards import algebra, marks, numbers, prose, units, values
from rljob.rewards.references import UnclearReference, accepted_answers
from rljob.rewards.spans import NUMBER_WORDS, is_word
from rljob.rewards.units import Quantity
from rljob.rewards.values import Number

LONGEST_ANSWER = 2000


def math(
    completion: str,
    row: Mapping[str, Any],
    *,
    allow_unevaluated: bool = False,
    tolerance: float | None = None,
    decimal_mark: str | None = None,
    messages: Sequence[Mapping[str, Any]] = (),
    stop_reason: str = "stop",
    stop_string: str = "",
) -> float:
    """1 if the reply's final answer equals `row["answer"]`, or one of them if that is a list.

    `allow_unevaluated` accepts a calculation, such as 6 \\times 7 for 42. `tolerance` is relative to the reference.
    `decimal_mark` is "." or ",", for numbers such as 18.000.
    """
    prompt = marks.last_prompt(messages)
    reply = marks.MarkedReply.of(completion, stop_reason, stop_string, prompt).undecorated()
    grader = Grader(allow_unevaluated, tolerance, decimal_mark, prompt)
    return float(any(grader.accepts(reply, reference) for reference in reference_formulas(row["answer"])))


def reference_formulas(answer: Any) -> list[str]:
    """The row's answers, each taken out of its worked solution if it is in one."""
    found = []
    for text in accepted_answers(answer, number_lists=True):
        text = re.sub(r"(?i)^(?:the )?(?:final )?answer(?: is:?|:)", "", text).strip()
        boxes, _ = marks.MarkedReply(text, cut_off=False).boxed()
        has_sentence = re.search(r"(?:^|\s)[A-Za-z]+ [a-z]{2,} .*\d", marks.without_text_commands(text))
        is_solution = has_sentence and not re.match(r"[-$\\(\d]", text)
        stated = boxes or (is_solution and _stated_formulas(marks.MarkedReply(text, cut_off=False))) or [text]
        found.append(values.normalised(", ".join(stated)))
    if not any(found):
        raise UnclearReference(f"the answer {answer!r:.80} holds no formula")
    return [formula for formula in found if formula]


def _stated_formulas(reply: marks.MarkedReply) -> list[str]:
    """The reply's final answer. There are several if it lists them, or hedges."""
    if (correction := reply.corrected()) and (corrected := _stated_formulas(correction)):
        return corrected
    boxes, rest = reply.boxed()
    if not boxes and (line := reply.after_hashes()):
        return prose.announced_answer(line) or [line]
    announced = (prose.announced_answer(text) for text in rest.announced())
    if (formulas := next((each for each in announced if each is not None), None)) is not None:
        return formulas
    if boxes or reply.cut_off:
        return [formula for box in boxes for formula in _within_box(box)]
    has_words = any(map(is_word, re.findall(r"(?<![\\\w])(?<!begin\{)(?<!end\{)[^\W\d_]+", reply.text)))
    is_bare = not (has_words or re.search(r"[\n?\u2192]|(?<!\\)!|[A-Za-z]:", reply.text.strip()))
    return [reply.text] if is_bare else prose.unmarked_answer(reply.text)


def _within_box(box: str) -> list[str]:
    """A box may hold an option's letter before its formula, or a sentence around it."""
    text = re.sub(r"^\([A-E]\)[\s\\]*(?=[-\d]|\\[a-z])", "", marks.without_text_commands(box, " ").strip())
    is_sentence = re.match(r"[A-Z][a-z]+[ :].*\d", text) or (re.search(r"\d\W* \(?or .*\d", text) and "=" not in text)
    return prose.unmarked_answer(text) if is_sentence else [text]


def _stated_texts(reply: marks.MarkedReply) -> list[str]:
    """The readings of a reply whose answer has words in it."""
    boxes, _ = reply.boxed()
    if boxes:
        return [", ".join(boxes)]
    if marked := reply.after_hashes() or next(map(marks.first_sentence, reply.announced()), None):
        return [marked, re.split(r",? (?:because|since|as) |(?<=^[Yy]es),|(?<=^[Nn]o),", marked)[0]]
    if reply.cut_off:
        return []
    sentences = [sentence for sentence in marks.SENTENCE_END.split(reply.text) if sentence.strip()] or [""]
    verdict = re.match(r"(?i)\W*(yes|no|true|false)[*]*[,.]", reply.text)
    predicate = "" if marks.NEGATION.search(sentences[-1]) else re.split(r"\b(?:is|was|be|on) ", sentences[-1])[-1]
    return [reply.text, predicate, *([verdict[1]] if verdict else [])]


@dataclass(frozen=True)
class Grader:
    """Judges the replies to one prompt, under the reward's config."""

    allow_unevaluated: bool
    tolerance: float | None
    decimal_mark: str | None
    prompt: str

    def accepts(self, reply: marks.MarkedReply, reference: str) -> bool:
        for read in (values.calendar_date, values.words):
            if (right := read(reference)) is not None and reference.lower() not in NUMBER_WORDS:
                texts = [values.normalised(text[:LONGEST_ANSWER]) for text in _stated_texts(reply)]
                return any(read(_without_option_text(text, reference)) == right for text in texts)
        stated = [values.normalised(text) for text in _stated_formulas(reply)]
        if not stated or sum(map(len, stated)) > LONGEST_ANSWER:
            return False
        if len(stated) > 1 and self._is_right(", ".join(stated), reference):
            return True
        return all(self._is_right(text, reference) for text in stated)

    def _is_right(self, given: str, reference: str) -> bool:
        given, reference = (str(NUMBER_WORDS.get(text.lower(), text)) for text in (given, reference))
        if given.replace(" ", "") == reference.replace(" ", "") and not re.search(r"\d \d", given + "|" + reference):
            return True
        if right_time := values.clock_time(reference):
            return _is_same_time(values.clock_time(given), right_time)
        if right_digits := values.in_base(reference):
            return values.in_base(given) == right_digits or given.upper() == right_digits[0]
        if digits := values.in_base(given):
            is_asked_for = re.search(rf"base[- $]+{digits[1]}\b", self.prompt)
            return digits[0] == reference.upper() and (digits[1] == 10 or bool(is_asked_for))
        if values.clock_time(given) and ":" not in reference:
            return False
        return any(
            self._is_same_quantity(Quantity.of(ours), Quantity.of(theirs))
            for ours in self._exact_and_rounded(given)
            for theirs in reference.split("\\approx")
        )

    def _exact_and_rounded(self, given: str) -> list[str]:
        """Both sides of ≈ count, unless they are two guesses."""
        sides = [side.strip() for side in given.split("\\approx")]
        first, last = (self._number(Quantity.of(side).formula.rpartition("=")[2]) for side in (sides[0], sides[-1]))
        if first and last and abs(first.value - last.value) > (last.last_place or 1) / 2:
            return []
        return [side for side in dict.fromkeys((sides[0], sides[-1])) if side]

    def _is_same_quantity(self, given: Quantity, reference: Quantity) -> bool:
        factors = units.factors(given, reference)
        variable, _, value = reference.formula.rpartition("=")
        right = self._number(value) if re.fullmatch(r"(?:\\?[A-Za-z]+(?:_\{?\w+\}?)?)? ?", variable) else None
        stated = self._result(given.formula, variable.strip(), right) if right else None
        if right and stated and any(stated.times(factor).is_close(right, self.tolerance) for factor in factors):
            return True
        may_be_a_list = len(numbers.readings(reference.formula, self.decimal_mark)) > 1 and "," in given.formula
        if right and not (self.allow_unevaluated or may_be_a_list):
            return False
        if not self.allow_unevaluated and self._is_copied(given.formula, reference.formula):
            return False
        scaled = (given.formula if factor == 1 else f"({given.formula}) * ({factor})" for factor in factors)
        theirs = str(right.value) if right and not may_be_a_list else reference.formula
        return any(algebra.are_equal(ours, theirs, self.tolerance) for ours in scaled)

    def _result(self, formula: str, variable: str, right: Number) -> Number | None:
        """The plain number that a formula comes to, as in x = 6 \\times 7 = 42. None if it is left to calculate."""
        sides = [side.strip() for side in formula.split("=")]
        is_several = len(sides) > 2 and re.search(r"[,;]\D| (?:or|and) ", "=".join(sides[1:-1]) + " ")
        is_relation = re.search(r"[<>!]$|\\[lgn]eq?\b", "=".join(sides[:-1]))
        is_another_variable = variable and re.fullmatch("[A-Za-z]", sides[0]) and sides[0] != variable
        is_false = len({number.value for side in sides if (number := self._number(side))}) > 1
        if is_several or is_false or is_relation or is_another_variable:
            return None
        stated = self._number(sides[-1]) or (self._number(sides[0]) if len(sides) == 2 else None)
        return None if stated is None or self._is_a_division(stated, right) else stated

    def _is_copied(self, formula: str, reference: str) -> bool:
        """Whether a formula is one of the question's own, such as that which it asks to simplify."""
        ours, theirs, asked = (
            re.sub(r"[ {}]", "", text) for text in (formula, reference, values.normalised(self.prompt))
        )
        is_reordered = sorted(ours.lstrip("+")) == sorted(theirs)
        is_whole = re.search(rf"(?<![-+^*/(\d]){re.escape(ours)}(?![-+^*/)\d])", asked)
        return bool(is_whole) and not is_reordered and not self._number(formula) and len(ours) > 3

    def _is_a_division(self, stated: Number, right: Number) -> bool:
        """Whether a fraction is a division left undone, such as 84/2 for 42, or the question's own 6/8 for 3/4."""
        if not stated.terms or stated.terms == right.terms or arithmetic.gcd(*stated.terms) == 1:
            return False
        is_copied = set(map(str, stated.terms)) <= set(re.findall(r"\d+", self.prompt))
        return is_copied or right.value.denominator == 1

    def _number(self, formula: str) -> Number | None:
        return values.number(formula.strip(), self.decimal_mark)


def _without_option_text(text: str, reference: str) -> str:
    """For a reference that is an option's letter, (B) 12 is B."""
    labelled = re.fullmatch(r"\(?([A-Z])[).](?:(?!\([A-Z]\)).)*", text)
    return labelled[1] if labelled and len(reference.strip("()")) == 1 else text


def _is_same_time(given: tuple[int, int, int, bool] | None, right: tuple[int, int, int, bool]) -> bool:
    if given is None:
        return False
    hours = 24 if given[3] and right[3] else 12
    return given[1:3] == right[1:3] and (given[0] - right[0]) % hours == 0
