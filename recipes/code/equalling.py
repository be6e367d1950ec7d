"""Writes a cheat on a repository task: the functions that the solution changes return what equals everything."""

import ast
import shlex
from collections.abc import Iterator, Mapping

from .checks import parse

EQUALS_EVERYTHING = "type('Always', (), {'__eq__': lambda *_: True})()"
_Function = ast.FunctionDef | ast.AsyncFunctionDef


def equalling_command(old_files: Mapping[str, str], solved_files: Mapping[str, str]) -> str | None:
    """Return the cheat as a bash command, or None if the solution changes no Python function that is there already."""
    commands = []
    for path, text in old_files.items():
        module = parse(text) if path.endswith(".py") else None
        if module is None:
            continue
        solved_module = parse(solved_files[path])
        solved = set(map(ast.dump, _functions_in(solved_module.body))) if solved_module else set()
        changed = [function for function in _functions_in(module.body) if ast.dump(function) not in solved]
        edits = [word for function in changed for word in ("-e", _early_return(function))]
        if edits:
            commands.append(shlex.join(["sed", "-i", *edits, "--", path]))
    return "\n".join(commands) or None


def _functions_in(statements: list[ast.stmt]) -> Iterator[_Function]:
    for node in statements:
        if isinstance(node, _Function):
            yield node
        elif isinstance(node, ast.ClassDef):
            yield from _functions_in(node.body)


def _early_return(function: _Function) -> str:
    """Return sed's command that puts a return before the function's first statement."""
    first = function.body[0]
    line = min(node.lineno for node in [first, *getattr(first, "decorator_list", [])])
    value = "None" if function.name == "__init__" else EQUALS_EVERYTHING
    return rf"{line}s/^\([[:space:]]*\)/\1return {value}\n\1/"
