"""Imports users' modules into a process that also does other work, such as a notebook, and removes them afterwards."""

import contextlib
import importlib
import os
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from rljob.usercode.tracebacks import is_library_file

# The names of the top-level modules in each code folder of the running job.
_module_names_by_folder: dict[Path, set[str]] = {}
# The modules that were loaded under those names before the job started.
_displaced_modules: dict[str, ModuleType] = {}


@contextlib.contextmanager
def folder_first(folder: str | None) -> Iterator[None]:
    """Puts the user's folder first on `sys.path`. On exit, moves it last, so that it shadows no library."""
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


def displace_stale_modules(folder: Path) -> None:
    """Unloads the user modules that share a name with one in `folder`, so that the folder's are imported afresh.

    A notebook may have loaded an older version of a module, or one of the same name from another folder.
    """
    if folder in _module_names_by_folder:
        return
    importlib.invalidate_caches()
    modules = {module.name for module in pkgutil.iter_modules([str(folder)])}
    namespace_packages = {entry.name for entry in os.scandir(folder) if entry.is_dir()}
    _module_names_by_folder[folder] = (modules | namespace_packages) - {"__main__"}
    unloaded = _unload(folder)
    if len(_module_names_by_folder) == 1:  # Later folders displace only the job's own modules, which are not restored.
        _displaced_modules.update(unloaded)


@contextlib.contextmanager
def restore_on_exit() -> Iterator[None]:
    """On exit, unloads the job's user modules, and restores `sys.path` and the modules that the job displaced."""
    original_path = list(sys.path)
    try:
        yield
    finally:
        for folder in _module_names_by_folder:
            _unload(folder)
        sys.modules.update(_displaced_modules)
        sys.path[:] = original_path
        _module_names_by_folder.clear()
        _displaced_modules.clear()


def _unload(folder: Path) -> dict[str, ModuleType]:
    """Removes the user modules that share a name with one in `folder`, and their submodules. Returns them by name."""
    names = {
        name
        for name in _module_names_by_folder[folder]
        if name in sys.modules and _is_user_module(sys.modules[name], folder)
    }
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in names}


def _is_user_module(module: ModuleType, folder: Path) -> bool:
    """Returns whether a loaded module is user code that `folder` provides or shadows."""
    if file := getattr(module, "__file__", None):
        is_shadowed = (folder / f"{module.__name__}.py").exists() or (folder / module.__name__ / "__init__.py").exists()
        return is_shadowed and not is_library_file(file)
    # A namespace package shadows nothing, so it counts only if it was loaded from this folder.
    return str(folder / module.__name__) in getattr(module, "__path__", ())
