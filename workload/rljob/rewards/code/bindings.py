"""Decides which names in a test script refer to the reply's code. A reply cannot override any other name."""

import ast
import builtins
import re
import sys
import typing
from dataclasses import dataclass

from rljob.rewards.code.suites import NoTests, ScriptSuite
from rljob.rewards.code.syntax import defined_names, is_test, parse

# The module names under which tests usually import the reply's code.
SOLUTION_MODULES = ("solution", "main", "program", "submission", "your_module", "your_solution")
# Third-party libraries that tests import, which must not be mistaken for the reply's module.
KNOWN_LIBRARIES = (
    "numpy",
    "pandas",
    "scipy",
    "sklearn",
    "sympy",
    "networkx",
    "torch",
    "pytest",
    "sortedcontainers",
    "PIL",
    "bs4",
    "flask",
    "mock",
)
# Tests often use these names without importing them, because they were written to run in one file with the solution.
IMPLICIT_IMPORTS = {"np": "numpy", "numpy": "numpy", "pytest": "pytest"}
# Tests wrap these built-ins around a result, so they are the least likely to be the function under test.
RESULT_WRAPPERS = (
    "abs",
    "all",
    "any",
    "float",
    "int",
    "isinstance",
    "len",
    "list",
    "print",
    "range",
    "round",
    "set",
    "sorted",
    "str",
    "tuple",
)


@dataclass(frozen=True)
class Bindings:
    """What the harness must provide for the names that a test script uses. The fields become keys of its input."""

    entry: str | None
    """The function or class that the row names as its entry point. The reply's version replaces the prompt's stub."""
    wanted: list[str]
    """The names to take from the reply's code, if it defines them."""
    modules: dict[str, str]
    """The modules that the tests use without importing them, keyed by the name that the tests use."""
    annotations: list[str]
    """The names from `typing` that the tests use without importing them."""
    solution_modules: list[str]
    """The module names under which the tests can import the reply's code."""
    imported: list[str]
    """The names that the tests import from `solution_modules`."""
    records: list[str]
    """The tests' classes that only hold data, such as ListNode. Their instances are copied to the reply's process."""


def find_bindings(script: ScriptSuite) -> Bindings:
    """Analyzes the names in a test script. Raises `NoTests` if the tests use nothing from the reply's code."""
    tests = parse(script.source) or ast.Module([], [])
    prelude = parse(script.prelude) or ast.Module([], [])
    nodes = list(ast.walk(tests))

    # Free names are those that the tests use, and that neither they nor the prelude define.
    defined = _top_level_definitions(tests) | _top_level_definitions(prelude)
    free = {node.id for node in nodes if isinstance(node, ast.Name)} - defined - _local_names(tests)
    called = {node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    dotted = {node.value.id for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)}
    implicit_modules = {
        name: IMPLICIT_IMPORTS.get(name, name)
        for name in (free & dotted) - called
        if name in sys.stdlib_module_names or name in IMPLICIT_IMPORTS
    }
    unresolved = {name for name in free - implicit_modules.keys() if not hasattr(builtins, name)}

    from_imports = _solution_imports(nodes, may_guess=not unresolved)
    plain_imports = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    solution_modules = {str(node.module) for node in from_imports} | set(plain_imports).intersection(SOLUTION_MODULES)
    imported = sorted({alias.name for node in from_imports for alias in node.names} - {"*"})

    wanted = {name for name in unresolved if not name.startswith("__")}
    annotations = wanted.intersection(typing.__all__) - called
    wanted -= annotations
    # For an entry point such as "Solution().twoSum", the tests need the name "Solution".
    entry = re.split(r"[(.]", script.entry_point)[0] if script.entry_point else None
    if entry:
        wanted.add(entry)

    helpers = {
        node.name for node in tests.body if isinstance(node, ast.FunctionDef | ast.ClassDef) and not is_test(node)
    }
    uses_solution = wanted or set(imported) - helpers or solution_modules.intersection(plain_imports)
    if not uses_solution:
        # Tests that define functions of their own, other than `check`, are only testing those.
        wanted = set() if helpers - {"check"} else set(_builtin_under_test(nodes, free))
        if not wanted:
            raise NoTests("has tests that use nothing of the reply's code")

    classes = [node for tree in (prelude, tests) for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    records = {node.name for node in classes if _is_record_class(node)}
    return Bindings(
        entry=entry,
        wanted=sorted(wanted),
        modules=implicit_modules,
        annotations=sorted(annotations),
        solution_modules=sorted(solution_modules | {"solution"}),
        imported=imported,
        records=sorted(records - wanted),
    )


def _solution_imports(nodes: list[ast.AST], may_guess: bool) -> list[ast.ImportFrom]:
    """Returns the `from ... import` statements that import the reply's code.

    These use one of `SOLUTION_MODULES`, or failing that and if `may_guess`, the only module that is no known library.
    """
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    if conventional := [node for node in imports if node.module in SOLUTION_MODULES]:
        return conventional
    libraries = {*sys.stdlib_module_names, *KNOWN_LIBRARIES}
    unknown = [node for node in imports if node.module and "." not in node.module and node.module not in libraries]
    return unknown if may_guess and len({node.module for node in unknown}) == 1 else []


def _top_level_definitions(tree: ast.Module) -> set[str]:
    """Returns the names of a module's top-level functions, classes and imports.

    Assignments do not count, because tests may assign to a name after they have used the reply's value of it.
    """
    names = set()
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names |= defined_names(node)
    return names


def _local_names(tree: ast.Module) -> set[str]:
    """Returns the names that are bound in every top-level statement that uses them, or assigned before any use."""
    assigned: set[str] = set()
    used_unbound: set[str] = set()
    for statement in tree.body:
        bound_here = defined_names(statement)
        used_unbound |= {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)} - bound_here - assigned
        if not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            assigned |= bound_here
    return defined_names(tree) - used_unbound


def _builtin_under_test(nodes: list[ast.AST], free: set[str]) -> list[str]:
    """Guesses the function under test, as a list of at most one name, for tests that call nothing but built-ins.

    The task is then to write a function that has a built-in's name, such as pow.
    """
    calls = [
        node.func.id
        for node in nodes
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in free
    ]
    # ast.walk is breadth-first, so the last call is the innermost.
    return [name for name in calls if name not in RESULT_WRAPPERS][:1] or calls[-1:]


def _is_record_class(node: ast.ClassDef) -> bool:
    """Returns whether a class only holds data: it has no base class, and no methods but a constructor and a repr."""
    if node.bases or node.name.startswith("Test"):
        return False
    methods = [statement.name for statement in node.body if isinstance(statement, ast.FunctionDef)]
    return set(methods) <= {"__init__", "__repr__", "__str__"} and bool(methods or node.decorator_list)
