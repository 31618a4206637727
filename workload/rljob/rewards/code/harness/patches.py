"""Mirrors the tests' patches of module attributes, and their random seeds, into the solution process."""

from __future__ import annotations

import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

from rljob.rewards.code.harness.channel import Channel

# Holds the one channel to the solution process, after `install`.
_channels: list[Channel] = []


def install(channel: Channel) -> None:
    """Hooks `random.seed`, `numpy.random.seed` and `mock.patch`, in those of their packages that are imported."""
    _channels.append(channel)
    for name in ("random", "numpy.random"):
        if name.partition(".")[0] in sys.modules:
            _mirror_seed(importlib.import_module(name))
    if mock := sys.modules.get("unittest.mock"):
        _mirror_mock_patch(mock._patch)


def patch_in_solution(target: Any, name: str, value: Any) -> Callable[[], None]:
    """Sets an attribute of `target` in the solution process, if that is a module. Returns a function that undoes it."""
    if type(target) is not types.ModuleType or target.__name__ == "__main__":
        return lambda: None
    if target is sys and name in ("stdin", "stdout", "stderr"):  # The solution already uses the tests' streams.
        return lambda: None
    remote_module = _channels[0].request("module", target.__name__)
    original = getattr(remote_module, name, None)
    setattr(remote_module, name, value)
    return lambda: setattr(remote_module, name, original)


def _mirror_seed(random_module: Any) -> None:
    original_seed = random_module.seed

    def seed_both(*arguments: Any) -> None:
        original_seed(*arguments)
        _channels[0].request("module", random_module.__name__).seed(*arguments)
        _channels[0].call_count -= 1  # Seeding must not count as a call of the solution's code.

    random_module.seed = seed_both


def _mirror_mock_patch(patch_class: Any) -> None:
    original_enter = patch_class.__enter__
    original_exit = patch_class.__exit__
    undo_by_id: dict[int, Callable[[], None]] = {}

    def enter_both(self: Any) -> Any:
        result = original_enter(self)
        undo_by_id[id(self)] = patch_in_solution(self.target, self.attribute, getattr(self.target, self.attribute))
        return result

    def exit_both(self: Any, *exc_info: Any) -> Any:
        undo = undo_by_id.pop(id(self), None)
        if undo is not None:
            undo()
        return original_exit(self, *exc_info)

    patch_class.__enter__ = enter_both
    patch_class.__exit__ = exit_both
