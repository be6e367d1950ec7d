"""The feature path: a function or class loses its implementation, and the task is to write it again.

removal.py finds the features and takes one out. survey.py finds the repository's own tests of each. If there is a
writer, specification.py has it describe the feature, and makes further tests from what the original does.
"""

import asyncio
import functools
import glob
import posixpath
import re
import shutil
from pathlib import Path
from typing import ClassVar

from verl_lite.offline.synth import checkout
from verl_lite.offline.synth.diffs import patch_between
from verl_lite.offline.synth.languages import language_to_narrow
from verl_lite.offline.synth.languages.protocol import Files, Language, file_of
from verl_lite.offline.synth.leaks import copies_of, refuse_installed_copy
from verl_lite.offline.synth.paths.feature.removal import Feature, Removal, features_in, remove
from verl_lite.offline.synth.paths.feature.specification import write_specification
from verl_lite.offline.synth.paths.feature.survey import survey_tests
from verl_lite.offline.synth.protocol import Candidate, Rejected, Row, Workshop
from verl_lite.offline.synth.snapshots import read_texts
from verl_lite.offline.synth.spellings import with_spellings
from verl_lite.offline.synth.writing.repairing import require_isolation


class FeaturePath:
    """Makes a task of each public function and class. Without a writer, one needs documentation and tests."""

    recipe: ClassVar[str] = "code"
    required_keys: ClassVar[tuple[str, ...]] = ("repo",)
    optional_keys: ClassVar[tuple[str, ...]] = ("test_command",)
    needs_writer: ClassVar[bool] = False

    def __init__(self) -> None:
        self._read_files = functools.cache(read_texts)

    async def candidates(self, workshop: Workshop) -> list[Candidate]:
        if workshop.writer:
            require_isolation(workshop.config)
        # The user may have mended the repository since an attempt that ended in an error.
        shutil.rmtree(workshop.out / checkout.REPOSITORY, ignore_errors=True)
        repository = await checkout.add_repository(workshop)
        files = await asyncio.to_thread(read_texts, workshop.out / repository)
        command = await checkout.test_command_of(workshop)
        language = language_to_narrow(command)
        await refuse_installed_copy(workshop, language, files)
        survey = await survey_tests(workshop, language, command, files)

        candidates: dict[str, Candidate] = {}
        for path in filter(language.is_source, files):
            for feature in features_in(language, path, files[path]):
                if feature.is_documented or workshop.writer:
                    tests = survey.tests_of(feature)
                    details = {"path": path, "name": feature.name, "test_command": command, "tests": tests}
                    details["regression_tests"] = survey.regression_tests(feature, tests)
                    candidates[_id_of(feature)] = Candidate(_id_of(feature), details)
        return list(candidates.values())

    async def build(self, candidate: Candidate, workshop: Workshop) -> Row:
        details = candidate.details
        own_tests = details["tests"]
        if not (own_tests or workshop.writer):
            raise Rejected("no test covers it", f"No passing test names {details['name']} and calls it.")
        command = details["test_command"]
        language = language_to_narrow(command)
        files = await asyncio.to_thread(self._read_files, workshop.out / checkout.REPOSITORY)
        path = details["path"]
        features = {feature.name: feature for feature in features_in(language, path, files[path])}
        feature = features[details["name"]]

        removal = remove(language, feature, files)
        start_changes = {path: removal.source} | _without_tests(language, files, own_tests)
        start = files | start_changes
        copies = _copies_to_remove(language, removal, start)

        test_folder = _test_folder(language, files, own_tests)
        statement = _statement(language, feature, removal)
        hidden_files = {file_of(test): files[file_of(test)] for test in own_tests}
        targets = own_tests + details["regression_tests"]
        if workshop.writer:
            written_path = _new_test_path(language, test_folder, feature, "behaviour")
            specification, hidden_files[written_path] = await write_specification(
                workshop, language, feature, removal, files, written_path
            )
            statement += f"\n\n{specification}"
            targets.append(written_path)
        visible = {name: text for name, text in start.items() if name not in copies}
        statement = with_spellings(statement, language, visible, {path: files[path]}, hidden_files)

        examples = language.examples_test(path, feature.documented_parts)
        examples_path = _new_test_path(language, test_folder, feature, "examples")
        examples_files = {examples_path: examples} if examples else {}
        row = {
            "instance_id": candidate.id,
            "repository": checkout.REPOSITORY,
            "problem_statement": statement,
            "start_patch": patch_between(files, start_changes),
            "remove_paths": [glob.escape(copy) for copy in copies],
            "test_patch": patch_between(start, hidden_files | examples_files),
            "test_command": language.narrowed(command, [*targets, *examples_files]),
            "reference_patch": patch_between(start, {path: files[path]}),
        }
        row = await checkout.with_test_lists(workshop, row)
        deciding_files = set(map(file_of, row["fail_to_pass"]))
        if deciding_files.isdisjoint(hidden_files):
            # The statement shows the examples, so to return their results would do.
            raise Rejected("no test covers it", f"No hidden test fails without {feature.name}.")
        if examples_path not in deciding_files | set(map(file_of, row["pass_to_pass"])):
            # There are no examples, or the original itself fails them.
            row["test_patch"] = patch_between(start, hidden_files)
            row["test_command"] = language.narrowed(command, targets)
        return row


def _id_of(feature: Feature) -> str:
    module = Path(feature.path.removeprefix("src/")).with_suffix("").as_posix()
    module = module.removesuffix("/__init__").replace("/", ".")
    return re.sub(r"[^\w.-]|^\W", "_", f"{module}.{feature.name}", flags=re.ASCII)[-200:]


def _statement(language: Language, feature: Feature, removal: Removal) -> str:
    longest_fence = max(map(len, re.findall("`+", removal.outline)), default=0)
    fence = "`" * max(3, longest_fence + 1)
    request = f"The {feature.definition.kind} `{feature.name}` in `{feature.path}` is not implemented. Implement it."
    return f"{request}\n\n{fence}{language.name}\n{removal.outline}\n{fence}"


def _without_tests(language: Language, files: Files, tests: list[str]) -> dict[str, str]:
    """Return the files of these tests without them, so that the model cannot read the expected values."""
    return {path: language.without_tests(path, files[path], tests) for path in map(file_of, tests)}


def _copies_to_remove(language: Language, removal: Removal, start: Files) -> list[str]:
    """Return the documents and the like that hold the solution. Raise Rejected if code holds it, which has to stay."""
    copies = copies_of(removal.solution, start)
    for path in copies:
        if language.is_source(path) or language.runner.is_test_file(path):
            raise Rejected("the repository has a copy", f"{path} still has the lines of the solution.")
    return copies


def _test_folder(language: Language, files: Files, own_tests: list[str]) -> str:
    """Return the folder for new tests: that of the feature's own tests, or else of any."""
    paths = [*map(file_of, own_tests), *filter(language.runner.is_test_file, files)]
    return (posixpath.dirname(paths[0]) if paths else "") or "tests"


def _new_test_path(language: Language, folder: str, feature: Feature, purpose: str) -> str:
    name = re.sub(r"\W", "_", feature.name, flags=re.ASCII).lower()
    return language.test_path(folder, f"hidden_{name}_{purpose}")
