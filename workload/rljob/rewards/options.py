"""Reads the options of a multiple-choice question, in the formats that public datasets use."""

import re
import string
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from rljob.rewards import cells
from rljob.rewards.answers import as_text

OPTION_COLUMNS = ("choices", "options")


@dataclass(frozen=True)
class ChoiceOptions:
    """The options of one question, lettered from A. If the row lists none, any letter may name an option."""

    texts: list[str]
    labels: list[str]
    """The dataset's own label for each option, such as "1" or "A". Empty if the dataset has no labels."""

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Self:
        """Reads a row's options: a list, a mapping from labels to texts, or parallel lists "label" and "text"."""
        cell = next((cells.parse_structured(row[name]) for name in OPTION_COLUMNS if row.get(name)), None)
        if isinstance(cell, dict):
            if "text" in cell:
                return cls(
                    [as_text(text) for text in cell["text"]], [as_text(label) for label in cell.get("label", [])]
                )
            return cls([as_text(text) for text in cell.values()], [as_text(label) for label in cell])
        if not isinstance(cell, list):
            return cls([], [])
        texts = [as_text(option.get("text") if isinstance(option, dict) else option) for option in cell]
        # Prefixes such as "A) " are removed only if every option has one.
        unprefixed = [
            re.sub(rf"^\(?{letter}[).:] *", "", text)
            for letter, text in zip(string.ascii_uppercase, texts, strict=False)
        ]
        all_prefixed = all(text != bare for text, bare in zip(texts, unprefixed, strict=False))
        return cls(unprefixed if all_prefixed else texts, [])

    @property
    def letters(self) -> str:
        """The letters that can name an option: one for each option, or the whole alphabet if none are listed."""
        return string.ascii_uppercase[: len(self.texts) or 26]

    @property
    def by_letter(self) -> dict[str, str]:
        return dict(zip(self.letters, self.texts, strict=False))

    def format_for_prompt(self) -> str:
        """Formats the options for a prompt, as one line "A. text" for each."""
        return "\n".join(f"{letter}. {text}" for letter, text in self.by_letter.items())

    def are_listed_in(self, prompt: str) -> bool:
        """Returns whether a prompt already lists the options: it has labels A and B, or each text starts a line."""
        has_letters = all(re.search(rf"(?<!\w)\(?{letter}[).:]", prompt) for letter in self.letters[:2])
        return has_letters or all(re.search(rf"\n\W*\w?\W*{re.escape(text)}", prompt) for text in self.texts)
