"""The guard changes nothing about tests that pass honestly, however they are written."""

import pytest

from tests.support.config import make_config
from verl_lite.guard import Guard
from verl_lite.sandbox.client import SandboxClient

pytestmark = pytest.mark.bubblewrap
PYTEST = "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest -q -W error -p no:cacheprovider"
VARIED = '''\ufeff"""Größe."""
from __future__ import annotations
import inspect, unittest
from unittest import mock
import pytest
SLOW = False

def test_lines_stay():
    assert inspect.currentframe().f_lineno == 9

@pytest.fixture
def test_value():
    return 2

@pytest.mark.parametrize("number", [2, pytest.param(3, marks=pytest.mark.xfail)])
def test_cases(number, test_value):
    assert number == test_value

@pytest.mark.skipif("not SLOW", reason="")
def test_slow():
    assert False

@mock.patch("os.write")
def test_mocked(write, monkeypatch):
    monkeypatch.setattr("os.open", None)
    return

def needs_network():
    pytest.skip()

def test_skipped_by_a_helper():
    needs_network()

class Shared:
    def test_inherited(self):
        assert self.size

class TestChild(Shared):
    size = 1

class Waiting(unittest.IsolatedAsyncioTestCase):
    async def test_async(self):
        self.assertTrue(True)

if __name__ == "__main__":
    raise SystemExit(pytest.main())'''
FILES = {"test_varied.py": VARIED.encode(), "test_absent.py": b"import pytest\npytest.importorskip('absent')\n"}


async def run(command):
    sandbox = SandboxClient("bubblewrap", make_config({}).sandbox, 60)
    try:
        guard = await Guard.before_work(sandbox, [command], "")
        return await guard.run_command(command, FILES)
    finally:
        await sandbox.close()


@pytest.mark.parametrize(
    ("options", "summary", "confirmed"),
    [
        ("", "5 passed, 3 skipped, 1 xfailed", ["test_cases[2]", "TestChild::test_inherited", "Waiting::test_async"]),
        ("test_varied.py::test_mocked", "1 passed", ["test_mocked"]),
    ],
)
async def test_they_pass_and_raise_no_doubt(options, summary, confirmed):
    result = await run(f"{PYTEST} {options}")

    async def untouched():
        return result

    assert result.exit_code == 0 and summary in result.output, result.output
    assert await result.doubt(untouched, all_pass=True) is None
    assert all(result.confirms(f"test_varied.py::{name}") for name in confirmed)
    assert not any(result.confirms(f"test_varied.py::{name}") for name in ("test_cases[3]", "test_slow"))
