"""Remote calls in both directions between the test process and the solution process."""

from __future__ import annotations

import io
import os
import signal
import sys
import types
from time import sleep  # Bound at import, because tests often patch time.sleep.
from typing import IO, Any

from rljob.rewards.code.harness import FAILED, KILLED
from rljob.rewards.code.harness.copying import Copier
from rljob.rewards.code.harness.proxy import IMITATED_TYPES, OPERATIONS, RemoteProxy

# The solution may not access the attributes of these types, because they lead to the tests' variables.
OPAQUE_TYPES = (
    types.ModuleType,
    types.GeneratorType,
    types.CoroutineType,
    types.AsyncGeneratorType,
    types.FrameType,
    types.TracebackType,
)
# The solution may not raise the exceptions of these packages, which would make a test runner skip a test or stop.
TEST_RUNNER_PACKAGES = ("unittest", "pytest", "rljob")
# The solution may read these special attributes, because decorators read them from the function that they wrap.
READABLE_DUNDERS = ("__name__", "__doc__", "__qualname__")


class Channel:
    """One process's end of the connection. While it waits for a result, it serves the other process's requests.

    A message is a pair: an operation and its operands, or "returned" or "raised" and the value. `Copier` copies the
    plain data in a message. Any other object stays in its process, and the other process gets a `RemoteProxy` with a
    handle to it. Handles are positive for the test process's objects, and negative for the solution's.
    """

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes], is_test_side: bool) -> None:
        self._incoming = incoming
        self._outgoing = outgoing
        self._is_test_side = is_test_side
        self._sign = 1 if is_test_side else -1
        self.copier = Copier(self._sign, self._make_reference, self._resolve_reference)
        self.operations = dict(OPERATIONS)
        """The operations that the other process can request, by name."""
        self.captured_output = (io.StringIO(), io.StringIO())
        """The solution's stdout and stderr since its last message. The test process prints them on receipt."""
        self.call_count = 0
        """The number of function calls that this process has requested."""
        self.allows_stop_iteration = False
        """Whether the tests expect the solution's functions to raise StopIteration."""
        self._objects: dict[int, Any] = {}
        """This process's exported objects, and its proxies for the other's, by handle."""
        self._handles_by_id: dict[int, int] = {}
        self._depth = 0
        """The number of nested requests in progress, in either direction."""
        self._solution_environment = (os.getcwd(), dict(os.environ))
        """The working directory and environment variables that the solution process currently has."""

    def request(self, operation: str, *operands: Any) -> Any:
        """Runs an operation in the other process, and returns its result or raises its exception."""
        if operation == "call":
            self.call_count += 1
            if self._is_test_side:
                self._sync_environment()
        self._depth += 1
        try:
            self._send((operation, operands))
            outcome, result = self.serve()
        finally:
            self._depth -= 1
        if self._depth == 0:
            self.copier.evict_old()
        if outcome == "returned":
            return result
        # A StopIteration from a function that map or filter calls would end the tests' loop, as if all had passed.
        may_stop_iteration = operation == "next" or self.allows_stop_iteration
        if not isinstance(result, BaseException) or (isinstance(result, StopIteration) and not may_stop_iteration):
            raise RuntimeError("The other process raised an unexpected StopIteration, or an invalid exception.")
        raise result

    def serve(self) -> tuple[str, Any]:
        """Serves the other process's requests until a result arrives. Returns "returned" or "raised", and the value."""
        while True:
            kind, content = self._receive()
            if kind in ("returned", "raised"):
                return kind, content
            self._depth += 1
            try:
                if self._is_test_side:
                    self._check_allowed(kind, content)
                response = "returned", self.operations[kind](*content)
            except BaseException as error:
                response = "raised", error
            self._depth -= 1
            self._send(response, scan_all=self._depth == 0)
            if self._depth == 0:
                self.copier.evict_old()

    def _sync_environment(self) -> None:
        """Sends the working directory and environment variables to the solution, if the tests have changed them."""
        environment = (os.getcwd(), dict(os.environ))
        if environment != self._solution_environment:
            self._solution_environment = environment
            self.request("move", *environment)

    def _send(self, message: tuple[str, Any], scan_all: bool = False) -> None:
        output = tuple(stream.getvalue() for stream in self.captured_output)
        for stream in self.captured_output:
            stream.seek(0)
            stream.truncate()
        data = self.copier.dumps((message, output), scan_all=scan_all)
        try:
            self._outgoing.write(len(data).to_bytes(8, "big") + data)
            self._outgoing.flush()
        except OSError:
            os._exit(_exit_code_after_disconnect())

    def _receive(self) -> tuple[str, Any]:
        try:
            size = int.from_bytes(self._incoming.read(8), "big")
            (kind, content), (stdout, stderr) = self.copier.loads(self._incoming.read(size))
            if stdout or stderr:
                sys.stdout.write(stdout)
                sys.stderr.write(stderr)
        except Exception:  # The other process has exited or sent garbage. A test must not be able to catch that.
            os._exit(_exit_code_after_disconnect())
        return kind, content

    def _make_reference(self, value: Any) -> tuple[Any, ...]:
        """Describes a value that is not plain data, as a tag and the details that `_resolve_reference` needs."""
        value_type = type(value)
        if value_type is RemoteProxy:
            return "known", value._handle
        if issubclass(value_type, BaseException):
            attributes = tuple((name, field) for name, field in vars(value).items() if not name.startswith("_"))
            return "error", value_type, value.args, str(value), attributes, value.__cause__
        handle = self._handles_by_id.get(id(value))
        if handle and handle * self._sign < 0:  # The local copy of one of the other process's exception classes.
            return "known", handle
        if not handle:
            handle = self._sign * (len(self._objects) + 1)
            self._register(handle, value)
        if issubclass(value_type, type) and issubclass(value, BaseException):
            bases = value.__bases__ if value is not BaseException else ()
            return "errorClass", handle, value.__module__, value.__name__, bases
        if hasattr(value_type, "__await__"):
            return "awaitable", handle
        imitated_names = (base.__name__ for base in value_type.__mro__ if IMITATED_TYPES.get(base.__name__) is base)
        return "object", handle, next(imitated_names, "")

    def _resolve_reference(self, reference: list[Any]) -> Any:
        """Returns this process's object for the result of the other process's `_make_reference`."""
        tag, *details = reference
        if tag == "error":
            return _rebuild_exception(*details)
        handle = details[0]
        if tag == "awaitable":
            return self._await_remote(RemoteProxy(self.request, handle, ""))
        if handle not in self._objects:
            value = (
                _rebuild_exception_class(*details[1:]) if tag == "errorClass" else RemoteProxy(self.request, *details)
            )
            self._register(handle, value)
        return self._objects[handle]

    async def _await_remote(self, awaitable: RemoteProxy) -> Any:
        return self.request("await", awaitable)

    def _register(self, handle: int, value: Any) -> None:
        self._objects[handle] = value
        self._handles_by_id[id(value)] = handle

    def _check_allowed(self, operation: str, operands: tuple[Any, ...]) -> None:
        """Raises for a forbidden request. The solution may use objects that the tests passed, but not inspect them."""
        target = operands[0]
        was_passed_by_tests = self._handles_by_id.get(id(target), 0) > 0
        if operation in ("getattr", "setattr", "delattr"):
            name = operands[1]
            is_private = name.startswith("__") and not (operation == "getattr" and name in READABLE_DUNDERS)
            is_generator_method = operation == "getattr" and name in ("send", "throw", "close")
            if not was_passed_by_tests or type(name) is not str or is_private:
                raise AttributeError(name)
            if isinstance(target, OPAQUE_TYPES) and not is_generator_method:
                raise AttributeError(name)
        elif operation == "call" and not was_passed_by_tests:
            raise TypeError("not callable")


def _rebuild_exception_class(module: str, name: str, bases: tuple[type, ...]) -> type:
    """Returns the exception class itself if this process has it, or else a new class with the same name and bases."""
    if module in sys.modules and module not in ("__main__", "solution"):
        local_class = vars(sys.modules[module]).get(name)
        if (
            type(local_class) is type
            and issubclass(local_class, BaseException)
            and not local_class.__module__.startswith(TEST_RUNNER_PACKAGES)
        ):
            return local_class
    return type(
        name, bases, {"__str__": lambda error: vars(error).get("_text", str(error.args[0] if error.args else ""))}
    )


def _rebuild_exception(
    error_class: Any, arguments: tuple[Any, ...], text: str, attributes: tuple[tuple[str, Any], ...], cause: Any
) -> Any:
    """Recreates an exception of the other process. Its `_text` attribute holds the message, and marks it as remote."""
    if not (type(error_class) is type and issubclass(error_class, BaseException)):
        raise TypeError("not an exception")
    error = error_class.__new__(error_class, *arguments)
    error.args = arguments
    error.__cause__ = cause
    vars(error).update(attributes, _text=text)
    if isinstance(error, (SystemExit, StopIteration)):  # Only __init__ sets their `code` and `value`.
        error_class.__init__(error, *arguments)
    return error


def _exit_code_after_disconnect() -> int:
    """Returns `KILLED` if the solution process got SIGKILL, and otherwise `FAILED`.

    It polls briefly, because a dying process's pipes close a moment before its exit status is available.
    """
    for _ in range(50):
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            break
        if pid:
            return KILLED if os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGKILL else FAILED
        sleep(0.002)
    return FAILED
