"""The table of the languages that tasks can be made in. protocol.py says what a language provides."""

from collections.abc import Collection

from verl_lite.core.errors import UsageError
from verl_lite.offline.synth.languages.javascript import JavaScript
from verl_lite.offline.synth.languages.protocol import Language
from verl_lite.offline.synth.languages.python import Python

LANGUAGES: dict[str, Language] = {language.name: language for language in (Python(), JavaScript())}


def language_of_command(test_command: str) -> Language | None:
    """Return the language whose test runner is the last program of a command, or None if it is no runner of ours."""
    return next((language for language in LANGUAGES.values() if language.is_runner_call(test_command)), None)


def language_to_narrow(test_command: str) -> Language:
    """Return the language of a test command. Raise UsageError unless the tests to run can be added to its end."""
    language = language_of_command(test_command)
    if language is None:
        raise UsageError(
            "test_command must end in a call of pytest or of node --test, to which each task adds its own tests"
        )
    return language


def language_of_files(paths: Collection[str]) -> Language:
    """Return the language in which a repository has the most test files, or else the most source files."""

    def counts(language: Language) -> tuple[int, int]:
        return sum(map(language.runner.is_test_file, paths)), sum(map(language.is_source, paths))

    language = max(LANGUAGES.values(), key=counts)
    if not any(counts(language)):
        raise UsageError(f"synth.repo has no source file in any of these languages: {', '.join(LANGUAGES)}")
    return language
