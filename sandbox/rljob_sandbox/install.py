"""Installs a self-contained copy of the helper, which runs in any image.

The copy consists of what this process has loaded: its interpreter, dynamic loader, shared libraries and modules.
"""

import ctypes
import importlib
import importlib.util
import marshal
import os
import shutil
import sys
import zipfile
from importlib.machinery import ExtensionFileLoader, SourceFileLoader
from typing import Any

# Python imports these modules on first use, so they would otherwise be missing from the copy.
LAZILY_IMPORTED = ("encodings.ascii", "encodings.latin_1", "encodings.utf_8", "zlib", "linecache", "traceback")


def install(folder: str) -> None:
    """Writes the copy into `folder`, in the layout that `rljob_sandbox.command` expects."""
    for name in LAZILY_IMPORTED:
        importlib.import_module(name)
    major, minor = sys.version_info[:2]
    python_lib_dir = f"{folder}/{sys.platlibdir}"
    extensions_dir = f"{python_lib_dir}/python{major}.{minor}/lib-dynload"
    for path in (f"{folder}/bin", f"{folder}/lib", extensions_dir):
        os.makedirs(path, exist_ok=True)
    shutil.copy(sys.executable, f"{folder}/bin/python")

    module_specs = [getattr(module, "__spec__", None) for module in list(sys.modules.values())]
    specs_by_name = {spec.name: spec for spec in module_specs if spec}
    copied_extensions = set()
    with zipfile.ZipFile(f"{python_lib_dir}/python{major}{minor}.zip", "w") as archive:
        for name, spec in specs_by_name.items():
            if name.partition(".")[0] not in (*sys.stdlib_module_names, __package__):
                continue
            if isinstance(spec.loader, ExtensionFileLoader):
                shutil.copy(spec.origin, extensions_dir)
                copied_extensions.add(spec.origin)
            elif isinstance(spec.loader, SourceFileLoader):
                path = name.replace(".", "/") + ("/__init__.pyc" if spec.submodule_search_locations else ".pyc")
                pyc_header = importlib.util.MAGIC_NUMBER + bytes(12)
                archive.writestr(path, pyc_header + marshal.dumps(spec.loader.get_code(name)))
    for path in set(_loaded_libraries()) - copied_extensions:
        name = os.path.basename(path)
        shutil.copy(path, f"{folder}/lib/{'ld.so' if name.startswith('ld-') else name}")


class _DlPhdrInfo(ctypes.Structure):
    """The first two fields of C's `struct dl_phdr_info`."""

    _fields_ = (("address", ctypes.c_void_p), ("name", ctypes.c_char_p))


def _loaded_libraries() -> list[str]:
    """Returns the paths of the loaded shared libraries.

    The paths are those under which the libraries were requested, which /proc/self/maps does not show.
    """
    paths: list[str] = []

    def record_path(library: Any, *_: object) -> int:
        paths.append(os.fsdecode(library.contents.name))
        return 0

    callback_type = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_DlPhdrInfo), ctypes.c_size_t, ctypes.c_void_p)
    ctypes.CDLL(None).dl_iterate_phdr(callback_type(record_path), None)
    return [path for path in paths if path.startswith("/")]
