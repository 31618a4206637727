"""Normalizes math answers, and parses those that are not algebra: numbers, times, dates, other bases and words.

Each `parse_*` function takes normalized text, and returns None if the text is not a value of its kind.
"""

import contextlib
import re
import unicodedata
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from rljob.rewards import markers, numbers
from rljob.rewards.spans import is_word

_UNICODE_TO_LATEX = {
    "\u2212": "-",
    "\u2013": "-",
    "\u00d7": " \\times ",
    "\u00b7": " \\cdot ",
    "\u22c5": " \\cdot ",
    "\u00f7": "/",
    "\u03c0": "\\pi ",
    "\u221e": "\\infty ",
    "\u00b0": "^\\circ ",
    "\u2248": " \\approx ",
    "\u2264": " \\le ",
    "\u2265": " \\ge ",
    "\u00b1": " \\pm ",
    "\u222a": " \\cup ",
    "\u2044": "/",
}
# Patterns and their replacements, applied in order.
_REWRITES = (
    (r"\\(?:left|right|displaystyle)(?![a-z])|\\! ?|(?<!\\)\\[()\[\]]", ""),  # Sizing commands and math delimiters.
    (r"(?<!\\)\\[ ,;:]|\\q?quad\b|~", " "),  # LaTeX's spaces.
    (r"\{([,:])\}", r"\1"),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\varnothing", r"\\emptyset"),
    (r"\{(-?\d+) ?\\over ?(\d+)\}", r"\1/\2"),
    (r"\bin the morning\b", "am"),
    (r"\bin the (?:afternoon|evening)\b", "pm"),
    (r"\\degree\b", r"^\\circ"),
    (r"\u221a ?(\d+|\w|\([^()]*\))", r"\\sqrt{\1}"),  # The Unicode root sign.
    (r"(?<![\\a-z])sqrt ?\(([^()]*)\)", r"\\sqrt{\1}"),
    (r"(?<![\\A-Za-z])(pi|sin|cos|tan|ln|log)\b", r"\\\1 "),
    (r"(?<=[\w)])\*\*(?=[\w(])", "^"),  # Python's power operator.
    (r"\*\*", ""),  # Markdown's bold.
)
_DATE_FORMATS = ("%Y-%m-%d", "%Y/%m/%d", "%B %d %Y", "%b %d %Y", "%d %B %Y", "%d %b %Y", "%B %d", "%d %B")


def normalize(text: str) -> str:
    """Rewrites an answer as LaTeX in one style, without math delimiters or text commands, and with \\$ for dollars."""
    # Superscripts, subscripts and fractions such as one half are set apart first, since NFKC makes them plain digits.
    text = re.sub("[\u2070\u00b9\u00b2\u00b3\u2074-\u207b]+", r"^{\g<0>}", text)
    text = re.sub("[\u2080-\u2089]+", r"_{\g<0>}", text)
    text = re.sub("[\u00bc-\u00be\u2150-\u215e]", r" \g<0>", text)
    text = unicodedata.normalize("NFKC", text).translate(str.maketrans(_UNICODE_TO_LATEX))
    is_price = len(re.findall(r"(?<!\\)\$", text)) == 1
    text = re.sub(r"(?<!\\)\$", r"\\$" if is_price else "", text)
    text = markers.strip_text_commands(text, padding=" ")
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return " ".join(text.split()).removesuffix(".").strip()


@dataclass(frozen=True)
class Number:
    """A fully evaluated number, with the details of how it was written that matter for comparing it."""

    value: Fraction
    precision: Fraction | None = None
    """The place value of a decimal's last digit: 1/100 for 3.14. None for integers and fractions, which are exact."""
    fraction_terms: tuple[int, int] | None = None
    """A fraction's numerator and denominator, as written."""

    def times(self, factor: Fraction) -> "Number":
        precision = self.precision * factor if self.precision else None
        return Number(self.value * factor, precision, self.fraction_terms)

    def is_close(self, other: "Number", tolerance: float | None) -> bool:
        """Returns whether this number equals `other` within a `tolerance` that is relative to `other`.

        Without a tolerance, exact numbers must be equal. A decimal may also be the other number, rounded or truncated
        to at least about six significant digits.
        """
        difference = abs(self.value - other.value)
        magnitude = max(abs(self.value), abs(other.value))
        if tolerance is not None:
            return difference <= Fraction(tolerance) * abs(other.value)
        precisions = [precision for precision in (self.precision, other.precision) if precision]
        if not precisions:
            return difference == 0
        is_float_noise = difference * 10**14 <= magnitude
        is_rounding = difference < max(precisions) and difference * 10**5 <= magnitude
        return is_float_noise or is_rounding


class ClockTime(NamedTuple):
    """A time of day."""

    hour: int
    minute: int
    second: int
    is_24_hour: bool
    """Whether the half of the day is known, from "am" or "pm" or from an hour above 12."""

    def matches(self, other: "ClockTime") -> bool:
        """Returns whether two times are the same. Unless both say which half of the day they mean, either will do."""
        period = 24 if self.is_24_hour and other.is_24_hour else 12
        return self.minute == other.minute and self.second == other.second and (self.hour - other.hour) % period == 0


class NumberInBase(NamedTuple):
    """A number that is written with an explicit base, such as 52_8."""

    digits: str
    base: int


def parse_number(formula: str, decimal_mark: str | None = None) -> Number | None:
    """Parses an integer, a decimal, a repeating decimal, a fraction, a mixed number or scientific notation."""
    # Removes enclosing parentheses or braces, and the space after a sign.
    text = re.sub(r"^\(([^,]*)\)$|^\{([^{}]*)\}$", lambda wrapped: wrapped[1] or wrapped[2] or "", formula).strip()
    text = re.sub(r"^([-+]) ", r"\1", text)
    # Rewrites "6 \times 10^{23}" as "6e23", and "10^{-3}" as "1e-3".
    text = re.sub(r" ?(?:\\times|\\cdot|[*x]) ?10 ?\^ ?[{(]? ?([-+]?) ?(\d+) ?[})]?$", r"e\1\2", text)
    text = re.sub(r"^10\^\{?(-\d+)\}?$", r"1e\1", text)
    digits = numbers.interpretations(text, decimal_mark)[0]
    if re.fullmatch(r"-?\d+(\.\d+)?", digits):
        as_written = Decimal(text) if re.fullmatch(r"[-+]?[\d.]+[eE].*", text) else Decimal(digits)
        exponent = int(as_written.as_tuple().exponent)
        is_exact = exponent == 0 or (exponent > 0 and len(as_written.as_tuple().digits) == 1)
        return Number(Fraction(digits), None if is_exact else Fraction(10) ** exponent)
    if repeating := re.fullmatch(r"(-?)(\d*)\.(\d*)\\overline\{(\d+)\}", text):
        sign, whole, fixed, cycle = repeating.groups()
        tail = Fraction(int(cycle), (10 ** len(cycle) - 1) * 10 ** len(fixed))
        return Number((Fraction(f"0{whole}.{fixed}0") + tail) * (-1 if sign else 1))
    return _parse_fraction(text)


def _parse_fraction(text: str) -> Number | None:
    """Parses a fraction of two integers, a ratio such as 3:4, or a mixed number such as 1 1/2."""
    # Rewrites "\frac{3}{4}" and "\frac34" as " 3/4".
    text = re.sub(r"\\frac ?(?:\{ ?(-?[\d,]+) ?\}|(\d)) ?(?:\{ ?(-?[\d,]+) ?\}|(\d))", r" \1\2/\3\4", text)
    match = re.fullmatch(r"([-+]?) *(?:(\d+) +)?(-?\d+) ?[/:] ?(-?\d+)", re.sub(r",(?=\d{3})", "", text).strip())
    if not match:
        return None
    sign, whole, numerator, denominator = match.groups()
    if int(denominator) == 0 or (whole and not 0 < int(numerator) < int(denominator)):
        return None
    value = int(whole or 0) + Fraction(int(numerator), int(denominator))
    return Number(-value if sign == "-" else value, fraction_terms=(abs(int(numerator)), abs(int(denominator))))


def parse_time(text: str) -> ClockTime | None:
    """Parses a time of day such as 16:30, 4:30:15 or 4 p.m., which words may follow."""
    match = re.fullmatch(r"(?i)(\d\d?)(?: ?: ?([0-5]\d))?(?::([0-5]\d))? ?(?:([ap])\.? ?m\b\.?)?(?: [a-z' ]+)?", text)
    if not match:
        return None
    hour = int(match[1])
    minute, second, meridiem = match.group(2, 3, 4)
    if not (minute or meridiem) or hour > 24:
        return None
    if meridiem:
        hour = hour % 12 + (12 if meridiem.lower() == "p" else 0)
    return ClockTime(hour, int(minute or 0), int(second or 0), is_24_hour=bool(meridiem) or hour > 12)


def parse_date(text: str) -> date | tuple[int, ...] | None:
    """Parses a date. For one such as 3/4/2024, whose order of day and month is unknown, returns its three numbers."""
    # Removes ordinal suffixes, a leading weekday, commas and "of".
    text = re.sub(r"(?<=\d)(?:st|nd|rd|th)\b|^[A-Z][a-z]+day, |,| of", "", text)
    if match := re.fullmatch(r"(\d\d?)([-/.])(\d\d?)\2(\d{4})", text):
        return int(match[1]), int(match[3]), int(match[4])
    if not re.search(r"\d[-/]\d+[-/]\d|[A-Za-z]{3}", text):
        return None
    for date_format in _DATE_FORMATS:
        with contextlib.suppress(ValueError):
            if "%Y" in date_format:
                return datetime.strptime(text, date_format).date()
            # A date without a year is put in a leap year, so that 29 February is valid.
            return datetime.strptime(f"{text} 1904", f"{date_format} %Y").date()
    return None


def parse_in_base(text: str) -> NumberInBase | None:
    """Parses a number with an explicit base, such as 52_8, (52)_{8} or "52 in base 8"."""
    match = re.fullmatch(r"\(?(\d[\dA-Fa-f.]*|[A-F][\dA-F]+)\)? ?(?:_ ?\{? ?\(?|\(?(?:in )?base )(\d+)\)? ?\}?", text)
    return NumberInBase(match[1].upper(), int(match[2])) if match else None


def parse_words(text: str) -> str | None:
    """Parses an answer in words, or an option's letter, into lower case without punctuation or a leading article."""
    if letter := re.fullmatch(r"\(([A-Z])\)|([A-Z])", text):
        return (letter[1] or letter[2]).lower()
    is_only_letters = re.fullmatch(r"(?:[^\W\d_]|[ .,']|(?<=\w\w)-(?=\w\w))+", text)
    if is_only_letters and any(map(is_word, re.findall(r"\w+", text))):
        return re.sub(r"^(?:an?|the|option) (?=\w)|(?<=solution)s$", "", " ".join(re.findall(r"\w+", text.casefold())))
    return None
