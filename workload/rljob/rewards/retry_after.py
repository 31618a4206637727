"""Reads HTTP's Retry-After header."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime


def wait_seconds(headers: Mapping[str, str]) -> float | None:
    """Returns how many seconds the server asks the client to wait, or None if the header is missing or invalid.

    A date is compared with the response's Date header if there is one, so that clock skew does not matter.
    """
    value = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", value):
        return float(value)
    until = _parse_date(value)
    if until is None:
        return None
    now = _parse_date(headers.get("Date", "")) or datetime.now(UTC)
    return max((until - now).total_seconds(), 0)


def _parse_date(text: str) -> datetime | None:
    try:
        date = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return date.replace(tzinfo=date.tzinfo or UTC)
