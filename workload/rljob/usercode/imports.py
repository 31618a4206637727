"""Imports users' modules into a process that has other work, and takes them out again."""

import contextlib
import importlib
import os
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from rljob.usercode.tracebacks import is_library_file

# For each folder of the running job, the names of its top-level modules, and the modules that had those names before.
_names: dict[Path, set[str]] = {}
_hidden: dict[str, ModuleType] = {}


@contextlib.contextmanager
def folder_first(folder: str | None) -> Iterator[None]:
    """Puts the user's folder first on the path, and afterwards last, where it shadows no library of the job's."""
    if folder is None:
        yield
        return
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)
        if folder not in sys.path:
            sys.path.append(folder)


def hide_namesakes(folder: Path) -> None:
    """Makes the folder's modules import afresh. A notebook may hold an older version, or another folder's."""
    if folder in _names:
        return
    importlib.invalidate_caches()
    modules = {module.name for module in pkgutil.iter_modules([str(folder)])}
    namespace_packages = {entry.name for entry in os.scandir(folder) if entry.is_dir()}
    _names[folder] = (modules | namespace_packages) - {"__main__"}
    hidden = _unload(folder)
    if len(_names) == 1:  # Later folders displace only the job's own modules.
        _hidden.update(hidden)


@contextlib.contextmanager
def restored() -> Iterator[None]:
    """Restores the path, and the modules that `hide_namesakes` hid."""
    path = list(sys.path)
    try:
        yield
    finally:
        for folder in _names:
            _unload(folder)
        sys.modules.update(_hidden)
        sys.path[:] = path
        _names.clear()
        _hidden.clear()


def _unload(folder: Path) -> dict[str, ModuleType]:
    """Removes the users' modules that have the name of one in the folder, and returns them."""
    names = {name for name in _names[folder] if name in sys.modules and _is_users(sys.modules[name], folder)}
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in names}


def _is_users(module: ModuleType, folder: Path) -> bool:
    if file := getattr(module, "__file__", None):
        is_shadowed = (folder / f"{module.__name__}.py").exists() or (folder / module.__name__ / "__init__.py").exists()
        return is_shadowed and not is_library_file(file)
    # A folder without __init__.py shadows nothing, so only its own modules count.
    return str(folder / module.__name__) in getattr(module, "__path__", ())
