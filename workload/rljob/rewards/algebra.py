"""Compares formulas with math-verify.

math-verify's tolerance is absolute, which would make all very small numbers equal, so numbers are also compared here
with a relative tolerance.
"""

import functools
import logging
import re
from fractions import Fraction
from typing import Any

from rljob.rewards.values import Number

# A number with a larger decimal exponent would take too long to write out in digits.
MAX_EXPONENT = 4000
# Matches a tower of powers, or an exponent that is huge or a factorial. Evaluating one would never finish.
_TOO_LARGE = re.compile(r"\d\^\{?(?:\d+\^\{?\d+[}^]|\d{6}|\d+!)")


def are_equal(answer: str, reference: str, tolerance: float | None) -> bool:
    """Returns whether two LaTeX formulas are equivalent. `tolerance` is relative, and applies to their numbers."""
    from math_verify import verify

    if _TOO_LARGE.search(answer.replace(" ", "")) and not _TOO_LARGE.search(reference.replace(" ", "")):
        return False
    parsed_answer = _parse(answer)
    parsed_reference = _parse(reference)
    if parsed_answer is None or parsed_reference is None:
        return False
    answer_numbers = _sorted_numbers(parsed_answer)
    reference_numbers = _sorted_numbers(parsed_reference)
    if answer_numbers and len(answer_numbers) == len(reference_numbers):
        if len(answer_numbers) == 1 and (tolerance is not None or _are_inexact(parsed_answer, parsed_reference)):
            return answer_numbers[0].is_close(reference_numbers[0], tolerance)
        pairs = zip(answer_numbers, reference_numbers, strict=True)
        if not all(actual.is_close(expected, tolerance or 1e-5) for actual, expected in pairs):
            return False
    return bool(verify(parsed_reference, parsed_answer, allow_set_relation_comp=True))


@functools.lru_cache(maxsize=256)
def _parse(formula: str) -> Any:
    """Returns the SymPy expression for a LaTeX formula, or None if it cannot be parsed."""
    from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse

    logging.getLogger("math_verify").setLevel(logging.CRITICAL)
    # math-verify's list of units has entries such as "ab" and "h", which it would drop from a formula.
    normalization = LatexNormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none")
    expressions = parse(
        f"${formula}$", [LatexExtractionConfig(normalization_config=normalization)], "no_fallback", "first_match"
    )
    return expressions[0] if expressions else None


def _are_inexact(*expressions: Any) -> bool:
    """Returns whether all the expressions are numbers, and at least one of them contains a decimal."""
    import sympy

    are_numbers = all(isinstance(expression, sympy.Expr) and expression.is_number for expression in expressions)
    return are_numbers and any(expression.has(sympy.Float) for expression in expressions)


def _sorted_numbers(expression: Any) -> list[Number]:
    """Returns the real numbers that an expression consists of, in ascending order, or [] if it has anything else."""
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    try:
        return sorted(timeout(5)(_evaluate)(expression), key=lambda number: number.value)
    except (TimeoutException, ArithmeticError, TypeError, ValueError, RecursionError):
        return []


def _evaluate(expression: Any) -> list[Number]:
    """Evaluates a number, or those in a matrix, tuple, set, interval or `x = ...`. Raises for anything else."""
    import sympy

    if isinstance(expression, sympy.MatrixBase):
        return [number for element in expression for number in _evaluate(element)]
    if isinstance(expression, sympy.Tuple | sympy.FiniteSet):
        return [number for element in expression.args for number in _evaluate(element)]
    if isinstance(expression, sympy.Interval):
        return [number for bound in expression.args[:2] if bound.is_finite for number in _evaluate(bound)]
    if isinstance(expression, sympy.Eq) and expression.lhs.is_Symbol:
        return _evaluate(expression.rhs)
    value = expression.evalf(30) if isinstance(expression, sympy.Expr) and expression.is_number else None
    if value is None or not (value.is_Float or value.is_zero):
        raise ValueError("not a real number")
    if value and abs(sympy.log(abs(value), 10).evalf()) > MAX_EXPONENT:
        raise ValueError("too many digits")
    if not expression.has(sympy.Float):
        return [Number(Fraction(str(value)))]
    digits = repr(float(value))
    mantissa, _, exponent = digits.partition("e")
    decimal_places = len(mantissa.partition(".")[2]) - int(exponent or 0)
    return [Number(Fraction(digits), Fraction(10) ** -decimal_places)]
