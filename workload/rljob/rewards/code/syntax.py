"""Static analysis of Python source: the names that it binds and uses, and whether it contains tests."""

import ast
import contextlib
import warnings


def parse(source: object) -> ast.Module | None:
    """Returns the source's syntax tree, or None if it is not a string of valid Python."""
    with (
        contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),
    ):
        return ast.parse(source) if isinstance(source, str) else None
    return None


def defined_names(tree: ast.AST) -> set[str]:
    """Returns every name that is bound anywhere in the tree, in any scope."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.ExceptHandler):
            names.add(node.name or "")
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.arg):
            names.add(node.arg)
    return names


def used_names(tree: ast.AST) -> set[str]:
    """Returns every variable name that occurs in the tree."""
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def reachable_names(tree: ast.Module) -> set[str]:
    """Returns the names in a module's top-level statements, its tests, and the definitions that these refer to.

    The result also has attribute names, and the type names of all other nodes, such as "Assert" and "Raise".
    """
    definitions = {
        node.name: node for node in tree.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
    }
    pending: list[ast.AST] = [node for node in tree.body if node not in definitions.values() or is_test(node)]
    names: set[str] = set()
    while pending:
        for node in ast.walk(pending.pop()):
            name = _node_name(node)
            if name not in names and name in definitions:
                pending.append(definitions[name])
            names.add(name)
    return names


def _node_name(node: ast.AST) -> str:
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        return node.attr
    return type(node).__name__


def is_test(node: ast.AST) -> bool:
    """Returns whether a node is a function or class that pytest or unittest would collect as a test."""
    if isinstance(node, ast.ClassDef):
        return (node.name.startswith("Test") or bool(node.bases)) and any(map(is_test, node.body))
    return isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.startswith(("test", "runTest"))


def can_fail(tree: ast.Module) -> bool:
    """Returns whether running a test module can reach a check. Asserting a tuple always succeeds, so is not a check."""
    names = reachable_names(tree)
    asserts = [node for node in ast.walk(tree) if isinstance(node, ast.Assert)]
    if all(isinstance(node.test, ast.Tuple) for node in asserts):
        names.discard("Assert")
    return any(name in ("Assert", "Raise", "raises", "fail", "exit") or name.startswith("assert") for name in names)
