"""Finds the checks of a repository task, and what each takes for granted that only the reference makes true.

A Python test is too strict if it needs a name or a message that the reference invents, and that neither the statement
nor the repository gives. No model could know it.
"""

import ast
import re
import warnings
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from .rows import RepositoryRow

_Function = ast.FunctionDef | ast.AsyncFunctionDef
# A test may use these on objects that have nothing to do with the reference. pytest's own objects have the last three.
_COMMON_NAMES = {name for kind in (str, list, dict, set, OSError, PurePosixPath) for name in dir(kind)}
_COMMON_NAMES |= {"value", "out", "err"}
_TWO_WORDS = re.compile(r"[A-Za-z]{2,} [A-Za-z]{2,}")
_PUNCTUATION = " .,:;!?'\"^$\n"


@dataclass(frozen=True)
class Check:
    """One test function with all its cases. `nodes` are its code and that of its helpers, if it is in Python."""

    tests: list[str]  # the ids in fail_to_pass
    text: str
    nodes: tuple[ast.AST, ...] = ()
    module: ast.Module | None = None


def parse(source: str | bytes) -> ast.Module | None:
    """Return the syntax tree of Python source, or None if it has none."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError):
        return None


def checks_of(row: RepositoryRow, test_files: Mapping[str, bytes]) -> dict[str, Check]:
    """Return the checks by their names: those of fail_to_pass, or else the Python tests that test_patch touches."""
    modules = {path: parse(source) for path, source in test_files.items() if path.endswith(".py")}
    functions = {
        f"{path}::{name}": (module, nodes)
        for path, module in modules.items()
        if module
        for name, nodes in _tests_in(module.body)
    }
    tests: dict[str, list[str]] = {}
    for test in row.fail_to_pass:
        tests.setdefault(test.partition("[")[0] if ".py::" in test else test, []).append(test)
    if not row.fail_to_pass:
        tests = {name: [] for name, (_, nodes) in functions.items() if _is_patched(name, nodes[0], row, test_files)}

    checks = {}
    for name, ids in tests.items():
        found = next((entry for place, entry in functions.items() if f"/{place}".endswith(f"/{name}")), None)
        checks[name] = Check(ids, name)
        if found:
            module, nodes = found
            used = _with_helpers(nodes, module)
            checks[name] = Check(ids, "\n\n".join(map(ast.unparse, used)), tuple(used), module)
    return checks


async def unasked_among(
    checks: Mapping[str, Check],
    solved_files: Mapping[str, str],
    statement: str,
    repository_mentions: Callable[[str], Awaitable[bool]],
) -> dict[str, str] | None:
    """Return why each check that is too strict is so, or None if there is no Python to apply the rule to."""
    solved = {path: parse(text) for path, text in solved_files.items() if path.endswith(".py")}
    modules = {path: module for path, module in solved.items() if module}
    if not (modules and any(check.nodes for check in checks.values())):
        return None
    reference = _Reference(modules)
    told = _words_of(statement)
    is_given: dict[str, bool] = {}
    unasked = {}
    for name, check in checks.items():
        for kind, text in reference.needed_by(check):
            if text not in is_given:
                is_given[text] = _words_of(text) in told or await repository_mentions(text)
            if not is_given[text]:
                unasked[name] = f"it needs the {kind} {text!r}, which neither the statement nor the repository gives"
                break
    return unasked


class _Reference:
    """The names and the messages in the files that the reference changes."""

    def __init__(self, modules: Mapping[str, ast.Module]) -> None:
        self._names = {part for path in modules for part in PurePosixPath(path).with_suffix("").parts}
        self._parameters: set[tuple[str, str]] = set()  # each after the name by which its function is called
        for module in modules.values():
            self._names |= _defined_in(module)
            self._parameters |= set(_parameters_in(module.body))
        self._messages = set(_strings_in(modules.values()))

    def needed_by(self, check: Check) -> list[tuple[str, str]]:
        """Return each "name" and "message" of the reference that the check uses."""
        if not check.module:
            return []
        # A test cannot run unless its whole file can be imported.
        on_import = [node for node in check.module.body if not isinstance(node, _Function | ast.ClassDef)]
        nodes = [node for tree in [*check.nodes, *on_import] for node in ast.walk(tree)]
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        names = (set(_imported_by(nodes)) | (attributes - _COMMON_NAMES - _defined_in(check.module))) & self._names
        for call in [node for node in nodes if isinstance(node, ast.Call)]:
            callee = ast.unparse(call.func).rpartition(".")[2]
            names |= {word.arg for word in call.keywords if word.arg and (callee, word.arg) in self._parameters}
        messages = sorted(set(self._messages_in(check)))
        return [*(("name", name) for name in sorted(names)), *(("message", text) for text in messages)]

    def _messages_in(self, check: Check) -> Iterator[str]:
        """Yield the texts that the check shares with the reference: phrases, and what an error must match."""
        keywords = [node for tree in check.nodes for node in ast.walk(tree) if isinstance(node, ast.keyword)]
        matched = set(_strings_in(keyword.value for keyword in keywords if keyword.arg == "match"))
        for text in _strings_in(check.nodes):
            if (text in matched or _TWO_WORDS.search(text)) and any(text in message for message in self._messages):
                yield text
            else:  # The reference may fill values into its message.
                yield from (message for message in self._messages if message in text and _TWO_WORDS.search(message))


def _words_of(text: str) -> str:
    """Return the words with a space around each. A statement may quote a message in another case, or with escapes."""
    words = re.findall(r"\w+", re.sub(r"\\[nt]", " ", text).casefold())
    return f" {' '.join(words)} "


def _tests_in(body: list[ast.stmt]) -> Iterator[tuple[str, list[ast.stmt]]]:
    """Yield each test's name as in its id, with its function and the other parts of its class, such as setUp."""
    for node in body:
        if isinstance(node, _Function) and node.name.startswith("test"):
            yield node.name, [node]
        elif isinstance(node, ast.ClassDef):
            shared = [part for part in node.body if not getattr(part, "name", "").startswith("test")]
            for name, nodes in _tests_in(node.body):
                yield f"{node.name}::{name}", [*nodes, *shared]


def _is_patched(name: str, function: ast.stmt, row: RepositoryRow, test_files: Mapping[str, bytes]) -> bool:
    added = {line[1:] for line in row.test_patch.splitlines() if line.startswith("+") and line[1:].strip()}
    lines = test_files[name.partition("::")[0]].decode(errors="replace").splitlines()
    return bool(added.intersection(lines[function.lineno - 1 : function.end_lineno]))


def _with_helpers(nodes: list[ast.stmt], module: ast.Module) -> list[ast.stmt]:
    """Return the nodes with the functions, fixtures and constants of their file that they lead to."""
    helpers = {name: node for node in module.body for name in _names_bound_by(node)}
    used = list(nodes)
    for tree in used:  # The list grows as it is read.
        for node in ast.walk(tree):
            name = node.id if isinstance(node, ast.Name) else node.arg if isinstance(node, ast.arg) else ""
            if name in helpers and helpers[name] not in used:
                used.append(helpers[name])
    return used


def _names_bound_by(node: ast.stmt) -> list[str]:
    if isinstance(node, _Function | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Assign):
        return [target.id for target in node.targets if isinstance(target, ast.Name)]
    if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
        return [node.target.id]
    return []


def _defined_in(module: ast.Module) -> set[str]:
    """Return what others can reach in a module: its names, those of its classes, and the attributes that it sets."""
    names: set[str] = set()
    for node in ast.walk(module):
        if isinstance(node, ast.Module | ast.ClassDef):
            names.update(name for statement in node.body for name in _names_bound_by(statement))
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.add(node.attr)
    return {name for name in names if not name.startswith("__")}


def _parameters_in(body: list[ast.stmt], owner: str = "") -> Iterator[tuple[str, str]]:
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from _parameters_in(node.body, node.name)
        elif isinstance(node, _Function):
            callee = owner if node.name == "__init__" else node.name
            yield from ((callee, parameter.arg) for parameter in [*node.args.args, *node.args.kwonlyargs])


def _imported_by(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            yield from (node.module or "").split(".")
        elif isinstance(node, ast.alias):
            yield from node.name.split(".")


def _strings_in(trees: Iterable[ast.AST]) -> Iterator[str]:
    """Yield the strings in the code without the punctuation around them. Docstrings are left out."""
    for tree in trees:
        nodes = list(ast.walk(tree))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                text = node.value.strip(_PUNCTUATION)
                if text:
                    yield text
