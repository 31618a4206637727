"""Finds the program in a reply, and the reference program in a row."""

import ast
import re
import textwrap
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from rljob.rewards import cells
from rljob.rewards.code.syntax import defined_names, parse, used_names

SOLUTION_COLUMNS = (
    "canonical_solution",
    "solution",
    "code",
    "completion",
    "gold_standard_solution",
    "solutions",
    "answer",
)
PYTHON_3 = 3
"""Its number among CodeContests' languages."""
_OPENING = re.compile(r"(?:([ \t]*)|.*[:.] *)(```+|~~~+)[ \t]*([\w+#-]*)[ \t]*")
_DEFINITIONS = (
    ast.FunctionDef,
    ast.AsyncFunctionDef,
    ast.ClassDef,
    ast.Import,
    ast.ImportFrom,
    ast.Assign,
    ast.AnnAssign,
)


def program_in(reply: str, wanted: Collection[str], cut_off: bool = False) -> str:
    """The last fenced block that defines a `wanted` name, or else looks like a program; without blocks, the reply.

    What that block needs from earlier ones is put before it. Of a reply that was cut off, only closed blocks count.
    """
    blocks = [
        text
        for text, language, is_closed in _blocks(reply)
        if language in ("", "py", "python", "python3") and (is_closed or not cut_off)
    ]
    trees = [
        (text, tree)
        for text in blocks
        if (tree := parse(text))
        and any(not isinstance(getattr(node, "value", None), ast.Constant | ast.Name) for node in tree.body)
    ]
    if not trees:
        # A prompt may have opened the block, so that the reply only closes it.
        before_fence = re.split(r"(?m)^```", reply)
        is_code = re.match(r"\n*[ \t]+\S", reply) or parse(before_fence[0])
        if len(before_fence) > 1 and is_code and before_fence[0].strip():
            return before_fence[0]
        return blocks[-1] if blocks else "" if cut_off else reply

    def fitness(place: int) -> tuple[int, int]:
        text, tree = trees[place]
        writes = bool(re.search(r"\bprint\(|\bstdout\b|\bos\.write\b", text))
        reads = bool(re.search(r"\binput\b|\bstdin\b|open\(0|\bos\.read\b", text))
        fits = not _top_names(tree).isdisjoint(wanted) if wanted else reads and writes
        return 2 if fits else int("def " in text if wanted else writes), place

    main = max(range(len(trees)), key=fitness)
    program, tree = trees[main]
    missing = (used_names(tree) | set(wanted)) - defined_names(tree)
    for text, earlier in reversed(trees[:main]):
        if missing & _top_names(earlier) and all(isinstance(node, _DEFINITIONS) for node in earlier.body):
            program = f"{text}\n{program}"
            missing = (missing | used_names(earlier)) - defined_names(earlier)
    return program


def _top_names(tree: ast.Module) -> set[str]:
    named = {
        node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
    }
    return named.union(*(defined_names(node) for node in tree.body if isinstance(node, _DEFINITIONS[3:])))


def _blocks(reply: str) -> Iterator[tuple[str, str, bool]]:
    """Each fenced block's text, its language, and whether it is closed. A fence that is indented further is text."""
    lines = iter(reply.splitlines())
    for line in lines:
        if not (opening := _OPENING.fullmatch(line[-200:])):
            continue
        indent, fence, body, is_closed = opening[1] or "", opening[2], [], False
        for inner in lines:
            code = inner.rstrip().removesuffix(fence)
            is_closed = code != inner.rstrip() and (bool(code.strip()) or len(code) < len(indent) + 4)
            body.append(code if is_closed else inner)
            if is_closed:
                break
        text = "\n".join(body) + "\n"
        yield textwrap.dedent(text) if indent else text, opening[3].lower(), is_closed


def reference_program(row: Mapping[str, Any]) -> str | None:
    for name in SOLUTION_COLUMNS:
        value = cells.parsed(row.get(name))
        if isinstance(value, dict) and {"language", "solution"} <= value.keys():
            value = [
                text
                for language, text in zip(value["language"], value["solution"], strict=False)
                if language == PYTHON_3
            ]
        if isinstance(value, list):
            value = value[0] if value else None
        is_tests = name == "answer" and not (parse(value) and "assert" not in str(value))
        if isinstance(value, str) and value.strip() and not is_tests:
            return value
    return None
