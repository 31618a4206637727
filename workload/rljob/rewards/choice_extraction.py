"""Extracts the option that a reply picks in a multiple-choice question.

A *pick* is an option's letter, `HEDGED`, or None if the text names no option. Before a reply is parsed, each occurrence
of an option's text is replaced by a NUL character and that option's letter, so \\0 in a pattern matches such a mention.
"""

import re
from dataclasses import dataclass

from rljob.rewards import markers
from rljob.rewards.options import ChoiceOptions

HEDGED = ""
"""The pick of a reply that names several options, or negates the one that it names. It is never correct."""

# Matches a phrase that announces the pick: "the answer is", "Correct:", "I would choose", an "Answer" heading, ####,
# or the Chinese equivalent.
_DECISION = re.compile(
    r"(?im)\b(?:(?<!wrong )(?<!this )(?:answer|ans|choice|option|letter|response|guess|pick)\b[^.:?\n\0]{0,50}?"
    r"(?:\b(?:is|be)\b:?|[:=\u2192]| [-\u2013\u2014] )|^correct:"
    r"|\b(?:I|we)(?:['\u2019](?:d|ll|m)| will| would| am)? (?:pick|choose|select|say|go(?:ing)? (?:with|for))\b:?)"
    r"|^[# ]*(?:final )?answer *$|####|\u7b54\u6848[\u662f\u4e3a:\uff1a]+"
)
# Matches the punctuation and filler words that may come between such a phrase and the option.
_FILLER = (
    r"(?i:[\s(\[{<\"'\u201c:\u2013-]|\b(?:option|choice|answer|letter|the|an?(?= \0)|indeed|actually"
    r"|simply|then|clearly|definitely|probably|most|likely|therefore|thus|either|both)\b)*+"
)
# Matches the words after which a preceding "A" or "I" is an option's letter, and not an article or a pronoun.
_AFTER_A_LETTER = r"(?:is|was|because|since|as|and|or|but|seems|would|which|given|based|[a-z]+ly [a-z]+s|best fits)\b"
# Matches a sign that a clause rejects or questions the options that it names.
_REJECTION = re.compile(
    r"(?i)\b(?:anything but|wrong|incorrect|false|mistake|ruled? out|eliminat\w+|tempting|often|some would"
    r"|if|whether|no$)|\?"
)
_APPROVAL = re.compile(r"(?i)\b(?:correct(?:ly)?|right|best|the answer|yes|match(?:es)?|corresponds|leaves|most \w+)\b")
# Matches the semicolon or conjunction between two clauses.
_CLAUSE_END = re.compile(
    r"(?i)[;]|,? \b(?:because|since|(?<!nything )but|so|while|whereas|(?<!well )as(?! well))\b|,(?= not\b)"
    r"| and (?=\S+ is\b)"
)
# Matches the start of the explanation that follows a pick, which may name other options.
_EXPLANATION = re.compile(r",? \b(?:because|since|(?<!well )as(?! well)|not|while|whereas|unlike)\b|, and \S+ is")
# Matches a conclusion such as "it must be B".
_CONCLUSION = re.compile(rf"\b(?:is|be|think|get)\b:?{_FILLER}\0?[A-Z]\b")
# Matches the label that starts an entry in a list of options, such as "B)" or "Option B:", and captures the letter.
_LABEL = re.compile(r"\W*(?:Option )?([A-Z])(?:[).:]|$)")


@dataclass(frozen=True)
class _Mention:
    """A place in a text that names an option."""

    letter: str
    start: int
    end: int
    by_text: bool
    """Whether the option is named by its text, as opposed to its letter."""


def extract_pick(reply: markers.MarkedReply, options: ChoiceOptions) -> str | None:
    """Returns the letter that a reply picks, `HEDGED` if it picks several, or None if it picks none.

    In order of precedence, the pick comes from the text after a retraction, an announcement that follows the last box,
    the last box, or what the reply implies.
    """
    reply = reply.without_decoration()
    if correction := reply.after_retraction():
        corrected_pick = extract_pick(correction, options)
        if corrected_pick is not None:
            return corrected_pick
    boxes, remainder = reply.boxed()
    parser = _PickParser(options)
    announced = parser.announced_pick(parser.normalize(remainder.text), remainder)
    if announced is not None or (reply.truncated and not boxes):
        return announced
    if boxes:
        return parser.affirmed_pick(parser.normalize(" or ".join(boxes)))
    return parser.implied_pick(parser.normalize(reply.text))


def _parenthesize_labels(text: str) -> str:
    """Rewrites "B. dog" as "B) dog", so that the full stop is not taken for the end of a sentence."""
    return re.sub(r"(?<![\w\0])(?<![Nn]ot )([A-Z])\. (?=\0|[a-z])", r"\1) ", text)


def _pick_from(letters: set[str]) -> str | None:
    """Returns the only letter, `HEDGED` if there are several, or None if there are none."""
    if not letters:
        return None
    return next(iter(letters)) if len(letters) == 1 else HEDGED


@dataclass(frozen=True)
class _PickParser:
    """Finds picks among the options of one question. All other methods expect text that `normalize` returned."""

    options: ChoiceOptions

    def normalize(self, text: str) -> str:
        """Removes Markdown and LaTeX markup, and replaces each option's text with NUL and the option's letter."""
        text = re.sub(r"[*`$]|\\[()\[\]]|(?<!\w)_+|_+(?!\w)", "", markers.strip_text_commands(text)).replace("\\ ", " ")
        text = text.translate({0xFF08: "(", 0xFF09: ")", 0: None})  # Full-width parentheses, and the reply's own NULs.
        letter_of = {
            re.sub(r"[*`$]|\.$", "", option).lower(): letter for letter, option in self.options.by_letter.items()
        }
        # An option whose text is a single letter or a symbol cannot be told apart from the rest of a reply.
        letter_of = {option: letter for option, letter in letter_of.items() if re.search(r"\w\w|\d", option)}
        pattern = "|".join(map(re.escape, sorted(letter_of, key=len, reverse=True))) or "(?!)"
        return re.sub(
            rf"(?i)(?<![\w.-])(?:{pattern})(?!\w|\.\d)", lambda match: f"\0{letter_of.get(match[0].lower(), '')}", text
        )

    def mentions(self, text: str) -> list[_Mention]:
        """Returns every place in the text that names an option."""
        letters = self.options.letters
        # A capital letter on its own. "A" or "I" before a word counts only where it cannot be an article or a pronoun.
        by_letter = (
            rf"(?<![A-Za-z0-9\0'\u2019])(?:(?<=[Oo]ption )|(?<=[A-Z] or )|(?![AI] "
            rf"(?!{_AFTER_A_LETTER})[a-z\0]))([{letters}])(?![A-Za-z0-9'\u2019+#]|-\w)"
        )
        # A lower-case letter counts only at the start: "b", "b) ..." or "b because ...".
        in_lower_case = rf"^[\s(]*([{letters.lower()}])(?=\)|[.:]?\s*$| because)"
        return [
            _Mention(match[match.lastindex or 0].upper(), match.start(), match.end(), by_text=bool(match[3]))
            for match in re.finditer(rf"{by_letter}|{in_lower_case}|\0([A-Z])", text)
        ]

    def announced_pick(self, text: str, reply: markers.MarkedReply) -> str | None:
        """Returns the pick after the last phrase, such as "the answer is" or "I choose", that leads to an option."""
        for phrase in reversed(list(_DECISION.finditer(text))[-32:]):
            remainder = text[phrase.end() :][:2000].lstrip()
            if markers.is_negated_or_hypothetical(text, phrase.start()) or not reply.is_complete(remainder):
                continue
            if self.mentions(phrase[0]):  # "Option B is ..." discusses an option, and announces nothing.
                continue
            sentence = markers.first_sentence(_parenthesize_labels(remainder))
            sentence = re.sub(r"^not \S+ but ", "", sentence)
            mentions = self.mentions(sentence)
            if not mentions or not re.fullmatch(_FILLER, sentence[: mentions[0].start]) or sentence.endswith("?"):
                continue
            letter = self.affirmed_pick(_EXPLANATION.split(sentence)[0])
            return HEDGED if letter is None or self._hedges_afterwards(remainder, letter) else letter
        return None

    def affirmed_pick(self, text: str) -> str | None:
        """Returns the pick among the options that the text names without rejecting them."""
        clauses = self._affirming_clauses(text)
        return _pick_from({mention.letter for clause in clauses for mention in self._candidate_mentions(clause)})

    def implied_pick(self, text: str) -> str | None:
        """Returns the pick of a reply that announces none.

        That is an option on a line of its own. Failing that, it comes from the first kind of clause that the reply has:
        those that approve an option, a final conclusion, those that name a letter, or those that name an option's text.
        """
        standalone = self._standalone_pick(text)
        if standalone is not None:
            return standalone
        # Splitting consumes the punctuation. Question marks are doubled, so that one remains to identify a question.
        sentences = markers.SENTENCE_END.split(re.sub(r"\?(?=\s|\Z)", "??", _parenthesize_labels(text)))
        clauses = [clause for sentence in sentences for clause in self._affirming_clauses(sentence)]
        naming = [clause for clause in clauses if self.mentions(clause)]
        approving = [clause for clause in naming if _APPROVAL.search(clause)]
        concluding = [clause for clause in naming[-1:] if _CONCLUSION.search(clause) and not _LABEL.match(clause)]
        lettered = [clause for clause in naming if not all(mention.by_text for mention in self.mentions(clause))]
        return self.affirmed_pick("; ".join(approving or concluding or lettered or naming))

    def _standalone_pick(self, text: str) -> str | None:
        """Returns the option that is alone on the first or the last line, unless that line is in a list of options."""
        lines = [line for line in text.splitlines() if line.strip()]
        standalone_lines = [line for line in lines if self._option_alone_on(line)]
        if not lines or len(standalone_lines) > 2:
            return None
        paragraphs = re.split(r"\n\s*\n", text.strip())
        has_list = len({label[1] for label in map(_LABEL.match, lines) if label}) > 1
        outer_lines = [lines[end] for end in (0, -1) if not (has_list and "\n" in paragraphs[end].strip())]
        return _pick_from({letter for letter in map(self._option_alone_on, outer_lines) if letter})

    def _option_alone_on(self, line: str) -> str | None:
        """Returns an option's letter if the line names that option and says nothing else."""
        mentions = self.mentions(line)
        other_text = re.sub(r"(?i)\0\w|\b(?:option|choice|[a-z])\b", "", line)
        is_alone = len({mention.letter for mention in mentions}) == 1 and not re.search(r"[\w?]", other_text)
        return mentions[0].letter if is_alone else None

    def _candidate_mentions(self, clause: str) -> list[_Mention]:
        """Returns the mentions in a clause that count as picks.

        If the clause names a letter, an option's text counts only directly after a letter or after "or".
        """
        mentions = self.mentions(clause)
        if all(mention.by_text for mention in mentions):
            return mentions
        return [
            mention
            for mention in mentions
            if not mention.by_text or re.search(r"(?:\b[A-Z]\W*|\bor )$", clause[: mention.start])
        ]

    def _affirming_clauses(self, text: str) -> list[str]:
        """Returns the clauses of the text that contain neither a rejection nor a negation."""
        clauses = _CLAUSE_END.split(text)
        return [
            clause for clause in clauses if not (_REJECTION.search(clause.strip()) or markers.NEGATION.search(clause))
        ]

    def _hedges_afterwards(self, remainder: str, letter: str) -> bool:
        """Returns whether the two sentences after a pick list other letters, or call another option correct too."""
        paragraph = remainder.partition("\n\n")[0]
        following = [sentence for sentence in markers.SENTENCE_END.split(paragraph)[1:3] if sentence.strip()]
        hedges = [
            sentence
            for sentence in following
            if re.fullmatch(r"\W*[A-Z]\W*", sentence) or re.search(r"\balso (?:correct|right|possible)", sentence)
        ]
        return any(mention.letter != letter for sentence in hedges for mention in self.mentions(sentence))
