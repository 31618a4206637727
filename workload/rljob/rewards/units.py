"""Separates a quantity from its unit, and converts between units."""

import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Self

from rljob.rewards.spans import FUNCTION_NAMES, is_word

SCALE_WORDS = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
CURRENCIES = {
    "\\$": "dollars",
    "$": "dollars",
    "\u20ac": "euros",
    "\u00a3": "pounds",
    "\u00a5": "yen",
    "\u20b9": "rupees",
}
# Matches a unit's symbol: an SI unit with an optional prefix, a common abbreviation, or Chinese characters.
_UNIT_SYMBOL = (
    r"[kcmd\u03bcnMG]?(?:m|g|s|L|l|N|J|W|V|A|Hz|Pa|mol|eV|F)|ft|lbs?|oz|mph|hrs?|h|min|sec|K|C|[\u2e80-\u9fff]+|\u03a9"
)
# Matches a word that changes the value of the number before it, and so is not a unit: "5 squared", "2 thirds".
_ARITHMETIC_WORD = (
    rf"{FUNCTION_NAMES}|or|and|squared|cubed|factorial|below|root|plus|minus|halves|half|(?:third|fourth|fifth"
    rf"|tenth|hundredth)s?"
)
# Matches a word that continues the sentence after a number, and so is not a unit either.
_SENTENCE_CONTINUATION = (
    r"(?:because|since|so|which|as|is|are|was|for|of|the|a|at|on|by|with|after|when|each|every|per"
    r"|more|left|in(?= [a-z])|total|altogether|overall|exactly|indeed)\b"
)
# Patterns for the spellings of units, and their canonical replacements, applied in order.
_CANONICAL_SPELLINGS = {
    r"\b(?:square|sq\.?) (\w+)": r"\1^2",
    r"\b(?:cubic|cu\.?) (\w+)": r"\1^3",
    " squared": "^2",
    " cubed": "^3",
    " per ": "/",
    r"(met|lit)re": r"\1er",
    r"\bmph\b": "mile/hour",
    r"\bkph\b": "km/hour",
    r"\bin\b": "inch",
    r"\blbs?\b": "pound",
    r"\bhrs?\b": "hour",
    r"\bmins?\b": "minute",
    r"\bsecs?\b": "second",
    r"\bUSD\b": "dollar",
    r"(?i)\b(?:degrees? )?(?:celsius)\b|\bdegrees? C\b": "celsius",
    r"(?i)\b(?:degrees? )?(?:fahrenheit)\b|\bdegrees? F\b": "fahrenheit",
}


@dataclass(frozen=True)
class Quantity:
    """A formula with an optional unit, such as "2.5 million dollars"."""

    formula: str
    unit: str = ""
    scale: int = 1
    """The multiplier from a word such as "million"."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parses LaTeX in which text commands have already been replaced by their content."""
        currency = ""
        for sign, name in CURRENCIES.items():
            if sign in text:
                text = text.replace(sign, "").strip()
                currency = name
        # Removes a prefix such as "about" or "USD", a trailing remark in parentheses, and a rate such as "/month".
        text = re.sub(r"^(?:USD|Rs\.?|approximately|about) +(?=\d)| ?\([a-z ]{3,}\)$|(?<=\d) ?/ ?[a-z]{3,}$", "", text)
        if re.match(r"[-\d.]+ ?\\(?:mu|Omega)", text):  # After a number, these mean micro and ohm.
            text = re.sub(r"\\mu ?(?=[A-Za-z]$)", "\u03bc", text).replace("\\Omega", "\u03a9")
        text = re.sub(r"(?<=\d) ?\^?\{? ?(?:st|nd|rd|th)\b\}?", "", text)  # Ordinal suffixes.
        text = re.sub(r" ?(?:\\?%|\bper ?cent\b)", " percent", text)
        text = re.sub(r" ?\^ ?(?:\\circ|\{ ?\\circ ?\})(?= ?[A-Za-z ]*$)", " degrees ", text).strip()
        formula, unit = _split_off_unit(" ".join(text.split()))
        scale = 1
        while True:
            first_word, _, other_words = unit.partition(" ")
            multiplier = SCALE_WORDS.get(first_word.lower().removesuffix("s"))
            if multiplier is None:
                break
            scale *= multiplier
            unit = other_words
        if re.match(_SENTENCE_CONTINUATION, unit):
            unit = ""
        return cls(formula, currency or unit, scale)

    @property
    def is_percentage(self) -> bool:
        return self.unit.startswith("percent")


def conversion_factors(answer: Quantity, reference: Quantity) -> list[Fraction]:
    """Returns the factors that may convert the answer's number to the reference's unit, or [] if the units conflict.

    Either side may omit its unit. There are two factors if only one side is a percentage: 25% matches 25 and 0.25.
    """
    scale = Fraction(answer.scale, reference.scale)
    if answer.is_percentage != reference.is_percentage:
        if answer.unit and reference.unit:
            return []
        return [scale, scale / 100 if answer.is_percentage else scale * 100]
    if not (answer.unit and reference.unit) or answer.unit == reference.unit:
        return [scale]
    ratio = _unit_ratio(_canonical_spelling(answer.unit), _canonical_spelling(reference.unit))
    return [] if ratio is None else [scale * ratio]


def _split_off_unit(text: str) -> tuple[str, str]:
    """Splits text into a formula and a unit, which is "" if there is none."""
    # A unit can start at any run of letters that follows a digit, a closing bracket or \pi.
    for match in re.finditer(r"(?:(?<=[\d})\]])|(?<=\\pi ))( ?)([^\W\d_]+)", text):
        space, word = match.groups()
        unit = text[match.start(2) :]
        # A single letter without a space, as in "5m", is a variable, unless it begins a rate such as "m/s".
        is_symbol = re.fullmatch(_UNIT_SYMBOL, word) and (space or len(word) > 1 or re.match(r"\w/", unit))
        follows_space = space or text[match.start() - 1] == " "
        is_name = (
            follows_space
            and (is_word(word) or word == "sq" or (word.isalpha() and len(word) > 3))
            and not re.fullmatch(_ARITHMETIC_WORD, word)
        )
        # Apart from exponents and \cdot, a unit consists of only letters and a little punctuation.
        unit_words = re.sub(r"\^ ?\{?-?\d\}?|\\cdot", "", unit)
        if (is_symbol or is_name) and re.fullmatch(r"(?:[^\W\d_]|[ ./'\u2019]|(?<=\w)-(?=\w\w))*", unit_words):
            return text[: match.start()].strip(), unit.strip(" .")
    return text, ""


def _canonical_spelling(unit: str) -> str:
    for pattern, replacement in _CANONICAL_SPELLINGS.items():
        unit = re.sub(pattern, replacement, unit)
    return unit


def _unit_ratio(unit: str, reference_unit: str) -> Fraction | None:
    """Returns how many of `reference_unit` make one `unit`, or None if they are incompatible."""
    from sympy.physics.units import convert_to

    source = _to_sympy_unit(unit)
    target = _to_sympy_unit(reference_unit)
    if source is None or target is None:
        return Fraction(1) if _have_same_name(unit, reference_unit) else None
    ratio = convert_to(source, target) / target
    if not ratio.is_number:
        return None
    return Fraction(str(ratio if ratio.is_Rational else ratio.evalf(15)))


def _have_same_name(unit: str, other: str) -> bool:
    """Compares units that SymPy does not know by their first words, ignoring case and plural endings.

    Plain "degrees" matches both Celsius and Fahrenheit.
    """
    if unit != other and unit.lower() == other.lower() and len(unit) <= 3:
        return False  # Case matters in a symbol, as in mW and MW.
    first_words = [re.match(r"\S*", name.lower().replace(" ^", "^")) for name in (unit, other)]
    stems = {re.sub(r"e?s?\b|[{}]", "", word[0]) for word in first_words if word}
    return len(stems) == 1 or stems in ({"degre", "celsiu"}, {"degre", "fahrenheit"})


def _to_sympy_unit(unit: str) -> Any:
    """Returns the product of the SymPy units that the text starts with, or None if it starts with none."""
    from sympy.physics import units

    product = None
    for slash, name, power in re.findall(r"(/?) ?(?<![\\\w])([^\W\d_]+)(?: ?\^ ?\{?(-?\d))?", unit):
        spellings = (name, name.lower(), name.lower().removesuffix("s"))
        attributes = [getattr(units, spelling, None) for spelling in spellings]
        sympy_units = [attribute for attribute in attributes if isinstance(attribute, units.Quantity)]
        if not sympy_units:
            break
        factor = sympy_units[0] ** (int(power or 1) * (-1 if slash else 1))
        product = factor if product is None else product * factor
    return product
