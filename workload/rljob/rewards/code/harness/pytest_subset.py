"""The part of pytest that tests in data sets use, since a sandbox's image need not have pytest."""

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
    pass


class Failed(BaseException):
    pass


def skip(*why: str, **_: Any) -> None:
    raise Skipped(*why)


def fail(*why: str, **_: Any) -> None:
    raise Failed(*why)


def main(*_: Any, **__: Any) -> int:
    """The tests run once the file has ended."""
    return 0


def importorskip(name: str, **_: Any) -> Any:
    return importlib.import_module(name)


class raises:
    def __init__(
        self, expected: Any, function: Any = None, *arguments: Any, match: Any = None, **keywords: Any
    ) -> None:
        self._expected, self._pattern = expected, match
        if function is not None:
            with self:
                function(*arguments, **keywords)

    def __enter__(self) -> raises:
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool:
        if kind is None:
            fail(f"{self._expected} was not raised")
        self.type, self.value = kind, error
        return isinstance(error, self._expected) and (self._pattern is None or self.match(self._pattern))

    def match(self, pattern: Any) -> bool:
        if not re.search(pattern, str(self.value)):
            fail(f"{self.value} does not match {pattern}")
        return True


class approx:
    __array_ufunc__ = None

    def __init__(self, expected: Any, rel: float | None = None, abs: float | None = None, nan_ok: bool = False) -> None:
        self._expected, self._nan_ok = expected, nan_ok
        self._relative = rel if rel is not None else 1e-6 if abs is None else 0
        self._absolute = 1e-12 if abs is None else abs

    def __eq__(self, actual: Any) -> bool:
        return self._is_near(actual, self._expected)

    def _is_near(self, actual: Any, expected: Any) -> bool:
        actual, expected = (each.tolist() if hasattr(type(each), "tolist") else each for each in (actual, expected))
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
    def __init__(self, name: str, arguments: tuple[Any, ...] = (), keywords: dict[str, Any] | None = None) -> None:
        self.name, self.arguments, self.keywords = name, arguments, keywords or {}

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) == 1 and type(arguments[0]) in (types.FunctionType, type) and not keywords:
            arguments[0].pytestmark = [*getattr(arguments[0], "pytestmark", ()), self]
            return arguments[0]
        return _Mark(self.name, arguments, keywords)

    @property
    def skips(self) -> bool:
        return self.name == "skip" or (self.name in ("skipif", "xfail") and all(self.arguments))


class _Marks:
    def __getattr__(self, name: str) -> _Mark:
        return _Mark(name)


mark = _Marks()


class param:
    def __init__(self, *values: Any, marks: Any = (), id: Any = None) -> None:
        self.values = values
        self.marks = [marks] if isinstance(marks, _Mark) else marks


class fixture:
    """Each test gets a new value, whatever the scope."""

    def __init__(
        self, function: Any = None, *, params: Any = None, autouse: bool = False, name: str = "", **_: Any
    ) -> None:
        self.function, self.params, self.autouse = function, params, autouse
        self.name = name

    def __call__(self, function: Any) -> fixture:
        self.function = function
        return self


class MonkeyPatch:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack

    def setattr(self, target: Any, *rest: Any, raising: bool = True) -> None:
        if isinstance(target, str):
            first, *path, name = target.split(".")
            target, rest = (
                functools.reduce(getattr, path, sys.modules.get(first) or importlib.import_module(first)),
                (name, *rest),
            )
        name, value = rest
        self._stack.callback(setattr, target, name, getattr(target, name, None))
        setattr(target, name, value)
        self._stack.callback(patches.set_there(target, name, value))

    def setenv(self, name: str, value: Any) -> None:
        self._stack.callback(os.environ.pop, name, None)
        os.environ[name] = str(value)

    def delenv(self, name: str, raising: bool = True) -> None:
        os.environ.pop(name, None)

    def chdir(self, folder: Any) -> None:
        self._stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)


class _Captured(NamedTuple):
    out: str
    err: str


class _Capture:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._out = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        self._err = stack.enter_context(contextlib.redirect_stderr(io.StringIO()))

    def readouterr(self) -> Any:
        captured = _Captured(self._out.getvalue(), self._err.getvalue())
        for stream in (self._out, self._err):
            stream.seek(0)
            stream.truncate()
        return captured


def _temporary_folder(stack: contextlib.ExitStack) -> Any:
    import pathlib
    import tempfile

    return pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()))


BUILT_IN_FIXTURES: dict[str, Callable[[contextlib.ExitStack], Any]] = {
    "capsys": _Capture,
    "capfd": _Capture,
    "monkeypatch": MonkeyPatch,
    "tmp_path": _temporary_folder,
}


def run_class(owner: Any, names: dict[str, Any]) -> None:
    if setup := getattr(owner, "setup_class", None):
        setup(owner) if inspect.isfunction(setup) else setup()
    for name, method in {name: getattr(owner, name) for base in reversed(owner.__mro__) for name in vars(base)}.items():
        if name.startswith("test") and callable(method):
            run(method, names, owner)
        elif name.startswith("Test") and type(method) is type:
            run_class(method, names)


def run(test: Any, names: dict[str, Any], owner: type | None = None) -> None:
    """Runs a test once for each of its parameters, and raises if it fails."""
    marks = [*getattr(test, "pytestmark", ()), *getattr(owner, "pytestmark", ())]
    if any(each.skips for each in marks):
        return
    fixtures = {
        value.name or name: value
        for name, value in {**names, **(vars(owner) if owner else {})}.items()
        if type(value) is fixture
    }
    choices = [list(_parameter_sets(*each.arguments, **each.keywords)) for each in marks if each.name == "parametrize"]
    choices += [[{f"{name}.param": value} for value in each.params] for name, each in fixtures.items() if each.params]
    for chosen in itertools.product(*choices):
        values = {name: value for choice in chosen for name, value in choice.items()}
        with contextlib.ExitStack() as stack, contextlib.suppress(Skipped):
            _Call(fixtures, values, stack, owner() if owner else None).run(test, names)


def _parameter_sets(argnames: Any, argvalues: Any, **_: Any) -> Iterator[dict[str, Any]]:
    names = [name.strip() for name in argnames.split(",") if name.strip()] if isinstance(argnames, str) else argnames
    is_single = isinstance(argnames, str) and len(names) == 1
    for values in argvalues:
        if type(values) is not param:
            yield dict(zip(names, [values] if is_single else values))
        elif not any(each.skips for each in values.marks):
            yield dict(zip(names, values.values))


class _Call:
    """One run of one test, with its fixtures."""

    def __init__(
        self, fixtures: dict[str, fixture], values: dict[str, Any], stack: contextlib.ExitStack, instance: Any
    ) -> None:
        self._fixtures, self._values, self._stack, self._instance = fixtures, values, stack, instance

    def run(self, test: Any, names: dict[str, Any]) -> None:
        marks = [*getattr(test, "pytestmark", ()), *getattr(self._instance, "pytestmark", ())]
        used = [name for each in marks if each.name == "usefixtures" for name in each.arguments]
        for name, each in self._fixtures.items():
            if each.autouse or name in used:
                self._value(name)
        hooks = {
            name: getattr(self._instance, f"{name}_method", None) if self._instance else names.get(f"{name}_function")
            for name in ("setup", "teardown")
        }
        if setup := hooks["setup"]:
            setup(*[test][: len(inspect.signature(setup).parameters)])
        if teardown := hooks["teardown"]:
            self._stack.callback(teardown, *[test][: len(inspect.signature(teardown).parameters)])
        result = self._call(test)
        if type(result) is types.CoroutineType:
            import asyncio

            asyncio.run(result)

    def _call(self, function: Any, **given: Any) -> Any:
        parameters = [
            each.name
            for each in inspect.signature(function).parameters.values()
            if each.default is each.empty and each.kind == each.POSITIONAL_OR_KEYWORD
        ]
        own = [self._instance] if parameters[:1] == ["self"] else []
        # mock.patch passes its mocks first.
        mocks = sum(each.new is sys.modules["unittest.mock"].DEFAULT for each in getattr(function, "patchings", ()))
        return function(
            *own,
            **{name: given[name] if name in given else self._value(name) for name in parameters[len(own) + mocks :]},
        )

    def _value(self, name: str) -> Any:
        if name not in self._values and name not in self._fixtures:
            self._values[name] = BUILT_IN_FIXTURES[name](self._stack)
        elif name not in self._values:
            request = types.SimpleNamespace(param=self._values.get(f"{name}.param"), addfinalizer=self._stack.callback)
            value = self._call(function := self._fixtures[name].function, request=request)
            if inspect.isgeneratorfunction(function):
                self._stack.callback(next, value, None)
                value = next(value)
            self._values[name] = value
        return self._values[name]
