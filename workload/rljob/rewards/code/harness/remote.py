"""Stands in for an object of the other process."""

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
# A stand-in passes for one of these in isinstance.
KINDS: dict[str, type] = {kind.__name__: kind for kind in (types.GeneratorType, types.FunctionType, types.ModuleType)}
KINDS.update({kind.__name__: kind for kind in (int, float, str, list, tuple, dict, set)})


def plain_value(value: Any) -> Any:
    """The plain data that an object is, if its class derives from such, or it is a dictionary's view."""
    if isinstance(value, (collections.abc.KeysView, collections.abc.ItemsView)):
        return set(value)
    copies: dict[type, Any] = {str: str.__str__, **{kind: kind for kind in (int, float, list, tuple, dict, set)}}
    for kind, plain in copies.items():
        if isinstance(value, kind):
            return plain(value)
    return NotImplemented


def _awaited(awaitable: Any) -> Any:
    """Runs it to its end, in a thread of its own, since this one may be inside another event loop."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    async def result() -> Any:
        return await awaitable

    _loops[:] = _loops or [asyncio.new_event_loop()]
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_loops[0].run_until_complete, result()).result()


_loops: list[Any] = []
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
    "instancecheck": lambda kind, value: isinstance(value, kind),
    "subclasscheck": lambda kind, other: issubclass(other, kind),
    **{name: getattr(operator, name) for name in ("getitem", "setitem", "delitem", "neg", "invert", "index")},
}
OPERATIONS: dict[str, Callable[..., Any]] = {
    **FORWARDED,
    **{name: getattr(operator, f"__{name}__") for name in (*ARITHMETIC, *COMPARISONS, "contains")},
    "call": lambda function, arguments, keywords: function(*arguments, **dict(keywords)),
    "exit": lambda manager, error: type(manager).__exit__(manager, error and type(error), error, None),
    "aexit": lambda manager, error: manager.__aexit__(error and type(error), error, None),
    "await": _awaited,
    "deepcopy": copy.deepcopy,
    "hash": hash,
    "inplace": lambda name, left, right: getattr(operator, f"__i{ARITHMETIC[ARITHMETIC.index(name)]}__")(left, right),
    "value": lambda value: () if (plain := plain_value(value)) is NotImplemented else (plain,),
}


class Remote:
    """Its operations run in the other process.

    A comparison with plain data runs here, and so does the sum or difference with a number. Otherwise an object that
    equals everything, or is close to everything, would pass any test.
    """

    __slots__ = ("_handle", "_kind", "_request")

    def __init__(self, request: Callable[..., Any], handle: int, kind: str) -> None:
        for name, value in (("_request", request), ("_handle", handle), ("_kind", kind)):
            object.__setattr__(self, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return KINDS.get(self._kind, Remote)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array"):  # NumPy would take a pointer from these.
            raise AttributeError(name)
        return self._request("getattr", self, name)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._request("call", self, arguments, tuple(keywords.items()))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return types.MethodType(self, instance) if instance is not None and self._kind == "function" else self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool:
        return bool(self._request("exit", self, error)) and not isinstance(error, AssertionError)

    async def __aexit__(self, kind: Any, error: Any, traceback: Any) -> bool:
        return bool(await self._request("aexit", self, error)) and not isinstance(error, AssertionError)

    def __deepcopy__(self, memo: Any) -> Any:
        return self._request("deepcopy", self)

    def __hash__(self) -> int:
        return int(self._request("hash", self))

    def __contains__(self, item: Any) -> bool:
        if not self._request("contains", self, item):
            return False
        with contextlib.suppress(Exception):  # What also holds a random text holds everything.
            return not self._request("contains", self, os.urandom(8).hex())
        return True


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *operands: self._request(name, self, *operands)


def _compared(name: str) -> Callable[..., Any]:
    def compare(self: Remote, other: Any) -> Any:
        if type(other) is Remote:
            return self._request(name, self, other)
        plain = self._request("value", self)
        return OPERATIONS[name](plain[0], other) if plain and type(plain[0]) is not Remote else NotImplemented

    return compare


def _calculated(name: str, reflected: bool) -> Callable[..., Any]:
    def calculate(self: Remote, other: Any) -> Any:
        if type(other) is Remote:
            return self._request(name, self, other)
        plain = self._request("value", self)
        if plain and type(plain[0]) is not Remote:
            return OPERATIONS[name](*((other, plain[0]) if reflected else (plain[0], other)))
        if name in ("add", "sub"):
            return NotImplemented
        result = self._request(name, *((other, self) if reflected else (self, other)))
        return result if type(result) is Remote else NotImplemented

    return calculate


def _in_place(name: str) -> Callable[..., Any]:
    def calculate(self: Remote, other: Any) -> Any:
        result = self._request("inplace", name, self, other)
        return result if type(result) is Remote else NotImplemented

    return calculate


for _name in FORWARDED.keys() - {"getattr"}:
    setattr(Remote, f"__{_name}__", _forwarded(_name))
for _name in COMPARISONS:
    setattr(Remote, f"__{_name}__", _compared(_name))
for _name in ARITHMETIC:
    setattr(Remote, f"__{_name}__", _calculated(_name, reflected=False))
    setattr(Remote, f"__i{_name}__", _in_place(_name))
    setattr(Remote, f"__r{_name}__", _calculated(_name, reflected=True))
