"""Copies plain data between the test process and the solution process.

A mutable container, such as a list, is *shared*: it keeps its identity on each side, and changes to it reach the other
side with the next message. A value that is not plain data travels as a reference.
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

SCALAR_TYPES = frozenset((type(None), bool, int, float, str, bytes))
CONTAINER_TYPES: dict[str, Any] = {
    container_type.__name__: container_type
    for container_type in (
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
# The immutable classes of the standard library whose instances are copied, by module.
VALUE_CLASSES = {
    "builtins": ("range", "slice"),
    "datetime": ("date", "time", "datetime", "timedelta", "timezone"),
    "decimal": ("Decimal",),
    "fractions": ("Fraction",),
    "pathlib": ("PosixPath", "PurePosixPath"),
}
# The built-in types that can themselves be passed as values.
TYPE_NAMES = ("bool", "bytes", "complex", "dict", "float", "frozenset", "int", "list", "object", "set", "str", "tuple")
# Between calls, only the most recent containers stay shared, up to about this many elements in total.
MAX_WATCHED_ELEMENTS = 4000
# Each container counts as this many elements toward that limit, in addition to its own.
CONTAINER_OVERHEAD_ELEMENTS = 20


class Copier:
    """Serializes one process's messages, and tracks the containers that it shares with the other process.

    Each shared container has an integer key. `sign` is 1 in one process and -1 in the other, so that their keys never
    collide. `make_reference` and `resolve_reference` convert the values that are not plain data.
    """

    def __init__(
        self, sign: int, make_reference: Callable[[Any], Any], resolve_reference: Callable[[Any], Any]
    ) -> None:
        self.record_classes: dict[str, type] = {}
        """The data-only classes, by name, whose instances are shared like containers."""
        self._make_reference = make_reference
        self._resolve_reference = resolve_reference
        self._new_keys = itertools.count(sign, sign)
        self._keys_by_id: dict[int, int] = {}
        self._shared: dict[int, tuple[Any, list[Any]]] = {}
        """Each shared container with its elements as the other process last saw them, by key, the oldest first."""
        self._keys_to_send: list[int] = []
        self._keys_in_message: set[int] = set()

    def dumps(self, message: Any, scan_all: bool) -> bytes:
        """Serializes a message, with the contents of the containers that it mentions or that have changed.

        Looks for changes in every shared container if `scan_all`, and otherwise only in the most recent.
        """
        scanned_keys = list(self._shared) if scan_all else self._recent_keys()
        self._keys_to_send = [key for key in scanned_keys if self._has_changed(key)]
        self._keys_in_message = set(self._keys_to_send)
        encoded_message = self._encode(message)
        contents = []
        while self._keys_to_send:  # Encoding a container's elements may add more keys.
            key = self._keys_to_send.pop()
            container, _ = self._shared.pop(key)  # Reinserting it makes it the most recent.
            elements = _elements(container)
            self._shared[key] = container, elements
            contents.append((self._encode(container), self._encode_all(elements)))
        return pickle.dumps((encoded_message, contents), protocol=4)

    def loads(self, data: bytes) -> Any:
        """Deserializes a message, and updates in place the shared containers whose contents came with it."""
        encoded_message, contents = _PlainUnpickler(io.BytesIO(data)).load()
        message = self._decode(encoded_message)
        updates = [(self._decode(container), self._decode_all(elements)) for container, elements in contents]
        for container, elements in reversed(updates):
            key = self._keys_by_id[id(container)]
            _replace_elements(container, elements)
            del self._shared[key]
            self._shared[key] = container, _elements(container)
        return message

    def evict_old(self) -> None:
        """Stops sharing all but the most recent containers."""
        for key in self._shared.keys() - set(self._recent_keys()):
            container, _ = self._shared.pop(key)
            del self._keys_by_id[id(container)]

    def _recent_keys(self) -> list[int]:
        """Returns the keys of the most recently transferred containers that fit in `MAX_WATCHED_ELEMENTS`."""
        keys = []
        budget = MAX_WATCHED_ELEMENTS
        for key, (container, elements) in reversed(self._shared.items()):
            budget -= CONTAINER_OVERHEAD_ELEMENTS + (container.size if _is_array(container) else len(elements))
            if budget < 0:
                break
            keys.append(key)
        return keys

    def _has_changed(self, key: int) -> bool:
        container, previous = self._shared[key]
        current = _elements(container)
        if _is_array(container):
            return current != previous
        return len(current) != len(previous) or not all(map(operator.is_, current, previous))

    def _share(self, key: int, container: Any) -> int:
        self._keys_by_id[id(container)] = key
        self._shared[key] = container, []
        return key

    def _encode_all(self, values: Any) -> list[Any]:
        return list(values if SCALAR_TYPES.issuperset(map(type, values)) else map(self._encode, values))

    def _decode_all(self, values: list[Any]) -> list[Any]:
        return list(values if SCALAR_TYPES.issuperset(map(type, values)) else map(self._decode, values))

    def _encode(self, value: Any) -> Any:
        """Returns a scalar unchanged, and any other value as a tag and the parts from which `_decode` rebuilds it.

        A container is encoded without its contents, which are queued for `dumps` to send.
        """
        value_type = type(value)
        if value_type in SCALAR_TYPES:
            return value
        is_record = value_type.__name__ in self.record_classes and hasattr(value, "__dict__")
        if CONTAINER_TYPES.get(value_type.__name__) is value_type or is_record or _is_array(value):
            key = self._keys_by_id.get(id(value)) or self._share(next(self._new_keys), value)
            if key not in self._keys_in_message:
                self._keys_in_message.add(key)
                self._keys_to_send.append(key)
            return "shared", [key, value_type.__name__, *_layout(value)]
        tag, parts = _decompose(value) or ("reference", self._make_reference(value))
        return tag, self._encode_all(parts)

    def _decode(self, encoded: Any) -> Any:
        if type(encoded) in SCALAR_TYPES:
            return encoded
        tag = encoded[0]
        parts = self._decode_all(encoded[1])
        if tag == "reference":
            return self._resolve_reference(parts)
        if tag != "shared":
            return _recompose(tag, parts)
        key, type_name, *layout = parts
        if key not in self._shared:
            if type_name in self.record_classes:
                self._share(key, object.__new__(self.record_classes[type_name]))
            else:
                self._share(key, _empty_container(type_name, layout))
        return self._shared[key][0]


class _PlainUnpickler(pickle.Unpickler):
    """An unpickler that loads no classes. With access to any class, a pickle could change how that class compares."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def _is_array(value: Any) -> bool:
    """Returns whether a value is a NumPy array that holds no Python objects. Does not import NumPy."""
    return type(value) is getattr(sys.modules.get("numpy"), "ndarray", None) and not value.dtype.hasobject


def _layout(container: Any) -> tuple[Any, ...]:
    """Returns what `_empty_container` needs besides the type: a deque's maxlen, or an array's dtype and shape."""
    if type(container) is collections.deque:
        return (container.maxlen,)
    if _is_array(container):
        return (container.dtype.str, *container.shape)
    return ()


def _empty_container(type_name: str, layout: list[Any]) -> Any:
    if type_name == "ndarray":
        return importlib.import_module("numpy").zeros(layout[1:], layout[0])
    return collections.deque(maxlen=layout[0]) if type_name == "deque" else CONTAINER_TYPES[type_name]()


def _elements(container: Any) -> list[Any]:
    """Returns a container's contents as a flat list.

    An array gives its bytes. A dict or a record gives alternating keys and values, after a defaultdict's factory.
    """
    if _is_array(container):
        return [container.tobytes()]
    if isinstance(container, (list, set, bytearray, collections.deque)):
        return list(container)
    mapping = container if isinstance(container, dict) else vars(container)
    factory = [container.default_factory] if type(container) is collections.defaultdict else []
    return [*factory, *itertools.chain.from_iterable(mapping.items())]


def _replace_elements(container: Any, elements: Any) -> None:
    """Replaces a container's contents in place, with a list in the format of `_elements`."""
    if type(container) is collections.defaultdict:
        container.default_factory, *elements = elements
    if _is_array(container):
        container[...] = sys.modules["numpy"].frombuffer(elements[0], container.dtype).reshape(container.shape)
    elif isinstance(container, (list, bytearray, collections.deque)):
        container.clear()
        container.extend(elements)
    elif isinstance(container, set):
        container.clear()
        container.update(elements)
    else:
        mapping = container if isinstance(container, dict) else vars(container)
        mapping.clear()
        for key, value in zip(elements[::2], elements[1::2]):
            mapping[key] = value


def _decompose(value: Any) -> tuple[str, Any] | None:
    """Returns a tag and the parts of an immutable value, or None if the value is not plain data."""
    value_type = type(value)
    if value_type in (tuple, frozenset):
        return value_type.__name__, value
    if value_type is complex:
        return "complex", (value.real, value.imag)
    package = str(value_type.__module__).partition(".")[0]
    if value_type.__name__ in VALUE_CLASSES.get(package, ()):
        return "value", (package, value_type.__name__, *value.__reduce__()[1])
    if value_type is type and value.__name__ in TYPE_NAMES and value.__module__ == "builtins":
        return "type", (value.__name__,)
    numpy = sys.modules.get("numpy")
    if numpy and issubclass(value_type, numpy.generic):
        return "numpy", (value.tobytes(), value.dtype.str)
    return None


def _recompose(tag: str, parts: list[Any]) -> Any:
    """Reverses `_decompose`. Checks class names against the allowed ones, since the sender may be the reply's code."""
    if tag in ("tuple", "frozenset"):
        return getattr(builtins, tag)(parts)
    if tag == "complex":
        return complex(*parts)
    if tag == "value" and parts[1] in VALUE_CLASSES[parts[0]]:
        module, class_name, *arguments = parts
        return getattr(importlib.import_module(module), class_name)(*arguments)
    if tag == "type" and parts[0] in TYPE_NAMES:
        return getattr(builtins, parts[0])
    return importlib.import_module("numpy").frombuffer(*parts)[0]
