"""The history path: a commit or a merged pull request that came with tests becomes a task.

commits.py reads the history, issues.py finds what asked for each change, and statement.py writes the task's text.
"""

import asyncio
import glob
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import ClassVar

from verl_lite.core.errors import UsageError
from verl_lite.offline.synth import checkout
from verl_lite.offline.synth.languages import language_of_files, language_to_narrow
from verl_lite.offline.synth.leaks import copies_of, refuse_installed_copy
from verl_lite.offline.synth.paths.history.commits import Commit, History
from verl_lite.offline.synth.paths.history.issues import Tracker, read_tracker
from verl_lite.offline.synth.paths.history.statement import Material, ready_statement, written_statement
from verl_lite.offline.synth.protocol import Candidate, Rejected, Row, Workshop
from verl_lite.offline.synth.snapshots import copy_commit, read_texts

_HISTORY = "history.git"  # in the output folder, where every worker can read it
_COMMITS = "commits"  # Each task has a folder in it, with the files from before its change and no history.


class HistoryPath:
    """Makes a task of each change to both source and tests, the latest first."""

    recipe: ClassVar[str] = "code"
    required_keys: ClassVar[tuple[str, ...]] = ("repo",)
    optional_keys: ClassVar[tuple[str, ...]] = ("issues", "test_command")
    needs_writer: ClassVar[bool] = False

    async def candidates(self, workshop: Workshop) -> list[Candidate]:
        synth = workshop.config.synth
        source = checkout.source_folder(workshop)
        if not (source / ".git").exists():
            raise UsageError(f"repo: path=history needs the root of a git repository, and {source} has no .git")
        tracker = read_tracker(synth.issues) if synth.issues else Tracker([])
        history = await asyncio.to_thread(History.clone, source, workshop.out / _HISTORY)

        latest = _emptied(workshop.out / _COMMITS / "latest")
        await asyncio.to_thread(copy_commit, history.folder, "HEAD", latest)
        files = await asyncio.to_thread(read_texts, latest)
        shutil.rmtree(latest)
        language = language_to_narrow(synth.test_command) if synth.test_command else language_of_files(files)
        await refuse_installed_copy(workshop, language, files)

        candidates = []
        for commit in await asyncio.to_thread(history.changes_with_tests, language):
            issue, description = tracker.texts_of(commit)
            details = {"commit": asdict(commit), "issue": issue, "description": description}
            candidates.append(Candidate(commit.id[:12], details))
        if synth.issues and not any(tracker.knows(Commit(**found.details["commit"])) for found in candidates):
            raise UsageError(f"issues: no commit with tests refers to any issue or pull request of {synth.issues}")
        return candidates

    async def build(self, candidate: Candidate, workshop: Workshop) -> Row:
        commit = Commit(**candidate.details["commit"])
        if commit.is_too_large:
            reason = f"It changes {commit.source_lines} lines in {len(commit.source_paths)} source files."
            raise Rejected("the change is too large", reason)
        repository = f"{_COMMITS}/{candidate.id}"
        folder = _emptied(workshop.out / repository)
        await asyncio.to_thread(copy_commit, workshop.out / _HISTORY, commit.parent, folder)
        try:
            return await _row_of(candidate, commit, workshop, repository)
        except Rejected:
            shutil.rmtree(folder)
            raise


async def _row_of(candidate: Candidate, commit: Commit, workshop: Workshop, repository: str) -> Row:
    history = History(workshop.out / _HISTORY)
    start = await asyncio.to_thread(read_texts, workshop.out / repository)
    material = Material(
        language=language_of_files(commit.source_paths),
        issue=candidate.details["issue"],
        description=candidate.details["description"],
        start=start,
        solution=await asyncio.to_thread(history.texts, commit, commit.source_paths),
        tests=await asyncio.to_thread(history.texts, commit, commit.test_paths),
        reference_patch=await asyncio.to_thread(history.patch, commit, commit.source_paths + commit.data_paths),
        test_patch=await asyncio.to_thread(history.patch, commit, commit.test_paths),
    )
    language = material.language
    # What costs least comes first: a statement that is at hand, then the runs of the tests, and then the writer.
    statement = ready_statement(material, has_writer=workshop.writer is not None)

    # The change may bring the repository's first source file.
    command = workshop.config.synth.test_command or await language.test_command(
        workshop, {**start, **material.solution}
    )
    test_files = [path for path in material.tests if language.runner.is_test_file(path)]
    if not test_files:
        raise Rejected("no test fails before", "The change only deletes tests.")
    documents = {path: text for path, text in start.items() if Path(path).suffix != Path(commit.source_paths[0]).suffix}
    row = {
        "instance_id": candidate.id,
        "repository": repository,
        "remove_paths": [glob.escape(path) for path in copies_of(material.added_code, documents)],
        "test_patch": material.test_patch,
        "test_command": language.narrowed(command, test_files),
        "reference_patch": material.reference_patch,
    }
    row = await checkout.with_test_lists(workshop, row)
    row["problem_statement"] = statement or await written_statement(material, workshop)
    return row


def _emptied(folder: Path) -> Path:
    """Remove what an interrupted run left at a place, and return the place."""
    shutil.rmtree(folder, ignore_errors=True)
    return folder
