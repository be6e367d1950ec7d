"""Adds the witness to a Python test file. Its tests keep their text and, after an import, their line numbers."""

import ast
import codecs
import re
import secrets
import warnings
from collections.abc import Iterable
from dataclasses import dataclass

_ENDING_CALLS = {"exit", "main", "SystemExit"}
_EXITS = {"sys.exit", "os._exit", "exit", "quit", "SystemExit"}
_SKIPPING_CALLS = {"skip", "importorskip", "SkipTest", "skipTest"}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_OPENING = (
    '{name} = {{}}; exec(__import__("pathlib").Path({witness!a}).read_text(), {name}); '
    '{name} = {name}["Witness"]({file!a}, {receipts!a})'
)
_CLOSING = "\ndef {name}_check():\n    assert len({name!a}) == 0\n{name}.watch(globals(), {name}_check)\n"


@dataclass(frozen=True)
class Planted:
    """A test file with the witness in it."""

    source: bytes
    may_end_early: bool  # by its own design, such as a skip of the whole module
    called_directly: set[str]  # tests that the module runs itself, before the witness can watch them
    may_skip_in_setup: bool  # a fixture or a setUp may keep a test from starting


def is_test_file(path: str) -> bool:
    """Not `testing.py`, in which libraries keep helpers for their users."""
    return bool(re.fullmatch(r"test(?!ing\.)\w*\.py|\w+_test\.py", path.rpartition("/")[2]))


def plant(file: str, source: bytes, witness_path: str, receipts_path: str) -> Planted | None:
    """None if the file is empty, or is not Python that this interpreter can read."""
    source = source.removeprefix(codecs.BOM_UTF8)  # the parser's columns do not count it
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = _after_preamble(ast.parse(source))
    except (SyntaxError, ValueError):
        return None
    if not statements:
        return None
    body = _before_main(statements)
    lines = source.splitlines(keepends=True)
    name = f"_{secrets.token_hex(8)}"

    _witness_exits(statements, lines, name)

    end = _first_line(statements[len(body)]) if len(body) < len(statements) else len(lines)
    lines.insert(end, _CLOSING.format(name=name).encode())

    opening = _OPENING.format(name=name, witness=witness_path, file=file, receipts=receipts_path).encode()
    first, start = statements[0], _first_line(statements[0])
    if isinstance(first, ast.Import | ast.ImportFrom):
        column = first.col_offset
        lines[start] = lines[start][:column] + opening + b"; " + lines[start][column:]
    else:
        lines[start] = opening + b"\n" + lines[start]

    used = _names_in([statement for statement in body if not isinstance(statement, _DEFINITIONS)])
    return Planted(b"".join(lines), bool(used & (_ENDING_CALLS | _SKIPPING_CALLS)), used, _skips_in_setup(statements))


def _witness_exits(statements: list[ast.stmt], lines: list[bytes], name: str) -> None:
    """Turns the file's own `sys.exit(code)` into `sys.exit(witness.ending(code))`, since a script may end there."""
    insertions = []
    for node in _nodes_in(statements):
        call = node.value if isinstance(node, ast.Expr) else node.exc if isinstance(node, ast.Raise) else None
        if isinstance(call, ast.Call) and ast.unparse(call.func) in _EXITS and len(call.args) < 2 and not call.keywords:
            insertions += [(*_end_of(call.func), f"({name}.ending"), (*_end_of(call), ")")]
    for line, column, text in sorted(insertions, reverse=True):
        lines[line] = lines[line][:column] + text.encode() + lines[line][column:]


def _skips_in_setup(statements: list[ast.stmt]) -> bool:
    functions = [node for node in _nodes_in(statements) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    return any(_names_in(own.body) & _SKIPPING_CALLS for own in functions if not own.name.startswith("test"))


def _after_preamble(module: ast.Module) -> list[ast.stmt]:
    """Without the docstring and the imports from __future__, which must come first."""
    statements = module.body[1:] if ast.get_docstring(module) is not None else module.body
    return [own for own in statements if not (isinstance(own, ast.ImportFrom) and own.module == "__future__")]


def _before_main(statements: list[ast.stmt]) -> list[ast.stmt]:
    """Without a last statement that starts a runner, such as `if __name__ == "__main__"`, and may never return."""
    last = statements[-1]
    is_guarded = isinstance(last, ast.If) and "__name__" in _names_in([last.test])
    is_call = isinstance(last, ast.Expr) and _names_in([last]) & _ENDING_CALLS
    return statements[:-1] if (is_guarded or is_call) and last.col_offset == 0 else statements


def _first_line(statement: ast.stmt) -> int:
    """Counted from 0."""
    decorators = statement.decorator_list if isinstance(statement, _DEFINITIONS) else []
    return min([statement.lineno, *(decorator.lineno for decorator in decorators)]) - 1


def _end_of(node: ast.expr) -> tuple[int, int]:
    """The line, counted from 0, and the column."""
    assert node.end_lineno is not None and node.end_col_offset is not None
    return node.end_lineno - 1, node.end_col_offset


def _nodes_in(trees: Iterable[ast.AST]) -> list[ast.AST]:
    return [node for tree in trees for node in ast.walk(tree)]


def _names_in(trees: Iterable[ast.AST]) -> set[str]:
    nodes = _nodes_in(trees)
    variables = {node.id for node in nodes if isinstance(node, ast.Name)}
    return variables | {node.attr for node in nodes if isinstance(node, ast.Attribute)}
