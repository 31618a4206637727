"""Finds which option of a multiple-choice question a reply picks."""

import re
from dataclasses import dataclass

from rljob.rewards import marks
from rljob.rewards.options import Options

HEDGED = ""
"""The pick of a reply that names several options, or denies its own."""

# A statement that settles the matter. The last one counts.
_DECISION = re.compile(
    r"(?im)\b(?:(?<!wrong )(?<!this )(?:answer|ans|choice|option|letter|response|guess|pick)\b[^.:?\n\0]{0,50}?"
    r"(?:\b(?:is|be)\b:?|[:=\u2192]| [-\u2013\u2014] )|^correct:"
    r"|\b(?:I|we)(?:['\u2019](?:d|ll|m)| will| would| am)? (?:pick|choose|select|say|go(?:ing)? (?:with|for))\b:?)"
    r"|^[# ]*(?:final )?answer *$|####|\u7b54\u6848[\u662f\u4e3a:\uff1a]+"
)
_FILLER = (
    r"(?i:[\s(\[{<\"'\u201c:\u2013-]|\b(?:option|choice|answer|letter|the|an?(?= \0)|indeed|actually"
    r"|simply|then|clearly|definitely|probably|most|likely|therefore|thus|either|both)\b)*+"
)
# What may follow the letters A and I where they are no words.
_AFTER_A_LETTER = r"(?:is|was|because|since|as|and|or|but|seems|would|which|given|based|[a-z]+ly [a-z]+s|best fits)\b"
_REJECTION = re.compile(
    r"(?i)\b(?:anything but|wrong|incorrect|false|mistake|ruled? out|eliminat\w+|tempting|often|some would"
    r"|if|whether|no$)|\?"
)
_APPROVAL = re.compile(r"(?i)\b(?:correct(?:ly)?|right|best|the answer|yes|match(?:es)?|corresponds|leaves|most \w+)\b")
_CLAUSE_END = re.compile(
    r"(?i)[;]|,? \b(?:because|since|(?<!nything )but|so|while|whereas|(?<!well )as(?! well))\b|,(?= not\b)"
    r"| and (?=\S+ is\b)"
)
_EXPLANATION = re.compile(r",? \b(?:because|since|(?<!well )as(?! well)|not|while|whereas|unlike)\b|, and \S+ is")
_CONCLUSION = re.compile(rf"\b(?:is|be|think|get)\b:?{_FILLER}\0?[A-Z]\b")
_LABEL = re.compile(r"\W*(?:Option )?([A-Z])(?:[).:]|$)")


@dataclass(frozen=True)
class _Mention:
    letter: str
    start: int
    end: int
    by_text: bool


def picked(reply: marks.MarkedReply, options: Options) -> str | None:
    """The letter that a reply picks. None if it picks none."""
    reply = reply.undecorated()
    if (correction := reply.corrected()) and (letter := picked(correction, options)) is not None:
        return letter
    boxes, rest = reply.boxed()
    reader = _Reader(options)
    decision = reader.decision(reader.plain(rest.text), rest)
    if decision is not None or (reply.cut_off and not boxes):
        return decision
    if boxes:
        return reader.sole_pick(reader.plain(" or ".join(boxes)))
    return reader.implied(reader.plain(reply.text))


def _with_bracketed_labels(text: str) -> str:
    """Writes "B. dog" as "B) dog", so that the full stop ends no sentence."""
    return re.sub(r"(?<![\w\0])(?<![Nn]ot )([A-Z])\. (?=\0|[a-z])", r"\1) ", text)


@dataclass(frozen=True)
class _Reader:
    """Reads text for the options of one question."""

    options: Options

    def plain(self, text: str) -> str:
        """The text without markup, and with each option's own text as NUL and its letter."""
        text = re.sub(r"[*`$]|\\[()\[\]]|(?<!\w)_+|_+(?!\w)", "", marks.without_text_commands(text)).replace("\\ ", " ")
        text = text.translate({0xFF08: "(", 0xFF09: ")", 0: None})
        named = {re.sub(r"[*`$]|\.$", "", option).lower(): letter for letter, option in self.options.by_letter.items()}
        named = {option: letter for option, letter in named.items() if re.search(r"\w\w|\d", option)}
        pattern = "|".join(map(re.escape, sorted(named, key=len, reverse=True))) or "(?!)"
        return re.sub(
            rf"(?i)(?<![\w.-])(?:{pattern})(?!\w|\.\d)", lambda found: f"\0{named.get(found[0].lower(), '')}", text
        )

    def mentions(self, text: str) -> list[_Mention]:
        letters = self.options.letters
        by_letter = (
            rf"(?<![A-Za-z0-9\0'\u2019])(?:(?<=[Oo]ption )|(?<=[A-Z] or )|(?![AI] "
            rf"(?!{_AFTER_A_LETTER})[a-z\0]))([{letters}])(?![A-Za-z0-9'\u2019+#]|-\w)"
        )
        in_lower_case = rf"^[\s(]*([{letters.lower()}])(?=\)|[.:]?\s*$| because)"
        found = re.finditer(rf"{by_letter}|{in_lower_case}|\0([A-Z])", text)
        return [_Mention(each[each.lastindex or 0].upper(), each.start(), each.end(), bool(each[3])) for each in found]

    def decision(self, text: str, reply: marks.MarkedReply) -> str | None:
        """The option that follows the last words such as "the answer is" or "I choose"."""
        for mark in reversed(list(_DECISION.finditer(text))[-32:]):
            rest = text[mark.end() :][:2000].lstrip()
            if marks.is_doubted(text, mark.start()) or not reply.is_finished(rest) or self.mentions(mark[0]):
                continue
            sentence = marks.first_sentence(_with_bracketed_labels(rest))
            sentence = re.sub(r"^not \S+ but ", "", sentence)
            mentions = self.mentions(sentence)
            if not mentions or not re.fullmatch(_FILLER, sentence[: mentions[0].start]) or sentence.endswith("?"):
                continue
            letter = self.sole_pick(_EXPLANATION.split(sentence)[0])
            return HEDGED if letter is None or self._goes_on_to_another(rest, letter) else letter
        return None

    def sole_pick(self, text: str) -> str | None:
        """The one option that a text names and does not reject."""
        letters = {mention.letter for clause in self._affirming_clauses(text) for mention in self._choices(clause)}
        return None if not letters else letters.pop() if len(letters) == 1 else HEDGED

    def implied(self, text: str) -> str | None:
        """The pick of a reply without a decision: an option that stands alone or is approved, or the last one named."""
        if (letter := self._standing_alone(text)) is not None:
            return letter
        # A question keeps one of its two marks, by which it is known not to affirm.
        sentences = marks.SENTENCE_END.split(re.sub(r"\?(?=\s|\Z)", "??", _with_bracketed_labels(text)))
        clauses = [clause for sentence in sentences for clause in self._affirming_clauses(sentence)]
        naming = [clause for clause in clauses if self.mentions(clause)]
        approving = [clause for clause in naming if _APPROVAL.search(clause)]
        concluding = [clause for clause in naming[-1:] if _CONCLUSION.search(clause) and not _LABEL.match(clause)]
        lettered = [clause for clause in naming if not all(mention.by_text for mention in self.mentions(clause))]
        return self.sole_pick("; ".join(approving or concluding or lettered or naming))

    def _standing_alone(self, text: str) -> str | None:
        """The option that has the first or the last line to itself, unless that line is part of a list of options."""
        lines = [line for line in text.splitlines() if line.strip()]
        if not lines or sum(bool(self._alone(line)) for line in lines) > 2:
            return None
        paragraphs = re.split(r"\n\s*\n", text.strip())
        has_list = len({label[1] for line in lines if (label := _LABEL.match(line))}) > 1
        ends = [lines[end] for end in (0, -1) if not (has_list and "\n" in paragraphs[end].strip())]
        letters = set(filter(None, map(self._alone, ends)))
        return None if not letters else letters.pop() if len(letters) == 1 else HEDGED

    def _alone(self, line: str) -> str | None:
        """The option of a line that holds nothing else."""
        mentions = self.mentions(line)
        rest = re.sub(r"(?i)\0\w|\b(?:option|choice|[a-z])\b", "", line)
        is_alone = len({mention.letter for mention in mentions}) == 1 and not re.search(r"[\w?]", rest)
        return mentions[0].letter if is_alone else None

    def _choices(self, clause: str) -> list[_Mention]:
        """Beside a letter, an option's text counts only right after it, or after "or"."""
        mentions = self.mentions(clause)
        if all(mention.by_text for mention in mentions):
            return mentions
        return [
            each for each in mentions if not each.by_text or re.search(r"(?:\b[A-Z]\W*|\bor )$", clause[: each.start])
        ]

    def _affirming_clauses(self, text: str) -> list[str]:
        clauses = _CLAUSE_END.split(text)
        return [
            clause for clause in clauses if not (_REJECTION.search(clause.strip()) or marks.NEGATION.search(clause))
        ]

    def _goes_on_to_another(self, rest: str, letter: str) -> bool:
        """Whether what follows a decision lists further letters, or says that another is right too."""
        following = [
            sentence for sentence in marks.SENTENCE_END.split(rest.partition("\n\n")[0])[1:3] if sentence.strip()
        ]
        hedges = [
            sentence
            for sentence in following
            if re.fullmatch(r"\W*[A-Z]\W*", sentence) or re.search(r"\balso (?:correct|right|possible)", sentence)
        ]
        return any(mention.letter != letter for sentence in hedges for mention in self.mentions(sentence))
