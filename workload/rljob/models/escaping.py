"""Keeps text that spells a special token from becoming that token.

A chat template joins its own markup and the messages into one string. So before rendering, a `BREAK` is put inside each
such spelling in a message. `ChatTokenizer.encode` tokenises the two sides of a break separately.
"""

import re
from collections.abc import Collection
from typing import Any

from rljob.models.template_markup import token_pattern

# A Unicode noncharacter. These are reserved for a program's internal use.
BREAK = "\ufdd0"


class TokenEscaper:
    """Breaks up the spellings of some tokens."""

    def __init__(self, tokens: Collection[str]) -> None:
        self._pattern = token_pattern([token for token in tokens if len(token) > 1])

    def escape(self, value: Any) -> Any:
        """Returns a copy of a JSON value, with the spellings in its strings broken up."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        if not isinstance(value, str):
            return value
        # One spelling may contain another.
        while self._pattern.search(value):
            value = self._pattern.sub(_break_up, value)
        return value


def _break_up(spelling: re.Match[str]) -> str:
    """Breaks a spelling before its first word, where most tokenizers would start a new token anyway."""
    text = spelling[0]
    word = re.compile(r"\w").search(text, 1)
    position = word.start() if word else 1
    return text[:position] + BREAK + text[position:]
