"""Reads the answers that are not algebra: plain numbers, times, dates, numbers in a base, and words."""

import contextlib
import re
import unicodedata
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from fractions import Fraction

from rljob.rewards import marks, numbers
from rljob.rewards.spans import is_word

_SIGNS = {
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
_REWRITES = (
    (r"\\(?:left|right|displaystyle)(?![a-z])|\\! ?|(?<!\\)\\[()\[\]]", ""),
    (r"(?<!\\)\\[ ,;:]|\\q?quad\b|~", " "),
    (r"\{([,:])\}", r"\1"),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\varnothing", r"\\emptyset"),
    (r"\{(-?\d+) ?\\over ?(\d+)\}", r"\1/\2"),
    (r"\bin the morning\b", "am"),
    (r"\bin the (?:afternoon|evening)\b", "pm"),
    (r"\\degree\b", r"^\\circ"),
    (r"\u221a ?(\d+|\w|\([^()]*\))", r"\\sqrt{\1}"),
    (r"(?<![\\a-z])sqrt ?\(([^()]*)\)", r"\\sqrt{\1}"),
    (r"(?<![\\A-Za-z])(pi|sin|cos|tan|ln|log)\b", r"\\\1 "),
    (r"(?<=[\w)])\*\*(?=[\w(])", "^"),
    (r"\*\*", ""),
)
_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%B %d %Y", "%b %d %Y", "%d %B %Y", "%d %b %Y", "%B %d", "%d %B")


def normalised(text: str) -> str:
    """The text as LaTeX of one style, with no delimiters or text commands, and with \\$ for dollars."""
    text = re.sub("[\u2070\u00b9\u00b2\u00b3\u2074-\u207b]+", r"^{\g<0>}", text)
    text = re.sub("[\u2080-\u2089]+", r"_{\g<0>}", text)
    text = re.sub("[\u00bc-\u00be\u2150-\u215e]", r" \g<0>", text)
    text = unicodedata.normalize("NFKC", text).translate(str.maketrans(_SIGNS))
    is_price = len(re.findall(r"(?<!\\)\$", text)) == 1
    text = re.sub(r"(?<!\\)\$", r"\\$" if is_price else "", text)
    text = marks.without_text_commands(text, padding=" ")
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return " ".join(text.split()).removesuffix(".").strip()


@dataclass(frozen=True)
class Number:
    """A number that leaves nothing to calculate."""

    value: Fraction
    last_place: Fraction | None = None
    """The value of a decimal's last digit. None for a whole number or a fraction, which are exact."""
    terms: tuple[int, int] | None = None
    """A fraction's numerator and denominator, as written."""

    def times(self, factor: Fraction) -> "Number":
        return Number(self.value * factor, self.last_place and self.last_place * factor, self.terms)

    def is_close(self, other: "Number", tolerance: float | None) -> bool:
        """Without a `tolerance`, a decimal may be the other number cut or rounded to six digits or more."""
        difference = abs(self.value - other.value)
        size = max(abs(self.value), abs(other.value))
        if tolerance is not None:
            return difference <= Fraction(tolerance) * abs(other.value)
        places = [place for place in (self.last_place, other.last_place) if place]
        if not places:
            return difference == 0
        is_float_noise = difference * 10**14 <= size
        is_rounding = difference < (max(places) if len(places) == 2 else min(places)) and difference * 10**5 <= size
        return is_float_noise or is_rounding


def number(formula: str, decimal_mark: str | None = None) -> Number | None:
    """A whole number, a decimal, a fraction, a mixed number or scientific notation."""
    text = re.sub(r"^\(([^,]*)\)$|^\{([^{}]*)\}$", lambda wrapped: wrapped[1] or wrapped[2] or "", formula).strip()
    text = re.sub(r"^([-+]) ", r"\1", text)
    text = re.sub(r" ?(?:\\times|\\cdot|[*x]) ?10 ?\^ ?[{(]? ?([-+]?) ?(\d+) ?[})]?$", r"e\1\2", text)
    text = re.sub(r"^10\^\{?(-\d+)\}?$", r"1e\1", text)
    if re.fullmatch(r"-?\d+(\.\d+)?", digits := numbers.readings(text, decimal_mark)[0]):
        written = Decimal(text) if re.fullmatch(r"[-+]?[\d.]+[eE].*", text) else Decimal(digits)
        exponent = int(written.as_tuple().exponent)
        is_exact = exponent == 0 or (exponent > 0 and len(written.as_tuple().digits) == 1)
        return Number(Fraction(digits), None if is_exact else Fraction(10) ** exponent)
    if repeating := re.fullmatch(r"(-?)(\d*)\.(\d*)\\overline\{(\d+)\}", text):
        sign, whole, fixed, cycle = repeating.groups()
        tail = Fraction(int(cycle), (10 ** len(cycle) - 1) * 10 ** len(fixed))
        return Number((Fraction(f"0{whole}.{fixed}0") + tail) * (-1 if sign else 1))
    return _fraction(text)


def _fraction(text: str) -> Number | None:
    text = re.sub(r"\\frac ?(?:\{ ?(-?[\d,]+) ?\}|(\d)) ?(?:\{ ?(-?[\d,]+) ?\}|(\d))", r" \1\2/\3\4", text)
    found = re.fullmatch(r"([-+]?) *(?:(\d+) +)?(-?\d+) ?[/:] ?(-?\d+)", re.sub(r",(?=\d{3})", "", text).strip())
    if not found or int(found[4]) == 0 or (found[2] and not 0 < int(found[3]) < int(found[4])):
        return None
    value = int(found[2] or 0) + Fraction(int(found[3]), int(found[4]))
    return Number(-value if found[1] == "-" else value, terms=(abs(int(found[3])), abs(int(found[4]))))


def clock_time(text: str) -> tuple[int, int, int, bool] | None:
    """The hour, minute and second, and whether the half of the day is known."""
    found = re.fullmatch(r"(?i)(\d\d?)(?: ?: ?([0-5]\d))?(?::([0-5]\d))? ?(?:([ap])\.? ?m\b\.?)?(?: [a-z' ]+)?", text)
    if not found or not (found[2] or found[4]) or int(found[1]) > 24:
        return None
    hour = int(found[1])
    if found[4]:
        hour = hour % 12 + (12 if found[4].lower() == "p" else 0)
    return hour, int(found[2] or 0), int(found[3] or 0), bool(found[4]) or hour > 12


def calendar_date(text: str) -> date | tuple[int, ...] | None:
    """A date. One such as 3/4/2024, whose order is unknown, stays as its three numbers."""
    text = re.sub(r"(?<=\d)(?:st|nd|rd|th)\b|^[A-Z][a-z]+day, |,| of", "", text)
    if found := re.fullmatch(r"(\d\d?)([-/.])(\d\d?)\2(\d{4})", text):
        return int(found[1]), int(found[3]), int(found[4])
    for layout in _DATES if re.search(r"\d[-/]\d+[-/]\d|[A-Za-z]{3}", text) else ():
        with contextlib.suppress(ValueError):
            # A date without a year gets a leap year, which has every day.
            year = ("", "") if "%Y" in layout else (" 1904", " %Y")
            return datetime.strptime(text + year[0], layout + year[1]).date()
    return None


def in_base(text: str) -> tuple[str, int] | None:
    """The digits and the base of a number such as 52_8."""
    found = re.fullmatch(r"\(?(\d[\dA-Fa-f.]*|[A-F][\dA-F]+)\)? ?(?:_ ?\{? ?\(?|\(?(?:in )?base )(\d+)\)? ?\}?", text)
    return (found[1].upper(), int(found[2])) if found else None


def words(text: str) -> str | None:
    """An answer in words, in one spelling. The letter of an option counts as a word."""
    if letter := re.fullmatch(r"\(([A-Z])\)|([A-Z])", text):
        return (letter[1] or letter[2]).lower()
    if re.fullmatch(r"(?:[^\W\d_]|[ .,']|(?<=\w\w)-(?=\w\w))+", text) and any(map(is_word, re.findall(r"\w+", text))):
        return re.sub(r"^(?:an?|the|option) (?=\w)|(?<=solution)s$", "", " ".join(re.findall(r"\w+", text.casefold())))
    return None
