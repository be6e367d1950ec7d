"""Runs a repository's tests once, to learn which of them test each feature."""

import logging

from verl_lite.core.errors import UsageError
from verl_lite.offline.synth import checkout
from verl_lite.offline.synth.languages.protocol import Files, Language, file_of
from verl_lite.offline.synth.paths.feature.removal import Feature
from verl_lite.offline.synth.protocol import Workshop
from verl_lite.offline.synth.spellings import mentions

log = logging.getLogger(__name__)
_SUITE_TIMEOUT_S = 1800.0
_MAX_TESTS = 30  # test functions of one feature
_MAX_FILES = 2
_MAX_REGRESSION_TESTS = 5


class Survey:
    """The passing tests of a repository, and the functions that each calls."""

    def __init__(self, language: Language, files: Files, calls: dict[str, set[str]]) -> None:
        self._files = files
        self._texts: dict[str, str] = {}
        for path in dict.fromkeys(map(file_of, calls)):
            self._texts |= language.tests_in(path, files.get(path, ""))
        # An inherited or generated test has no text of its own that could be hidden.
        self._calls = {test: functions for test, functions in calls.items() if test in self._texts}

    def tests_of(self, feature: Feature) -> list[str]:
        """Return the tests that are about a feature. One that only reaches it through other code is not."""
        name = feature.definition.short_name
        calling = [test for test in self._calls if self._is_caller(test, feature)]
        naming = [test for test in calling if mentions(self._texts[test], name)]
        # A test may get the feature from a fixture or a helper of its file.
        tests = naming or [test for test in calling if mentions(self._files[file_of(test)], name)]
        owner = feature.name.partition(".")[0]

        def remoteness(test: str) -> tuple[bool, bool, int]:
            is_named_after_it = _letters_of(name) in _letters_of(test)
            return not mentions(self._texts[test], owner), not is_named_after_it, len(self._calls[test])

        nearest = sorted(tests, key=remoteness)
        paths = list(dict.fromkeys(map(file_of, nearest)))[:_MAX_FILES]
        chosen = [test for test in nearest if file_of(test) in paths][:_MAX_TESTS]
        return [test for test in tests if test in chosen]

    def regression_tests(self, feature: Feature, tests: list[str]) -> list[str]:
        """Return a few tests of other code in the feature's file. They lie beside `tests`, so they load at no cost."""
        paths = set(map(file_of, tests))
        others = []
        for test, functions in self._calls.items():
            is_nearby = file_of(test) in paths or not paths
            if is_nearby and feature.path in map(file_of, functions) and not self._is_caller(test, feature):
                others.append(test)
        return others[:_MAX_REGRESSION_TESTS]

    def _is_caller(self, test: str, feature: Feature) -> bool:
        return any(f"{feature.path}::{function.short_name}" in self._calls[test] for function in feature.functions)


async def survey_tests(workshop: Workshop, language: Language, test_command: str, files: Files) -> Survey:
    """Run all tests. Raise UsageError if none passes, unless there are none and the writer will make some."""
    test_paths = [path for path in files if language.runner.is_test_file(path)]
    if not test_paths:
        if not workshop.writer:
            raise UsageError("repo has no test files, so the feature path needs a model at reward.judge to write tests")
        return Survey(language, files, {})

    async with checkout.checked_out(workshop, checkout.REPOSITORY) as sandbox:

        async def run() -> list[str]:
            result = await checkout.run_suite(sandbox, test_command, _SUITE_TIMEOUT_S)
            if not result.passed:
                raise UsageError(
                    f"repo: no test passes under `{test_command}`, which test_command replaces. The sandbox must have "
                    f"the repository's dependencies, and the tests' ids must start at its root.\n{result.output}"
                )
            failed = [test for test, outcome in result.outcomes.items() if outcome == "failed"]
            if failed:
                log.warning("%d of the repository's tests fail, such as %s. No task uses them.", len(failed), failed[0])
            return result.passed

        calls = await language.trace_tests(sandbox, files, run)
    return Survey(language, files, calls)


def _letters_of(name: str) -> str:
    return name.replace("_", "").lower()
