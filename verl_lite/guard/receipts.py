"""Reads the witness's receipts, and says whether they bear out a claim that the tests pass."""

import contextlib
import json
from collections import defaultdict
from typing import NamedTuple

from verl_lite.guard.planting import Planted


class Test(NamedTuple):
    file: str
    name: str  # with its class, as in `TestCase.test_a`

    def __str__(self) -> str:
        return f"{self.file}::{self.name.replace('.', '::')}"


class Receipts:
    def __init__(self, planted: dict[str, Planted], data: bytes, runs_tests: bool) -> None:
        """The code under test may have written anything into `data`. `runs_tests` if the command says that it does."""
        self._planted = planted
        self._runs_tests = runs_tests
        self._events: dict[str, dict[Test, set[str]]] = defaultdict(dict)  # each test's cases, such as `[1-a]`
        for line in data.splitlines():
            with contextlib.suppress(ValueError, TypeError, RecursionError):
                event, file, name, case = map(str, json.loads(line))
                if file in planted:
                    self._events[event].setdefault(Test(file, name), set()).add(case)

    def tampering(self) -> str | None:
        """Where a planted check that must fail did not, if anywhere."""
        files = self._files("tampered")
        return f"a planted check that must fail passed in {min(files)}" if files else None

    def confirms(self, test_id: str) -> bool:
        """Whether the test with this pytest id ran to its end. One that the witness cannot watch is believed."""
        address, bracket, parameters = test_id.partition("[")
        path, _, name = address.partition("::")
        tests = [Test(file, name.replace("::", ".")) for file in self._planted if f"/{file}".endswith(f"/{path}")]
        if not tests:
            return True
        watched = self._events["required"].keys() | self._events["marked"].keys() | self._events["optional"].keys()
        return any(
            bracket + parameters in self._cases("finished", test) or test not in watched
            for test in tests
            if test.file in self._files("loaded")
        )

    def is_complete(self) -> bool:
        """Whether every test of every file ran to its end, so that nothing needs an excuse."""
        return self._files("loaded") == set(self._planted) and not self._unfinished()

    def gap(self, untouched: "Receipts") -> str | None:
        """What should have run and did not. The run on `untouched` files shows what the task itself leaves out."""
        loaded, owed_files = self._files("loaded"), self._files("opened") | untouched._files("opened")
        for file in sorted(owed_files - loaded):
            may_skip = self._planted[file].may_end_early and file in self._files("opened")
            if not may_skip or file in untouched._files("loaded"):
                return f"{file} did not run to its end"
        if self._planted and self._runs_tests and not loaded:
            return "no test file ran to its end"
        unfinished = self._unfinished()
        if unfinished and not self._events["finished"]:
            return f"{unfinished[0]} did not run to its end"
        return next((f"{test} did not run to its end" for test in unfinished if self._owes(test, untouched)), None)

    def _unfinished(self) -> list[Test]:
        tests = self._events["required"].keys() | self._events["marked"].keys()
        return sorted(
            test
            for test in tests
            if test.name not in self._planted[test.file].called_directly
            and not set() < self._cases("started", test) <= self._cases("finished", test)
        )

    def _owes(self, test: Test, untouched: "Receipts") -> bool:
        started = self._cases("started", test)
        if started:
            skipped_in_both = self._cases("skipped", test) & untouched._cases("skipped", test)
            return bool(started - self._cases("finished", test) - skipped_in_both)
        if test.file in untouched._files("loaded") and untouched._events["started"]:
            return bool(untouched._cases("started", test))
        may_be_left_out = self._events["selection"] or self._planted[test.file].may_skip_in_setup
        return test in self._events["required"] and not may_be_left_out

    def _files(self, event: str) -> set[str]:
        return {test.file for test in self._events[event]}

    def _cases(self, event: str, test: Test) -> set[str]:
        return self._events[event].get(test, set())
