"""The built-in rewards. Each is an ordinary reward function, and yours may call them."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from rljob.envs.answers import after_thinking, final_answer

_NUMBER = re.compile(r"-?\d[\d,]*\.?\d*")


def math(completion: str, row: Mapping[str, Any]) -> float:
    """1 if the reply's final answer equals `row["answer"]` as mathematics, else 0."""
    from math_verify import parse, verify

    logging.getLogger("math_verify").setLevel(logging.CRITICAL)
    answer = final_answer(row["answer"])
    if _NUMBER.fullmatch(answer) or "$" in answer or "\\boxed" in answer or re.search(r"[A-Za-z]{2,} \S+ \S", answer):
        expected = parse(answer) or parse(f"${answer}$")
    else:
        expected = parse(f"${answer}$") or parse(answer)
    if not expected:
        raise ValueError(f"the reference answer {answer[:80]!r} cannot be read as mathematics")
    return float(verify(expected, parse(_stated_answer(after_thinking(completion)))))


def _stated_answer(reply: str) -> str:
    """GSM8K's prompts ask for the answer after ####. In Markdown, the same marks begin a heading."""
    stated = re.findall(r"####[ \t]*(\$?-?[\d\\.][^\n]{0,40})\s*$", reply)
    return stated[-1] if stated and "\\boxed" not in reply else reply
