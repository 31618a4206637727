"""Finds the marker of a reply's answer: <answer> tags, \\boxed{}, ####, or a phrase such as "the answer is"."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from rljob.images import text_of
from rljob.models.thinking import strip_thinking
from rljob.rewards import cells

# The stop reasons of a reply that ran out of tokens.
TRUNCATED_STOP_REASONS = ("length", "context")
# Only the end of a reply is searched. That is where the answer is, and searching all of a very long reply is slow.
MAX_SEARCH_CHARACTERS = 20_000
# A full stop after one of these abbreviations does not end a sentence.
_ABBREVIATIONS = (r"[ap]\.m", r"i\.e", r"s\.f", "sq", "cu", "approx", "St", "Dr", "Mt", "Mr", "Mrs", "Rs")
# Matches the punctuation that ends a sentence, a line break, or a Chinese full stop.
SENTENCE_END = re.compile(
    "".join(rf"(?<!\b{word})" for word in _ABBREVIATIONS) + r"(?<!\\)[.!?](?=[*_\"')]*(?:\s|\Z))|\n|\u3002"
)
NEGATION = re.compile(r"(?i)\b(?:not|never|neither|nor|cannot|except|no longer)\b|n['\u2019]t\b")
# Matches the words that introduce an alternative answer, such as "or", "or maybe" and "although it could also be".
HEDGE_WORDS = (
    r"(?:or|alternatively|maybe|perhaps|possibly|although it could)(?:,? (?:maybe|perhaps|possibly"
    r"|alternatively|rather|else|it|could|might|also|is|be))*"
)

_TAG = r"(?:final_)?answer|solution|choice"
# Matches an answer tag. The groups are its content and its closing tag, which is empty if the text ends first.
_TAGGED = re.compile(rf"(?is)<(?:{_TAG}|\|begin_of_box\|)>((?:(?!<(?:{_TAG})>).)*?)(</(?:{_TAG})>|<\|end_of_box\|>|\Z)")
# Matches the opening of a LaTeX box that is not empty.
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)\s*\{(?!\s*\})")
# Matches the text between two boxes that belong together: only punctuation, spacing, "and", a hedge or "y =".
_BETWEEN_BOXES = re.compile(
    rf"(?i)(?:[\s$,;/.(}}]|\\[()\[\] ,]|\\q?quad|\\text\{{|\b(?:and\b|{HEDGE_WORDS}\b|[a-z](?:_\{{?\w\}}?)?\s*=))*+"
)
# Matches a number or an option's letter.
_VALUE = r"-?\d[\d.,/]*(?<![.,])|\b[A-J]\b"
# Matches an announcement of the answer: "the answer (to ...) is", "Answer:", a "Final answer" heading, "A:" on the
# last line, or the Chinese equivalent. It excludes remarks such as "check the answer" and "the answer is rounded to".
_ANNOUNCEMENT = re.compile(
    r"(?im)(?<!this )(?<!your )(?<!verify the )(?<!check the )(?<![a-z])answers?(?: (?:to"
    r"|for) [^.:\n]{1,60}?)?[*_\" ]{0,4}"
    r"(?:\b(?:is|are|(?:would|should|must|will) be)\b(?: as follows)?(?:[*_ ]{0,4}:)?|[:=\u2192]|[-\u2013\u2014] )"
    r"(?! (?-i:[a-z]+ed (?:to|by|on|in|as|from)|an integer|simple|helpful|correct|consistent|reasonable)\b)"
    r"|^[#*_ ]{0,8}(?:final )?answer[*_ ]{0,4}$|(?-i:^A:)(?=[^\n]*\s*\Z)|\u7b54\u6848[\u662f\u4e3a:\uff1a]+"
)
# Matches a phrase that retracts what came before: "no, wait", "I made a mistake", or "actually" near the end.
_RETRACTION = re.compile(
    r"(?i)(?:\bactually\b(?=.{0,60}\Z)|\b(?:no,? wait|wait,? no|oops|correction|I made an? (?:error"
    r"|mistake)|I forgot)\b"
    r"|\b(?:that|this)(?:'s| is| was) (?:wrong|incorrect|not right)\b)[,.:!]?"
)
_DISPLAY_MATH = re.compile(r"(?s)\$\$.{1,2000}?\$\$|(?<!\\)\\\[.{1,2000}?\\\]")
# Matches emoji, HTML emphasis tags and LaTeX's end-of-proof square.
_DECORATION = re.compile(r"[\u2600-\u27bf\ufe0f\U0001f300-\U0001faff]|</?(?:b|i|em|strong)>|\$?\\(?:black)?square\b\$?")
# Matches the opening of a LaTeX command that only styles its argument, such as \text{ or \mathbf{.
_TEXT_COMMAND = re.compile(
    r"\\(?:text(?:bf|it|rm|tt|normal)?|math(?:rm|bf|it|sf)|mbox|boldsymbol|bm|underline|operatorname"
    r"|(?:text)?color\{\w+\})\s*\{"
)


class _Box(NamedTuple):
    """The position and the content of a \\boxed{} in a text."""

    start: int
    end: int
    content: str


@dataclass(frozen=True)
class MarkedReply:
    """The part of a completion that may contain its answer, with a method to read each kind of marker."""

    text: str
    truncated: bool
    """Whether the reply ran out of tokens. If it did, only a marked answer that is complete counts."""

    @classmethod
    def from_completion(
        cls, completion: str, stop_reason: str = "stop", stop_string: str = "", prompt: str = ""
    ) -> Self:
        """Removes the thinking, the stop string and any copy of the prompt from a completion.

        If the rest has <answer> tags, keeps only the content of the last.
        """
        truncated = stop_reason in TRUNCATED_STOP_REASONS
        text = strip_thinking(completion.removesuffix(stop_string))[-MAX_SEARCH_CHARACTERS:]
        if len(prompt.split()) > 3:
            text = text.replace(prompt.strip(), "\n")
        # Two tags that are joined by "or" become one, so that the hedge is seen.
        text = re.sub(r"</answer>(\W*or\W*)<answer>", r"\1", text)
        tag_contents = [content for content, closing_tag in _TAGGED.findall(text) if closing_tag or not truncated]
        if tag_contents:
            return cls(tag_contents[-1].strip(), truncated=False)
        # A line break inside display math must not end a sentence.
        return cls(_DISPLAY_MATH.sub(lambda formula: formula[0].replace("\n", " "), text), truncated)

    def without_decoration(self) -> Self:
        """Returns the reply without emoji, and without emphasis around a whole announcement ("**Answer: 5**").

        A reply that is a JSON object with an answer field is reduced to "Answer: " and that field's value.
        """
        fields = cells.parse_structured(re.sub(r"^\s*```\w*|```\s*$", "", self.text))
        if isinstance(fields, dict):
            answers = [value for key, value in fields.items() if "answer" in key.lower()]
            if answers:
                answer = answers[-1] if isinstance(answers[-1], str) else json.dumps(answers[-1])
                return type(self)(f"Answer: {answer}", truncated=False)
        text = re.sub(r"(?i)(\*{1,2})([^*\n]{0,40}answer(?::| is) [^*\n]+)\1", r"\2", _DECORATION.sub("", self.text))
        return type(self)(text, self.truncated)

    def after_retraction(self) -> Self | None:
        """Returns the part of the reply after its last retraction, such as "no, wait", or None if it has none."""
        retractions = [
            match for match in _RETRACTION.finditer(self.text) if re.search(r"\w", self.text[: match.start()])
        ]
        if not retractions:
            return None
        last = retractions[-1]
        if re.search(r"\b(?:is|be|are) $", self.text[: last.start()]):  # "The answer is actually 5" retracts nothing.
            return None
        return type(self)(self.text[last.end() :], self.truncated)

    def boxed(self) -> tuple[list[str], Self]:
        """Returns the boxed answers, and the part of the reply after the last box.

        The answers are the content of the last box, and any boxes or hedged values next to it. A box that the reply
        negates ("not \\boxed{5}") gives one empty answer. Without a box, returns no answers and the whole reply.
        """
        boxes: list[_Box] = []
        for opening in list(_BOX.finditer(self.text))[-32:]:
            brace = _find_closing_brace(self.text, opening.end())
            if brace < len(self.text) or not self.truncated:
                boxes = [box for box in boxes if box.end <= opening.start()]  # An inner box replaces the outer one.
                boxes.append(_Box(opening.start(), brace + 1, self.text[opening.end() : brace].strip()))
        if not boxes:
            return [], self
        first = len(boxes) - 1
        while first and _BETWEEN_BOXES.fullmatch(self.text[boxes[first - 1].end : boxes[first].start][:200]):
            first -= 1
        before = self.text[: boxes[first].start][-80:]
        after = self.text[boxes[-1].end :]
        remainder = type(self)(after, self.truncated)
        if re.search(r"(?:\bnot|n't)\W*$", before) or re.match(r"\W*is (?:wrong|incorrect|not\b)", after):
            return [""], remainder
        answers = re.findall(rf"({_VALUE})[$,]* {HEDGE_WORDS}[\s$\\(]*$", before)
        answers += [box.content for box in boxes[first:]]
        answers += re.findall(rf"^[\s$\\),.(]*(?i:{HEDGE_WORDS}) \$?({_VALUE})", after)
        return list(dict.fromkeys(answers)), remainder

    def after_hashes(self) -> str | None:
        """Returns the line after the last ####, which is GSM8K's marker, unless that line is a Markdown heading."""
        _, marker, remainder = self.text.rpartition("####")
        line, newline, below = remainder.lstrip().partition("\n")
        # A heading has text below it, and contains a word or a colon.
        is_heading = below.strip() and re.search(r"(?<![\\A-Za-z])[A-Za-z]{2}|:", line)
        is_complete = newline or not self.truncated
        return line.strip() if marker and not is_heading and is_complete else None

    def after_announcements(self) -> list[str]:
        """Returns the remainder of the reply after each of its last few "the answer is" phrases, the last one first.

        Skips announcements that are hypothetical, negated, or cut short by truncation.
        """
        remainders = []
        for announcement in list(_ANNOUNCEMENT.finditer(self.text))[-8:]:
            # Drops the "**" that closes a bold announcement, and the opening of a code fence.
            remainder = re.sub(r"^(?:[*_]{2}(?=\s))?\s*(?:```\w*\n)?", "", self.text[announcement.end() :])
            start = announcement.start()
            is_conditional = "would" in announcement[0] and re.search(r"(?i)\bif\b", _sentence_around(self.text, start))
            if not (is_conditional or is_negated_or_hypothetical(self.text, start)) and self.is_complete(remainder):
                remainders.append(remainder)
        return remainders[::-1]

    def is_complete(self, remainder: str) -> bool:
        """Returns whether the statement at the start of `remainder` ended before any truncation of the reply."""
        return not self.truncated or bool(re.search(r"[.!?][*_]*\s|\n|,? (?:because|since|which) ", remainder))


def last_prompt(messages: Sequence[Mapping[str, Any]]) -> str:
    """Returns the text of the last user message, or "" if there is none."""
    return next((text_of(message["content"]) for message in reversed(messages) if message["role"] == "user"), "")


def first_sentence(text: str) -> str:
    """Returns the first sentence, without its closing punctuation unless that is a question mark.

    A following sentence that begins with "Or" or "Alternatively" counts as part of it.
    """
    text = re.sub(r"[.\n]\s*(?:Or|or|Alternatively,?) ", " or ", text[:4000])
    ending = SENTENCE_END.search(text)
    if not ending:
        return text.strip()
    length = ending.end() if ending[0] == "?" else ending.start()
    return text[:length].strip()


def _sentence_around(text: str, position: int) -> str:
    return SENTENCE_END.split(text[max(position - 200, 0) : position])[-1] + first_sentence(text[position:])


def is_negated_or_hypothetical(text: str, position: int) -> bool:
    """Returns whether the clause that leads up to `position` denies or merely supposes what follows."""
    preceding = text[max(position - 80, 0) : position]
    clause = re.split(r"(?i)[.!?,;:\n]|\b(?:so|but|therefore|thus|hence|then)\b", preceding)[-1]
    is_hypothetical = re.search(r"(?i)\b(?:if|whether|suppose|unless|might think)\b|\b(?:wrong|incorrect) $", clause)
    return bool(is_hypothetical or NEGATION.search(clause))


def _find_closing_brace(text: str, start: int) -> int:
    """Returns the position of the brace that closes the one just before `start`, or the text's length if none does."""
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return len(text)


def strip_text_commands(latex: str, padding: str = "") -> str:
    """Replaces \\text{...} and similar commands with `padding` and their content, and removes font switches."""
    for _ in range(100):
        command = _TEXT_COMMAND.search(latex)
        if not command:
            break
        brace = _find_closing_brace(latex, command.end())
        latex = f"{latex[: command.start()]}{padding}{latex[command.end() : brace]}{latex[brace + 1 :]}"
    return re.sub(r"\\(?:bf|rm|[lL]arge|[hH]uge|color\{\w+\})(?![a-z])", "", latex)
