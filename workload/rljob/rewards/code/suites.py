"""Parses a dataset row's tests, in the formats that public datasets use."""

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
from rljob.rewards.code.syntax import can_fail, parse, reachable_names

TEST_COLUMNS = (
    "test",
    "tests",
    "test_list",
    "test_code",
    "unit_tests",
    "input_output",
    "test_cases",
    "testcases",
    "verification_info",
)
# LiveCodeBench and CodeContests spread a task's tests over several of these columns.
PARTIAL_TEST_COLUMNS = ("public_test_cases", "private_test_cases", "public_tests", "private_tests", "generated_tests")
INPUT_KEYS = ("inputs", "input", "stdin")
OUTPUT_KEYS = ("outputs", "output", "stdout", "expected_output", "expected")
MAX_DECOMPRESSED_BYTES = 2**28
# Matches test features that no program could pass: warnings and logs stay in the program's process, and the harness
# implements only part of pytest. The last group that matched is the feature's name.
_UNSUPPORTED = re.compile(
    r"\b(assertWarns|assertLogs|pytest\.warns)\(|\b(indirect)=True|def test\w*\([^)]*\b(caplog|mocker|recwarn|tmpdir)\b"
)
_KNOWN_FORMS = "asserts, a pytest or unittest file, or inputs with their outputs"


class UnknownTests(ValueError):
    """A row's tests are missing or in an unknown format. Callers prefix the message with "the row"."""


class NoTests(UnknownTests):
    """A row's tests are in a known format, but are empty or unusable. Only that row needs to be dropped."""


@dataclass(frozen=True)
class ScriptSuite:
    """Tests that are Python code: asserts, or a pytest or unittest file."""

    source: str
    prelude: str = ""
    """The start of the program, if the task's prompt is code, as in HumanEval."""
    entry_point: str | None = None
    """The name of the function under test, if the row gives it."""


@dataclass(frozen=True)
class CaseSuite:
    """Tests that are pairs of an input and its expected output."""

    pairs: list[tuple[Any, Any]]
    function: str | None = None
    """The function to call with each input. If None, the pairs are a program's standard input and output."""


def parse_suite(row: Mapping[str, Any], column: str | None = None) -> ScriptSuite | CaseSuite:
    """Parses a row's tests from `column`, or by default from the usual columns. Raises `UnknownTests` if it cannot."""
    columns = _test_columns(row, column)
    suites = [_parse_cell(_lookup(row, name), row, name) for name in columns if not _is_blank(_lookup(row, name))]
    if script_suites := [suite for suite in suites if isinstance(suite, ScriptSuite)]:
        return script_suites[0]
    case_suites = [suite for suite in suites if isinstance(suite, CaseSuite) and suite.pairs]
    pairs = [pair for suite in case_suites for pair in suite.pairs]
    # An empty program would pass cases that all expect no output.
    if not pairs or (not case_suites[0].function and not any(output.strip() for _, output in pairs)):
        raise NoTests(f"has no tests in the column {' or '.join(columns)}")
    return CaseSuite(pairs, case_suites[0].function)


def _test_columns(row: Mapping[str, Any], column: str | None) -> list[str]:
    """Returns the names of the columns that hold the row's tests."""
    if column:
        if column.partition(".")[0] not in row and column not in row:
            raise UnknownTests(f"has no column {column}, which config.column names. Its columns are: {', '.join(row)}")
        return [column]
    present = [name for name in TEST_COLUMNS if name in row]
    non_blank = [name for name in present if not _is_blank(row[name])]
    partial = [name for name in PARTIAL_TEST_COLUMNS if name in row]
    # verl stores tests in the column that otherwise holds the answer.
    ground_truth = [name for name in ("reward_model.ground_truth", "ground_truth") if _lookup(row, name) is not None]
    if columns := non_blank[:1] or partial or present[:1] or ground_truth[:1]:
        return columns
    raise UnknownTests(
        f"has no tests in a column such as {', '.join(TEST_COLUMNS[:3])} or input_output. "
        f"Its columns are: {', '.join(row)}. Name one in config.column"
    )


def _lookup(row: Any, path: str) -> Any:
    """Returns the value at a key or a dotted path, which may lead through objects stored as text, or else None."""
    if not isinstance(row, Mapping):
        return None
    if path in row:
        return row[path]
    outer, _, inner = path.partition(".")
    return _lookup(cells.parse_structured(row.get(outer)), inner) if inner else None


def _is_blank(value: Any) -> bool:
    return not value or (isinstance(value, str) and value.strip() in ("", "[]", "{}", "null", '""'))


def _parse_cell(value: Any, row: Mapping[str, Any], column: str) -> ScriptSuite | CaseSuite:
    """Parses the tests in one cell. Each step either recognizes a format, or simplifies the value for the next step."""
    value = _decode(value)
    if isinstance(value, dict):
        language = value.get("language") or "python"
        if language not in ("python", "python3", "py"):
            raise UnknownTests(f"has tests for {language!r:.40} in the column {column}, and only Python is run")
        nested_key = next((key for key in ("test_cases", "functional", "tests", "assert_case") if key in value), None)
        if nested_key:
            return _parse_cell(value[nested_key] or [], {**row, **value}, column)
        inputs = _first_present(value, INPUT_KEYS)
        outputs = _first_present(value, OUTPUT_KEYS)
        if isinstance(inputs, list) and isinstance(outputs, list):
            if len(inputs) != len(outputs):
                raise NoTests(f"has {len(inputs)} inputs and {len(outputs)} outputs in the column {column}")
            return _parse_cases(list(zip(inputs, outputs, strict=True)), _function_name(value, row), column)
        value = [value]
    if isinstance(value, list) and all(isinstance(cells.parse_structured(case), dict) for case in value):
        cases = list(map(cells.parse_structured, value))
        if all(case.keys() & INPUT_KEYS and case.keys() & OUTPUT_KEYS for case in cases):
            return _parse_case_objects(cases, row, column)
        value = [case.get("assert_code") for case in cases]
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        value = "\n".join(value)
    if not isinstance(value, str):
        raise UnknownTests(f"has tests of an unknown form in the column {column}. The known ones are {_KNOWN_FORMS}")
    return _parse_script(value, row, column)


class _TextUnpickler(pickle.Unpickler):
    """An unpickler that cannot load classes or functions, and so cannot run code from a dataset."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError("only text is read")


def _decode(value: Any) -> Any:
    """Decodes a cell that is JSON, Python's repr, or LiveCodeBench's private tests (base64 of a compressed pickle)."""
    if isinstance(value, str) and re.fullmatch(r"eJ[A-Za-z0-9+/]+=*", value):  # "eJ" is zlib's header in base64.
        with contextlib.suppress(ValueError, zlib.error, pickle.UnpicklingError, EOFError):
            pickled = zlib.decompressobj().decompress(base64.b64decode(value), MAX_DECOMPRESSED_BYTES)
            value = _TextUnpickler(io.BytesIO(pickled)).load()
    if isinstance(value, str) and value.startswith('"'):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    return cells.parse_structured(value)


def _first_present(mapping: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((mapping[key] for key in keys if key in mapping), None)


def _function_name(*mappings: Mapping[str, Any]) -> str | None:
    """Returns the name of the function under test, without any class prefix, from the first mapping that has one."""
    paths = ("fn_name", "func_name", "function_name", "metadata.func_name", "metadata.fn_name", "entry_point")
    names = (_lookup(mapping, path) for mapping in mappings for path in paths)
    return next((name.rpartition(".")[2] for name in names if isinstance(name, str) and name), None)


def _parse_case_objects(cases: list[dict[str, Any]], row: Mapping[str, Any], column: str) -> CaseSuite:
    """Parses a list in which each object holds one input, its output, and possibly the type of the test."""
    function = _function_name(*cases[:1], row)
    test_types = {case.get("testtype") or case.get("type") for case in cases}
    if test_types & {"functional", "function_call"} and not function:
        raise UnknownTests(f"has calls in the column {column}, and no fn_name or func_name to call")
    pairs = [(_first_present(case, INPUT_KEYS), _first_present(case, OUTPUT_KEYS)) for case in cases]
    return _parse_cases(pairs, None if test_types & {"stdin", "stdin_stdout"} else function, column)


def _parse_cases(pairs: list[tuple[Any, Any]], function: str | None, column: str) -> CaseSuite:
    """Converts each pair to the arguments and result of `function`, or without one, to standard input and output."""
    if not function:
        if any(isinstance(stdin, list) and not all(isinstance(line, str) for line in stdin) for stdin, _ in pairs):
            raise UnknownTests(f"has lists of arguments in the column {column}, and no fn_name to call with them")
        return CaseSuite([(_stream_text(stdin, column), _stream_text(stdout, column)) for stdin, stdout in pairs])
    if not all(isinstance(arguments, str) for arguments, _ in pairs):
        calls = [
            (arguments if isinstance(arguments, list | dict) else [arguments], expected)
            for arguments, expected in pairs
        ]
        return CaseSuite(calls, function)
    try:
        return CaseSuite([(_parse_arguments(text), _literal_or_text(expected)) for text, expected in pairs], function)
    except ValueError:
        raise UnknownTests(
            f"has calls of {function} in the column {column} whose arguments are neither a list nor JSON"
        ) from None


def _parse_arguments(text: str) -> list[Any] | dict[str, Any]:
    """Parses a call's arguments: one on each line, or `name = value` pairs separated by commas."""
    if not re.match(r"\s*\w+ ?=", text):
        return [_parse_literal(line) for line in text.split("\n") if line.strip()]
    tree = parse(f"f({text})")
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)] if tree else []
    if not calls:
        raise ValueError(text)
    return {str(keyword.arg): _parse_literal(ast.unparse(keyword.value)) for keyword in calls[0].keywords}


def _parse_literal(text: str) -> Any:
    """Parses one JSON value or Python literal. Raises ValueError for anything else."""
    values = cells.parse_structured(f"[{text}]")
    if not isinstance(values, list) or len(values) != 1:
        raise ValueError(text)
    return values[0]


def _literal_or_text(value: Any) -> Any:
    """Parses a string as a literal if it is one, and otherwise returns the value unchanged."""
    with contextlib.suppress(ValueError):
        return _parse_literal(value) if isinstance(value, str) else value
    return value


def _stream_text(value: Any, column: str) -> str:
    """Returns the text of a standard input or output, which the dataset may store as a list of lines."""
    if value is None:
        return ""
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise UnknownTests(
            f"has values in the column {column} that cannot be a program's input or output, and no fn_name to call"
        )
    return "\n".join(map(str, lines))


def _parse_script(source: str, row: Mapping[str, Any], column: str) -> ScriptSuite:
    """Validates tests that are Python code, and adds what the row's other columns contribute to them."""
    source, tree = _parse_test_source(source)
    if tree is None:
        raise UnknownTests(f"has tests in the column {column} that are not Python. The known forms are {_KNOWN_FORMS}")
    entry_point = row.get("entry_point") or None
    # HumanEval's tests define a function `check`, and leave it to the harness to call it.
    defines_check = any(isinstance(node, ast.FunctionDef) and node.name == "check" for node in tree.body)
    if entry_point and defines_check and "check" not in reachable_names(tree):
        source += f"\ncheck({entry_point})"
    if not can_fail(parse(source) or tree):
        raise UnknownTests(
            f"has tests in the column {column} that assert nothing, or that nothing calls, so that any reply would "
            f"pass. A function check needs a column entry_point. The known forms are {_KNOWN_FORMS}"
        )
    if unsupported := _UNSUPPORTED.search(source):
        feature = unsupported[unsupported.lastindex or 0]
        raise NoTests(f"has tests in the column {column} that need {feature}, which is not supported")
    imports = cells.parse_structured(row.get("test_imports")) or []  # These two columns are MBPP's.
    setup = [*([imports] if isinstance(imports, str) else imports), row.get("test_setup_code") or ""]
    prompt = row.get("prompt") if entry_point else None
    return ScriptSuite("\n".join([*setup, source]), str(prompt) if _is_start_of_program(prompt) else "", entry_point)


def _parse_test_source(source: str) -> tuple[str, ast.Module | None]:
    """Returns the source and its syntax tree, after removing a BOM, indentation or a code fence if that is needed."""
    if not parse(source):
        source = textwrap.dedent(source.removeprefix("\ufeff"))
    if tree := parse(source):
        return source, tree
    if fenced := re.fullmatch(r"(?s)\s*```\w*\n(.*)```\s*", source):
        return fenced[1], parse(fenced[1])
    return source, None


def _is_start_of_program(prompt: Any) -> bool:
    """Returns whether a prompt is Python code, which may end with a signature. A bare expression does not count."""
    tree = parse(prompt)
    if tree is None and str(prompt).rstrip().endswith(":"):
        tree = parse(f"{prompt}\n    pass")
    return tree is not None and any(not isinstance(node, ast.Expr) for node in tree.body)
