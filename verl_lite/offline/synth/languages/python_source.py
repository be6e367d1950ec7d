"""Finds the definitions, tests and vocabulary of a Python file, without running it."""

import ast
import functools
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterable

from verl_lite.offline.synth.languages.protocol import Definition, Vocabulary, replaced, text_at

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_STUB = "raise NotImplementedError"


class PythonFile:
    """A parsed file. One that is not Python to this interpreter counts as empty."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._lines: list[str] = re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", source)
        self._line_starts = [0, *itertools.accumulate(map(len, self._lines))]
        try:
            with warnings.catch_warnings(action="ignore"):
                self._module = ast.parse(source.removeprefix("\ufeff"))
        except (SyntaxError, ValueError, RecursionError):
            self._module = ast.Module(body=[], type_ignores=[])

    def definitions(self) -> list[Definition]:
        """Return the functions and classes at the top level."""
        definitions = []
        for node in self._module.body:
            if isinstance(node, _Function):
                definitions.append(self._function(node, owner=None))
            elif isinstance(node, ast.ClassDef):
                definitions.append(self._class(node))
        return definitions

    def vocabulary(self) -> Vocabulary:
        """Return the names that cross files, and the strings that are not documentation."""
        nodes = list(ast.walk(self._module))
        documentation = {node.value for node in nodes if isinstance(node, ast.Expr)}
        names = set()
        texts = set()
        for node in nodes:
            match node:
                case ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
                    names.add(name)
                case ast.alias(name=dotted) | ast.ImportFrom(module=str(dotted)):
                    names.update(dotted.split("."))
                case ast.Module(body=body) | ast.ClassDef(body=body):
                    names.update(_assigned_names(body))
                case ast.Constant(value=str(text)) if node not in documentation:
                    texts.add(text)
        return Vocabulary(frozenset(names), frozenset(texts))

    def tests(self) -> dict[str, str]:
        """Return the text of each test function by its name, which for a method is like `TestCache::test_get`."""
        return {name: text_at(self._source, self._place(node)) for name, _, node in self._tests()}

    def without_tests(self, names: Collection[str]) -> str:
        """Return the file without these test functions, the blank lines after them, and the data that only they use."""
        removed = [(owner, node) for name, owner, node in self._tests() if name in names]
        removed_nodes = {node for _, node in removed}
        replacements = {self._place(node): "" for node in self._data_of(removed_nodes)}
        for owner, node in removed:
            place = self._place(node)
            end = self._last_line(node)
            while end < len(self._lines) and not self._lines[end].strip():
                end += 1
            leaves_class_empty = owner is not None and removed_nodes.issuperset(owner.body) and node is owner.body[-1]
            if leaves_class_empty:
                replacements[place] = f"{self._indent_of(node)}pass\n"
            else:
                replacements[range(place.start, self._line_starts[end])] = ""
        return replaced(self._source, replacements)

    def _data_of(self, tests: Collection[ast.stmt]) -> list[ast.stmt]:
        """Return the assignments at the top level that only these tests need, such as a table of expected values."""
        uses = Counter(_names_in([self._module]))
        uses_by_tests = Counter(_names_in(tests))
        data = []
        for node in reversed(self._module.body):  # A table may be made of earlier ones.
            names = _assigned_names([node])
            # The assignment itself is one use.
            if names and all(uses[name] - 1 == uses_by_tests[name] > 0 for name in names):
                data.append(node)
                uses_by_tests.update(_names_in([node]))
        return data

    def _tests(self) -> list[tuple[str, ast.ClassDef | None, _Function]]:
        tests: list[tuple[str, ast.ClassDef | None, _Function]] = []
        for node in self._module.body:
            if isinstance(node, _Function):
                tests.append((node.name, None, node))
            elif isinstance(node, ast.ClassDef):
                methods = [member for member in node.body if isinstance(member, _Function)]
                tests += [(f"{node.name}::{method.name}", node, method) for method in methods]
        return [(name, owner, node) for name, owner, node in tests if node.name.startswith("test")]

    def _class(self, node: ast.ClassDef) -> Definition:
        bases = ", ".join(ast.unparse(base) for base in [*node.bases, *node.keywords])
        return Definition(
            name=node.name,
            kind="class",
            is_public=not node.name.startswith("_"),
            signature=f"class {node.name}({bases})" if bases else f"class {node.name}",
            documentation=ast.get_docstring(node) or "",
            place=self._place(node),
            implementation=range(0),
            stub="",
            members=tuple(self._function(member, node.name) for member in node.body if isinstance(member, _Function)),
        )

    def _function(self, node: _Function, owner: str | None) -> Definition:
        documentation = ast.get_docstring(node)
        statements = node.body if documentation is None else node.body[1:]
        keyword = "async def" if isinstance(node, ast.AsyncFunctionDef) else "def"
        returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
        is_special = node.name.startswith("__") and node.name.endswith("__")
        implementation, stub = self._implementation(node, statements)
        return Definition(
            name=f"{owner}.{node.name}" if owner else node.name,
            kind="method" if owner else "function",
            is_public=not node.name.startswith("_") or (is_special and owner is not None),
            signature=f"{keyword} {node.name}({ast.unparse(node.args)}){returns}",
            documentation=documentation or "",
            place=self._place(node),
            implementation=implementation,
            stub=stub,
        )

    def _implementation(self, node: _Function, statements: list[ast.stmt]) -> tuple[range, str]:
        """Return the place of a function's statements with their comments, and the text to put there."""
        if not statements or _does_nothing(statements[0]):
            return range(0), ""
        first = statements[0]
        end = self._place(node).stop
        newline = "\r\n" if self._source.endswith("\r\n", 0, end) else "\n"
        before_it = self._lines[first.lineno - 1].encode()[: first.col_offset].decode(errors="ignore")
        if before_it.strip():  # It shares its line with the signature or the docstring.
            return range(self._line_starts[first.lineno - 1] + len(before_it), end), _STUB + newline
        if first is node.body[0]:
            start = _first_line(first)
            while self._lines[start - 1].lstrip()[:1] in ("", "#"):
                start -= 1
        else:
            start = node.body[0].end_lineno or 0
        return range(self._line_starts[start], end), before_it + _STUB + newline

    def _place(self, node: ast.stmt) -> range:
        return range(self._line_starts[_first_line(node)], self._line_starts[self._last_line(node)])

    def _last_line(self, node: ast.stmt) -> int:
        """Return the number of a definition's last line, counting the indented comments after its last statement."""
        last = node.end_lineno or node.lineno
        inside = re.compile(rf"{self._indent_of(node)}[ \t]+#")
        for index in range(last, len(self._lines)):
            if inside.match(self._lines[index]):
                last = index + 1
            elif self._lines[index].strip():
                break
        return last

    def _indent_of(self, node: ast.stmt) -> str:
        return self._lines[node.lineno - 1][: node.col_offset]


@functools.lru_cache(maxsize=64)
def parsed(source: str) -> PythonFile:
    """Return the parsed file. The candidates of a repository ask for the same few again and again."""
    return PythonFile(source)


def _first_line(node: ast.stmt) -> int:
    """Return the line on which a statement starts, with its decorators, counted from 0."""
    decorators = node.decorator_list if isinstance(node, _Function | ast.ClassDef) else []
    return min([node.lineno, *(decorator.lineno for decorator in decorators)]) - 1


def _assigned_names(statements: list[ast.stmt]) -> list[str]:
    targets: list[ast.expr] = []
    for statement in statements:
        if isinstance(statement, ast.Assign):
            targets += statement.targets
        elif isinstance(statement, ast.AnnAssign):
            targets.append(statement.target)
    return [target.id for target in targets if isinstance(target, ast.Name)]


def _names_in(trees: Iterable[ast.AST]) -> list[str]:
    return [node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)]


def _does_nothing(first_statement: ast.stmt) -> bool:
    """Return whether a function is a placeholder, such as an overload or an abstract method."""
    match first_statement:
        case ast.Pass() | ast.Raise():
            return True
        case ast.Expr(value=ast.Constant(value=value)):
            return value is Ellipsis
    return False
