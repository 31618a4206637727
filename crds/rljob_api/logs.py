"""Log formatters for the operator and the workload: plain text, or one JSON object per line."""

import json
import logging
import os
from datetime import UTC, datetime

from rljob_api import redaction
from rljob_api.status import sanitize_text

FORMAT_VARIABLE = "RLJOB_LOG_FORMAT"
MAX_ENTRY_LENGTH = 20_000


def formatter() -> logging.Formatter:
    """Returns the formatter that the environment variable RLJOB_LOG_FORMAT selects."""
    if os.environ.get(FORMAT_VARIABLE, "").lower() == "json":
        return _JsonFormatter()
    return _TextFormatter("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S")


def _sanitize(text: str) -> str:
    """Redacts secrets, removes control characters and truncates the text.

    Redaction looks past the length limit, so that a secret that straddles the limit is still recognised.
    """
    return sanitize_text(redaction.redact(text[: MAX_ENTRY_LENGTH + redaction.MAX_SECRET_LENGTH]), MAX_ENTRY_LENGTH)


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # Continuation lines are indented, so that text from a user or a model cannot be mistaken for a log entry.
        return _sanitize(super().format(record)).replace("\n", "\n    ")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """Formats a record as one line of JSON. A logging call can add fields with extra={"fields": {...}}."""
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": _sanitize(record.getMessage()),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = _sanitize(self.formatException(record.exc_info))
        return json.dumps(entry)
