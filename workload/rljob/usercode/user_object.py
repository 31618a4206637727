"""Imports and calls a user's object, inside whichever process runs the user's code."""

import asyncio
import importlib
import inspect
import site
import sys
import traceback
from collections.abc import Callable
from typing import Any

from rljob.usercode import wire
from rljob.usercode.tracebacks import Frame, format_user_line
from rljob_api import redaction

MAX_ERROR_CHARACTERS = 2000
# All calls share one event loop, because an async client that is created in one call may be used in the next.
_RUNNER = asyncio.Runner()
# The coroutine that `await_if_needed` is running, if any.
_running_coroutines: list[Any] = []


class Misuse(Exception):
    """The user's object does not follow its interface. Callers prefix the message with the object's name."""


class NoSuchModule(Misuse):
    """The module that should contain the user's object does not exist."""


class UserObject:
    """A user's function or class, wrapped in the adapter that knows how to call a reward, a tool or an environment."""

    def __init__(self, name: str, adapter: str, settings: dict[str, Any], folder: str | None) -> None:
        self._name = name
        self._adapter_name = adapter
        self._settings = settings
        self._folder = folder
        self._adapter: Any = None

    def load(self) -> None:
        """Imports the object and creates its adapter, unless that has been done already."""
        if self._adapter:
            return
        settings = dict(self._settings)
        if "config" in settings:
            settings["config"] = redaction.resolve_config(settings["config"])
        adapter_class = import_object(self._adapter_name)
        self._adapter = adapter_class(import_object(self._name), **settings)

    def call(self, method: str, arguments: dict[str, Any]) -> Any:
        """Calls a method of the adapter. The method name "load" is reserved, and calls `load`."""
        return self.load() if method == "load" else getattr(self._adapter, method)(**arguments)

    def respond(self, function: Callable[..., Any], *arguments: Any) -> bytes:
        """Calls `function`, and returns a serialized message with its result or its error."""
        try:
            return wire.pack({"value": function(*arguments)})
        except BaseException as error:  # Even sys.exit() fails only this call.
            return wire.pack({"error": describe_user_error(error, self._folder), "kind": type(error).__name__})


def describe_user_error(error: BaseException, folder: str | None) -> str:
    """Returns the `UserCodeError` message for an exception: its text without secrets, and the user's line that raised.

    A `Misuse` is raised by RLJob's own checks, so it gets no line.
    """
    frames = [(frame.filename, frame.lineno or 0, frame.name) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, Misuse):
        user_line = ""
        text = str(error)
    else:
        user_line = format_user_line(reversed(frames), folder)
        text = f"raised {type(error).__name__}: {error}"
    return redaction.redact(text)[:MAX_ERROR_CHARACTERS] + user_line


def import_object(name: str) -> Any:
    """Imports the object with a name such as "package.module:attribute". Raises `Misuse` if it does not exist."""
    module_name, _, attribute_path = name.partition(":")
    try:
        target = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        # The missing module may instead be one that the user's module imports. That is an error in their code.
        if error.name and f"{module_name}.".startswith(f"{error.name}."):
            raise NoSuchModule(f"cannot be imported: there is no module {error.name}") from None
        raise
    for attribute in attribute_path.split("."):
        if not hasattr(target, attribute):
            raise Misuse(f"cannot be imported: {getattr(target, '__file__', None) or module_name} has no {attribute}")
        target = getattr(target, attribute)
    return target


def await_if_needed(result: Any) -> Any:
    """Returns the result of a call that may be async, by running it to completion if it is a coroutine.

    Only coroutines run inside an event loop, so synchronous user code is free to start its own.
    """
    if not inspect.iscoroutine(result):
        return result
    _running_coroutines[:] = [result]
    try:
        return _RUNNER.run(result)
    finally:
        for task in asyncio.all_tasks(_RUNNER.get_loop()):
            if task.get_coro() is result:  # The call was interrupted. Its task would resume during the next call.
                task.cancel()
        _running_coroutines.clear()


def awaited_frames() -> list[Frame]:
    """Returns the frames of the current call's coroutines, innermost first.

    A suspended coroutine is on no thread's stack, so an ordinary stack dump does not show where it is waiting.
    """
    frames: list[Frame] = []
    coroutine = _running_coroutines[-1] if _running_coroutines else None
    while frame := getattr(coroutine, "cr_frame", None):
        frames.insert(0, (frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        coroutine = getattr(coroutine, "cr_await", None)
    return frames


def make_importable(folder: str | None, packages: str | None) -> None:
    """Puts the user's code folder, followed by the folder of their requirements, at the front of `sys.path`."""
    if packages:
        sys.path.insert(0, packages)
        site.addsitedir(packages)
    if folder:
        sys.path.insert(0, folder)
