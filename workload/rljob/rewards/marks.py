"""Finds where a reply marks its answer: in tags, in a box, after ####, or after words such as "the answer is"."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from rljob.models.thinking import after_thinking
from rljob.rewards import cells

CUT_OFF = ("length", "context")
# An answer stands near the end, and searching all of a very long reply would only cost time.
SEARCHED_CHARACTERS = 20_000
# A full stop after one of these ends no sentence.
_ABBREVIATIONS = (r"[ap]\.m", r"i\.e", r"s\.f", "sq", "cu", "approx", "St", "Dr", "Mt", "Mr", "Mrs", "Rs")
SENTENCE_END = re.compile(
    "".join(rf"(?<!\b{word})" for word in _ABBREVIATIONS) + r"(?<!\\)[.!?](?=[*_\"')]*(?:\s|\Z))|\n|\u3002"
)
NEGATION = re.compile(r"(?i)\b(?:not|never|neither|nor|cannot|except|no longer)\b|n['\u2019]t\b")
OR_MAYBE = (
    r"(?:or|alternatively|maybe|perhaps|possibly|although it could)(?:,? (?:maybe|perhaps|possibly"
    r"|alternatively|rather|else|it|could|might|also|is|be))*"
)

_TAG = r"(?:final_)?answer|solution|choice"
_TAGGED = re.compile(rf"(?is)<(?:{_TAG}|\|begin_of_box\|)>((?:(?!<(?:{_TAG})>).)*?)(</(?:{_TAG})>|<\|end_of_box\|>|\Z)")
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)\s*\{(?!\s*\})")
_BETWEEN_BOXES = re.compile(
    rf"(?i)(?:[\s$,;/.(}}]|\\[()\[\] ,]|\\q?quad|\\text\{{|\b(?:and\b|{OR_MAYBE}\b|[a-z](?:_\{{?\w\}}?)?\s*=))*+"
)
_VALUE = r"-?\d[\d.,/]*(?<![.,])|\b[A-J]\b"
_ANNOUNCEMENT = re.compile(
    r"(?im)(?<!this )(?<!your )(?<!verify the )(?<!check the )(?<![a-z])answers?(?: (?:to"
    r"|for) [^.:\n]{1,60}?)?[*_\" ]{0,4}"
    r"(?:\b(?:is|are|(?:would|should|must|will) be)\b(?: as follows)?(?:[*_ ]{0,4}:)?|[:=\u2192]|[-\u2013\u2014] )"
    r"(?! (?-i:[a-z]+ed (?:to|by|on|in|as|from)|an integer|simple|helpful|correct|consistent|reasonable)\b)"
    r"|^[#*_ ]{0,8}(?:final )?answer[*_ ]{0,4}$|(?-i:^A:)(?=[^\n]*\s*\Z)|\u7b54\u6848[\u662f\u4e3a:\uff1a]+"
)
_RETRACTION = re.compile(
    r"(?i)(?:\bactually\b(?=.{0,60}\Z)|\b(?:no,? wait|wait,? no|oops|correction|I made an? (?:error"
    r"|mistake)|I forgot)\b"
    r"|\b(?:that|this)(?:'s| is| was) (?:wrong|incorrect|not right)\b)[,.:!]?"
)
_DISPLAY = re.compile(r"(?s)\$\$.{1,2000}?\$\$|(?<!\\)\\\[.{1,2000}?\\\]")
_DECORATION = re.compile(r"[\u2600-\u27bf\ufe0f\U0001f300-\U0001faff]|</?(?:b|i|em|strong)>|\$?\\(?:black)?square\b\$?")
_TEXT_COMMAND = re.compile(
    r"\\(?:text(?:bf|it|rm|tt|normal)?|math(?:rm|bf|it|sf)|mbox|boldsymbol|bm|underline|operatorname"
    r"|(?:text)?color\{\w+\})\s*\{"
)


@dataclass(frozen=True)
class MarkedReply:
    """The part of a completion that may hold its answer."""

    text: str
    cut_off: bool
    """Whether it ran out of tokens. Only a mark that is complete then counts."""

    @classmethod
    def of(cls, completion: str, stop_reason: str = "stop", stop_string: str = "", prompt: str = "") -> Self:
        """Leaves out thinking, the stop string and any copy of the prompt, and looks within <answer> tags."""
        cut_off = stop_reason in CUT_OFF
        text = after_thinking(completion.removesuffix(stop_string))[-SEARCHED_CHARACTERS:]
        if len(prompt.split()) > 3:
            text = text.replace(prompt.strip(), "\n")
        text = re.sub(r"</answer>(\W*or\W*)<answer>", r"\1", text)
        if complete := [inner for inner, closing in _TAGGED.findall(text) if closing or not cut_off]:
            return cls(complete[-1].strip(), cut_off=False)
        return cls(_DISPLAY.sub(lambda display: display[0].replace("\n", " "), text), cut_off)

    def undecorated(self) -> Self:
        """Without emoji, and without emphasis around a whole announcement. Of a JSON object, only its answer."""
        fields = cells.parsed(re.sub(r"^\s*```\w*|```\s*$", "", self.text))
        answers = (
            [value for key, value in fields.items() if "answer" in key.lower()] if isinstance(fields, dict) else []
        )
        if answers:
            return type(self)(
                f"Answer: {answers[-1] if isinstance(answers[-1], str) else json.dumps(answers[-1])}", False
            )
        text = re.sub(r"(?i)(\*{1,2})([^*\n]{0,40}answer(?::| is) [^*\n]+)\1", r"\2", _DECORATION.sub("", self.text))
        return type(self)(text, self.cut_off)

    def corrected(self) -> Self | None:
        """What follows the last place where the reply takes something back."""
        retractions = [
            found for found in _RETRACTION.finditer(self.text) if re.search(r"\w", self.text[: found.start()])
        ]
        is_within_a_statement = retractions and re.search(r"\b(?:is|be|are) $", self.text[: retractions[-1].start()])
        return (
            type(self)(self.text[retractions[-1].end() :], self.cut_off)
            if retractions and not is_within_a_statement
            else None
        )

    def boxed(self) -> tuple[list[str], Self]:
        """The last box's content with any alternatives beside it, and the rest of the reply. A denied box is empty."""
        boxes: list[tuple[int, int, str]] = []
        for opening in list(_BOX.finditer(self.text))[-32:]:
            end = closing_brace(self.text, opening.end())
            if end < len(self.text) or not self.cut_off:
                boxes = [box for box in boxes if box[1] <= opening.start()]
                boxes.append((opening.start(), end + 1, self.text[opening.end() : end].strip()))
        if not boxes:
            return [], self
        first = len(boxes) - 1
        while first and _BETWEEN_BOXES.fullmatch(self.text[boxes[first - 1][1] : boxes[first][0]][:200]):
            first -= 1
        before, after = self.text[: boxes[first][0]][-80:], self.text[boxes[-1][1] :]
        rest = type(self)(after, self.cut_off)
        if re.search(r"(?:\bnot|n't)\W*$", before) or re.match(r"\W*is (?:wrong|incorrect|not\b)", after):
            return [""], rest
        contents = re.findall(rf"({_VALUE})[$,]* {OR_MAYBE}[\s$\\(]*$", before)
        contents += [content for *_, content in boxes[first:]]
        contents += re.findall(rf"^[\s$\\),.(]*(?i:{OR_MAYBE}) \$?({_VALUE})", after)
        return list(dict.fromkeys(contents)), rest

    def after_hashes(self) -> str | None:
        """The line after ####, as GSM8K's prompts ask. In Markdown, those marks begin a heading."""
        _, mark, rest = self.text.rpartition("####")
        line, newline, below = rest.lstrip().partition("\n")
        is_heading = below.strip() and re.search(r"(?<![\\A-Za-z])[A-Za-z]{2}|:", line)
        return line.strip() if mark and not is_heading and (newline or not self.cut_off) else None

    def announced(self) -> list[str]:
        """The rest of the reply after each of its last announcements of an answer, from the last one back."""
        found = []
        for mark in list(_ANNOUNCEMENT.finditer(self.text))[-8:]:
            rest = re.sub(r"^(?:[*_]{2}(?=\s))?\s*(?:```\w*\n)?", "", self.text[mark.end() :])
            supposes = "would" in mark[0] and re.search(r"(?i)\bif\b", sentence_around(self.text, mark.start()))
            if not (supposes or is_doubted(self.text, mark.start())) and self.is_finished(rest):
                found.append(rest)
        return found[::-1]

    def is_finished(self, rest: str) -> bool:
        """Whether a statement that runs into `rest` had ended before the reply was cut off."""
        return not self.cut_off or bool(re.search(r"[.!?][*_]*\s|\n|,? (?:because|since|which) ", rest))


def last_prompt(messages: Sequence[Mapping[str, Any]]) -> str:
    return next((str(message["content"]) for message in reversed(messages) if message["role"] == "user"), "")


def first_sentence(text: str) -> str:
    """The text up to its first sentence's end. A question keeps its mark, and a following "Or maybe" belongs to it."""
    text = re.sub(r"[.\n]\s*(?:Or|or|Alternatively,?) ", " or ", text[:4000])
    end = SENTENCE_END.search(text)
    return (text[: end.start() + (end[0] == "?")] if end else text).strip()


def sentence_around(text: str, position: int) -> str:
    return SENTENCE_END.split(text[max(position - 200, 0) : position])[-1] + first_sentence(text[position:])


def is_doubted(text: str, position: int) -> bool:
    """Whether the clause that leads up to `position` denies or only supposes what follows."""
    start = text[max(position - 80, 0) : position]
    clause = re.split(r"(?i)[.!?,;:\n]|\b(?:so|but|therefore|thus|hence|then)\b", start)[-1]
    supposes = re.search(r"(?i)\b(?:if|whether|suppose|unless|might think)\b|\b(?:wrong|incorrect) $", clause)
    return bool(supposes or NEGATION.search(clause))


def closing_brace(text: str, start: int) -> int:
    """The position of the brace that closes the one before `start`, or the text's length."""
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return len(text)


def without_text_commands(latex: str, padding: str = "") -> str:
    """Replaces \\text{...} and its kind with their contents, and drops changes of font."""
    for _ in range(100):
        if not (found := _TEXT_COMMAND.search(latex)):
            break
        end = closing_brace(latex, found.end())
        latex = f"{latex[: found.start()]}{padding}{latex[found.end() : end]}{latex[end + 1 :]}"
    return re.sub(r"\\(?:bf|rm|[lL]arge|[hH]uge|color\{\w+\})(?![a-z])", "", latex)
