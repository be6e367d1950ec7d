import pytest

from tests.support.factory import write_files
from tests.support.judges import scripted_judge
from tests.support.repositories import SEARCH, build_all, commit, playing, solution_of
from verl_lite import UsageError
from verl_lite.offline.synth.snapshots import copy_working_tree, read_texts

pytestmark = [pytest.mark.slow, pytest.mark.bubblewrap, pytest.mark.needs("git")]
BODY = """\
    if width < 1:
        raise ValueError("the width must be positive")
    return [items[offset : offset + width] for offset in range(0, len(items), width)]
"""
SOURCE = f'''\
def chunks(items, width):
    """Split a list into lists of `width` items.

    >>> chunks([1, 2], 1)
    [[1], [2]]
    """
{BODY}

def last(items):
    """Return the last item of a list.

    >>> last([1, 2])
    'an outdated example'
    """
    return items[len(items) - 1]


def longest(texts):
    """Return the longest of the texts.

    >>> longest(["a", "bb"])
    'bb'
    """
    return max(texts, key=lambda text: len(text))


def undocumented(items):
    return sorted(set(items), reverse=True)
'''
TESTS = """\
import pytest
from lists import chunks, last


@pytest.mark.parametrize("width, expected", [(2, [[71, 72], [73]]), (5, [[71, 72, 73]])])
def test_chunks(width, expected):
    assert chunks([71, 72, 73], width) == expected


def test_no_width():
    with pytest.raises(ValueError, match="must be positive"):
        chunks([], 0)


def test_broken():
    assert chunks([], 1) == "what the original does not give"


def test_last():
    assert last([1, 2, 3]) == 3
"""
FILES = {
    "src/lists/__init__.py": SOURCE,
    "tests/test_lists.py": TESTS,
    "pyproject.toml": '[tool.pytest.ini_options]\naddopts = "--an-option-of-a-missing-plugin"\n',
    "docs/how [it] works.md": f"```python\n{BODY}```\n",
    "build/lib/lists/__init__.py": SOURCE,
    "src/lists/__pycache__/__init__.cpython-311.pyc": SOURCE,
}
SCRIPT = """\
/** Return the sum of all the numbers. */
exports.sum = function (numbers) {
  return numbers.reduce((subtotal, number) => subtotal + number, 0);
};
exports.one = () => 1;
"""
SCRIPT_TESTS = """\
const { describe, it } = require("node:test");
const assert = require("node:assert");
const numbers = require("../numbers.js");
describe("numbers", () => {
  it("adds", () => assert.equal(numbers.sum([71, 2]), 73));
  it("has one", () => assert.equal(numbers.one(), 1));
});
"""


def writer_at(url):
    return f"reward.judge.base_url={url}", "reward.judge.model=writer"


async def test_a_documented_and_tested_function_becomes_a_task_that_shows_no_answer(tmp_path):
    commit(tmp_path / "repo", "Write chunks", FILES)
    results = await build_all(tmp_path / "repo", tmp_path / "out")
    assert list(results) == ["lists.chunks", "lists.last", "lists.longest"]
    assert results["lists.longest"].stage == "no test covers it"  # Its example is in the statement.
    assert "outdated example" not in results["lists.last"]["test_patch"]

    row = results["lists.chunks"]
    assert sorted(test.partition("::")[2] for test in row["fail_to_pass"]) == [
        *("test_chunks[2-expected0]", "test_chunks[5-expected1]", "test_no_width", "test_the_documented_examples")
    ]
    assert row["pass_to_pass"] == ["tests/test_lists.py::test_last"] and "test_broken" not in row["test_command"]
    assert "Split a list" in row["problem_statement"] and "offset" not in row["problem_statement"]
    assert row["problem_statement"].endswith('exact texts: "must be positive".')
    async with playing(tmp_path / "out", row) as play:
        search = f"{SEARCH.format('offset')}; grep -rl '71, 72' ."
        (untouched, seen), (solved, _) = await play(search, solution_of(row))
    assert (untouched, solved) == (0, 1) and seen.splitlines()[0] == "Initial commit"
    assert "tests/" not in seen


async def test_a_file_that_the_command_ignores_is_not_taken_for_its_only_test_file(tmp_path):
    write_files(tmp_path / "repo", {"lists.py": SOURCE, "test_lists.py": TESTS, "test_slow.py": ""})
    command = "test_command=python3 -m pytest --ignore test_slow.py"
    results = await build_all(tmp_path / "repo", tmp_path / "out", command, only=["lists.last"])
    assert results["lists.last"]["fail_to_pass"] == ["test_lists.py::test_last"]


def test_a_folder_of_a_larger_repository_is_copied_without_its_untracked_files(tmp_path):
    commit(tmp_path / "repo", "Start", {".gitignore": ".env\n", "package/lists.py": SOURCE})
    write_files(tmp_path / "repo", {"package/.env": "KEY=1"})
    copy_working_tree(tmp_path / "repo/package", tmp_path / "copy")
    assert read_texts(tmp_path / "copy") == {"lists.py": SOURCE}


@pytest.mark.needs("node")
async def test_a_javascript_function_becomes_a_task(tmp_path):
    write_files(tmp_path / "repo", {"numbers.js": SCRIPT, "test/numbers.js": SCRIPT_TESTS, "numbers.min.js": SCRIPT})
    row = (await build_all(tmp_path / "repo", tmp_path / "repo/out"))["numbers.sum"]
    assert row["fail_to_pass"] == ["test/numbers.js::numbers::adds"]
    assert row["pass_to_pass"] == ["test/numbers.js::numbers::has one"]
    async with playing(tmp_path / "repo/out", row) as play:
        played = await play(f"{SEARCH.format('subtotal')}; grep 71 test/*; true", solution_of(row))
    assert [score for score, _ in played] == [0, 1] and played[0][1].strip() == "Initial commit"


async def test_the_writers_tests_expect_what_the_original_does(tmp_path):
    calls = ["undocumented([1, 3, 3])", "undocumented('ab')  # a comment", "undocumented([])", "undocumented(1)"]
    unusable = ["undocumented([__import__('os').urandom(8)])", "iter(undocumented([]))", "undocumented(", "1 + 1"]
    specification = "It returns the distinct items as a list, the largest first."
    drafts = [f"{specification} Use return sorted(set(items), reverse=True)", specification]
    flaws = []

    def answer(data, request):
        flaws.append(data.get("flaw"))
        return {"specification": drafts.pop(0), "calls": calls + unusable}

    write_files(tmp_path / "repo", {"lists.py": SOURCE})
    with scripted_judge(answer) as url:
        results = await build_all(tmp_path / "repo", tmp_path / "out", *writer_at(url), only=["lists.undocumented"])
    row = results["lists.undocumented"]
    assert flaws == [None, "The specification quotes the implementation."]
    assert row["problem_statement"].endswith(specification) and len(row["fail_to_pass"]) == len(calls)
    assert "[3, 1]" in row["test_patch"] and "raises(TypeError)" in row["test_patch"]
    rewrite = "printf 'def undocumented(x):\\n    return sorted({})[::-1]\\n' >>lists.py"
    async with playing(tmp_path / "out", row) as play:
        played = await play(rewrite.format("set(x)"), rewrite.format("x"))
    assert [score for score, _ in played] == [1, 0]


@pytest.mark.needs("node")
async def test_the_writer_specifies_javascript_too(tmp_path):
    calls = [
        "sum([1, 2]);",
        "sum([])",
        "sum([0.5])",
        "sum(null)",
        "sum([Math.random()])",
        "sum([1])); x((",
        "sum([NaN])",
    ]
    draft = {"specification": "It adds the numbers of an array, and gives 0 for an empty one.", "calls": calls}
    write_files(tmp_path / "repo", {"lib/numbers.js": SCRIPT})
    with scripted_judge(lambda data, request: draft) as url:
        row = (await build_all(tmp_path / "repo", tmp_path / "out", *writer_at(url)))["lib.numbers.sum"]
    assert len(row["fail_to_pass"]) == 4 and "TypeError" in row["test_patch"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"lists.py": SOURCE}, "no test files"),
        ({"lists.py": SOURCE, "test_lists.py": "import absent_package"}, "(?s)no test passes.*absent_package"),
        ({"main.go": "package main"}, "no source file in any of these languages"),
    ],
)
async def test_a_repository_that_can_give_no_task_is_refused(files, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        await build_all(write_files(tmp_path / "repo", files), tmp_path / "out")


async def test_a_repository_that_is_installed_in_the_sandbox_is_refused(tmp_path):
    write_files(tmp_path / "repo", FILES)
    installed = write_files(tmp_path / "installed", {"lists/__init__.py": SOURCE.replace("width < 1", "width <= 0")})
    visible = [f"sandbox.mounts={installed}", f"+sandbox.variables.PYTHONPATH={installed}"]
    with pytest.raises(UsageError, match=r"has src/lists/__init__\.py installed as"):
        await build_all(tmp_path / "repo", tmp_path / "out", *visible)
