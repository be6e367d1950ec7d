"""JavaScript, with the test runner of Node.js."""

import json
import posixpath
import re
import shlex
from collections.abc import Awaitable, Callable, Collection, Sequence

from verl_lite.guard import SuiteRunner
from verl_lite.guard.node_runner import NodeRunner
from verl_lite.offline.synth.languages.javascript_source import JavaScriptFile
from verl_lite.offline.synth.languages.javascript_tokens import tokens_of
from verl_lite.offline.synth.languages.protocol import (
    Definition,
    Files,
    Observation,
    Vocabulary,
    file_of,
    is_in_product,
    replaced,
    text_at,
)
from verl_lite.offline.synth.protocol import Workshop
from verl_lite.sandbox.protocol import Sandbox

_CALL = re.compile(r"(?<![\w.-])node ([^;&|<>\n]* )?--test( [^;&|<>\n]*)?\s*\Z")
_SOURCE = re.compile(r"(?!.*\.config\.).*\.[cm]?js")
_OBSERVATIONS_FILE = ".git/observations.json"
# This gives an export its own name, from an ES module or from a CommonJS one.
_IMPORT = """import * as subjects from {path};

const {name} = subjects.{name} ?? subjects.default?.{name} ?? subjects.default;
"""
# It reads expressions, and writes what each gives or throws.
_OBSERVE = f"""
import {{ readFileSync, writeFileSync }} from "node:fs";
import {{ isDeepStrictEqual }} from "node:util";
const observations = [];
for (const call of JSON.parse(readFileSync(0, "utf8"))) {{
  try {{
    const result = await eval(`(async () => (${{call}}))()`);
    const value = JSON.stringify(result) ?? "undefined";
    if (result === undefined || isDeepStrictEqual(result, JSON.parse(value))) observations.push({{ call, value }});
  }} catch (error) {{
    const kind = [TypeError, RangeError].find((kind) => error instanceof kind);
    if (kind) observations.push({{ call, error: kind.name }});
  }}
}}
writeFileSync("{_OBSERVATIONS_FILE}", JSON.stringify(observations));
process.exit(0);
"""
_TEST_HEAD = 'import assert from "node:assert/strict";\nimport test from "node:test";\n'
_VALUE_TEST = '\ntest("case {number}", async () => assert.deepEqual(await ({call}), {value}));\n'
_ERROR_TEST = '\ntest("case {number}", () => assert.rejects(async () => ({call}), {error}));\n'


class JavaScript:
    """The Language for JavaScript whose tests use `node:test`. Its tests are run and traced a file at a time."""

    name = "javascript"
    runner: SuiteRunner = NodeRunner()

    def is_source(self, path: str) -> bool:
        return bool(_SOURCE.fullmatch(path)) and is_in_product(path) and not self.runner.is_test_file(path)

    def is_runner_call(self, command: str) -> bool:
        return bool(_CALL.search(command))

    async def test_command(self, workshop: Workshop, files: Files) -> str:
        return "node --test"

    def narrowed(self, command: str, tests: Collection[str]) -> str:
        paths = dict.fromkeys(map(file_of, tests))
        return f"{command.rstrip()} {shlex.join(paths)}"

    def definitions(self, source: str) -> list[Definition]:
        return JavaScriptFile(source).definitions()

    def vocabulary(self, source: str) -> Vocabulary:
        return JavaScriptFile(source).vocabulary()

    def tests_in(self, path: str, source: str) -> dict[str, str]:
        return {test: text_at(source, place) for test, place in _places_of_tests(path, source).items()}

    def without_tests(self, path: str, source: str, tests: Collection[str]) -> str:
        return replaced(source, {place: "" for test, place in _places_of_tests(path, source).items() if test in tests})

    async def trace_tests(
        self, sandbox: Sandbox, files: Files, run: Callable[[], Awaitable[list[str]]]
    ) -> dict[str, set[str]]:
        """Node does not say which test called a function, so a test may call any that its file names."""
        paths_with_passes = sorted(set(map(file_of, await run())).intersection(files))
        functions = []
        for path in filter(self.is_source, files):
            for definition in self.definitions(files[path]):
                functions += [(path, function.short_name) for function in (definition, *definition.members)]
        calls: dict[str, set[str]] = {}
        for test_path in paths_with_passes:
            words = {"constructor", *re.findall(r"[\w$]+", files[test_path])}
            named = {f"{path}::{name}" for path, name in functions if name in words}
            calls |= dict.fromkeys(self.tests_in(test_path, files[test_path]), named)
        return calls

    async def installed_copies(self, sandbox: Sandbox, files: Files) -> dict[str, str]:
        """Look among the global packages, which include all that npm itself depends on."""
        name = re.search(r'"name"\s*:\s*"([^"]+)"', files.get("package.json", ""))
        if not name:
            return {}
        search = 'find "$(dirname "$(command -v node)")/../lib/node_modules" /usr/share/nodejs -path "$1" 2>/dev/null'
        result = await sandbox.run(["sh", "-c", search, "find", f"*/{name[1]}/*js"])
        installed = {place.rpartition(f"/{name[1]}/")[2]: place for place in result.output.splitlines()}
        return {path: installed[path] for path in files if self.is_source(path) and path in installed}

    def test_path(self, folder: str, name: str) -> str:
        return f"{folder}/{name}.test.mjs"

    def examples_test(self, path: str, definitions: Sequence[Definition]) -> str | None:
        return None  # JSDoc's examples have no form for their results.

    async def observe(self, sandbox: Sandbox, path: str, name: str, calls: Sequence[str]) -> list[Observation]:
        # Without comments, and with its brackets in pairs, an expression cannot change the test around it.
        expressions = []
        for call in calls:
            tokens = tokens_of(call.strip().removesuffix(";"))
            if tokens and not any(token.comments for token in tokens):
                expressions.append(call.strip()[: tokens[-1].end])
        script = _IMPORT.format(name=name, path=json.dumps(f"./{path}")) + _OBSERVE
        request = json.dumps(list(dict.fromkeys(expressions)))
        result = await sandbox.run(["node", "--input-type=module", "-e", script], stdin=request)
        try:
            recorded = b"[]" if result.exit_code else await sandbox.read_file(_OBSERVATIONS_FILE)
            return [Observation(**fields) for fields in json.loads(recorded)]
        except (OSError, ValueError, TypeError):  # An expression ended the process, or wrote to the file.
            return []

    def observations_test(self, test_path: str, path: str, name: str, observations: Sequence[Observation]) -> str:
        relative_path = posixpath.relpath(path, posixpath.dirname(test_path) or ".")
        parts = [_TEST_HEAD, _IMPORT.format(name=name, path=json.dumps(f"./{relative_path}"))]
        for number, seen in enumerate(observations, start=1):
            template = _ERROR_TEST if seen.error else _VALUE_TEST
            parts.append(template.format(number=number, call=seen.call, value=seen.value, error=seen.error))
        return "".join(parts)


def _places_of_tests(path: str, source: str) -> dict[str, range]:
    """Return the place of each test by an id with its number, since its name may be computed."""
    return {f"{path}::{number}": place for number, place in enumerate(JavaScriptFile(source).tests())}
