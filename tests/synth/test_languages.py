"""What the paths read in source files, and in the texts around them. Nothing here runs a repository's code."""

import subprocess

import pytest

from recipes.code.checks import checks_of, unasked_among
from recipes.code.rows import RepositoryRow
from verl_lite import UsageError
from verl_lite.offline.synth.diffs import patch_between
from verl_lite.offline.synth.languages import LANGUAGES, language_of_command, language_to_narrow
from verl_lite.offline.synth.leaks import copies_of, gives_away
from verl_lite.offline.synth.paths.feature.removal import features_in, remove
from verl_lite.offline.synth.protocol import Rejected
from verl_lite.offline.synth.spellings import with_spellings

PYTHON = LANGUAGES["python"]
JAVASCRIPT = LANGUAGES["javascript"]
MODULE = '''\
def _shared(x):
    return x


def _digits(number):
    return [int(SECRET) for SECRET in str(number)]


@overload
def total(number: int) -> int: ...
@decorated
def total(number):
    """Add the digits up, é."""
    # SECRET comes first.
    return sum(_digits(_shared(number)))

    # SECRET comes last.


class Box:
    """A box."""

    def __init__(self, é): self.SECRET = é

    def get(self):
        # SECRET
        return self._inner()

    def _inner(self):
        return _shared(self.SECRET)

    def abstract(self):
        raise TypeError
'''
SCRIPT = """\
const BRACE = /[}'"]\\//g;

function pad(text) { return `${text}}${`{${SECRET}`}` }

/**
 * Divide by two.
 */
export async function half({ value } = {}) {
  const ratio = value / 2; // SECRET } / '
  return pad(ratio) + '}';
}

// Double it.
exports.double = (x) => {
  return x * 2 + SECRET.length;
};

const unexported = function () { return 1 + 1 }

class Stack extends Base {
  size = 0;
  static of(items) { return new Stack(items, SECRET) }
  #grow() { return SECRET }
  get top() {
    if (this.size) { return this.#grow() }
  }
}
export { Stack }
"""


def removals(language, path, source):
    return {feature.name: remove(language, feature, {path: source}) for feature in features_in(language, path, source)}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_python_feature_goes_with_its_comments_and_its_own_helpers(newline):
    found = removals(PYTHON, "a.py", MODULE.replace("\n", newline))
    total, box = found["total"], found["Box"]
    assert total.outline == (
        "@overload\ndef total(number: int) -> int: ...\n\n"
        '@decorated\ndef total(number):\n    """Add the digits up, é."""\n    raise NotImplementedError'
    )
    before_box, _, after_box = total.source.partition("class Box")
    assert "SECRET" not in before_box and "_digits" not in before_box and "def _shared" in before_box
    assert "SECRET" in after_box and "SECRET" not in box.source.partition("class Box")[2]
    assert "_inner" not in box.source and "raise TypeError" in box.outline
    for removal in found.values():
        compile(removal.source, "a.py", "exec")
        assert removal.source.count("\n") == removal.source.count(newline)


def test_a_large_class_gives_a_feature_for_each_public_method():
    body = "        x = 1\n" * 70
    source = f"class Big:\n    def a(self):\n{body}    def b(self):\n{body}    def _c(self):\n{body}"
    assert [feature.name for feature in features_in(PYTHON, "a.py", source)] == ["Big.a", "Big.b"]


def test_javascript_functions_are_found_past_braces_in_strings_templates_and_patterns():
    found = removals(JAVASCRIPT, "a.js", SCRIPT)
    assert list(found) == ["half", "double", "Stack"]
    assert found["half"].outline == (
        "/**\n * Divide by two.\n */\n"
        "export async function half({ value } = {}) {\n  throw new Error('Not implemented');\n}"
    )
    assert "function pad" not in found["half"].source and "const BRACE" in found["half"].source
    assert found["double"].outline.startswith("// Double it.")
    assert "SECRET" not in found["Stack"].outline and "#grow" not in found["Stack"].outline
    assert "size = 0;" in found["Stack"].outline


@pytest.mark.parametrize(("language", "source"), [(PYTHON, "print 'a'\n"), (JAVASCRIPT, "export function f() { <a>)}")])
def test_a_file_that_cannot_be_read_has_nothing(language, source):
    assert not language.definitions(source) and not language.tests_in("a", source)


def test_hiding_tests_leaves_a_valid_file_with_the_others():
    source = "class TestA:\n    @mark\n    def test_a(self):\n        a()\n\n\ndef test_b():\n    b()\n"
    assert list(PYTHON.tests_in("t.py", source)) == ["t.py::TestA::test_a", "t.py::test_b"]
    left = PYTHON.without_tests("t.py", source, ["t.py::TestA::test_a"])
    assert left == "class TestA:\n    pass\n\n\ndef test_b():\n    b()\n"

    script = "describe('d', () => {\n  it('a', () => {\n    x.test(a);\n  });\n  it('b', b)\n});\n"
    first, _ = JAVASCRIPT.tests_in("t.js", script)
    assert JAVASCRIPT.without_tests("t.js", script, [first]) == "describe('d', () => {\n  it('b', b)\n});\n"


def test_hidden_tests_take_the_data_that_only_they_use_with_them():
    kept = "SHARED = 1\npytestmark = mark\n"
    other_test = "def test_b():\n    b(SHARED)\n"
    source = f"{kept}ROW = (71, 72)\nCASES = [ROW, SHARED]\n@cases(CASES)\ndef test_a():\n    a()\n{other_test}"
    assert PYTHON.without_tests("t.py", source, ["t.py::test_a"]) == kept + other_test


@pytest.mark.needs("git")
def test_a_patch_applies_with_any_line_ends_and_name(tmp_path):
    before = {"a b.py": "one\r\n\x0ctwo\r\nend", "c.py": "x\n"}
    after = {"a b.py": "one\r\n\x0cthree\r\nend", "c.py": "", "new/d.py": "y"}
    for name, text in before.items():
        (tmp_path / name).write_bytes(text.encode())
    subprocess.run(["git", "apply"], input=patch_between(before, after).encode(), cwd=tmp_path, check=True)
    assert {name: (tmp_path / name).read_bytes().decode() for name in after} == after


def test_a_copy_is_found_however_it_is_indented_and_a_sibling_is_none():
    solution = "    result = factory()\n    result.update(zip(mapping.keys(), map(f, mapping.values())))\n"
    files = {
        "docs/a.rst": solution.replace("    ", ">>> "),
        "sibling.py": solution.replace("mapping.keys()", "map(f, mapping)"),
    }
    assert copies_of(solution, files) == ["docs/a.rst"]
    assert gives_away(f"Do this: {solution}", solution) and not gives_away("Map the values.", solution)


def test_the_statement_gets_the_names_and_texts_that_only_the_reference_has():
    solution = {"a.py": "def f(x):\n    x.tally = x.known\n    raise ValueError(f'it must be positive, not {x}')\n"}
    test = "def test():\n    with raises(match='must be positive'):\n        f(x).tally.known('an input')\n"
    statement = with_spellings("Fix f.", PYTHON, {"a.py": "known"}, solution, {"test_a.py": test})
    assert statement == (
        'Fix f.\n\nThe tests use these names: `tally`.\n\nThe tests rely on these exact texts: "must be positive".'
    )
    with pytest.raises(Rejected, match="_cache"):
        with_spellings("Fix f.", PYTHON, {}, {"a.py": "x._cache = 1"}, {"test_a.py": "assert x._cache"})


@pytest.mark.parametrize(
    ("message", "pattern", "told"),
    [
        ("the size (in bytes) is wrong", r"^the size \(in bytes\) is", '"the size (in bytes) is"'),
        ("no more than 3 items fit", r"no more than \d+ items fit", '"items fit", "no more than"'),
        ('the key "a" is\nmissing', 'the key "a" is\nmissing', r'"the key \"a\" is\nmissing"'),
    ],
)
async def test_a_message_is_told_so_that_the_gate_keeps_its_test(message, pattern, told):
    async def repository_mentions(text):
        return False

    solution = {"a.py": f"def f():\n    raise ValueError({message!r})\n"}
    test = f"def test_f():\n    with raises(ValueError, match={pattern!r}):\n        f()\n"
    statement = with_spellings("Fix f.", PYTHON, {}, solution, {"test_a.py": test})
    assert statement.endswith(f"exact texts: {told}.")
    row = RepositoryRow(repository=".", test_command="pytest", fail_to_pass=["test_a.py::test_f"])
    checks = checks_of(row, {"test_a.py": test.encode()})
    assert await unasked_among(checks, solution, statement, repository_mentions) == {}


def test_a_command_is_narrowed_only_if_it_ends_in_its_runner():
    assert language_of_command("A=1 .venv/bin/pytest -q") is PYTHON
    assert language_of_command("npm run build && node --no-warnings --test") is JAVASCRIPT
    for command in ("make test", "pytest | tee log", "node --test; true", "tox -e pytest-old"):
        with pytest.raises(UsageError, match="must end in a call of pytest"):
            language_to_narrow(command)
    command = PYTHON.narrowed("pytest", ["t.py::test_a[1 2]", "t.py::test_a[3]", "u v.py"])
    assert command.endswith("unraisableexception t.py::test_a 'u v.py'")
