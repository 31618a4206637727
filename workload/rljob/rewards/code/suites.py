"""Reads a row's tests, in the forms that public data sets have."""

import ast
import base64
import contextlib
import io
import json
import pickle
import re
import textwrap
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rljob.rewards import cells
from rljob.rewards.code.syntax import can_fail, parse, reached_names

TEST_COLUMNS = (
    *("test", "tests", "test_list", "test_code", "unit_tests", "input_output", "test_cases", "testcases"),
    "verification_info",
)
# LiveCodeBench and CodeContests spread a task's tests over these.
PARTIAL_COLUMNS = ("public_test_cases", "private_test_cases", "public_tests", "private_tests", "generated_tests")
INPUTS = ("inputs", "input", "stdin")
OUTPUTS = ("outputs", "output", "stdout", "expected_output", "expected")
LARGEST_UNPACKED = 2**28
# What no program could pass, since warnings and logs stay in its process, and only some of pytest is built in.
_UNSUPPORTED = re.compile(
    r"\b(assertWarns|assertLogs|pytest\.warns)\(|\b(indirect)=True|def test\w*\([^)]*\b(caplog|mocker|recwarn|tmpdir)\b"
)
FORMS = "asserts, a pytest or unittest file, or inputs with their outputs"


class UnknownTests(ValueError):
    """A row's tests cannot be run. The message reads on from "the row"."""


class NoTests(UnknownTests):
    """The row has a column for tests, and nothing in it that could fail."""


@dataclass(frozen=True)
class Script:
    """Tests in Python."""

    source: str
    prelude: str = ""
    """The start of the program, which the task gives."""
    entry_point: str | None = None


@dataclass(frozen=True)
class Cases:
    """Inputs and their outputs: of a function, or without one, of a program's standard streams."""

    pairs: list[tuple[Any, Any]]
    function: str | None = None


def suite_of(row: Mapping[str, Any], column: str | None = None) -> Script | Cases:
    names = _columns(row, column)
    found = [_read(_cell(row, name), row, name) for name in names if not _is_blank(_cell(row, name))]
    cases = [suite for suite in found if isinstance(suite, Cases) and suite.pairs]
    if scripts := [suite for suite in found if isinstance(suite, Script)]:
        return scripts[0]
    pairs = [pair for suite in cases for pair in suite.pairs]
    if not pairs or (not cases[0].function and not any(output.strip() for _, output in pairs)):
        raise NoTests(f"has no tests in the column {' or '.join(names)}")
    return Cases(pairs, cases[0].function)


def _columns(row: Mapping[str, Any], column: str | None) -> list[str]:
    if column:
        if column.partition(".")[0] not in row and column not in row:
            raise UnknownTests(f"has no column {column}, which config.column names. Its columns are: {', '.join(row)}")
        return [column]
    present = [name for name in TEST_COLUMNS if name in row]
    filled = [name for name in present if not _is_blank(row[name])]
    partial = [name for name in PARTIAL_COLUMNS if name in row]
    # verl keeps tests where it keeps answers.
    as_answer = [name for name in ("reward_model.ground_truth", "ground_truth") if _cell(row, name) is not None]
    if names := filled[:1] or partial or present[:1] or as_answer[:1]:
        return names
    raise UnknownTests(
        f"has no tests in a column such as {', '.join(TEST_COLUMNS[:3])} or input_output. "
        f"Its columns are: {', '.join(row)}. Name one in config.column"
    )


def _cell(row: Any, path: str) -> Any:
    if not isinstance(row, Mapping):
        return None
    outer, _, inner = path.partition(".")
    return row[path] if path in row else _cell(cells.parsed(row.get(outer)), inner) if inner else None


def _is_blank(value: Any) -> bool:
    return not value or (isinstance(value, str) and value.strip() in ("", "[]", "{}", "null", '""'))


def _read(value: Any, row: Mapping[str, Any], column: str) -> Script | Cases:
    value = _decoded(value)
    if isinstance(value, dict):
        if (language := value.get("language") or "python") not in ("python", "python3", "py"):
            raise UnknownTests(f"has tests for {language!r:.40} in the column {column}, and only Python is run")
        if inner := next((key for key in ("test_cases", "functional", "tests", "assert_case") if key in value), None):
            return _read(value[inner] or [], {**row, **value}, column)
        inputs, outputs = _first(value, INPUTS), _first(value, OUTPUTS)
        if isinstance(inputs, list) and isinstance(outputs, list):
            if len(inputs) != len(outputs):
                raise NoTests(f"has {len(inputs)} inputs and {len(outputs)} outputs in the column {column}")
            return _cases(list(zip(inputs, outputs, strict=True)), _function_name(value, row), column)
        value = [value]
    if isinstance(value, list) and all(isinstance(cells.parsed(item), dict) for item in value):
        value = list(map(cells.parsed, value))
        if all(case.keys() & INPUTS and case.keys() & OUTPUTS for case in value):
            function = _function_name(*value[:1], row)
            kinds = {case.get("testtype") or case.get("type") for case in value}
            if kinds & {"functional", "function_call"} and not function:
                raise UnknownTests(f"has calls in the column {column}, and no fn_name or func_name to call")
            pairs = [(_first(case, INPUTS), _first(case, OUTPUTS)) for case in value]
            return _cases(pairs, None if kinds & {"stdin", "stdin_stdout"} else function, column)
        value = [case.get("assert_code") for case in value]
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        value = "\n".join(value)
    if not isinstance(value, str):
        raise UnknownTests(f"has tests of an unknown form in the column {column}. The known ones are {FORMS}")
    return _script(value, row, column)


class _TextUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError("only text is read")


def _decoded(value: Any) -> Any:
    """Undoes JSON, Python's repr, and LiveCodeBench's packing of its private tests."""
    if isinstance(value, str) and re.fullmatch(r"eJ[A-Za-z0-9+/]+=*", value):
        with contextlib.suppress(ValueError, zlib.error, pickle.UnpicklingError, EOFError):
            unpacked = zlib.decompressobj().decompress(base64.b64decode(value), LARGEST_UNPACKED)
            value = _TextUnpickler(io.BytesIO(unpacked)).load()
    if isinstance(value, str) and value.startswith('"'):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    return cells.parsed(value)


def _first(mapping: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((mapping[key] for key in keys if key in mapping), None)


def _function_name(*holders: Mapping[str, Any]) -> str | None:
    paths = ("fn_name", "func_name", "function_name", "metadata.func_name", "metadata.fn_name", "entry_point")
    names = (_cell(holder, path) for holder in holders for path in paths)
    return next((name.rpartition(".")[2] for name in names if isinstance(name, str) and name), None)


def _cases(pairs: list[tuple[Any, Any]], function: str | None, column: str) -> Cases:
    if not function:
        if any(isinstance(given, list) and not all(isinstance(line, str) for line in given) for given, _ in pairs):
            raise UnknownTests(f"has lists of arguments in the column {column}, and no fn_name to call with them")
        return Cases([(_stream(given, column), _stream(expected, column)) for given, expected in pairs])
    if not all(isinstance(given, str) for given, _ in pairs):
        return Cases(
            [(given if isinstance(given, list | dict) else [given], expected) for given, expected in pairs], function
        )
    try:
        return Cases([(_arguments(given), _literal_or_text(expected)) for given, expected in pairs], function)
    except ValueError:
        raise UnknownTests(
            f"has calls of {function} in the column {column} whose arguments are neither a list nor JSON"
        ) from None


def _arguments(text: str) -> list[Any] | dict[str, Any]:
    """A call's arguments: one on each line, or as name = value with commas between."""
    if not re.match(r"\s*\w+ ?=", text):
        return [_literal(line) for line in text.split("\n") if line.strip()]
    tree = parse(f"f({text})")
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)] if tree else []
    if not calls:
        raise ValueError(text)
    return {str(keyword.arg): _literal(ast.unparse(keyword.value)) for keyword in calls[0].keywords}


def _literal(text: str) -> Any:
    """A value in JSON, or as Python spells it."""
    if not isinstance(values := cells.parsed(f"[{text}]"), list) or len(values) != 1:
        raise ValueError(text)
    return values[0]


def _literal_or_text(value: Any) -> Any:
    with contextlib.suppress(ValueError):
        return _literal(value) if isinstance(value, str) else value
    return value


def _stream(value: Any, column: str) -> str:
    """A stream's text, which may be given as a list of lines."""
    lines = value if isinstance(value, list) else ["" if value is None else value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise UnknownTests(f"has values in the column {column} that are no text for a program, and no fn_name to call")
    return "\n".join(map(str, lines))


def _script(source: str, row: Mapping[str, Any], column: str) -> Script:
    source = source if parse(source) else textwrap.dedent(source.removeprefix("\ufeff"))
    if (tree := parse(source)) is None and (fenced := re.fullmatch(r"(?s)\s*```\w*\n(.*)```\s*", source)):
        tree = parse(source := fenced[1])
    if tree is None:
        raise UnknownTests(f"has tests in the column {column} that are not Python. The known forms are {FORMS}")
    entry = row.get("entry_point") or None
    has_check = any(isinstance(node, ast.FunctionDef) and node.name == "check" for node in tree.body)
    if entry and has_check and "check" not in reached_names(tree):
        source += f"\ncheck({entry})"
    if not can_fail(parse(source) or tree):
        raise UnknownTests(
            f"has tests in the column {column} that assert nothing, or that nothing calls, so that any reply would "
            f"pass. A function check needs a column entry_point. The known forms are {FORMS}"
        )
    if unsupported := _UNSUPPORTED.search(source):
        raise NoTests(
            f"has tests in the column {column} that need {unsupported[unsupported.lastindex or 0]}, "
            f"which is not supported"
        )
    imports = cells.parsed(row.get("test_imports")) or []
    setup = [*([imports] if isinstance(imports, str) else imports), row.get("test_setup_code") or ""]
    prelude = row.get("prompt") if entry else None
    start = parse(prelude) or (parse(f"{prelude}\n    pass") if str(prelude).rstrip().endswith(":") else None)
    is_code = start and any(not isinstance(node, ast.Expr) for node in start.body)
    return Script("\n".join([*setup, source]), str(prelude) if is_code else "", entry)
