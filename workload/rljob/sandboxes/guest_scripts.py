"""Turns modules of rljob into standalone scripts, which run on the python3 of a sandbox's image.

Such a module must run on Python 3.8, and import only the standard library and its own package.
"""

import functools
from importlib import resources

# An import hook that loads modules from the dict SOURCES, which the script defines before it.
_LOADER = """
import sys
from importlib.machinery import ModuleSpec
class Loader:
    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name in SOURCES else None
    def create_module(self, spec):
        return None
    def exec_module(self, module):
        exec(compile(SOURCES[module.__name__], module.__name__, "exec"), vars(module))
sys.meta_path.insert(0, Loader())
"""


def source(module: str) -> str:
    """Returns the source of one module, given by its dotted name."""
    package, _, name = module.rpartition(".")
    return resources.files(package).joinpath(f"{name}.py").read_text()


@functools.cache
def package_source(package: str) -> str:
    """Returns one script that contains a whole package and runs its `__main__`."""
    files = [file for file in resources.files(package).iterdir() if file.name.endswith(".py")]
    sources = {
        f"{package}.{file.name.removesuffix('.py')}".removesuffix(".__init__"): file.read_text() for file in files
    }
    empty_parent_packages = {".".join(package.split(".")[:depth]): "" for depth in range(1, package.count(".") + 1)}
    return f"SOURCES = {empty_parent_packages | sources!r}\n{_LOADER}\nimport {package}.__main__"
