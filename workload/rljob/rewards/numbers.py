"""Numbers as spreadsheets and people write them."""

import re
import unicodedata
from decimal import Decimal


def readings(answer: str, decimal_mark: str | None = None) -> list[str]:
    """What a reference answer may mean, each in plain digits if it is a number. 12,5 may also be a list of two."""
    text = re.sub("[\u2212\u2013]", "-", unicodedata.normalize("NFKC", answer)) if not answer.isascii() else answer
    if not re.fullmatch(r"[-+]?[\d.][\d., ']*(?:[eE][-+]?\d{1,3})?-?", text) or re.search(
        "[\u00b2-\u00be\u2070-\u215f]", answer
    ):
        return [answer]
    text = f"-{text[:-1]}" if text.endswith("-") else text
    if re.match(r"[-+]?\d{1,3}([ ']\d{3})+([.,]\d+)?$", text):
        text = re.sub("[ ']", "", text)
    if decimal_mark == "," and re.fullmatch(r"[-+]?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?", text):
        return [_plain(text.replace(".", "").replace(",", "."))]
    if re.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", text):
        return [text.replace(",", "")]
    if re.fullmatch(r"[-+]?\d{1,3}((\.\d{3})+,\d+|(\.\d{3}){2,})", text):
        return [text.replace(".", "").replace(",", ".")]
    if re.fullmatch(r"[-+]?\d+,\d+([eE].*)?", text):
        return [_plain(text.replace(",", ".")), text]
    return [_plain(text)] if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE].*)?", text) else [answer]


def doubt(answer: str) -> str | None:
    """What to tell the user, if this spelling suggests that their answers may not be read as they mean them."""
    if re.fullmatch(r"\([\d.,]*\.\d+\)|\(\d+\)", answer):
        return "is read as positive. If brackets mean a negative number, write it with a minus sign"
    if re.fullmatch(r"-?[\d.]+,(\d{1,2}|\d{4,})", answer):
        return (
            "may have a decimal comma, and is accepted so. But 1,234 is read as a whole number, and 1.234 as a "
            "fraction, unless config.decimalMark is a comma"
        )
    return None


def _plain(number: str) -> str:
    return format(Decimal(number), "f")
