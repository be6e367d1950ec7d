import json

import pytest

from tests.support.factory import write_files
from tests.support.judges import scripted_judge
from tests.support.repositories import SEARCH, build_all, commit, git, playing, solution_of
from verl_lite import UsageError
from verl_lite.offline.synth.paths.history.commits import Commit
from verl_lite.offline.synth.paths.history.issues import read_tracker

BUGGY = "def mean(numbers):\n    return sum(numbers) / len(numbers)\n"
FIX = "    if len(numbers) == 0 or numbers is None:\n        return 0\n"
FIXED = BUGGY.replace("\n", f"\n{FIX}", 1)
SPREAD = '''

def spread(numbers, floor=0):
    """Return the distance between the extremes, and at least `floor`."""
    highest_number = max(numbers)
    return max(highest_number - min(numbers), floor)
'''
FIRST_TEST = "from stats import mean\n\n\ndef test_mean():\n    assert mean([1, 3]) == 2\n"
EMPTY_TEST = "\n\ndef test_empty():\n    assert mean([]) == 0\n"
SPREAD_TEST = "from stats import spread\n\n\ndef test_spread():\n    assert spread([1, 4], floor=1) == 3\n"
ISSUE = {"number": 7, "title": "mean crashes", "body": "<!-- a hint -->An empty list should give 0, and it raises."}


def in_sandboxes(test):
    return pytest.mark.slow(pytest.mark.bubblewrap(pytest.mark.needs("git")(test)))


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """The repository, and the candidates' ids by name."""
    repo = tmp_path_factory.mktemp("repo")
    tests = "tests/test_mean.py"
    commit(repo, "Start", {"stats.py": BUGGY, tests: FIRST_TEST, ".gitattributes": "tests export-ignore\n"})
    ids = {"fix": commit(repo, "Oops, fixes #7", {"stats.py": FIXED, tests: FIRST_TEST + EMPTY_TEST})}
    git(repo, "checkout", "-q", "-b", "spread")
    commit(repo, "Add spread\n\nSigned-off-by: A <a@localhost>", {"stats.py": FIXED + SPREAD, "NEWS.md": "spread"})
    commit(repo, "Try it", {"stats.py": FIXED + SPREAD + "\n", "tests/test_spread.py": SPREAD_TEST})
    git(repo, "checkout", "-q", "main")
    git(repo, "merge", "-q", "--no-ff", "spread", "-m", "Merge pull request #8 from a/spread\n\nMeasure the spread")
    ids["merge"] = git(repo, "rev-parse", "HEAD")
    message = "Explain in a comment what mean does with an empty list"
    ids["comment"] = commit(repo, message, {"stats.py": f"# a\n{FIXED}{SPREAD}", tests: f"# a\n{FIRST_TEST}"})
    private = {"stats.py": f"{FIXED}{SPREAD}\ndef _peek():\n    return 1\n", tests: "from stats import _peek\n"}
    ids["private"] = commit(repo, "Let mean be looked into, for the sake of its users", private)
    return repo, {name: commit_id[:12] for name, commit_id in ids.items()}


@in_sandboxes
async def test_a_merged_pull_request_becomes_one_task_that_gives_its_new_names(history, tmp_path):
    repo, ids = history
    results = await build_all(repo, tmp_path / "out", "path=history")
    assert list(results) == [ids[name] for name in ("private", "comment", "merge", "fix")]
    stages = [results[ids[name]].stage for name in ("private", "comment", "fix")]
    assert stages == ["the tests use private names", "no test fails before", "no usable statement"]
    assert [folder.name for folder in (tmp_path / "out/commits").iterdir()] == [ids["merge"]]

    row = results[ids["merge"]]
    statement = row["problem_statement"]
    assert "`def spread(numbers, floor=0)` in `stats.py`" in statement and "between the extremes" in statement
    assert "Measure the spread" in statement and "localhost" not in statement and "#8" not in statement
    assert row["fail_to_pass"] == ["tests/test_spread.py::test_spread"] and "NEWS" not in row["reference_patch"]
    async with playing(tmp_path / "out", row) as play:
        played = await play(f"{SEARCH.format('spread')}; ls tests", solution_of(row))
    assert played[0] == (0, "Initial commit\ntest_mean.py\n") and played[1][0] == 1


@in_sandboxes
async def test_the_statement_is_the_issue_unless_that_quotes_the_fix_and_then_the_writers(history, tmp_path):
    repo, ids = history
    issues = tmp_path / "issues.json"
    arguments = ["path=history", f"issues={issues}"]
    issues.write_text(json.dumps([ISSUE]))
    [row] = (await build_all(repo, tmp_path / "out", *arguments, only=[ids["fix"]])).values()
    assert row["problem_statement"] == "mean crashes\n\nAn empty list should give 0, and it raises."
    assert row["fail_to_pass"] == ["tests/test_mean.py::test_empty"]
    assert row["pass_to_pass"] == ["tests/test_mean.py::test_mean"]

    issues.write_text(json.dumps([ISSUE | {"body": f"Just add this, please:\n{FIX}"}]))
    honest = "The mean of an empty list raises an error, and should be 0."
    drafts = [f"{honest}\n{FIX}", honest]
    with scripted_judge(lambda data, request: {"statement": drafts.pop(0)}) as url:
        writer = [f"reward.judge.base_url={url}", "reward.judge.model=writer"]
        [row] = (await build_all(repo, tmp_path / "out", *arguments, *writer, only=[ids["fix"]])).values()
    assert row["problem_statement"] == honest


@in_sandboxes
async def test_the_commit_that_brings_the_first_source_file_becomes_a_task(tmp_path):
    commit(tmp_path / "repo", "Start", {"README.md": "Statistics"})
    files = {"src/stats.py": SPREAD, "tests/test_spread.py": SPREAD_TEST}
    commit(tmp_path / "repo", "Measure how far some numbers spread", files)
    [row] = (await build_all(tmp_path / "repo", tmp_path / "out", "path=history")).values()
    assert row["fail_to_pass"] == ["tests/test_spread.py::test_spread"]


@in_sandboxes
async def test_a_folder_without_history_and_another_projects_issues_are_refused(history, tmp_path):
    with pytest.raises(UsageError, match=r"has no \.git"):
        await build_all(write_files(tmp_path / "plain", {"stats.py": BUGGY}), tmp_path / "out", "path=history")
    (tmp_path / "issues.jsonl").write_text(json.dumps(ISSUE | {"number": 99}))
    with pytest.raises(UsageError, match="no commit with tests refers to any issue"):
        await build_all(history[0], tmp_path / "out", "path=history", f"issues={tmp_path}/issues.jsonl")


@pytest.mark.parametrize(
    ("message", "pull_request"),
    [
        ("Merge pull request #8 from a/b", {"number": 8, "body": "Closes #7", "pull_request": {"url": "u"}}),
        ("Guard mean (#8)", {"number": 8, "closingIssuesReferences": [{"number": 7}], "mergedAt": "2020"}),
        ("Guard mean", {"number": 8, "body": "fixes https://host/a/b/issues/7", "mergeCommit": {"oid": "abc"}}),
        ("Merge\n\nSee merge request a/b!7", {"iid": 7, "description": "Resolves #7", "source_branch": "b"}),
    ],
)
def test_a_commit_leads_through_its_pull_request_to_its_issue(message, pull_request, tmp_path):
    closed = ISSUE | {"url": "https://host/a/b/issues/7"}
    unrelated = {"number": 9, "title": "Unrelated", "body": None, "url": "https://host/a/b/issues/9"}
    (tmp_path / "issues.json").write_text(json.dumps([closed, unrelated, pull_request | {"title": "The guard"}]))
    message += "\n\nSee also #9. It fixes https://host/another/project/issues/9 too."
    change = Commit("abc", "", message, [], [], [], [], 0)
    issue, description = read_tracker(str(tmp_path / "issues.json")).texts_of(change)
    assert issue == "mean crashes\n\nAn empty list should give 0, and it raises."
    assert description.startswith("The guard")


def test_a_table_with_capital_headings_still_tells_pull_requests_from_issues(tmp_path):
    rows = "7,It crashes,,https://host/a/b/issues/7\n8,Guard,Closes #7,https://host/a/b/pull/8\n"
    (tmp_path / "issues.csv").write_text(f"Number,Title,Body,URL\n{rows}")
    change = Commit("abc", "", "Guard (#8)", [], [], [], [], 0)
    assert read_tracker(str(tmp_path / "issues.csv")).texts_of(change) == ("It crashes", "Guard\n\nCloses #7")


def test_a_ticket_without_a_number_is_refused_by_its_row(tmp_path):
    (tmp_path / "issues.jsonl").write_text(f"{json.dumps(ISSUE)}\n{json.dumps({'title': 'a', 'body': 'b'})}\n")
    with pytest.raises(UsageError, match="row 2 needs the fields number"):
        read_tracker(str(tmp_path / "issues.jsonl"))
