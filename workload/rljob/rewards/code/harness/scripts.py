"""Runs tests that are Python code: plain asserts, or a pytest or unittest file."""

from __future__ import annotations

import ast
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
from rljob.rewards.code.harness.proxy import RemoteProxy


def prepare_namespace(job: dict[str, Any]) -> dict[str, Any]:
    """Creates the tests' global namespace, and imports every module that they will import.

    The imports must happen before the solution runs, because it could plant its own files under those modules' names.
    """
    main_module = sys.modules["__main__"] = types.ModuleType("__main__")
    namespace = vars(main_module)
    namespace.update(__file__="test_solution.py", _rljob_fail=lambda: os._exit(FAILED))
    sys.modules["pytest"] = pytest_subset
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115 (it lives as long as the process)
    exec(compile(job["prelude"], "prelude.py", "exec", dont_inherit=True), namespace)
    namespace.update({name: importlib.import_module(module) for name, module in job["modules"].items()})
    namespace.update({name: getattr(typing, name, None) for name in job["annotations"]})
    tests = ast.parse(job["tests"])
    for node in ast.walk(tests):
        for name in set(_imported_modules(node)) - set(job["solution_modules"]):
            try:
                importlib.import_module(name)
            except ImportError:
                if node in tests.body:  # The tests may expect a nested import, such as one in a `try`, to fail.
                    raise
    return namespace


def run_tests(job: dict[str, Any], channel: Channel, namespace: dict[str, Any]) -> bool:
    """Runs the tests, and returns whether they used the solution. A failing test raises, or exits the process.

    The solution counts as used if the tests called it, or if they took a value from it that is not callable.
    """
    solution = channel.request("load", job["code"], job["records"], "Solution" if "Solution" in job["wanted"] else None)
    sys.modules.update(dict.fromkeys(job["solution_modules"], solution))
    namespace.pop(job["entry"], None)  # The prelude's stub.
    from_solution = {
        name: getattr(solution, name) for name in job["wanted"] if name not in namespace and hasattr(solution, name)
    }
    namespace.update(from_solution)
    # `type` is replaced so that it sees through proxies, unless the tests use it other than by calling it.
    if not re.search(r"(?<![\w.])type\b(?!\()", job["tests"]):
        namespace.setdefault("type", _proxy_aware_type(channel))
    channel.allows_stop_iteration = "StopIteration" in job["tests"]
    patches.install(channel)
    tracker = _TestTracker(namespace)
    for statement in _Instrumenter(job["tests"]).visit(ast.parse(job["tests"])).body:
        _register_record_classes(channel, job["records"], namespace)
        _execute(statement, namespace, job["solution_modules"])
    _register_record_classes(channel, job["records"], namespace)
    tracker.run_remaining()
    return channel.call_count > 0 or not all(map(callable, from_solution.values()))


def _proxy_aware_type(channel: Channel) -> Callable[..., Any]:
    """Returns a replacement for `type` that gives the class of a proxy's object, and not `RemoteProxy`."""

    def type_of(*arguments: Any) -> Any:
        return channel.request("type", *arguments) if type(arguments[0]) is RemoteProxy else type(*arguments)

    return type_of


def _register_record_classes(channel: Channel, record_names: list[str], namespace: dict[str, Any]) -> None:
    """Tells the copier about the data-only classes that the tests have defined so far."""
    for name in record_names:
        if type(namespace.get(name)) is type:
            channel.copier.record_classes[name] = namespace[name]


def _imported_modules(node: ast.AST) -> list[str]:
    """Returns the names of the modules that a node imports, if it is an import statement."""
    if isinstance(node, ast.ImportFrom) and node.module == "unittest":
        return ["unittest.mock" if alias.name == "mock" else "unittest" for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [node.module or ""]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def _execute(statement: ast.stmt, namespace: dict[str, Any], solution_modules: list[str]) -> None:
    """Executes one top-level statement of the tests. A successful `sys.exit` of their own is ignored."""
    if (
        isinstance(statement, ast.ImportFrom)
        and statement.names[0].name == "*"
        and statement.module in solution_modules
    ):
        return  # The names that the tests need are already bound, and the solution must not replace any others.
    # Statements are compiled separately, so an earlier `from __future__ import annotations` must be applied by hand.
    flags = namespace["annotations"].compiler_flag if "annotations" in namespace else 0
    module = ast.fix_missing_locations(ast.Module([statement], []))
    code = compile(module, "test_solution.py", "exec", flags, dont_inherit=True)
    try:
        exec(code, namespace)
    except SystemExit as system_exit:
        came_from_solution = "_text" in vars(system_exit)
        if system_exit.code or came_from_solution:
            raise


class _Instrumenter(ast.NodeTransformer):
    """Rewrites the tests so that a failed check exits the process, even if the tests would catch its exception.

    Some tests catch their own failures and only print a report. Top-level test functions also get the decorator of
    `_TestTracker`.
    """

    def __init__(self, source: str) -> None:
        self._expects_assertion_errors = bool(re.search(r"(?i)raises\w*\(AssertionError", source))
        self._errors_are_swallowed = False
        """Whether the current node is in a `try` that catches every exception, and neither asserts nor raises."""

    def visit_Try(self, node: ast.Try) -> ast.AST:
        catch_alls = [
            handler
            for handler in node.handlers
            if not handler.type or re.search("'(Base)?Exception'", ast.dump(handler.type))
        ]
        swallowed_outside = self._errors_are_swallowed
        if any(not re.search(r"\b(Assert|Raise)\(", ast.dump(handler)) for handler in catch_alls):
            self._errors_are_swallowed = True
        node.body = [self.visit(statement) for statement in node.body]
        self._errors_are_swallowed = swallowed_outside
        for statements in (node.orelse, node.finalbody, *(handler.body for handler in node.handlers)):
            statements[:] = [self.visit(statement) for statement in statements]
        return node

    def visit_Assert(self, node: ast.stmt) -> ast.AST:
        if self._expects_assertion_errors:
            return node
        # Where errors are swallowed, an assert also fails if evaluating its condition raises.
        caught = "Exception" if self._errors_are_swallowed and isinstance(node, ast.Assert) else "AssertionError"
        guard: Any = ast.parse(f"try: pass\nexcept {caught}: _rljob_fail()").body[0]
        guard.body = [node]
        return ast.copy_location(guard, node)  # type: ignore[no-any-return]

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        return self.visit_Assert(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        swallowed_outside = self._errors_are_swallowed
        self._errors_are_swallowed = False
        self.generic_visit(node)
        self._errors_are_swallowed = swallowed_outside
        if node.col_offset == 0 and (node.name.startswith("test") or node.name == "check"):
            node.decorator_list.append(ast.copy_location(ast.Name("_rljob_watch", ast.Load()), node))
        return node


class _TestTracker:
    """Records the tests that the file runs by itself, so that each test runs once and no failure goes unnoticed."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._already_run: set[str] = set()
        namespace["_rljob_watch"] = self._track_function
        if "unittest" in sys.modules:
            self._track_unittest()

    def run_remaining(self) -> None:
        """Runs the test functions and test classes that the file defined but did not run."""
        unittest = sys.modules.get("unittest")
        if setup_module := self._namespace.pop("setup_module", None):
            arguments = [sys.modules["__main__"]] if setup_module.__code__.co_argcount else []
            setup_module(*arguments)
        for name, value in list(self._namespace.items()):
            if type(value) is types.FunctionType and name.startswith("test") and name not in self._already_run:
                pytest_subset.run(value, self._namespace)
            elif type(value) is type and unittest and issubclass(value, unittest.TestCase):
                cases = unittest.defaultTestLoader.loadTestsFromTestCase(value)
                remaining = unittest.TestSuite(case for case in cases if case.id() not in self._already_run)
                result = remaining.run(unittest.TestResult())
                assert result.wasSuccessful()
            elif type(value) is type and name.startswith("Test"):
                pytest_subset.run_class(value, self._namespace)

    def _track_function(self, test: Callable[..., Any]) -> Callable[..., Any]:
        """Decorates a test function, to record that it ran and to exit the process if it fails."""
        self._already_run.discard(test.__name__)  # A redefinition is a new test.

        @functools.wraps(test)
        def tracked(*arguments: Any, **keywords: Any) -> Any:
            self._already_run.add(test.__name__)
            try:
                return test(*arguments, **keywords)
            except pytest_subset.Skipped:
                raise
            except BaseException:
                os._exit(FAILED)

        return tracked

    def _track_unittest(self) -> None:
        """Patches unittest to record the cases that run, and to exit the process only if one of them fails."""
        import unittest

        original_run = unittest.TestCase.run

        def tracked_run(case: unittest.TestCase, result: Any = None) -> Any:
            self._already_run.add(case.id())
            result = original_run(case, result) or result
            if not result.wasSuccessful():
                print(*(text for _, text in result.failures + result.errors), file=sys.stderr, flush=True)
                os._exit(FAILED)
            return result

        def main(*_: Any, **__: Any) -> Any:
            self.run_remaining()
            return types.SimpleNamespace(result=unittest.TestResult())

        unittest.TestCase.run = tracked_run  # type: ignore[assignment, method-assign]
        unittest.main = main  # type: ignore[assignment]
