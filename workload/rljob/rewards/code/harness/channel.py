"""Calls between the tests' process and the solution's. While one side waits for a result, it serves the other."""

from __future__ import annotations

import io
import os
import signal
import sys
import types
from time import sleep  # Bound now, since tests often patch it.
from typing import IO, Any

from rljob.rewards.code.harness import FAILED, KILLED
from rljob.rewards.code.harness.copying import Copier
from rljob.rewards.code.harness.remote import KINDS, OPERATIONS, Remote

# Through an attribute of one of these, the solution could reach the tests' variables.
CLOSED = (
    types.ModuleType,
    types.GeneratorType,
    types.CoroutineType,
    types.AsyncGeneratorType,
    types.FrameType,
    types.TracebackType,
)
# An exception from one of these would tell a test runner to skip a test, or to stop.
RUNNERS = ("unittest", "pytest", "rljob")
# Decorators read these from the function that they wrap.
OPEN_DUNDERS = ("__name__", "__doc__", "__qualname__")


class Channel:
    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes], is_tests: bool) -> None:
        self._incoming, self._outgoing, self._is_tests = incoming, outgoing, is_tests
        self._sign = 1 if is_tests else -1
        self.copier = Copier(self._sign, self._refer, self._resolve)
        self.operations = dict(OPERATIONS)
        self.printed = (io.StringIO(), io.StringIO())
        """The solution's output and errors since its last message. The tests' side prints them."""
        self.calls = 0
        self.expects_stop = False
        self._objects: dict[int, Any] = {}
        """By handle: this side's objects, and its stand-ins for the other's."""
        self._handles: dict[int, int] = {}
        self._depth = 0
        self._surroundings = (os.getcwd(), dict(os.environ))
        """The working directory and the variables, as the solution has them."""

    def request(self, operation: str, *operands: Any) -> Any:
        self.calls += operation == "call"
        if (
            self._is_tests
            and operation == "call"
            and self._surroundings != (surroundings := (os.getcwd(), dict(os.environ)))
        ):
            self._surroundings = surroundings
            self.request("move", *surroundings)
        self._depth += 1
        try:
            self._send((operation, operands))
            outcome, result = self.serve()
        finally:
            self._depth -= 1
        if self._depth == 0:
            self.copier.forget_old()
        if outcome == "returned":
            return result
        if not isinstance(result, BaseException) or (
            isinstance(result, StopIteration) and not self._may_stop(operation)
        ):
            raise RuntimeError("The other process raised what would end a loop early.")
        raise result

    def _may_stop(self, operation: str) -> bool:
        """Raised in a call from map or filter, StopIteration would end the tests' loop as if all had passed."""
        return operation == "next" or self.expects_stop

    def serve(self) -> tuple[str, Any]:
        """Answers requests until a result comes."""
        while True:
            kind, content = self._receive()
            if kind in ("returned", "raised"):
                return kind, content
            self._depth += 1
            try:
                if self._is_tests:
                    self._require_allowed(kind, content)
                answer = "returned", self.operations[kind](*content)
            except BaseException as error:
                answer = "raised", error
            self._depth -= 1
            self._send(answer, thorough=self._depth == 0)
            if self._depth == 0:
                self.copier.forget_old()

    def _send(self, message: tuple[str, Any], thorough: bool = False) -> None:
        printed = tuple(stream.getvalue() for stream in self.printed)
        for stream in self.printed:
            stream.seek(0)
            stream.truncate()
        data = self.copier.dumps((message, printed), thorough)
        try:
            self._outgoing.write(len(data).to_bytes(8, "big") + data)
            self._outgoing.flush()
        except OSError:
            os._exit(_code_after_hangup())

    def _receive(self) -> tuple[str, Any]:
        try:
            size = int.from_bytes(self._incoming.read(8), "big")
            (kind, content), (output, errors) = self.copier.loads(self._incoming.read(size))
            if output or errors:
                sys.stdout.write(output)
                sys.stderr.write(errors)
        except Exception:  # The other process has ended, or sent nonsense. No test may catch that.
            os._exit(_code_after_hangup())
        return kind, content

    def _refer(self, value: Any) -> tuple[Any, ...]:
        kind = type(value)
        if kind is Remote:
            return "known", value._handle
        if issubclass(kind, BaseException):
            attributes = tuple((name, item) for name, item in vars(value).items() if not name.startswith("_"))
            return "error", kind, value.args, str(value), attributes, value.__cause__
        handle = self._handles.get(id(value))
        if handle and handle * self._sign < 0:
            return "known", handle
        handle = handle or self._keep(self._sign * (len(self._objects) + 1), value)
        if issubclass(kind, type) and issubclass(value, BaseException):
            return (
                "errorClass",
                handle,
                value.__module__,
                value.__name__,
                value.__bases__ if value is not BaseException else (),
            )
        if hasattr(kind, "__await__"):
            return "awaitable", handle
        return "object", handle, next((base.__name__ for base in kind.__mro__ if KINDS.get(base.__name__) is base), "")

    def _resolve(self, reference: list[Any]) -> Any:
        form, *details = reference
        if form == "error":
            return _error(*details)
        handle = details[0]
        if form == "awaitable":
            return self._wait_for(Remote(self.request, handle, ""))
        if handle not in self._objects:
            self._keep(handle, _error_class(*details[1:]) if form == "errorClass" else Remote(self.request, *details))
        return self._objects[handle]

    async def _wait_for(self, awaitable: Remote) -> Any:
        return self.request("await", awaitable)

    def _keep(self, handle: int, value: Any) -> int:
        self._objects[handle] = value
        self._handles[id(value)] = handle
        return handle

    def _require_allowed(self, operation: str, operands: tuple[Any, ...]) -> None:
        """The solution may use what the tests gave it, but not look inside it."""
        target = operands[0]
        was_given = self._handles.get(id(target), 0) > 0
        if operation in ("getattr", "setattr", "delattr"):
            name = operands[1]
            is_private = name.startswith("__") and not (operation == "getattr" and name in OPEN_DUNDERS)
            is_method = operation == "getattr" and name in ("send", "throw", "close")
            if not was_given or type(name) is not str or is_private or (isinstance(target, CLOSED) and not is_method):
                raise AttributeError(name)
        elif operation == "call" and not was_given:
            raise TypeError("not callable")


def _error_class(module: str, name: str, bases: tuple[type, ...]) -> type:
    """The class itself if this process has it, and else one of its name with the same bases."""
    known = (
        vars(sys.modules[module]).get(name)
        if module in sys.modules and module not in ("__main__", "solution")
        else None
    )
    if type(known) is type and issubclass(known, BaseException) and not known.__module__.startswith(RUNNERS):
        return known
    return type(
        name, bases, {"__str__": lambda error: vars(error).get("_text", str(error.args[0] if error.args else ""))}
    )


def _error(
    kind: Any, arguments: tuple[Any, ...], text: str, attributes: tuple[tuple[str, Any], ...], cause: Any
) -> Any:
    if not (type(kind) is type and issubclass(kind, BaseException)):
        raise TypeError("not an exception")
    error = kind.__new__(kind, *arguments)
    error.args = arguments
    error.__cause__ = cause
    vars(error).update(attributes, _text=text)
    if isinstance(error, (SystemExit, StopIteration)):
        kind.__init__(error, *arguments)
    return error


def _code_after_hangup() -> int:
    """KILLED if the reply's process got SIGKILL. Its pipes close a moment before it can be waited for."""
    for _ in range(50):
        try:
            child, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            break
        if child:
            return KILLED if os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGKILL else FAILED
        sleep(0.002)
    return FAILED
