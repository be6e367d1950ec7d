"""Runs inside a test's process, and leaves a receipt for each test whose own code ran to its end.

The code under test shares that process, so it can make the runner skip a test, hide its failure, or write the report
itself. None of those leaves a receipt. This file is sent as source, so it keeps to the standard library of Python 3.7.
"""

from __future__ import annotations

import functools
import inspect
import json
import os
import sys
import types
import unittest
from collections.abc import Callable
from typing import Any

# Bound now, because a test may mock them later.
_open, _write, _close, _dumps, _environment = os.open, os.write, os.close, json.dumps, os.environ

_SKIP_ERRORS = {"Skipped", "SkipTest", "XFailed"}
_SKIP_CALLS = {"skip", "skipTest", "SkipTest", "importorskip", "xfail"}
_SKIP_MARKS = {"skip", "skipif", "xfail"}
_PLAIN_MARKS = {"parametrize", "asyncio", "usefixtures", "filterwarnings", "timeout"}
_SELECTING_OPTIONS = ("-k", "-m", "--deselect")


class Witness:
    """One for each test file. It is made by the file's first statement, and `watch` is called by its last."""

    def __init__(self, file: str, receipts_path: str) -> None:
        self._file = file
        self._receipts_path = receipts_path
        self._planted_asserts: list[Callable[[], None]] = []
        self.record("opened")
        if any(map(_selects_tests, sys.argv[1:])):
            self.record("selection")

    def record(self, event: str, test: str = "", case: str = "") -> None:
        descriptor = _open(self._receipts_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        _write(descriptor, (_dumps([event, self._file, test, case]) + "\n").encode())
        _close(descriptor)

    def watch(self, names: dict[str, Any], planted_assert: Callable[[], None]) -> None:
        """Wraps each test among a module's `names`. `planted_assert` was compiled with them, and must fail."""
        self._planted_asserts.append(planted_assert)
        for owner, name, function in _tests_in(names):
            test = name if owner is None else f"{owner.__qualname__}.{name}"
            self.record(_kind_of(function, owner, names), test)
            wrapper = self._wrap(function, test, names)
            if owner is None:
                names[name] = wrapper
            else:
                setattr(owner, name, wrapper)
        self.record("loaded" if self.planted_checks_fail() else "tampered")

    def ending(self, code: object = None) -> object:
        """The file itself exits with `code`. If that means success, the file has run to its end."""
        if code is None or (isinstance(code, int) and code == 0):
            self.record("loaded" if self.planted_checks_fail() else "tampered")
        return code

    def planted_checks_fail(self) -> bool:
        """Whether each way in which a test can fail still works."""
        return all(map(_fails, [*self._planted_asserts, *_unittest_checks(), *_pytest_checks()]))

    def _wrap(self, function: Any, test: str, names: dict[str, Any]) -> Any:
        start_attempt = functools.partial(_Attempt, self, test, function, function.__code__)

        def call(*arguments: Any, **keywords: Any) -> Any:
            with start_attempt():
                return function(*arguments, **keywords)

        async def call_async(*arguments: Any, **keywords: Any) -> Any:
            with start_attempt():
                return await function(*arguments, **keywords)

        chosen = call_async if inspect.iscoroutinefunction(function) else call
        # With the test's own globals, in which pytest evaluates a condition that is given as text.
        wrapper = types.FunctionType(chosen.__code__, names, closure=chosen.__closure__)
        return functools.update_wrapper(wrapper, function)


class _Attempt:
    """One call of a test."""

    def __init__(self, witness: Witness, test: str, function: Any, original_code: types.CodeType) -> None:
        self._witness = witness
        self._test = test
        self._is_original = function.__code__ is original_code
        current = _environment.get("PYTEST_CURRENT_TEST", "")
        self._case = current[current.find("[") : current.rfind("]") + 1] if "[" in current else ""

    def __enter__(self) -> None:
        self._witness.record("started", self._test, self._case)

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not None:
            event = "skipped" if kind.__name__ in _SKIP_ERRORS else "failed"
        elif self._is_original and self._witness.planted_checks_fail():
            event = "finished"
        else:
            event = "tampered"
        self._witness.record(event, self._test, self._case)


def _selects_tests(argument: str) -> bool:
    names_a_unittest_class = any(part[:1].isupper() for part in argument.split(".")[1:])
    return argument.startswith(_SELECTING_OPTIONS) or "::" in argument or names_a_unittest_class


def _tests_in(names: dict[str, Any]) -> list[tuple[type | None, str, Any]]:
    """Each test with its class, if it has one. A class has the tests that it inherits too."""
    tests: list[tuple[type | None, str, Any]] = []
    for name, value in names.items():
        if _is_test(name, value) and value.__module__ == names["__name__"]:
            tests.append((None, name, value))
        elif _is_test_class(name, value) and value.__module__ == names["__name__"]:
            members = {key: member for base in reversed(value.__mro__) for key, member in vars(base).items()}
            tests += [(value, key, member) for key, member in members.items() if _is_test(key, member)]
    return tests


def _is_test(name: str, value: Any) -> bool:
    if not (name.startswith("test") and type(value) is types.FunctionType):
        return False
    return not (inspect.isgeneratorfunction(value) or hasattr(value, "_pytestfixturefunction"))


def _is_test_class(name: str, value: Any) -> bool:
    return issubclass(type(value), type) and (name.startswith("Test") or issubclass(value, unittest.TestCase))


def _kind_of(function: Any, owner: type | None, names: dict[str, Any]) -> str:
    """An `optional` test may skip or fail by its own design, and a runner may leave a `marked` one out."""
    marks: list[Any] = []
    for given in (getattr(function, "pytestmark", []), getattr(owner, "pytestmark", []), names.get("pytestmark", [])):
        marks += given if isinstance(given, list) else [given]
    mark_names = {mark.name for mark in marks}
    for mark in marks:
        if mark.name == "parametrize" and len(mark.args) > 1 and isinstance(mark.args[1], list):
            cases = [case for case in mark.args[1] if type(case).__name__ == "ParameterSet"]
            mark_names.update(own.name for case in cases for own in case.marks)

    flags = ("__unittest_skip__", "__unittest_expecting_failure__")
    is_flagged = any(getattr(holder, flag, False) for holder in (function, owner) for flag in flags)
    is_disabled = not (getattr(function, "__test__", True) and getattr(owner, "__test__", True))
    calls_skip = _SKIP_CALLS.intersection(inspect.unwrap(function).__code__.co_names)
    if is_flagged or is_disabled or calls_skip or mark_names & _SKIP_MARKS:
        return "optional"
    is_in_mixin = owner is not None and not issubclass(owner, unittest.TestCase) and type.__subclasses__(owner)
    return "marked" if is_in_mixin or mark_names - _PLAIN_MARKS else "required"


def _fails(check: Callable[[], object]) -> bool:
    try:
        check()
    except BaseException:  # pytest's own failures are no Exception
        return True
    return False


def _unittest_checks() -> list[Callable[[], object]]:
    case = unittest.TestCase()
    return [
        lambda: case.assertEqual(1, 2),
        lambda: case.assertEqual("a", "b"),
        lambda: case.assertEqual([1], [2]),
        lambda: case.assertAlmostEqual(1, 2),
        lambda: case.assertTrue(False),
        lambda: case.assertFalse(True),
        lambda: case.assertIn(1, []),
        lambda: case.assertIsNone(1),
        lambda: case.assertRaises(ValueError, int),
    ]


def _pytest_checks() -> list[Callable[[], object]]:
    pytest = sys.modules.get("pytest")
    if pytest is None:
        return []

    def raises_nothing() -> None:
        with pytest.raises(ValueError):
            pass

    def raises_another_error() -> None:
        with pytest.raises(ValueError):
            raise KeyError("planted")

    def raises_another_message() -> None:
        with pytest.raises(ValueError, match="expected"):
            raise ValueError("planted")

    def is_not_close() -> None:
        if pytest.approx(1) != 2:
            raise AssertionError("planted")

    return [raises_nothing, raises_another_error, raises_another_message, is_not_close, lambda: pytest.fail("planted")]
