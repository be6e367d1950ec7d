"""What task synthesis needs to know about a programming language."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from verl_lite.guard import SuiteRunner
from verl_lite.offline.synth.protocol import Workshop
from verl_lite.sandbox.protocol import Sandbox

Files = Mapping[str, str]  # the text of each file of a repository, by its path
_TEST_FOLDERS = {"test", "tests", "__tests__"}
_SIDE_FOLDERS = {"doc", "docs", "example", "examples", "bench", "benchmark", "benchmarks", "node_modules", "vendor"}


@dataclass(frozen=True)
class Definition:
    """A function, class or method. Its places are offsets into the text of its file."""

    name: str  # A method's has its class too, as in `Cache.get`.
    kind: Literal["function", "class", "method"]
    is_public: bool
    signature: str
    documentation: str
    place: range  # its whole lines, with its decorators and documentation
    implementation: range  # what `stub` replaces. It is empty for a class, and for a function that does nothing.
    stub: str
    members: tuple["Definition", ...] = ()

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]


@dataclass(frozen=True)
class Vocabulary:
    """What a piece of code spells out, apart from its comments and documentation."""

    names: frozenset[str]  # those that other code may have to spell the same way, such as attributes and imports
    texts: frozenset[str]  # the values of its string literals


@dataclass(frozen=True)
class Observation:
    """What an expression did with the original code."""

    call: str
    value: str | None = None  # its value, as a literal of the language
    error: str | None = None  # or else the name of the built-in kind of error that it raised


class Language(Protocol):
    """A language with its test runner. A source that it cannot read has no definitions, tests or vocabulary."""

    name: str  # as after the opening of a Markdown code block
    runner: SuiteRunner

    def is_source(self, path: str) -> bool:
        """Return whether a file is part of the product, unlike a test, an example or a build script."""

    def is_runner_call(self, command: str) -> bool:
        """Return whether a line of shell ends in a call of the runner, so that `narrowed` can add to it."""

    async def test_command(self, workshop: Workshop, files: Files) -> str:
        """Return the command that runs all of a repository's tests."""

    def narrowed(self, command: str, tests: Collection[str]) -> str:
        """Return a command that runs these tests or files of tests, and as little else as the runner allows."""

    def definitions(self, source: str) -> list[Definition]:
        """Return the functions and classes at the top level of a file."""

    def vocabulary(self, source: str) -> Vocabulary:
        """Return the names and texts of a file."""

    def tests_in(self, path: str, source: str) -> dict[str, str]:
        """Return the text of each test of a file, by an id that `narrowed` takes."""

    def without_tests(self, path: str, source: str, tests: Collection[str]) -> str:
        """Return a file without those of its `tests_in`."""

    async def trace_tests(
        self, sandbox: Sandbox, files: Files, run: Callable[[], Awaitable[list[str]]]
    ) -> dict[str, set[str]]:
        """Return the tests that pass, each with the functions that it may call, as `path::short name`.

        `run` runs all tests in the sandbox, and returns the ids of those that pass.
        """

    async def installed_copies(self, sandbox: Sandbox, files: Files) -> dict[str, str]:
        """Return where the sandbox has a file installed under the name of one of the source files, by that file."""

    def test_path(self, folder: str, name: str) -> str:
        """Return the path of a new file of tests."""

    def examples_test(self, path: str, definitions: Sequence[Definition]) -> str | None:
        """Return a test file that checks the examples in the definitions' documentation, or None without any."""

    async def observe(self, sandbox: Sandbox, path: str, name: str, calls: Sequence[str]) -> list[Observation]:
        """Evaluate expressions that use `name` of the file `path`. Leave out those whose result has no literal."""

    def observations_test(self, test_path: str, path: str, name: str, observations: Sequence[Observation]) -> str:
        """Return the file for `test_path`, with a test for each observation."""


def file_of(test: str) -> str:
    """Return the file of the test with this id."""
    return test.partition("::")[0]


def is_in_test_folder(path: str) -> bool:
    """Return whether a file lies below a folder of tests."""
    return not _TEST_FOLDERS.isdisjoint(path.split("/")[:-1])


def is_in_product(path: str) -> bool:
    """Return whether a file lies outside the folders of tests, documentation, examples and others' code."""
    parts = path.split("/")
    is_hidden = any(part.startswith(".") for part in parts)
    return _SIDE_FOLDERS.isdisjoint(parts[:-1]) and not is_hidden and not is_in_test_folder(path)


def replaced(source: str, replacements: Mapping[range, str]) -> str:
    """Return the source with new text at each of the places, which must not overlap."""
    for place in sorted(replacements, key=lambda place: place.start, reverse=True):
        source = source[: place.start] + replacements[place] + source[place.stop :]
    return source


def text_at(source: str, place: range) -> str:
    """Return the part of the source at a place."""
    return source[place.start : place.stop]
