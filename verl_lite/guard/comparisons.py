"""Finds the values that a Python test file compares for equality, so that the witness can look at them."""

import ast
from collections.abc import Iterable, Iterator

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_WRITTEN_OUT = (ast.Constant, ast.JoinedStr, ast.List, ast.Tuple, ast.Set, ast.Dict, ast.Starred)
_EQUALITY_METHODS = {"assertEqual", "assertEquals", "assertAlmostEqual", "assertIn"}


def compared_values(statements: Iterable[ast.stmt]) -> Iterator[ast.expr]:
    """Yield the operands of each assertion of equality or membership, unless the test writes their value out."""
    for node in _own_nodes(statements):
        if isinstance(node, ast.Assert):
            for part in _own_nodes([node.test]):
                if isinstance(part, ast.Compare) and any(isinstance(op, ast.Eq | ast.In) for op in part.ops):
                    yield from _computed([part.left, *part.comparators])
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) in _EQUALITY_METHODS:
            yield from _computed(node.args[:2])


def _computed(values: list[ast.expr]) -> list[ast.expr]:
    return [value for value in values if not isinstance(value, _WRITTEN_OUT)]


def _own_nodes(trees: Iterable[ast.AST], in_function: bool = False) -> Iterator[ast.AST]:
    """Yield the nodes of the trees, without the parts whose text must stay as it is."""
    for node in trees:
        is_function = isinstance(node, _FUNCTIONS)
        if isinstance(node, ast.JoinedStr) or (isinstance(node, _FUNCTIONS) and _is_test_data(node, in_function)):
            continue
        yield node
        yield from _own_nodes(ast.iter_child_nodes(node), in_function or is_function)


def _is_test_data(function: ast.FunctionDef | ast.AsyncFunctionDef, is_nested: bool) -> bool:
    """Return whether a test may compile a function, send it to another process, or read why its assertion failed."""
    is_decorated_helper = bool(function.decorator_list) and not function.name.startswith("test")
    reads_failures = any(isinstance(node, ast.Name) and node.id == "AssertionError" for node in ast.walk(function))
    return is_nested or is_decorated_helper or reads_failures
