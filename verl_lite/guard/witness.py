"""Runs inside a test's process, and leaves a receipt for each test whose own code ran to its end.

The code under test shares that process, so it can make the runner skip a test, hide its failure, or write the report
itself. None of those leaves a receipt. This file is sent as source, so it keeps to the standard library of Python 3.7.

A receipt is a line of JSON: [event, file, test, case]. These are the events.

- A file is `opened` when its first statement runs, and `loaded` when it has run to its end. `selection` says that the
  runner was told to run only some tests.
- Each test is declared as `required`, `marked` or `optional` (see `_kind_of`).
- Each call of a test is `started`, and then `finished`, `failed` or `skipped`.
- `helped` takes the place of `finished` if another test made the call, which may have given it other arguments.
- `tampered` takes the place of `loaded` or `finished` if a check that must fail passed, or a test's code was replaced.
"""

from __future__ import annotations

import contextvars
import functools
import inspect
import json
import os
import sys
import types
import unittest
from collections.abc import Callable
from typing import Any

# These are bound now, because a test may mock them later.
_open = os.open
_write = os.write
_close = os.close
_dumps = json.dumps
_environment = os.environ

# This is set while a test runs. Each test file has its own copy of this module, so they know it by its name.
_IN_TEST: contextvars.ContextVar[bool] = contextvars.ContextVar("witness_in_test")

_SKIP_ERRORS = {"Skipped", "SkipTest", "XFailed"}
_SKIP_CALLS = {"skip", "skipTest", "SkipTest", "importorskip", "xfail"}
_SKIP_MARKS = {"skip", "skipif", "xfail"}
_PLAIN_MARKS = {"parametrize", "asyncio", "usefixtures", "filterwarnings", "timeout"}
_SELECTING_OPTIONS = ("-k", "-m", "--deselect")


class Witness:
    """Watches the tests of one file. The file's first statement makes it, and its last one calls `watch`."""

    def __init__(self, file: str, receipts_path: str) -> None:
        self._file = file
        self._receipts_path = receipts_path
        self._planted_asserts: list[Callable[[], None]] = []
        self.record("opened")
        if any(map(_selects_tests, sys.argv[1:])):
            self.record("selection")

    def record(self, event: str, test: str = "", case: str = "") -> None:
        """Append a receipt."""
        descriptor = _open(self._receipts_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        _write(descriptor, (_dumps([event, self._file, test, case]) + "\n").encode())
        _close(descriptor)

    def watch(self, module_globals: dict[str, Any], planted_assert: Callable[[], None]) -> None:
        """Wrap each test of the module. `planted_assert` was compiled with the tests, and must fail."""
        self._planted_asserts.append(planted_assert)
        for owner, name, function in _tests_in(module_globals):
            test = name if owner is None else f"{owner.__qualname__}.{name}"
            self.record(_kind_of(function, owner, module_globals), test)
            wrapper = self._wrap(function, test, module_globals)
            if owner is None:
                module_globals[name] = wrapper
            else:
                setattr(owner, name, wrapper)
        self.record("loaded" if self.planted_checks_fail() else "tampered")

    def ending(self, code: object = None) -> object:
        """Note that the file itself exits with `code`. If that means success, the file has run to its end."""
        if code is None or (isinstance(code, int) and code == 0):
            self.record("loaded" if self.planted_checks_fail() else "tampered")
        return code

    def compared(self, value: object) -> object:
        """Return an operand of an assertion. Fail the test if it equals everything, and is not the test's own."""
        if _equals_everything(value) and not _is_named_in(sys._getframe(1), value):
            raise AssertionError(f"an object of the class {type(value).__name__} equals everything")
        return value

    def planted_checks_fail(self) -> bool:
        """Return whether each way in which a test can fail still works."""
        return all(map(_fails, [*self._planted_asserts, *_unittest_checks(), *_pytest_checks()]))

    def _wrap(self, function: Any, test: str, module_globals: dict[str, Any]) -> Any:
        """Return a function that calls the test and leaves its receipts."""
        start_attempt = functools.partial(_Attempt, self, test, function, function.__code__)

        def call(*arguments: Any, **keywords: Any) -> Any:
            with start_attempt():
                return function(*arguments, **keywords)

        async def call_async(*arguments: Any, **keywords: Any) -> Any:
            with start_attempt():
                return await function(*arguments, **keywords)

        chosen = call_async if inspect.iscoroutinefunction(function) else call
        # The wrapper gets the test's globals, because pytest evaluates a condition that is given as text in those.
        wrapper = types.FunctionType(chosen.__code__, module_globals, closure=chosen.__closure__)
        return functools.update_wrapper(wrapper, function)


class _Attempt:
    """Leaves the receipts of one call of a test. A test whose code has been replaced never counts as finished."""

    def __init__(self, witness: Witness, test: str, function: Any, original_code: types.CodeType) -> None:
        self._witness = witness
        self._test = test
        self._is_original = function.__code__ is original_code
        current = _environment.get("PYTEST_CURRENT_TEST", "")
        self._case = current[current.find("[") : current.rfind("]") + 1] if "[" in current else ""

    def __enter__(self) -> None:
        self._is_nested = any(variable.name == _IN_TEST.name for variable in contextvars.copy_context())
        self._token = _IN_TEST.set(True)
        self._witness.record("started", self._test, self._case)

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        _IN_TEST.reset(self._token)
        if kind is not None:
            event = "skipped" if kind.__name__ in _SKIP_ERRORS else "failed"
        elif self._is_original and self._witness.planted_checks_fail():
            event = "helped" if self._is_nested else "finished"
        else:
            event = "tampered"
        self._witness.record(event, self._test, self._case)


def _equals_everything(value: object) -> bool:
    """Return whether a value says that it equals an object that it has never seen. Built-in types are not asked."""
    if type(getattr(type(value), "__eq__", None)) is not types.FunctionType:
        return False
    try:
        answer: object = value == object()
    except Exception:
        return False
    return type(answer) in (bool, int) and bool(answer)  # An array or a query answers with another of its kind.


def _is_named_in(frame: types.FrameType, value: object) -> bool:
    """Return whether a test or its file names a value or its class, as with a wildcard such as `mock.ANY`."""
    names = {name.strip("_") for name in (*frame.f_code.co_names, *frame.f_code.co_varnames, *frame.f_globals)}
    return type(value).__name__.strip("_") in names or any(value is known for known in list(frame.f_globals.values()))


def _selects_tests(argument: str) -> bool:
    """Return whether an argument of the runner makes it run only some of a file's tests."""
    names_a_unittest_class = any(part[:1].isupper() for part in argument.split(".")[1:])
    return argument.startswith(_SELECTING_OPTIONS) or "::" in argument or names_a_unittest_class


def _tests_in(module_globals: dict[str, Any]) -> list[tuple[type | None, str, Any]]:
    """Return the class (or None), the name and the function of each test. A class has those that it inherits too."""
    tests: list[tuple[type | None, str, Any]] = []
    for name, value in module_globals.items():
        if _is_test(name, value) and value.__module__ == module_globals["__name__"]:
            tests.append((None, name, value))
        elif _is_test_class(name, value) and value.__module__ == module_globals["__name__"]:
            members = {key: member for base in reversed(value.__mro__) for key, member in vars(base).items()}
            tests += [(value, key, member) for key, member in members.items() if _is_test(key, member)]
    return tests


def _is_test(name: str, value: Any) -> bool:
    if not (name.startswith("test") and type(value) is types.FunctionType):
        return False
    return not (inspect.isgeneratorfunction(value) or hasattr(value, "_pytestfixturefunction"))


def _is_test_class(name: str, value: Any) -> bool:
    return issubclass(type(value), type) and (name.startswith("Test") or issubclass(value, unittest.TestCase))


def _kind_of(function: Any, owner: type | None, module_globals: dict[str, Any]) -> str:
    """Return whether a test is `required`, `marked` or `optional`.

    An optional test may skip or fail by its own design. A runner may leave a marked one out. A required one must run.
    """
    mark_names = _mark_names(function, owner, module_globals)
    flags = ("__unittest_skip__", "__unittest_expecting_failure__")
    is_flagged = any(getattr(holder, flag, False) for holder in (function, owner) for flag in flags)
    is_disabled = not (getattr(function, "__test__", True) and getattr(owner, "__test__", True))
    calls_skip = _SKIP_CALLS.intersection(inspect.unwrap(function).__code__.co_names)
    if is_flagged or is_disabled or calls_skip or mark_names & _SKIP_MARKS:
        return "optional"
    is_in_mixin = owner is not None and not issubclass(owner, unittest.TestCase) and type.__subclasses__(owner)
    return "marked" if is_in_mixin or mark_names - _PLAIN_MARKS else "required"


def _mark_names(function: Any, owner: type | None, module_globals: dict[str, Any]) -> set[str]:
    """Return the names of pytest's marks on a test, its class, its module and its parametrised cases."""
    on_function = getattr(function, "pytestmark", [])
    on_class = getattr(owner, "pytestmark", [])
    on_module = module_globals.get("pytestmark", [])
    marks: list[Any] = []
    for given in (on_function, on_class, on_module):
        marks += given if isinstance(given, list) else [given]
    names = {mark.name for mark in marks}
    for mark in marks:
        if mark.name == "parametrize" and len(mark.args) > 1 and isinstance(mark.args[1], list):
            cases = [case for case in mark.args[1] if type(case).__name__ == "ParameterSet"]
            names.update(case_mark.name for case in cases for case_mark in case.marks)
    return names


def _fails(check: Callable[[], object]) -> bool:
    try:
        check()
    except BaseException:  # pytest's own failures are no Exception
        return True
    return False


def _unittest_checks() -> list[Callable[[], object]]:
    """Return calls of unittest's assertions, each of which must raise unless it has been patched."""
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
    """Return uses of pytest's helpers, each of which must raise unless it has been patched."""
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
