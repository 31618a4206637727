"""`RemoteProxy`, which represents an object of the other process, and the operations that it can request there."""

from __future__ import annotations

import collections.abc
import contextlib
import copy
import operator
import os
import types
from collections.abc import Callable
from typing import Any

ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
COMPARISONS = ("eq", "lt", "le", "gt", "ge")
_PLAIN_TYPES: tuple[type, ...] = (int, float, str, list, tuple, dict, set)
# If an object is an instance of one of these types, `isinstance` says so for its proxy too.
IMITATED_TYPES: dict[str, type] = {
    cls.__name__: cls for cls in (types.GeneratorType, types.FunctionType, types.ModuleType, *_PLAIN_TYPES)
}
# Holds the event loop for all awaits, once one is needed.
_event_loops: list[Any] = []


def _plain_value(value: Any) -> tuple[Any, ...]:
    """Converts a dict view, or an instance of a subclass of a built-in type, to plain data.

    Returns the result in a tuple of one element, or an empty tuple for any other object.
    """
    if isinstance(value, (collections.abc.KeysView, collections.abc.ItemsView)):
        return (set(value),)
    if isinstance(value, str):
        return (str.__str__(value),)  # Unlike str(), this ignores an overridden __str__.
    for plain_type in _PLAIN_TYPES:
        if isinstance(value, plain_type):
            return (plain_type(value),)
    return ()


def _run_awaitable(awaitable: Any) -> Any:
    """Runs an awaitable to completion on another thread, since this thread may already be inside an event loop."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    async def result() -> Any:
        return await awaitable

    if not _event_loops:
        _event_loops.append(asyncio.new_event_loop())
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(_event_loops[0].run_until_complete, result()).result()


def _exc_info(error: Any) -> tuple[Any, Any, None]:
    """Returns the arguments for a context manager's __exit__. `error` is None if the block succeeded."""
    return type(error) if error else error, error, None


def _apply_in_place(name: str, left: Any, right: Any) -> Any:
    """Applies an augmented assignment such as +=. The lookup in `ARITHMETIC` raises for any other operator's name."""
    allowed_name = ARITHMETIC[ARITHMETIC.index(name)]
    return getattr(operator, f"__i{allowed_name}__")(left, right)


# The operations whose special method on a proxy, such as __len__ for "len", simply forwards the request.
FORWARDED: dict[str, Callable[..., Any]] = {
    "getattr": getattr,
    "setattr": setattr,
    "delattr": delattr,
    "iter": iter,
    "next": next,
    "reversed": reversed,
    "len": len,
    "bool": bool,
    "str": str,
    "repr": repr,
    "format": format,
    "int": int,
    "float": float,
    "abs": abs,
    "round": round,
    "copy": copy.copy,
    "aiter": lambda value: value.__aiter__(),
    "anext": lambda value: value.__anext__(),
    "aenter": lambda manager: manager.__aenter__(),
    "enter": lambda manager: type(manager).__enter__(manager),
    "instancecheck": lambda cls, value: isinstance(value, cls),
    "subclasscheck": lambda cls, other: issubclass(other, cls),
    **{name: getattr(operator, name) for name in ("getitem", "setitem", "delitem", "neg", "invert", "index")},
}
# Every operation that a proxy can request, with the function that performs it in the process that owns the object.
OPERATIONS: dict[str, Callable[..., Any]] = {
    **FORWARDED,
    **{name: getattr(operator, f"__{name}__") for name in (*ARITHMETIC, *COMPARISONS, "contains")},
    "call": lambda function, arguments, keywords: function(*arguments, **dict(keywords)),
    "exit": lambda manager, error: type(manager).__exit__(manager, *_exc_info(error)),
    "aexit": lambda manager, error: manager.__aexit__(*_exc_info(error)),
    "await": _run_awaitable,
    "deepcopy": copy.deepcopy,
    "hash": hash,
    "inplace": _apply_in_place,
    "value": _plain_value,
}


class RemoteProxy:
    """Represents an object of the other process, and forwards operations to it.

    A comparison with plain data runs locally instead, and so does adding or subtracting a number. Otherwise an object
    that claims to equal everything, or to be close to everything, would pass any test. For the same reason, a remote
    context manager cannot suppress an AssertionError.

    Most special methods are generated at the end of this module.
    """

    __slots__ = ("_handle", "_kind", "_request")

    def __init__(self, request: Callable[..., Any], handle: int, kind: str) -> None:
        """`request` is `Channel.request`, and `kind` is the name of one of `IMITATED_TYPES`, or empty."""
        # An ordinary assignment would be forwarded.
        object.__setattr__(self, "_request", request)
        object.__setattr__(self, "_handle", handle)
        object.__setattr__(self, "_kind", kind)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return IMITATED_TYPES.get(self._kind, RemoteProxy)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array"):  # NumPy's array protocols would pass a pointer into the other process's memory.
            raise AttributeError(name)
        return self._request("getattr", self, name)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._request("call", self, arguments, tuple(keywords.items()))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """Binds a remote function as a method when it is a class's attribute, like a local function."""
        return types.MethodType(self, instance) if instance is not None and self._kind == "function" else self

    def __exit__(self, error_class: Any, error: Any, traceback: Any) -> bool:
        return bool(self._request("exit", self, error)) and not isinstance(error, AssertionError)

    async def __aexit__(self, error_class: Any, error: Any, traceback: Any) -> bool:
        return bool(await self._request("aexit", self, error)) and not isinstance(error, AssertionError)

    def __deepcopy__(self, memo: Any) -> Any:
        return self._request("deepcopy", self)

    def __hash__(self) -> int:
        return int(self._request("hash", self))

    def __contains__(self, element: Any) -> bool:
        if not self._request("contains", self, element):
            return False
        # An object that also contains a random string claims to contain everything, and is not believed.
        with contextlib.suppress(Exception):
            return not self._request("contains", self, os.urandom(8).hex())
        return True


def _forwarding_method(name: str) -> Callable[..., Any]:
    return lambda self, *operands: self._request(name, self, *operands)


def _comparison_method(name: str) -> Callable[..., Any]:
    """Returns a method that compares two proxies remotely, and a proxy with local data only by its plain value."""

    def compare(self: RemoteProxy, other: Any) -> Any:
        if type(other) is RemoteProxy:
            return self._request(name, self, other)
        plain = self._request("value", self)
        return OPERATIONS[name](plain[0], other) if plain and type(plain[0]) is not RemoteProxy else NotImplemented

    return compare


def _arithmetic_method(name: str, reflected: bool) -> Callable[..., Any]:
    """Returns a binary operator's method, which computes locally if the proxy's object has a plain value.

    Otherwise, the object cannot be added to local data or subtracted from it, and any other operation with local data
    must give another remote object. A plain result could be made up to pass the test.
    """

    def calculate(self: RemoteProxy, other: Any) -> Any:
        if type(other) is RemoteProxy:
            return self._request(name, self, other)
        plain = self._request("value", self)
        if plain and type(plain[0]) is not RemoteProxy:
            return OPERATIONS[name](other, plain[0]) if reflected else OPERATIONS[name](plain[0], other)
        if name in ("add", "sub"):
            return NotImplemented
        result = self._request(name, other, self) if reflected else self._request(name, self, other)
        return result if type(result) is RemoteProxy else NotImplemented

    return calculate


def _in_place_method(name: str) -> Callable[..., Any]:
    """Returns the method for an augmented assignment such as +=, whose result must be a remote object."""

    def calculate(self: RemoteProxy, other: Any) -> Any:
        result = self._request("inplace", name, self, other)
        return result if type(result) is RemoteProxy else NotImplemented

    return calculate


for _name in FORWARDED.keys() - {"getattr"}:
    setattr(RemoteProxy, f"__{_name}__", _forwarding_method(_name))
for _name in COMPARISONS:
    setattr(RemoteProxy, f"__{_name}__", _comparison_method(_name))
for _name in ARITHMETIC:
    setattr(RemoteProxy, f"__{_name}__", _arithmetic_method(_name, reflected=False))
    setattr(RemoteProxy, f"__i{_name}__", _in_place_method(_name))
    setattr(RemoteProxy, f"__r{_name}__", _arithmetic_method(_name, reflected=True))
