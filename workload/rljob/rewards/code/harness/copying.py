"""Copies values between the two processes.

A list, or any other changeable container, keeps its identity, and a change to it reaches the other side with the next
message. What is not plain data travels as a reference.
"""

from __future__ import annotations

import builtins
import collections
import importlib
import io
import itertools
import operator
import pickle
import sys
from collections.abc import Callable
from typing import Any

SCALARS = frozenset((type(None), bool, int, float, str, bytes))
CONTAINERS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        list,
        dict,
        set,
        bytearray,
        collections.deque,
        collections.OrderedDict,
        collections.Counter,
        collections.defaultdict,
    )
}
VALUES = {
    "builtins": ("range", "slice"),
    "datetime": ("date", "time", "datetime", "timedelta", "timezone"),
    "decimal": ("Decimal",),
    "fractions": ("Fraction",),
    "pathlib": ("PosixPath", "PurePosixPath"),
}
TYPES = ("bool", "bytes", "complex", "dict", "float", "frozenset", "int", "list", "object", "set", "str", "tuple")
# Between calls, changes are looked for in the newest containers only, up to about this many items.
WATCHED_ITEMS = 4000
ITEMS_PER_CONTAINER = 20


class Copier:
    """One side's table of the containers that both sides hold."""

    def __init__(self, sign: int, refer: Callable[[Any], Any], resolve: Callable[[Any], Any]) -> None:
        self.records: dict[str, type] = {}
        """The classes whose instances are copied like containers."""
        self._refer, self._resolve = refer, resolve
        self._new_keys = itertools.count(sign, sign)
        self._keys: dict[int, int] = {}
        self._shared: dict[int, tuple[Any, list[Any]]] = {}
        """By key, from the oldest: a container, and its items as the other side knows them."""
        self._waiting: list[int] = []
        self._queued: set[int] = set()

    def dumps(self, message: Any, thorough: bool) -> bytes:
        """`thorough` looks for changes in every container, and not only in the newest."""
        self._waiting = [key for key in (list(self._shared) if thorough else self._newest()) if self._has_changed(key)]
        self._queued = set(self._waiting)
        encoded, contents = self._encode(message), []
        while self._waiting:
            container, _ = self._shared.pop(key := self._waiting.pop())
            self._shared[key] = container, (items := _items(container))
            contents.append((self._encode(container), self._encode_all(items)))
        return pickle.dumps((encoded, contents), 4)

    def loads(self, data: bytes) -> Any:
        encoded, contents = _Unpickler(io.BytesIO(data)).load()
        message = self._decode(encoded)
        for container, items in reversed([(self._decode(shell), self._decode_all(items)) for shell, items in contents]):
            key = self._keys[id(container)]
            _fill(container, items)
            del self._shared[key]
            self._shared[key] = container, _items(container)
        return message

    def forget_old(self) -> None:
        for key in self._shared.keys() - set(self._newest()):
            del self._keys[id(self._shared.pop(key)[0])]

    def _newest(self) -> list[int]:
        keys, room = [], WATCHED_ITEMS
        for key, (container, items) in reversed(self._shared.items()):
            room -= ITEMS_PER_CONTAINER + (container.size if _is_array(container) else len(items))
            if room < 0:
                break
            keys.append(key)
        return keys

    def _has_changed(self, key: int) -> bool:
        container, known = self._shared[key]
        items = _items(container)
        if _is_array(container):
            return items != known
        return len(items) != len(known) or not all(map(operator.is_, items, known))

    def _add(self, key: int, container: Any) -> int:
        self._keys[id(container)] = key
        self._shared[key] = container, []
        return key

    def _encode_all(self, values: Any) -> list[Any]:
        return list(values if SCALARS.issuperset(map(type, values)) else map(self._encode, values))

    def _decode_all(self, values: list[Any]) -> list[Any]:
        return list(values if SCALARS.issuperset(map(type, values)) else map(self._decode, values))

    def _encode(self, value: Any) -> Any:
        """A scalar, or the name of a form and the parts from which the other side builds the value."""
        kind = type(value)
        if kind in SCALARS:
            return value
        is_record = kind.__name__ in self.records and hasattr(value, "__dict__")
        if CONTAINERS.get(kind.__name__) is kind or is_record or _is_array(value):
            key = self._keys.get(id(value)) or self._add(next(self._new_keys), value)
            if key not in self._queued:
                self._queued.add(key)
                self._waiting.append(key)
            layout = (
                (value.maxlen,)
                if kind is collections.deque
                else (value.dtype.str, *value.shape)
                if _is_array(value)
                else ()
            )
            return "shared", [key, kind.__name__, *layout]
        form, parts = _take_apart(value) or ("reference", self._refer(value))
        return form, self._encode_all(parts)

    def _decode(self, encoded: Any) -> Any:
        if type(encoded) in SCALARS:
            return encoded
        form, parts = encoded[0], self._decode_all(encoded[1])
        if form == "reference":
            return self._resolve(parts)
        if form != "shared":
            return _build(form, parts)
        key, name, *layout = parts
        if key not in self._shared:
            self._add(key, object.__new__(self.records[name]) if name in self.records else _empty(name, layout))
        return self._shared[key][0]


class _Unpickler(pickle.Unpickler):
    """Reads only scalars, lists and tuples. Given any class, a pickle could change how that class compares."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def _is_array(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("numpy"), "ndarray", None) and not value.dtype.hasobject


def _empty(name: str, layout: list[Any]) -> Any:
    if name == "ndarray":
        return importlib.import_module("numpy").zeros(layout[1:], layout[0])
    return collections.deque(maxlen=layout[0]) if name == "deque" else CONTAINERS[name]()


def _items(container: Any) -> list[Any]:
    if _is_array(container):
        return [container.tobytes()]
    if isinstance(container, (list, set, bytearray, collections.deque)):
        return list(container)
    mapping = container if isinstance(container, dict) else vars(container)
    factory = [container.default_factory] if type(container) is collections.defaultdict else []
    return [*factory, *itertools.chain.from_iterable(mapping.items())]


def _fill(container: Any, items: Any) -> None:
    if type(container) is collections.defaultdict:
        container.default_factory, *items = items
    if _is_array(container):
        container[...] = sys.modules["numpy"].frombuffer(items[0], container.dtype).reshape(container.shape)
    elif isinstance(container, (list, bytearray, collections.deque)):
        container.clear()
        container.extend(items)
    elif isinstance(container, set):
        container.clear()
        container.update(items)
    else:
        mapping = container if isinstance(container, dict) else vars(container)
        mapping.clear()
        for key, value in zip(items[::2], items[1::2]):
            mapping[key] = value


def _take_apart(value: Any) -> tuple[str, Any] | None:
    """The form and the parts of a value that cannot change."""
    kind, numpy = type(value), sys.modules.get("numpy")
    if kind in (tuple, frozenset):
        return kind.__name__, value
    if kind is complex:
        return "complex", (value.real, value.imag)
    if kind.__name__ in VALUES.get(module := str(kind.__module__).partition(".")[0], ()):
        return "value", (module, kind.__name__, *value.__reduce__()[1])
    if kind is type and value.__name__ in TYPES and value.__module__ == "builtins":
        return "type", (value.__name__,)
    if numpy and issubclass(kind, numpy.generic):
        return "numpy", (value.tobytes(), value.dtype.str)
    return None


def _build(form: str, parts: list[Any]) -> Any:
    if form in ("tuple", "frozenset"):
        return getattr(builtins, form)(parts)
    if form == "complex":
        return complex(*parts)
    if form == "value" and parts[1] in VALUES[parts[0]]:
        return getattr(importlib.import_module(parts[0]), parts[1])(*parts[2:])
    if form == "type" and parts[0] in TYPES:
        return getattr(builtins, parts[0])
    return importlib.import_module("numpy").frombuffer(*parts)[0]
