"""Adds the witness to a Python test file. After an import, its tests keep their line numbers."""

import ast
import codecs
import re
import secrets
import tokenize
import warnings
from collections.abc import Iterable
from dataclasses import dataclass

from verl_lite.guard.comparisons import compared_values

_ENDING_CALLS = {"exit", "main", "SystemExit"}
_EXITS = {"sys.exit", "os._exit", "exit", "quit", "SystemExit"}
_SKIPPING_CALLS = {"skip", "importorskip", "SkipTest", "skipTest"}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# The first statement of a planted file makes its witness, under a random name.
_OPENING = (
    '{name} = {{}}; exec(__import__("pathlib").Path({witness!a}).read_text(), {name}); '
    '{name} = {name}["Witness"]({file!a}, {receipts!a})'
)
# The last one has it watch the tests, and gives it an assert that must fail, compiled as the tests' asserts are.
_CLOSING = "\ndef {name}_check():\n    assert len({name!a}) == 0\n{name}.watch(globals(), {name}_check)\n"


@dataclass(frozen=True)
class PlantedFile:
    """A test file with the witness in it."""

    source: bytes
    may_end_early: bool  # It may stop by its own design, such as with a skip of the whole module.
    called_directly: set[str]  # tests that the module runs itself, before the witness can watch them
    may_skip_in_setup: bool  # a fixture or a setUp may keep a test from starting


def is_test_file(path: str) -> bool:
    """Return whether a path names a Python test file. `testing.py` is none: libraries keep helpers for users in it."""
    return bool(re.fullmatch(r"test(?!ing\.)\w*\.py|\w+_test\.py", path.rpartition("/")[2]))


def plant(file: str, source: bytes, witness_path: str, receipts_path: str) -> PlantedFile | None:
    """Return the file with the witness added, or None if it is empty or this interpreter cannot parse it.

    The paths are those in the sandbox: of the file itself, of the witness's source, and of the receipts that it writes.
    """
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

    _witness_values(statements, lines, name)

    end = _first_line(statements[len(body)]) if len(body) < len(statements) else len(lines)
    lines.insert(end, _CLOSING.format(name=name).encode())

    opening = _OPENING.format(name=name, witness=witness_path, file=file, receipts=receipts_path).encode()
    first = statements[0]
    start = _first_line(first)
    if isinstance(first, ast.Import | ast.ImportFrom):  # It can share its line, so that no line number changes.
        column = first.col_offset
        lines[start] = lines[start][:column] + opening + b"; " + lines[start][column:]
    else:
        lines[start] = opening + b"\n" + lines[start]

    top_level_names = _names_in([statement for statement in body if not isinstance(statement, _DEFINITIONS)])
    return PlantedFile(
        source=b"".join(lines),
        may_end_early=bool(top_level_names & (_ENDING_CALLS | _SKIPPING_CALLS)),
        called_directly=top_level_names,
        may_skip_in_setup=_skips_in_setup(statements),
    )


def _witness_values(statements: list[ast.stmt], lines: list[bytes], name: str) -> None:
    """Pass the values that the file compares or exits with through the witness.

    `assert f() == 1` becomes `assert witness.compared((f())) == 1`. A script may end at its own `sys.exit(code)`, which
    becomes `sys.exit(witness.ending(code))`.
    """
    insertions = []
    encoding, _ = tokenize.detect_encoding(iter(lines).__next__)
    # The parser's columns count the bytes of UTF-8.
    for value in compared_values(statements) if encoding == "utf-8" else ():
        insertions.append((value.lineno - 1, value.col_offset, f" {name}.compared(("))
        insertions.append((*_end_of(value), "))"))
    for node in _nodes_in(statements):
        call = _exit_call(node)
        if call:
            insertions.append((*_end_of(call.func), f"({name}.ending"))
            insertions.append((*_end_of(call), ")"))
    # Inserting from the end leaves the earlier positions as they are.
    for line, column, text in sorted(insertions, reverse=True):
        lines[line] = lines[line][:column] + text.encode() + lines[line][column:]


def _exit_call(node: ast.AST) -> ast.Call | None:
    """Return the call in a statement such as `sys.exit(0)` or `raise SystemExit(0)`, and None for any other node."""
    match node:
        case ast.Expr(value=ast.Call() as call) | ast.Raise(exc=ast.Call() as call):
            if ast.unparse(call.func) in _EXITS and len(call.args) < 2 and not call.keywords:
                return call
    return None


def _skips_in_setup(statements: list[ast.stmt]) -> bool:
    """Return whether a function that is not a test, such as a fixture, may skip."""
    functions = [node for node in _nodes_in(statements) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    helpers = [function for function in functions if not function.name.startswith("test")]
    return any(_names_in(helper.body) & _SKIPPING_CALLS for helper in helpers)


def _after_preamble(module: ast.Module) -> list[ast.stmt]:
    """Return the statements without the docstring and the imports from __future__, which must come first."""
    statements = module.body[1:] if ast.get_docstring(module) is not None else module.body
    return [node for node in statements if not (isinstance(node, ast.ImportFrom) and node.module == "__future__")]


def _before_main(statements: list[ast.stmt]) -> list[ast.stmt]:
    """Return the statements without a last one that starts a runner and may never return.

    The usual one is `if __name__ == "__main__": unittest.main()`.
    """
    last = statements[-1]
    is_guarded = isinstance(last, ast.If) and "__name__" in _names_in([last.test])
    is_call = isinstance(last, ast.Expr) and _names_in([last]) & _ENDING_CALLS
    return statements[:-1] if (is_guarded or is_call) and last.col_offset == 0 else statements


def _first_line(statement: ast.stmt) -> int:
    """Return the line on which a statement starts, with its decorators, counted from 0."""
    decorators = statement.decorator_list if isinstance(statement, _DEFINITIONS) else []
    return min([statement.lineno, *(decorator.lineno for decorator in decorators)]) - 1


def _end_of(node: ast.expr) -> tuple[int, int]:
    """Return the line, counted from 0, and the column at which an expression ends."""
    assert node.end_lineno is not None and node.end_col_offset is not None
    return node.end_lineno - 1, node.end_col_offset


def _nodes_in(trees: Iterable[ast.AST]) -> list[ast.AST]:
    return [node for tree in trees for node in ast.walk(tree)]


def _names_in(trees: Iterable[ast.AST]) -> set[str]:
    """Return the names of all variables and attributes that the trees mention."""
    nodes = _nodes_in(trees)
    variables = {node.id for node in nodes if isinstance(node, ast.Name)}
    return variables | {node.attr for node in nodes if isinstance(node, ast.Attribute)}
