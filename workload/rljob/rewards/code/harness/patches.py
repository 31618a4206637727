"""Repeats in the solution's process what the tests change in their own: a patched module, and the random seed."""

from __future__ import annotations

import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

from rljob.rewards.code.harness.channel import Channel

_channels: list[Channel] = []


def mirror(channel: Channel) -> None:
    _channels.append(channel)
    for name in ("random", "numpy.random"):
        if name.partition(".")[0] in sys.modules:
            _mirror_seed(importlib.import_module(name))
    if mock := sys.modules.get("unittest.mock"):
        _mirror_patches(mock._patch)


def set_there(target: Any, name: str, value: Any) -> Callable[[], None]:
    """Sets a module's attribute in the solution's process too. Returns the function that undoes that."""
    # The solution already uses the tests' standard streams.
    if (
        type(target) is not types.ModuleType
        or target.__name__ == "__main__"
        or (target is sys and name in ("stdin", "stdout", "stderr"))
    ):
        return lambda: None
    theirs = _channels[0].request("module", target.__name__)
    before = getattr(theirs, name, None)
    setattr(theirs, name, value)
    return lambda: setattr(theirs, name, before)


def _mirror_seed(random: Any) -> None:
    seed = random.seed

    def seed_both(*arguments: Any) -> None:
        seed(*arguments)
        _channels[0].request("module", random.__name__).seed(*arguments)
        _channels[0].calls -= 1

    random.seed = seed_both


def _mirror_patches(patch: Any) -> None:
    enter, leave = patch.__enter__, patch.__exit__
    undo: dict[int, Callable[[], None]] = {}

    def enter_both(self: Any) -> Any:
        result = enter(self)
        undo[id(self)] = set_there(self.target, self.attribute, getattr(self.target, self.attribute))
        return result

    def leave_both(self: Any, *error: Any) -> Any:
        undo.pop(id(self), lambda: None)()
        return leave(self, *error)

    patch.__enter__, patch.__exit__ = enter_both, leave_both
