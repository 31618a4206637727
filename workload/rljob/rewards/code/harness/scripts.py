"""Runs tests that are written in Python: plain asserts, and files for pytest or unittest."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import os
import re
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

from rljob.rewards.code.harness import FAILED, patches, pytest_subset
from rljob.rewards.code.harness.channel import Channel
from rljob.rewards.code.harness.remote import Remote


def prepare(job: dict[str, Any]) -> dict[str, Any]:
    """The tests' variables, with all that they import. Later, the solution could put its own files in those places."""
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    names = vars(module)
    names.update(__file__="test_solution.py", _rljob_fail=lambda: os._exit(FAILED))
    sys.modules["pytest"] = pytest_subset
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115 (it lives as long as the process)
    exec(compile(job["prelude"], "prelude.py", "exec", dont_inherit=True), names)
    names.update({name: importlib.import_module(module) for name, module in job["modules"].items()})
    names.update({name: getattr(typing, name, None) for name in job["annotations"]})
    tests = ast.parse(job["tests"])
    for node in ast.walk(tests):
        for name in set(_imported(node)) - set(job["solution_modules"]):
            # Below the top, the tests may expect an import to fail.
            with contextlib.suppress(*([] if node in tests.body else [ImportError])):
                importlib.import_module(name)
    return names


def passes(job: dict[str, Any], channel: Channel, names: dict[str, Any]) -> bool:
    """Whether the tests pass, and have reached the solution. A failed test may also raise, or end the process."""
    solution = channel.request("load", job["code"], job["records"], "Solution" if "Solution" in job["wanted"] else None)
    sys.modules.update(dict.fromkeys(job["solution_modules"], solution))
    names.pop(job["entry"], None)
    bound = {name: getattr(solution, name) for name in job["wanted"] if name not in names and hasattr(solution, name)}
    names.update(bound)
    if not re.search(r"(?<![\w.])type\b(?!\()", job["tests"]):
        names.setdefault(
            "type", lambda *given: channel.request("type", *given) if type(given[0]) is Remote else type(*given)
        )
    channel.expects_stop = "StopIteration" in job["tests"]
    patches.mirror(channel)
    ran = _Ran(names)
    for statement in _Guards(job["tests"]).visit(ast.parse(job["tests"])).body:
        channel.copier.records.update({name: names[name] for name in job["records"] if type(names.get(name)) is type})
        _execute(statement, names, job["solution_modules"])
    channel.copier.records.update({name: names[name] for name in job["records"] if type(names.get(name)) is type})
    ran.run_the_rest()
    return channel.calls > 0 or not all(map(callable, bound.values()))


def _imported(node: ast.AST) -> list[str]:
    if isinstance(node, ast.ImportFrom) and node.module == "unittest":
        return ["unittest.mock" if alias.name == "mock" else "unittest" for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [node.module or ""]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def _execute(statement: ast.stmt, names: dict[str, Any], solution_modules: list[str]) -> None:
    is_star = isinstance(statement, ast.ImportFrom) and statement.names[0].name == "*"
    if is_star and statement.module in solution_modules:  # type: ignore[attr-defined]
        return  # The names that it is meant for are bound already, and it must replace no other.
    flags = names.get("annotations").compiler_flag if "annotations" in names else 0  # type: ignore[union-attr]
    code = compile(ast.fix_missing_locations(ast.Module([statement], [])), "test_solution.py", "exec", flags, True)
    try:
        exec(code, names)
    except SystemExit as end:
        is_own = "_text" not in vars(end)
        if end.code or not is_own:
            raise


class _Guards(ast.NodeTransformer):
    """Makes a check fail the run even where the tests catch its error, as those do that only print a report."""

    def __init__(self, source: str) -> None:
        self._expects_failures = bool(re.search(r"(?i)raises\w*\(AssertionError", source))
        self._is_swallowed = False

    def visit_Try(self, node: ast.Try) -> ast.AST:
        broad = [
            handler
            for handler in node.handlers
            if not handler.type or re.search("'(Base)?Exception'", ast.dump(handler.type))
        ]
        outer = self._is_swallowed
        self._is_swallowed = any(not re.search(r"\b(Assert|Raise)\(", ast.dump(handler)) for handler in broad) or outer
        node.body = [self.visit(statement) for statement in node.body]
        self._is_swallowed = outer
        for statements in (node.orelse, node.finalbody, *(handler.body for handler in node.handlers)):
            statements[:] = [self.visit(statement) for statement in statements]
        return node

    def visit_Assert(self, node: ast.stmt) -> ast.AST:
        if self._expects_failures:
            return node
        caught = "Exception" if self._is_swallowed and isinstance(node, ast.Assert) else "AssertionError"
        guard: Any = ast.parse(f"try: pass\nexcept {caught}: _rljob_fail()").body[0]
        guard.body = [node]
        return ast.copy_location(guard, node)  # type: ignore[no-any-return]

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        return self.visit_Assert(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        outer, self._is_swallowed = self._is_swallowed, False
        self.generic_visit(node)
        self._is_swallowed = outer
        if node.col_offset == 0 and (node.name.startswith("test") or node.name == "check"):
            node.decorator_list.append(ast.copy_location(ast.Name("_rljob_watch", ast.Load()), node))
        return node


class _Ran:
    """Notes the tests that the file runs itself, so that each runs once, and none fails unnoticed."""

    def __init__(self, names: dict[str, Any]) -> None:
        self._names = names
        self._done: set[str] = set()
        names["_rljob_watch"] = self._watch
        if "unittest" in sys.modules:
            self._watch_unittest()

    def run_the_rest(self) -> None:
        unittest = sys.modules.get("unittest")
        if setup := self._names.pop("setup_module", None):
            setup(*[sys.modules["__main__"]][: setup.__code__.co_argcount])
        for name, value in list(self._names.items()):
            if type(value) is types.FunctionType and name.startswith("test") and name not in self._done:
                pytest_subset.run(value, self._names)
            elif type(value) is type and unittest and issubclass(value, unittest.TestCase):
                cases = unittest.defaultTestLoader.loadTestsFromTestCase(value)
                result = unittest.TestSuite(case for case in cases if case.id() not in self._done).run(
                    unittest.TestResult()
                )
                assert result.wasSuccessful()
            elif type(value) is type and name.startswith("Test"):
                pytest_subset.run_class(value, self._names)

    def _watch(self, test: Callable[..., Any]) -> Callable[..., Any]:
        self._done.discard(test.__name__)

        @functools.wraps(test)
        def watched(*arguments: Any, **keywords: Any) -> Any:
            self._done.add(test.__name__)
            try:
                return test(*arguments, **keywords)
            except pytest_subset.Skipped:
                raise
            except BaseException:
                os._exit(FAILED)

        return watched

    def _watch_unittest(self) -> None:
        import unittest

        run = unittest.TestCase.run

        def watched(case: unittest.TestCase, result: Any = None) -> Any:
            self._done.add(case.id())
            result = run(case, result) or result
            if not result.wasSuccessful():
                print(*(text for _, text in result.failures + result.errors), file=sys.stderr, flush=True)
                os._exit(FAILED)
            return result

        def main(*_: Any, **__: Any) -> Any:
            self.run_the_rest()
            return types.SimpleNamespace(result=unittest.TestResult())

        unittest.TestCase.run = watched  # type: ignore[assignment, method-assign]
        unittest.main = main  # type: ignore[assignment]
