"""Logs for people to read."""

import logging
import sys

from rljob_api.status import plain


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # Indented, a line of a user's or a model's text cannot pass for a log line of its own.
        return plain(super().format(record), 20_000).replace("\n", "\n    ")


def configure() -> None:
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(_PlainFormatter("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("rljob")
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False
