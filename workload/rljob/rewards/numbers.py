"""Parses numbers as spreadsheets and people write them, with thousands separators and decimal commas."""

import re
import unicodedata
from decimal import Decimal


def interpretations(answer: str, decimal_mark: str | None = None) -> list[str]:
    """Returns what an answer may mean, most likely first: a number in plain digits, or else the answer unchanged.

    There are two interpretations only for text such as 12,5, which may be a decimal or a list of two numbers.
    """
    text = answer if answer.isascii() else re.sub("[\u2212\u2013]", "-", unicodedata.normalize("NFKC", answer))
    if not re.fullmatch(r"[-+]?[\d.][\d., ']*(?:[eE][-+]?\d{1,3})?-?", text):
        return [answer]
    if re.search("[\u00b2-\u00be\u2070-\u215f]", answer):  # NFKC would turn a superscript into an ordinary digit.
        return [answer]
    if text.endswith("-"):
        text = f"-{text[:-1]}"
    if re.match(r"[-+]?\d{1,3}([ ']\d{3})+([.,]\d+)?$", text):  # 1 234,5 or 1'234.5
        text = re.sub("[ ']", "", text)
    if decimal_mark == "," and re.fullmatch(r"[-+]?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?", text):  # 1,234 or 1.234
        return [_plain_digits(text.replace(".", "").replace(",", "."))]
    if re.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", text):  # 1,234 or 1,234.5
        return [text.replace(",", "")]
    if re.fullmatch(r"[-+]?\d{1,3}((\.\d{3})+,\d+|(\.\d{3}){2,})", text):  # 1.234,5 or 1.234.567
        return [text.replace(".", "").replace(",", ".")]
    if re.fullmatch(r"[-+]?\d+,\d+([eE].*)?", text):  # 12,5
        return [_plain_digits(text.replace(",", ".")), text]
    return [_plain_digits(text)] if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE].*)?", text) else [answer]


def ambiguity_warning(answer: str) -> str | None:
    """Returns a warning if an answer's format suggests that the dataset's numbers may be misread, such as (7.5) or 7,5.

    The warning has no subject, because the caller prefixes it with the answer.
    """
    if re.fullmatch(r"\([\d.,]*\.\d+\)|\(\d+\)", answer):
        return "is read as positive. If brackets mean a negative number, write it with a minus sign"
    if re.fullmatch(r"-?[\d.]+,(\d{1,2}|\d{4,})", answer):
        return (
            "may have a decimal comma, and is accepted as a decimal. But 1,234 is read as a whole number, and 1.234 as "
            "a decimal, unless config.decimalMark is a comma"
        )
    return None


def _plain_digits(number: str) -> str:
    return format(Decimal(number), "f")
