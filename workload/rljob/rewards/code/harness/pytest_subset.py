"""A substitute for the parts of pytest that datasets' tests use, so that a sandbox's image does not need pytest.

The tests import this module as `pytest`, which is why some classes have lower-case names. The harness runs the tests
with `run` and `run_class`.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import io
import itertools
import math
import os
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rljob.rewards.code.harness import patches


class Skipped(BaseException):
    """Raised by `skip`."""


class Failed(BaseException):
    """Raised by `fail`."""


def skip(*reason: str, **_: Any) -> None:
    raise Skipped(*reason)


def fail(*reason: str, **_: Any) -> None:
    raise Failed(*reason)


def main(*_: Any, **__: Any) -> int:
    """Does nothing, because the harness runs the tests after the whole file has been executed."""
    return 0


def importorskip(name: str, **_: Any) -> Any:
    """Imports a module. Unlike in pytest, a missing one raises ImportError instead of skipping the test."""
    return importlib.import_module(name)


class raises:
    """`pytest.raises`, as a context manager or with a function to call."""

    def __init__(
        self, expected: Any, function: Any = None, *arguments: Any, match: Any = None, **keywords: Any
    ) -> None:
        self._expected = expected
        self._pattern = match
        if function is not None:
            with self:
                function(*arguments, **keywords)

    def __enter__(self) -> raises:
        return self

    def __exit__(self, error_class: Any, error: Any, traceback: Any) -> bool:
        if error_class is None:
            fail(f"{self._expected} was not raised")
        self.type = error_class
        self.value = error
        return isinstance(error, self._expected) and (self._pattern is None or self.match(self._pattern))

    def match(self, pattern: Any) -> bool:
        if not re.search(pattern, str(self.value)):
            fail(f"{self.value} does not match {pattern}")
        return True


class approx:
    """`pytest.approx`, for numbers, and for dicts, sequences and arrays of them."""

    __array_ufunc__ = None  # Makes NumPy defer to this class in `array == approx(...)`.

    def __init__(self, expected: Any, rel: float | None = None, abs: float | None = None, nan_ok: bool = False) -> None:
        self._expected = expected
        self._nan_ok = nan_ok
        default_relative = 1e-6 if abs is None else 0
        self._relative = default_relative if rel is None else rel
        self._absolute = 1e-12 if abs is None else abs

    def __eq__(self, actual: Any) -> bool:
        return self._is_near(actual, self._expected)

    def _is_near(self, actual: Any, expected: Any) -> bool:
        if hasattr(type(actual), "tolist"):
            actual = actual.tolist()
        if hasattr(type(expected), "tolist"):
            expected = expected.tolist()
        if isinstance(expected, dict):
            return (
                isinstance(actual, dict)
                and set(actual) == set(expected)
                and all(self._is_near(actual[key], expected[key]) for key in expected)
            )
        if isinstance(expected, (list, tuple)):
            return (
                isinstance(actual, (list, tuple))
                and len(actual) == len(expected)
                and all(map(self._is_near, actual, expected))
            )
        if actual == expected:
            return True
        try:
            if math.isnan(abs(expected)) or math.isinf(abs(expected)):
                return self._nan_ok and math.isnan(abs(expected)) and math.isnan(abs(actual))
            return bool(abs(actual - expected) <= max(self._relative * float(abs(expected)), self._absolute))
        except TypeError:
            return False


class _Mark:
    """A mark such as `pytest.mark.parametrize`. Calling it either supplies its arguments, or decorates a test."""

    def __init__(self, name: str, arguments: tuple[Any, ...] = (), keywords: dict[str, Any] | None = None) -> None:
        self.name = name
        self.arguments = arguments
        self.keywords = keywords or {}

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) == 1 and type(arguments[0]) in (types.FunctionType, type) and not keywords:
            arguments[0].pytestmark = [*getattr(arguments[0], "pytestmark", ()), self]
            return arguments[0]
        return _Mark(self.name, arguments, keywords)

    @property
    def skips(self) -> bool:
        """Whether a test with this mark is not run. That includes expected failures."""
        return self.name == "skip" or (self.name in ("skipif", "xfail") and all(self.arguments))


class _MarkGenerator:
    """`pytest.mark`, on which any attribute is a mark."""

    def __getattr__(self, name: str) -> _Mark:
        return _Mark(name)


mark = _MarkGenerator()


class param:
    """`pytest.param`: one case of `parametrize`, with marks of its own."""

    def __init__(self, *values: Any, marks: Any = (), id: Any = None) -> None:
        self.values = values
        self.marks = [marks] if isinstance(marks, _Mark) else marks


class fixture:
    """The `pytest.fixture` decorator. It ignores `scope`, so every test gets a new value."""

    def __init__(
        self, function: Any = None, *, params: Any = None, autouse: bool = False, name: str = "", **_: Any
    ) -> None:
        self.function = function
        self.params = params
        self.autouse = autouse
        self.name = name

    def __call__(self, function: Any) -> fixture:
        self.function = function
        return self


class MonkeyPatch:
    """The `monkeypatch` fixture."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack

    def setattr(self, target: Any, *arguments: Any, raising: bool = True) -> None:
        """Sets an attribute in both processes. Takes either (object, name, value) or ("dotted.path", value)."""
        if isinstance(target, str):
            module_name, *path, name = target.split(".")
            module = sys.modules.get(module_name) or importlib.import_module(module_name)
            target = functools.reduce(getattr, path, module)
            (value,) = arguments
        else:
            name, value = arguments
        self._stack.callback(setattr, target, name, getattr(target, name, None))
        setattr(target, name, value)
        self._stack.callback(patches.patch_in_solution(target, name, value))

    def setenv(self, name: str, value: Any) -> None:
        self.delenv(name)
        os.environ[name] = str(value)

    def delenv(self, name: str, raising: bool = True) -> None:
        previous = os.environ.pop(name, None)
        if previous is None:
            self._stack.callback(os.environ.pop, name, None)
        else:
            self._stack.callback(os.environ.update, {name: previous})

    def chdir(self, folder: Any) -> None:
        self._stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)


class _CaptureResult(NamedTuple):
    out: str
    err: str


class _Capture:
    """The `capsys` and `capfd` fixtures. Both capture only `sys.stdout` and `sys.stderr`."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._out = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        self._err = stack.enter_context(contextlib.redirect_stderr(io.StringIO()))

    def readouterr(self) -> Any:
        captured = _CaptureResult(self._out.getvalue(), self._err.getvalue())
        for stream in (self._out, self._err):
            stream.seek(0)
            stream.truncate()
        return captured


def _temporary_folder(stack: contextlib.ExitStack) -> Any:
    import pathlib
    import tempfile

    return pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()))


# The functions that create the built-in fixtures, given the test's exit stack.
BUILT_IN_FIXTURES: dict[str, Callable[[contextlib.ExitStack], Any]] = {
    "capsys": _Capture,
    "capfd": _Capture,
    "monkeypatch": MonkeyPatch,
    "tmp_path": _temporary_folder,
}


def run_class(test_class: Any, namespace: dict[str, Any]) -> None:
    """Runs the test methods of a class, including inherited ones and those of nested test classes."""
    if setup_class := getattr(test_class, "setup_class", None):
        if inspect.isfunction(setup_class):  # It was defined without @classmethod.
            setup_class(test_class)
        else:
            setup_class()
    members = {name: getattr(test_class, name) for base in reversed(test_class.__mro__) for name in vars(base)}
    for name, member in members.items():
        if name.startswith("test") and callable(member):
            run(member, namespace, test_class)
        elif name.startswith("Test") and type(member) is type:
            run_class(member, namespace)


def run(test: Any, namespace: dict[str, Any], test_class: type | None = None) -> None:
    """Runs a test once for each combination of its parameters and of all fixtures' parameters. Raises if it fails."""
    marks = [*getattr(test, "pytestmark", ()), *getattr(test_class, "pytestmark", ())]
    if any(test_mark.skips for test_mark in marks):
        return
    visible = {**namespace, **(vars(test_class) if test_class else {})}
    fixtures = {value.name or name: value for name, value in visible.items() if type(value) is fixture}
    # Each axis is a list of alternatives, and each alternative maps argument names to values.
    axes = [
        list(_parameter_sets(*test_mark.arguments, **test_mark.keywords))
        for test_mark in marks
        if test_mark.name == "parametrize"
    ]
    for name, definition in fixtures.items():
        if definition.params:
            axes.append([{f"{name}.param": value} for value in definition.params])
    for combination in itertools.product(*axes):
        values = {name: value for alternative in combination for name, value in alternative.items()}
        with contextlib.ExitStack() as stack, contextlib.suppress(Skipped):
            _TestRun(fixtures, values, stack, test_class() if test_class else None).run(test, namespace)


def _parameter_sets(argnames: Any, argvalues: Any, **_: Any) -> Iterator[dict[str, Any]]:
    """Yields the arguments, by name, for each case of a `parametrize` mark that is not skipped."""
    names = [name.strip() for name in argnames.split(",") if name.strip()] if isinstance(argnames, str) else argnames
    is_single = isinstance(argnames, str) and len(names) == 1
    for values in argvalues:
        if type(values) is not param:
            yield dict(zip(names, [values] if is_single else values))
        elif not any(case_mark.skips for case_mark in values.marks):
            yield dict(zip(names, values.values))


def _hook_arguments(hook: Any, test: Any) -> list[Any]:
    """Returns the arguments for a setup or teardown function, which may or may not take the test."""
    return [test] if inspect.signature(hook).parameters else []


class _TestRun:
    """One run of one test, with its own fixture values. Their teardown is registered on `stack`."""

    def __init__(
        self, fixtures: dict[str, fixture], values: dict[str, Any], stack: contextlib.ExitStack, instance: Any
    ) -> None:
        self._fixtures = fixtures
        self._values = values
        """The values of the test's parameters, and of the fixtures that have been created so far."""
        self._stack = stack
        self._instance = instance
        """The instance of the test's class, or None for a plain function."""

    def run(self, test: Any, namespace: dict[str, Any]) -> None:
        marks = [*getattr(test, "pytestmark", ()), *getattr(self._instance, "pytestmark", ())]
        requested = [name for test_mark in marks if test_mark.name == "usefixtures" for name in test_mark.arguments]
        for name, definition in self._fixtures.items():
            if definition.autouse or name in requested:
                self._resolve(name)
        if self._instance:
            setup = getattr(self._instance, "setup_method", None)
            teardown = getattr(self._instance, "teardown_method", None)
        else:
            setup = namespace.get("setup_function")
            teardown = namespace.get("teardown_function")
        if setup:
            setup(*_hook_arguments(setup, test))
        if teardown:
            self._stack.callback(teardown, *_hook_arguments(teardown, test))
        result = self._call_with_fixtures(test)
        if type(result) is types.CoroutineType:
            import asyncio

            asyncio.run(result)

    def _call_with_fixtures(self, function: Any, **overrides: Any) -> Any:
        """Calls a test or fixture function. Each required argument comes from `overrides`, or else from `_resolve`."""
        required = [
            parameter.name
            for parameter in inspect.signature(function).parameters.values()
            if parameter.default is parameter.empty and parameter.kind == parameter.POSITIONAL_OR_KEYWORD
        ]
        positional = [self._instance] if required[:1] == ["self"] else []
        # The mock.patch decorator fills the next parameters with the mocks that it creates.
        patchings = getattr(function, "patchings", ())
        mock_patchings = [patching for patching in patchings if patching.new is sys.modules["unittest.mock"].DEFAULT]
        names = required[len(positional) + len(mock_patchings) :]
        keywords = {name: overrides[name] if name in overrides else self._resolve(name) for name in names}
        return function(*positional, **keywords)

    def _resolve(self, name: str) -> Any:
        """Returns the value of a parameter or a fixture. A fixture is created on its first use."""
        if name in self._values:
            return self._values[name]
        if name in self._fixtures:
            request = types.SimpleNamespace(param=self._values.get(f"{name}.param"), addfinalizer=self._stack.callback)
            function = self._fixtures[name].function
            value = self._call_with_fixtures(function, request=request)
            if inspect.isgeneratorfunction(function):
                self._stack.callback(next, value, None)  # Runs the teardown code after the fixture's yield.
                value = next(value)
        else:
            value = BUILT_IN_FIXTURES[name](self._stack)
        self._values[name] = value
        return value
