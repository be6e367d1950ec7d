"""Runs in the sandbox, since compiling a reply can take any time or memory. It finds the code in a reply.

It reads a task as JSON, and prints the pieces of source to run, in order.
"""

from __future__ import annotations

import ast
import json
import re
import sys
import textwrap

_FENCE = re.compile(r"```+(?:[\w+-]* *\n)?")
_CODE_START = re.compile(r"^(def |class |import |from \S+ import |@\w|\w+ = )", re.MULTILINE)
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign)


def pieces_of(reply: str, stub: str, entry_point: str) -> list[str]:
    """A fence may be left open or only closed, so each stretch between fences is tried. Prose does not compile."""
    stretches = _FENCE.split(reply.replace("\r\n", "\n"))
    modules = [as_module(stretch) for stretch in stretches]
    for index in reversed(range(len(modules))):
        if re.search(rf"^def {entry_point}\(", modules[index], re.MULTILINE):
            helpers = [module for module in modules[:index] + modules[index + 1 :] if only_defines(module, entry_point)]
            return [stub, *helpers, modules[index]]
    for stretch in reversed(stretches):
        body = stretch.lstrip("\n")
        # As it is; with no indentation; with none in its first line, as after strip().
        for form in (body, textwrap.indent(body, "    "), "    " + body):
            source = stub.rstrip("\n") + "\n" + form
            if form[:1].isspace() and re.search(r"\b(return|yield|raise)\b", form) and not error_line(source):
                return [source]
    return [stub]


def as_module(stretch: str) -> str:
    """Without the prose before and after it, or empty if it is no code."""
    text = textwrap.dedent(stretch)
    start = _CODE_START.search(text)
    lines = text[start.start() :].split("\n") if start and error_line(text) else text.split("\n")
    number = error_line("\n".join(lines))
    if 0 < number <= len(lines) and not lines[number - 1][:1].isspace():
        lines = lines[: number - 1]
    return "" if error_line("\n".join(lines)) else "\n".join(lines)


def only_defines(module: str, entry_point: str) -> bool:
    return entry_point not in module and all(isinstance(node, _DEFINITIONS) for node in ast.parse(module).body)


def error_line(source: str) -> int:
    """0 if it compiles."""
    try:
        compile(source, "reply", "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        return getattr(error, "lineno", None) or 1
    return 0


if __name__ == "__main__":
    json.dump(pieces_of(**json.load(sys.stdin)), sys.stdout)
