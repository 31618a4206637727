"""Splits a sentence into its formulas and the words between them."""

import re
from dataclasses import dataclass

# Names that are part of a formula although they look like words, as alternatives for a regular expression.
FUNCTION_NAMES = "sqrt|pi|sin|cos|tan|cot|sec|csc|log|ln|exp|inf|infinity|gcd|lcm|max|min|mod"
_ONES = "zero one two three four five six seven eight nine"
_TEENS = "ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
# Maps the English words from "zero" to "ninety-nine" to their values.
NUMBER_WORDS = {word: number for number, word in enumerate(f"{_ONES} {_TEENS}".split())} | {
    f"{tens_word}-{ones_word}".removesuffix("-zero"): 10 * tens + ones
    for tens, tens_word in enumerate(_TENS.split(), 2)
    for ones, ones_word in enumerate(_ONES.split())
}
_NUMBER_WORD = re.compile(rf"(?i)\b(?:{'|'.join(sorted(NUMBER_WORDS, key=len, reverse=True)).replace('-', '[- ]')})\b")
_OPERATOR_WORDS = {
    "times": "*",
    "multiplied by": "*",
    "plus": "+",
    "minus": "-",
    "divided by": "/",
    "over": "/",
    "out of": "/",
    "to the power of": "^",
}
# Matches math between $$, $, \( \) or \[ \]. The dollar signs of two prices are not taken for delimiters.
_DELIMITED_MATH = r"\$\$.+?\$\$|(?<![\\\w])\$(?=\S)(?:\\.|[^$\\])+?(?<=\S)\$(?!\d)|\\\(.+?\\\)|\\\[.+?\\\]"
# Matches a run of text without spaces. Spaces inside delimited math or \text{} do not end it.
_TOKEN = re.compile(rf"(?:{_DELIMITED_MATH}|\\(?:text|mathrm|mbox)\w*\s*\{{[^{{}}]*\}}|\S)+")
# Matches a word with its punctuation, and captures the word: two or more letters, a contraction such as "I'm", a
# single character of a script such as Chinese, or "a.m", "p.m" or "i.e".
_WORD = re.compile(
    r"[(\"'\u201c]*([^\W\d_\u00b2\u00b3]{2,}(?:[-'\u2019/][^\W\d_]+)*|[^\W\d_]['\u2019]\w+"
    r"|[^\W\d_\x00-\u052f]|[ap]\.m|i\.e)[).,:;\"'\u201d]*"
)
# Matches evidence of a formula: a digit, LaTeX, a mathematical character, or an operator between two variables.
_FORMULA = re.compile(
    r"[\d\\$\u00b2\u00b3\u00bc-\u00be\u2150-\u215e\u03c0\u221e]|[a-z] ?[-+=^/] ?[a-z]|\b(?:pi|infinity)\b"
)


@dataclass
class Span:
    """A formula in a sentence, with the words that separate it from the previous formula and from the next."""

    before: str
    formula: str
    after: str = ""

    def with_unit(self) -> str:
        """Returns the formula without trailing punctuation, followed by the words that may name its unit."""
        # Drops a remark in parentheses after a number.
        formula = re.sub(r"(?<=[\d$%]) \([^()]*\)[,;:]?$", "", self.formula)
        if formula.endswith(")") and formula.count(")") > formula.count("(") and "[" not in formula:
            formula = formula[:-1]
        if re.search(r"[,;:]$| [-\u2013\u2014]$", formula):  # The clause ends here, so no unit follows.
            return formula[:-1].strip()
        unit = re.split(r"[,;:(]|\b(?:or|and|but|to|maybe|perhaps|I|a)\b", self.after)[0]
        return f"{formula} {unit}".strip()


def is_word(letters: str) -> bool:
    """Returns whether a run of letters is a word, as opposed to a function name or a product such as xy or abc."""
    is_product = not re.search("(?i)[aeiou]|[a-z]{2}y$", letters) or letters in ("ab", "ac", "ax", "abc", "xyz")
    return len(letters) > 1 and not (letters.isascii() and is_product) and not re.fullmatch(FUNCTION_NAMES, letters)


def find_spans(sentence: str) -> list[Span]:
    """Returns the formulas of a sentence, in order."""
    tokens = _TOKEN.findall(_normalize(sentence[:2000]))
    spans: list[Span] = []
    words: list[str] = []
    formula_tokens: list[str] = []
    # The sentinel word flushes a formula that ends the sentence.
    for index, token in enumerate([*tokens, "END"]):
        neighbours = {*tokens[max(index - 1, 0) : index], *tokens[index + 1 : index + 2]}
        if not _is_prose(token, beside_operator=not neighbours.isdisjoint("+-=*/^")):
            formula_tokens.append(token)
            continue
        formula = " ".join(formula_tokens)
        if _FORMULA.search(formula):
            spans.append(Span(" ".join(words), formula))
            words = []
        else:
            words += formula_tokens
        formula_tokens = []
        words.append(token)
    trailing_words = " ".join(words[:-1])
    for span, words_after in zip(spans, [*(span.before for span in spans[1:]), trailing_words], strict=False):
        span.after = words_after
    return spans


def _normalize(sentence: str) -> str:
    """Removes Markdown from a sentence, and replaces spelled-out numbers and operators with digits and symbols."""
    # Removes GSM8K's <<calculator>> annotations, bold markers, backticks and double quotes.
    sentence = re.sub(r"<<.*?>>|\*\*|__|`|[\"\u201c\u201d]", "", sentence).strip(" ?")
    # Unwraps a number written as *5*, _5_ or [5].
    sentence = re.sub(r"(?<!\S)[*_\[](-?[\d.]+)[*_\]](?!\S)", r"\1", sentence)
    # Replaces a bullet or heading marker with a space, and adds spaces after "word:" and around CJK characters.
    sentence = re.sub(r"^(?:[-*>#]+ )+|(?<=[a-z]:)(?=\S)|(?<=[\u2e80-\uffef])|(?=[\u2e80-\uffef])", " ", sentence)
    sentence = re.sub(r"[\u2192\u21d2]|\\(?:implies|[rR]ightarrow)\b", " so ", sentence)
    if not re.search(r"\d|\\", sentence):  # Number words count only in a sentence without digits or LaTeX.
        sentence = re.sub(r"\b(?:one|a)[- ]half\b", "1/2", sentence)
        # When more words follow it, "one" is usually a pronoun and not a number.
        sentence = re.sub(r"(?i)\bone (?=[a-z]+ [a-z])", "", sentence)
        sentence = _NUMBER_WORD.sub(_to_digits, sentence)
    sentence = re.sub(r"(?i)\b(?:negative|(?<![\d$] )minus) (?=\d)", "-", sentence)
    sentence = re.sub(r"(?<=\d) and (?=\d/\d)", " ", sentence)  # "2 and 1/2" is a mixed number.
    operator_between_numbers = rf"(?<=[\d$)]) ({'|'.join(_OPERATOR_WORDS)}) (?=[-\d$(\\])"
    return re.sub(operator_between_numbers, lambda word: f" {_OPERATOR_WORDS[word[1]]} ", sentence)


def _to_digits(word: re.Match[str]) -> str:
    return str(NUMBER_WORDS.get(word[0].lower().replace(" ", "-"), word[0]))


def _is_prose(token: str, beside_operator: bool) -> bool:
    """Returns whether a token is a word of the sentence, as opposed to part of a formula."""
    word = _WORD.fullmatch(token)
    if not word:
        return token in ("I", "a", "A") and not beside_operator
    if re.fullmatch(FUNCTION_NAMES, word[1]):
        return word[1] in ("min", "sec")  # On their own, these are units of time.
    return not beside_operator or is_word(word[1])
