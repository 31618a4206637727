"""The options of a multiple-choice question, as public data sets list them."""

import re
import string
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from rljob.rewards import cells
from rljob.rewards.answers import as_text

OPTION_COLUMNS = ("choices", "options")


@dataclass(frozen=True)
class Options:
    """A question's options. Without any, every letter may be one."""

    texts: list[str]
    labels: list[str]
    """What the data calls each, if it does."""

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> Self:
        listed = next((cells.parsed(row[name]) for name in OPTION_COLUMNS if row.get(name)), None)
        if isinstance(listed, dict):
            labels, texts = (listed.get("label", []), listed["text"]) if "text" in listed else (listed, listed.values())
            return cls([as_text(text) for text in texts], [as_text(label) for label in labels])
        if not isinstance(listed, list):
            return cls([], [])
        texts = [as_text(option.get("text") if isinstance(option, dict) else option) for option in listed]
        unlabelled = [
            re.sub(rf"^\(?{letter}[).:] *", "", text)
            for letter, text in zip(string.ascii_uppercase, texts, strict=False)
        ]
        return cls(unlabelled if all(map(str.__ne__, texts, unlabelled)) else texts, [])

    @property
    def letters(self) -> str:
        return string.ascii_uppercase[: len(self.texts) or 26]

    @property
    def by_letter(self) -> dict[str, str]:
        return dict(zip(self.letters, self.texts, strict=False))

    def listing(self) -> str:
        return "\n".join(f"{letter}. {text}" for letter, text in self.by_letter.items())

    def are_listed_in(self, prompt: str) -> bool:
        has_letters = all(re.search(rf"(?<!\w)\(?{letter}[).:]", prompt) for letter in self.letters[:2])
        return has_letters or all(re.search(rf"\n\W*\w?\W*{re.escape(text)}", prompt) for text in self.texts)
