"""The reward for multiple-choice questions."""

import re
from collections.abc import Mapping
from typing import Any

from rljob.rewards import marks
from rljob.rewards.options import Options
from rljob.rewards.picks import picked
from rljob.rewards.references import UnclearReference, accepted_answers

KEYS = ("letter", "position", "positionFrom1", "text")
# What a run of the first rules does with a key that could be of several kinds.
FIRST_THAT_FITS = "firstThatFits"


def choice(
    completion: str, row: Mapping[str, Any], *, key: str | None = None, stop_reason: str = "stop", stop_string: str = ""
) -> float:
    """1 if the reply picks the right option and no other.

    `row["answer"]` is a letter; or, beside a list in `choices` or `options`, a position or an option's text.
    `key` says which, where it could be either.
    """
    options = Options.of(row)
    right = right_letters(row["answer"], options, key)
    return float(picked(marks.MarkedReply.of(completion, stop_reason, stop_string), options) in right)


def right_letters(answer: Any, options: Options, key: str | None) -> set[str]:
    if key not in (None, FIRST_THAT_FITS, *KEYS):
        raise UnclearReference(f"config.key is {key!r:.80}, and must be one of {', '.join(KEYS)}")
    is_an_option = isinstance(answer, str) and answer.strip() in options.texts
    found = set()
    for text in [answer.strip()] if is_an_option else accepted_answers(answer, number_lists=True):
        readings = _readings(text, options)
        usual = ["letter", "text", "position"] if isinstance(answer, str) else ["letter", "position", "text"]
        wanted = usual if key in (None, FIRST_THAT_FITS) else [str(key)]
        meant = {kind: letters for kind in wanted if (letters := readings.get(kind))}
        if not meant:
            kinds = f"a {key}" if key else "a letter, a position from 0 or a text"
            raise UnclearReference(
                f"the answer {text!r:.80} is not {kinds} of the {len(options.texts)} options in the column choices or "
                f"options. If it is something else, set config.key to one of {', '.join(KEYS)}"
            )
        if len(set(meant.values())) > 1 and key is None:
            could_be = " or ".join(f"the {kind} of option {letters}" for kind, letters in meant.items())
            raise UnclearReference(
                f"the answer {text!r:.80} could be {could_be}. Set config.key to {' or '.join(meant)}"
            )
        found |= set(next(iter(meant.values())))
    return found


def _readings(answer: str, options: Options) -> dict[str, str]:
    """The letters that an answer stands for, by each kind of key that it could be."""
    letters = options.letters
    if answer in options.labels:
        return dict.fromkeys(KEYS, letters[options.labels.index(answer)])
    found = {"text": "".join(letter for letter, text in zip(letters, options.texts, strict=False) if text == answer)}
    letter = re.fullmatch(r"\(?([A-Za-z])[).]?", answer)
    if not (letter or found["text"]):
        letter = re.fullmatch(r"\(?([A-Z])[).:] .+", answer)
    if letter and letter[1].upper() in letters:
        found["letter"] = letter[1].upper()
    if answer.isdecimal() and options.texts:
        found["position"] = letters[int(answer) :][:1]
        found["positionFrom1"] = letters[int(answer) - 1 : int(answer)]
    return found
