"""Extracts the final answer from a reply or a worked solution, for the `math` reward."""

import re

from rljob.rewards import markers, prose
from rljob.rewards.spans import is_word


def extract_formulas(reply: markers.MarkedReply) -> list[str]:
    """Returns the formulas of the reply's final answer. There are several if it lists parts, or hedges.

    In order of precedence, the answer comes from the text after a retraction, the #### line of a reply without a box,
    an announcement that follows the last box, the last box, or the last sentence with a formula.
    """
    if correction := reply.after_retraction():
        corrected_formulas = extract_formulas(correction)
        if corrected_formulas:
            return corrected_formulas
    boxes, remainder = reply.boxed()
    hash_line = None if boxes else reply.after_hashes()
    if hash_line:
        return prose.announced_answer(hash_line) or [hash_line]
    for text in remainder.after_announcements():
        formulas = prose.announced_answer(text)
        if formulas is not None:
            return formulas
    if boxes or reply.truncated:
        return [formula for box in boxes for formula in _formulas_in_box(box)]
    # Runs of letters, other than the names of LaTeX commands and environments.
    has_words = any(map(is_word, re.findall(r"(?<![\\\w])(?<!begin\{)(?<!end\{)[^\W\d_]+", reply.text)))
    is_bare_formula = not (has_words or re.search(r"[\n?\u2192]|(?<!\\)!|[A-Za-z]:", reply.text.strip()))
    return [reply.text] if is_bare_formula else prose.unmarked_answer(reply.text)


def _formulas_in_box(box: str) -> list[str]:
    """Returns the formulas in a box, without an option's letter before them ("(B) 12") or a sentence around them."""
    text = re.sub(r"^\([A-E]\)[\s\\]*(?=[-\d]|\\[a-z])", "", markers.strip_text_commands(box, padding=" ").strip())
    is_sentence = re.match(r"[A-Z][a-z]+[ :].*\d", text) or (re.search(r"\d\W* \(?or .*\d", text) and "=" not in text)
    return prose.unmarked_answer(text) if is_sentence else [text]


def extract_phrases(reply: markers.MarkedReply) -> list[str]:
    """Returns the candidates for the reply's final answer, for a reference that is words or a date.

    Without a marked answer, these are the whole reply, the predicate of its last sentence, and a leading "yes" or "no".
    """
    boxes, _ = reply.boxed()
    if boxes:
        return [", ".join(boxes)]
    marked = reply.after_hashes() or next(map(markers.first_sentence, reply.after_announcements()), None)
    if marked:
        without_reason = re.split(r",? (?:because|since|as) |(?<=^[Yy]es),|(?<=^[Nn]o),", marked)[0]
        return [marked, without_reason]
    if reply.truncated:
        return []
    sentences = [sentence for sentence in markers.SENTENCE_END.split(reply.text) if sentence.strip()] or [""]
    predicate = "" if markers.NEGATION.search(sentences[-1]) else re.split(r"\b(?:is|was|be|on) ", sentences[-1])[-1]
    candidates = [reply.text, predicate]
    if verdict := re.match(r"(?i)\W*(yes|no|true|false)[*]*[,.]", reply.text):
        candidates.append(verdict[1])
    return candidates
