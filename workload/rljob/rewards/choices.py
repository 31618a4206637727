"""The `choice` reward, for multiple-choice questions."""

import re
from collections.abc import Mapping
from typing import Any

from rljob.rewards import markers
from rljob.rewards.choice_extraction import extract_pick
from rljob.rewards.options import ChoiceOptions
from rljob.rewards.references import UnclearReference, accepted_answers

# The values of `config.key`: the ways in which a reference can identify the correct option.
KEY_KINDS = ("letter", "position", "positionFrom1", "text")
# A further value of `config.key`, for resumed runs of releases that accepted ambiguous references. A reference is then
# read as the first kind that identifies an option.
FIRST_THAT_FITS = "firstThatFits"


def choice(
    completion: str, row: Mapping[str, Any], *, key: str | None = None, stop_reason: str = "stop", stop_string: str = ""
) -> float:
    """Returns 1 if the reply picks the correct option and no other, and otherwise 0.

    `row["answer"]` is a letter. If the row lists its options under `choices` or `options`, it can also be a position or
    an option's text. `key` says which of these it is, where that is ambiguous.
    """
    options = ChoiceOptions.from_row(row)
    correct = correct_letters(row["answer"], options, key)
    reply = markers.MarkedReply.from_completion(completion, stop_reason, stop_string)
    return float(extract_pick(reply, options) in correct)


def correct_letters(answer: Any, options: ChoiceOptions, key: str | None) -> set[str]:
    """Returns the letters of the options that a reference accepts.

    Raises `UnclearReference` if the reference identifies no option, or if it is ambiguous and there is no `key`.
    """
    if key not in (None, FIRST_THAT_FITS, *KEY_KINDS):
        raise UnclearReference(f"config.key is {key!r:.80}, and must be one of {', '.join(KEY_KINDS)}")
    is_option_text = isinstance(answer, str) and answer.strip() in options.texts
    references = [answer.strip()] if is_option_text else accepted_answers(answer, number_lists=True)
    default_kinds = ["letter", "text", "position"] if isinstance(answer, str) else ["letter", "position", "text"]
    kinds = default_kinds if key in (None, FIRST_THAT_FITS) else [str(key)]
    correct = set()
    for reference in references:
        letters_by_kind = _letters_by_kind(reference, options)
        candidates = {kind: letters_by_kind[kind] for kind in kinds if letters_by_kind.get(kind)}
        if not candidates:
            expected = f"a {key}" if key else "a letter, a position from 0 or a text"
            raise UnclearReference(
                f"the answer {reference!r:.80} is not {expected} of the {len(options.texts)} options in the column "
                f"choices or options. If it is something else, set config.key to one of {', '.join(KEY_KINDS)}"
            )
        if len(set(candidates.values())) > 1 and key is None:
            could_be = " or ".join(f"the {kind} of option {letters}" for kind, letters in candidates.items())
            raise UnclearReference(
                f"the answer {reference!r:.80} could be {could_be}. Set config.key to {' or '.join(candidates)}"
            )
        correct |= set(next(iter(candidates.values())))
    return correct


def _letters_by_kind(reference: str, options: ChoiceOptions) -> dict[str, str]:
    """Maps each kind of key to the letters that the reference stands for if it is of that kind, which may be none."""
    letters = options.letters
    if reference in options.labels:
        return dict.fromkeys(KEY_KINDS, letters[options.labels.index(reference)])
    by_kind = {"text": "".join(letter for letter, text in options.by_letter.items() if text == reference)}
    letter_match = re.fullmatch(r"\(?([A-Za-z])[).]?", reference)
    if not (letter_match or by_kind["text"]):
        letter_match = re.fullmatch(r"\(?([A-Z])[).:] .+", reference)  # Such as "B) dog".
    if letter_match and letter_match[1].upper() in letters:
        by_kind["letter"] = letter_match[1].upper()
    if reference.isdecimal() and options.texts:
        position = int(reference)
        by_kind["position"] = letters[position : position + 1]
        by_kind["positionFrom1"] = letters[position - 1 : position]
    return by_kind
