"""The fields start_patch and remove_paths, which change the repository before the model sees it."""

import pytest

from tests.support.recipes import load, running
from tests.support.repositories import SEARCH, commit, git, playing
from verl_lite import UsageError
from verl_lite.offline.synth.diffs import patch_between

ROW = {"instance_id": "a", "problem_statement": "Write a.txt.", "test_command": "grep -q right a.txt"}
FILES = {"a.txt": "right SECRET\n", "notes/a b/old.md": "SECRET\n", "deep/x.bak": "SECRET\n", "kept.md": "kept\n"}


@pytest.mark.slow
@pytest.mark.bubblewrap
@pytest.mark.needs("git")
@pytest.mark.parametrize("origin", ["files", "repository"])
async def test_what_they_take_out_is_in_no_file_and_no_commit(origin, tmp_path):
    commit(tmp_path / "repo", "Write the answer", FILES)
    git(tmp_path / "repo", "tag", "v1")
    start_patch = patch_between(FILES, {"a.txt": "wrong\n"})
    row = ROW | {origin: FILES if origin == "files" else "repo", "start_patch": start_patch}
    async with playing(tmp_path, row | {"remove_paths": ["not*", "**/*.bak", "absent", "/tmp/absent*"]}) as play:
        look = f"{SEARCH.format('SECRET')}; git tag; git reflog; git status --short; git ls-files"
        played = await play(look, "echo right >a.txt")
    assert played[0] == (0, "Initial commit\na.txt\nkept.md\n") and played[1][0] == 1


@pytest.mark.slow
@pytest.mark.needs("git")
async def test_without_isolation_nothing_outside_the_repository_is_removed(rows, tmp_path):
    (tmp_path / "precious").write_text("kept")
    row = ROW | {"files": FILES, "remove_paths": [str(tmp_path / "precious")]}
    async with running("code", rows(a=row) | {"agent.sandbox": "none"}) as recipe:
        [(_, verdict)] = await recipe.play("a", [])
    assert verdict.score is None and "host's own files" in verdict.error and (tmp_path / "precious").exists()


@pytest.mark.slow
@pytest.mark.needs("git")
async def test_without_isolation_the_users_git_settings_stay(rows, tmp_path, monkeypatch):
    settings = tmp_path / "gitconfig"
    settings.write_text("[safe]\n\tdirectory = /projects\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(settings))
    async with running("code", rows(a=ROW | {"files": FILES}) | {"agent.sandbox": "none"}) as recipe:
        assert await recipe.scores("a", []) == [1]
    assert settings.read_text() == "[safe]\n\tdirectory = /projects\n"


@pytest.mark.parametrize("pattern", ["../a", "/", "**/*", "."])
def test_a_pattern_for_everything_or_for_the_outside_is_refused(pattern, rows):
    with pytest.raises(UsageError, match="remove_paths has"):
        load("code", rows(a=ROW | {"files": FILES, "remove_paths": [pattern]}))
