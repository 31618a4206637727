"""The `math` reward, which compares a reply's final answer with the reference in a way that suits the reference."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import gcd
from typing import Any

from rljob.rewards import algebra, markers, numbers, units, values
from rljob.rewards.math_extraction import extract_formulas, extract_phrases
from rljob.rewards.references import UnclearReference, accepted_answers
from rljob.rewards.spans import NUMBER_WORDS
from rljob.rewards.units import Quantity
from rljob.rewards.values import Number

MAX_ANSWER_CHARACTERS = 2000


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
    """Returns 1 if the reply's final answer equals `row["answer"]`, or any element if that is a list, and otherwise 0.

    `allow_unevaluated` accepts a calculation, such as 6 \\times 7 for 42. `tolerance` is relative to the reference.
    `decimal_mark` is "." or ",", and says how to read an ambiguous number such as 18.000.
    """
    prompt = markers.last_prompt(messages)
    reply = markers.MarkedReply.from_completion(completion, stop_reason, stop_string, prompt).without_decoration()
    grader = MathGrader(allow_unevaluated, tolerance, decimal_mark, prompt)
    return float(any(grader.accepts(reply, reference) for reference in reference_formulas(row["answer"])))


def reference_formulas(answer: Any) -> list[str]:
    """Returns a row's accepted answers as normalized formulas. A worked solution is reduced to its final answer."""
    formulas = []
    for text in accepted_answers(answer, number_lists=True):
        text = re.sub(r"(?i)^(?:the )?(?:final )?answer(?: is:?|:)", "", text).strip()
        solution = markers.MarkedReply(text, truncated=False)
        parts, _ = solution.boxed()
        has_sentence = re.search(r"(?:^|\s)[A-Za-z]+ [a-z]{2,} .*\d", markers.strip_text_commands(text))
        is_worked_solution = has_sentence and not re.match(r"[-$\\(\d]", text)
        if not parts and is_worked_solution:
            parts = extract_formulas(solution)
        formulas.append(values.normalize(", ".join(parts or [text])))
    if not any(formulas):
        raise UnclearReference(f"the answer {answer!r:.80} contains no formula")
    return [formula for formula in formulas if formula]


@dataclass(frozen=True)
class MathGrader:
    """Compares replies to one prompt with a reference, under the `math` reward's config."""

    allow_unevaluated: bool
    tolerance: float | None
    decimal_mark: str | None
    prompt: str

    def accepts(self, reply: markers.MarkedReply, reference: str) -> bool:
        """Returns whether the reply's final answer equals a normalized reference."""
        for parse in (values.parse_date, values.parse_words):
            expected = parse(reference)
            if expected is not None and reference.lower() not in NUMBER_WORDS:
                phrases = [values.normalize(phrase[:MAX_ANSWER_CHARACTERS]) for phrase in extract_phrases(reply)]
                return any(parse(_without_option_text(phrase, reference)) == expected for phrase in phrases)
        formulas = [values.normalize(formula) for formula in extract_formulas(reply)]
        if not formulas or sum(map(len, formulas)) > MAX_ANSWER_CHARACTERS:
            return False
        # Several formulas are either the parts of one answer, or alternatives that must all be correct.
        if len(formulas) > 1 and self._is_correct(", ".join(formulas), reference):
            return True
        return all(self._is_correct(formula, reference) for formula in formulas)

    def _is_correct(self, answer: str, reference: str) -> bool:
        """Compares one formula with the reference: as text, as a time, as a number in a base, or as a quantity."""
        answer = str(NUMBER_WORDS.get(answer.lower(), answer))
        reference = str(NUMBER_WORDS.get(reference.lower(), reference))
        # Spaces do not matter, except between digits: 1 1/2 is not 11/2.
        if answer.replace(" ", "") == reference.replace(" ", "") and not re.search(r"\d \d", answer + "|" + reference):
            return True
        if reference_time := values.parse_time(reference):
            answer_time = values.parse_time(answer)
            return answer_time is not None and answer_time.matches(reference_time)
        if reference_in_base := values.parse_in_base(reference):
            return values.parse_in_base(answer) == reference_in_base or answer.upper() == reference_in_base.digits
        if answer_in_base := values.parse_in_base(answer):
            prompt_names_base = bool(re.search(rf"base[- $]+{answer_in_base.base}\b", self.prompt))
            return answer_in_base.digits == reference.upper() and (answer_in_base.base == 10 or prompt_names_base)
        if values.parse_time(answer) and ":" not in reference:
            return False
        return any(
            self._is_same_quantity(Quantity.parse(answer_side), Quantity.parse(reference_side))
            for answer_side in self._sides_of_approximation(answer)
            for reference_side in reference.split("\\approx")
        )

    def _sides_of_approximation(self, answer: str) -> list[str]:
        """Returns the outer sides of "a \\approx b", either of which may match, or the answer if it has no \\approx.

        Returns [] if the sides are numbers that differ by more than rounding, because they are then two guesses.
        """
        sides = [side.strip() for side in answer.split("\\approx")]
        exact = self._parse_number(Quantity.parse(sides[0]).formula.rpartition("=")[2])
        rounded = self._parse_number(Quantity.parse(sides[-1]).formula.rpartition("=")[2])
        if exact and rounded and abs(exact.value - rounded.value) > (rounded.precision or 1) / 2:
            return []
        return [side for side in dict.fromkeys((sides[0], sides[-1])) if side]

    def _is_same_quantity(self, answer: Quantity, reference: Quantity) -> bool:
        """Compares two quantities after converting units: as plain numbers if possible, and otherwise by algebra."""
        factors = units.conversion_factors(answer, reference)
        variable, _, value = reference.formula.rpartition("=")
        # The reference counts as a plain number if it has the form "42", "x = 42" or "\theta_1 = 42".
        expected = None
        if re.fullmatch(r"(?:\\?[A-Za-z]+(?:_\{?\w+\}?)?)? ?", variable):
            expected = self._parse_number(value)
        if expected:
            actual = self._stated_result(answer.formula, variable.strip(), expected)
            if actual and any(actual.times(factor).is_close(expected, self.tolerance) for factor in factors):
                return True
        # A reference such as 1,2 may be a decimal or a list.
        may_be_a_list = len(numbers.interpretations(reference.formula, self.decimal_mark)) > 1 and "," in answer.formula
        if expected and not (self.allow_unevaluated or may_be_a_list):
            return False
        if not self.allow_unevaluated and self._is_copied_from_prompt(answer.formula, reference.formula):
            return False
        converted = (answer.formula if factor == 1 else f"({answer.formula}) * ({factor})" for factor in factors)
        reference_formula = str(expected.value) if expected and not may_be_a_list else reference.formula
        return any(algebra.are_equal(formula, reference_formula, self.tolerance) for formula in converted)

    def _stated_result(self, formula: str, variable: str, expected: Number) -> Number | None:
        """Returns the plain number that a formula states as its result, such as 42 in x = 6 \\times 7 = 42.

        Returns None if the formula is unevaluated, gives several results, contradicts itself, is an inequality, or
        solves for something other than the reference's `variable`.
        """
        sides = [side.strip() for side in formula.split("=")]
        has_several_results = len(sides) > 2 and re.search(r"[,;]\D| (?:or|and) ", "=".join(sides[1:-1]) + " ")
        is_inequality = re.search(r"[<>!]$|\\[lgn]eq?\b", "=".join(sides[:-1]))
        is_other_variable = variable and re.fullmatch("[A-Za-z]", sides[0]) and sides[0] != variable
        side_numbers = [self._parse_number(side) for side in sides]
        is_contradictory = len({number.value for number in side_numbers if number}) > 1
        if has_several_results or is_contradictory or is_inequality or is_other_variable:
            return None
        result = side_numbers[-1]
        if result is None and len(sides) == 2:  # As in 42 = x.
            result = side_numbers[0]
        return None if result is None or self._is_unevaluated_division(result, expected) else result

    def _is_copied_from_prompt(self, formula: str, reference: str) -> bool:
        """Returns whether a formula just repeats one from the prompt, such as the expression that is to be simplified.

        A plain number, a very short formula and a mere reordering of the reference never count as copied.
        """
        answer_text, reference_text, prompt_text = (
            re.sub(r"[ {}]", "", text) for text in (formula, reference, values.normalize(self.prompt))
        )
        is_reordered = sorted(answer_text.lstrip("+")) == sorted(reference_text)
        # The match must be a whole formula of the prompt, and not one term of a longer formula.
        is_in_prompt = re.search(rf"(?<![-+^*/(\d]){re.escape(answer_text)}(?![-+^*/)\d])", prompt_text)
        return bool(is_in_prompt) and not is_reordered and not self._parse_number(formula) and len(answer_text) > 3

    def _is_unevaluated_division(self, actual: Number, expected: Number) -> bool:
        """Returns whether a fraction leaves the work undone, such as 84/2 for 42, or the prompt's own 6/8 for 3/4."""
        terms = actual.fraction_terms
        if not terms or terms == expected.fraction_terms or gcd(*terms) == 1:
            return False
        is_copied = set(map(str, terms)) <= set(re.findall(r"\d+", self.prompt))
        return is_copied or expected.value.denominator == 1

    def _parse_number(self, formula: str) -> Number | None:
        return values.parse_number(formula.strip(), self.decimal_mark)


def _without_option_text(text: str, reference: str) -> str:
    """Reduces an answer such as "(B) 12" to "B" if the reference is an option's letter."""
    labelled = re.fullmatch(r"\(?([A-Z])[).](?:(?!\([A-Z]\)).)*", text)
    return labelled[1] if labelled and len(reference.strip("()")) == 1 else text
