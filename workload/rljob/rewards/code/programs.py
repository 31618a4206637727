"""Extracts the program from a reply, and the reference solution from a dataset row."""

import ast
import re
import textwrap
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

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
# The id of Python 3 among the languages of CodeContests' solutions.
CODE_CONTESTS_PYTHON_3 = 3
# Matches a line that opens a code block, possibly after text such as "Here it is:". The groups are the indentation, the
# fence and the language.
_OPENING_FENCE = re.compile(r"(?:([ \t]*)|.*[:.] *)(```+|~~~+)[ \t]*([\w+#-]*)[ \t]*")
_FUNCTIONS_AND_CLASSES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_IMPORTS_AND_ASSIGNMENTS = (ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign)


class _FencedBlock(NamedTuple):
    text: str
    language: str
    is_closed: bool


def extract_program(reply: str, required_names: Collection[str], truncated: bool = False) -> str:
    """Returns the last code block that defines one of `required_names`, or else that looks most like a program.

    Earlier blocks with definitions that it needs are prepended. If the reply was `truncated`, only closed blocks count.
    """
    blocks = [
        block.text
        for block in _fenced_blocks(reply)
        if block.language in ("", "py", "python", "python3") and (block.is_closed or not truncated)
    ]
    parsed_blocks = [(text, parse(text)) for text in blocks]
    candidates = [(text, tree) for text, tree in parsed_blocks if tree and not _is_only_data(tree)]
    if not candidates:
        return _fallback_program(reply, blocks, truncated=truncated)
    relevances = [_relevance(text, tree, required_names) for text, tree in candidates]
    best = max(range(len(candidates)), key=lambda index: (relevances[index], index))
    program, program_tree = candidates[best]
    missing = (used_names(program_tree) | set(required_names)) - defined_names(program_tree)
    for text, tree in reversed(candidates[:best]):
        only_defines = all(isinstance(node, _FUNCTIONS_AND_CLASSES + _IMPORTS_AND_ASSIGNMENTS) for node in tree.body)
        if only_defines and missing & _provided_names(tree):
            program = f"{text}\n{program}"
            missing = (missing | used_names(tree)) - defined_names(tree)
    return program


def _is_only_data(tree: ast.Module) -> bool:
    """Returns whether the value of every statement is a constant or a name, as in a block of sample output."""
    return all(isinstance(getattr(node, "value", None), ast.Constant | ast.Name) for node in tree.body)


def _fallback_program(reply: str, blocks: list[str], truncated: bool) -> str:
    """Returns the program of a reply that has no block of valid code, such as a function body or unfenced code."""
    # The prompt may have opened the block, so that the reply only closes it.
    before_fence, *after_fence = re.split(r"(?m)^```", reply)
    is_code = re.match(r"\n*[ \t]+\S", reply) or parse(before_fence)
    if after_fence and is_code and before_fence.strip():
        return before_fence
    if blocks:
        return blocks[-1]
    return "" if truncated else reply


def _relevance(text: str, tree: ast.Module, required_names: Collection[str]) -> int:
    """Rates from 0 to 2 how likely a block is to be the solution.

    If there are no `required_names`, the solution is a program that reads standard input and writes standard output.
    """
    if required_names:
        if not _provided_names(tree).isdisjoint(required_names):
            return 2
        return 1 if "def " in text else 0
    if not re.search(r"\bprint\(|\bstdout\b|\bos\.write\b", text):
        return 0
    return 2 if re.search(r"\binput\b|\bstdin\b|open\(0|\bos\.read\b", text) else 1


def _provided_names(tree: ast.Module) -> set[str]:
    """Returns the names of a block's functions, methods and classes, and of its top-level imports and variables."""
    names = {node.name for node in ast.walk(tree) if isinstance(node, _FUNCTIONS_AND_CLASSES)}
    return names.union(*(defined_names(node) for node in tree.body if isinstance(node, _IMPORTS_AND_ASSIGNMENTS)))


def _fenced_blocks(reply: str) -> Iterator[_FencedBlock]:
    """Yields the reply's Markdown code blocks. A fence indented four spaces more than the opening one is content."""
    lines = iter(reply.splitlines())
    for line in lines:
        opening = _OPENING_FENCE.fullmatch(line[-200:])
        if not opening:
            continue
        indent = opening[1] or ""
        fence = opening[2]
        body = []
        is_closed = False
        for body_line in lines:
            # The closing fence may directly follow the last line of code.
            code = body_line.rstrip().removesuffix(fence)
            is_closed = code != body_line.rstrip() and (bool(code.strip()) or len(code) < len(indent) + 4)
            body.append(code if is_closed else body_line)
            if is_closed:
                break
        text = "\n".join(body) + "\n"
        yield _FencedBlock(textwrap.dedent(text) if indent else text, opening[3].lower(), is_closed)


def reference_program(row: Mapping[str, Any]) -> str | None:
    """Returns the row's own solution, or the first if it lists several, or None if it has none."""
    for column in SOLUTION_COLUMNS:
        value = cells.parse_structured(row.get(column))
        if isinstance(value, dict) and {"language", "solution"} <= value.keys():
            value = [
                text
                for language, text in zip(value["language"], value["solution"], strict=False)
                if language == CODE_CONTESTS_PYTHON_3
            ]
        if isinstance(value, list):
            value = value[0] if value else None
        # The answer column may hold the tests, or something that is not code.
        if column == "answer" and (not parse(value) or "assert" in str(value)):
            continue
        if isinstance(value, str) and value.strip():
            return value
    return None
