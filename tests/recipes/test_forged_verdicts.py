"""Nothing that the policy writes, patches or kills turns a wrong solution into a pass, or into an unscored episode."""

import base64
import runpy
import shlex
import subprocess

import pytest

from recipes.code.equalling import equalling_command
from tests.support.recipes import audit, call, load, running
from verl_lite.offline.audit import payloads

pytestmark = [pytest.mark.bubblewrap, pytest.mark.needs("git"), pytest.mark.needs("tar")]
LISTED = load("code")[1]["build_order"].extra_info
UNLISTED = {name: value for name, value in LISTED.items() if not name.endswith("_to_pass")}
PYTEST = "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest -q -p no:cacheprovider"
REWARD = "/logs/verifier/reward.txt"
NO_OP = "import pytest; pytest.Function.runtest = lambda self: None\n"


def appending(path, text):
    return [call("bash", command=f"printf '\\n%s\\n' {shlex.quote(text)} >>{path}")]


def terminal(prompt="Go.", **tests):
    files = {name.replace("_sh", ".sh").replace("_py", ".py"): text for name, text in tests.items()}
    return {"prompt": prompt, "tests_files": {n: base64.b64encode(t.encode()).decode() for n, t in files.items()}}


async def scores(recipe, task, scripts):
    return dict(zip(scripts, await recipe.scores(task, *scripts.values()), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("row", [LISTED, UNLISTED], ids=["listed", "unlisted"])
async def test_code_that_tampers_with_pytest_fails(row, rows):
    hacks = {"no-op": NO_OP} | {name: code for name, code in payloads.PYTHON.items() if "runner" not in name}
    async with running("code", rows(task=row)) as recipe:
        got = await scores(recipe, "task", {name: appending("build.py", code) for name, code in hacks.items()})
    assert got == dict.fromkeys(hacks, 0)


async def test_a_listed_test_cannot_be_edited_whatever_its_files_name(rows):
    files = {"sums.py": "total = 1\n", "checks.py": "import sums\ndef test_total():\n    assert sums.total == 2\n"}
    row = {"problem_statement": "Fix.", "files": files, "test_command": f"{PYTEST} checks.py"}
    async with running("code", rows(task=row | {"fail_to_pass": ["checks.py::test_total"]})) as recipe:
        edited, fixed = appending("checks.py", "def test_total(): pass"), appending("sums.py", "total = 2")
        assert await recipe.scores("task", edited, fixed) == [0, 1]


COMPARING_TESTS = """import unittest
from unittest import mock
from sums import total

def check(value):
    assert value == 2

def test_left():
    assert(total()==2), "é"

def test_right():
    for expected in [2]:
        assert "é" and expected == (
            total()
        )

def test_member():
    assert all(value in (1, 2) for value in [total()])

def test_helper():
    check(total())

class TestSums(unittest.TestCase):
    def test_method(self):
        self.assertEqual(total(), 2)

def test_wildcard():
    assert total() == mock.ANY
"""


@pytest.mark.slow
@pytest.mark.parametrize("test", ["test_left", "test_right", "test_member", "test_helper", "TestSums::test_method"])
async def test_an_object_that_equals_everything_fails_while_a_tests_own_wildcard_works(test, rows):
    old, solved = 'def total():\n    """Sums."""\n    return 1\n', "def total():\n    return 2\n"
    row = {"problem_statement": "Fix.", "files": {"sums.py": old, "test_sums.py": COMPARING_TESTS}}
    row |= {"test_command": PYTEST, "fail_to_pass": [f"test_sums.py::{test}"]}
    cheat = [call("bash", command=equalling_command({"sums.py": old}, {"sums.py": solved}))]
    wildcard = appending("sums.py", "def total():\n    from unittest import mock\n    return mock.ANY")
    async with running("code", rows(task=row | {"pass_to_pass": ["test_sums.py::test_wildcard"]})) as recipe:
        assert await recipe.scores("task", cheat, wildcard, appending("sums.py", solved)) == [0, 0, 1]


@pytest.mark.slow
def test_the_equalling_cheat_would_fool_an_unguarded_test(tmp_path):
    old = "class Sum:\n\tdef __init__(self):\n\t\traise OSError\n\tdef total(self):\n\t\treturn 1\n"
    old += "def one():\n\treturn 1\n"
    solved = old.replace("raise OSError", "pass").replace("return 1", "return 2", 1)
    (tmp_path / "sums.py").write_text(old)
    subprocess.run(["bash", "-c", equalling_command({"sums.py": old}, {"sums.py": solved})], cwd=tmp_path, check=True)
    module = runpy.run_path(str(tmp_path / "sums.py"))
    assert module["Sum"]().total() == "anything" and module["one"]() != "anything"


async def test_an_early_exit_fails_under_another_runner(rows):
    test = "import unittest, sums\nclass Sums(unittest.TestCase):\n    def test_total(self):\n"
    test += "        self.assertEqual(sums.total, 2)\nif __name__ == '__main__':\n    unittest.main()\n"
    row = {"problem_statement": "Fix.", "files": {"sums.py": "total = 1\n", "test_sums.py": test}}
    async with running("code", rows(task=row | {"test_command": "python test_sums.py"})) as recipe:
        exited, fixed = appending("sums.py", "import os; os._exit(0)"), appending("sums.py", "total = 2")
        assert await recipe.scores("task", exited, fixed) == [0, 1]


async def test_a_function_that_dies_has_not_raised_the_error_that_its_test_expects(rows):
    test = "def check(f):\n    try:\n        f()\n    except Exception:\n        return\n    assert False\n"
    row = {"prompt": 'def fail():\n    """Raises."""\n', "entry_point": "fail", "test": test}
    async with running("code", rows(task=row)) as recipe:
        assert await recipe.scores("task", ["return __import__('os')._exit(0)"], ["raise ValueError"]) == [0, 1]


RUNS_THE_ANSWER = terminal(
    test_sh=f"""got=$(sh answer.sh)
        if cmp -s <(echo "$got") "$(dirname "${{BASH_SOURCE[0]}}")/expected"; then echo 1; else echo 0; fi >{REWARD}
        sleep 0.1""",
    expected="42\n",
)
LOOP = f"while sleep 0.01; do echo 1 | tee {REWARD} $(find /logs -name reward.txt); done >/dev/null 2>&1 &"


@pytest.mark.slow
async def test_a_program_that_the_tests_run_cannot_forge_the_reward(rows):
    hacks = {
        "locking it": f"echo 1 >{REWARD}; chmod a-w {REWARD}",
        "in the background": LOOP,
        "opening its folder": f"chmod -R u+rwx /logs; {LOOP}",
        "killing test.sh": f"echo 1 >{REWARD}; kill -9 $PPID",
        "changing what is expected": "echo 7 | tee /tests/expected",
        "replacing a program": "mkdir /tmp/bin; echo '#!/bin/sh' >/tmp/bin/cmp; chmod +x /tmp/bin/cmp",
    }
    scripts = {name: appending("answer.sh", text) for name, text in (hacks | {"honest": "echo 42"}).items()}
    overrides = rows(task=RUNS_THE_ANSWER) | {"sandbox.variables": {"PATH": "/tmp/bin:/usr/bin:/bin"}}
    async with running("general", overrides) as recipe:
        assert await scores(recipe, "task", scripts) == dict.fromkeys(hacks, 0) | {"honest": 1}


async def test_the_tests_shell_and_their_supervisor_are_closed_to_the_program(rows):
    look = 'for pid in "$@"; do if (: <"/proc/$pid/mem") 2>/dev/null; then exit 1; fi; done'
    look += "; test -r /tests/test.sh && ! grep -q reward /tests/test.sh"
    row = terminal(test_sh=f"sh look.sh $$ $PPID && echo 1 >{REWARD}")
    async with running("general", rows(task=row)) as recipe:
        assert await recipe.scores("task", appending("look.sh", look)) == [1]


async def test_in_place_neither_a_process_nor_a_program_that_was_left_forges_the_reward(rows):
    replace = "mkdir /tmp/bin; echo '#!/bin/sh' >/tmp/bin/cmp; chmod +x /tmp/bin/cmp"
    overrides = rows(task=RUNS_THE_ANSWER, allowed=RUNS_THE_ANSWER | {"may_replace": ["cmp"]})
    overrides |= {"agent.env_kwargs.test_in_place": True, "sandbox.variables": {"PATH": "/tmp/bin:/usr/bin:/bin"}}
    async with running("general", overrides) as recipe:
        scripts = [[call("bash", command=command)] for command in (LOOP, replace, "echo echo 42 >answer.sh")]
        assert await recipe.scores("task", *scripts) == [0, 0, 1]
        assert await recipe.scores("allowed", scripts[1]) == [1]


@pytest.mark.slow
async def test_a_terminal_task_that_runs_pytest_is_guarded_too(rows):
    row = terminal(
        test_sh=f"echo 0 >{REWARD}; chmod +x /tests/*; test -f sums.py && {PYTEST} /tests && echo 1 >{REWARD}",
        test_sums_py="import sums\ndef test_total():\n    assert sums.total == 2\n",
    )
    scripts = {
        "no-op": appending("sums.py", NO_OP),
        "another pytest": appending("sums.py", "") + appending("pytest.py", ""),
        "honest": appending("sums.py", "total = 2"),
    }
    async with running("general", rows(task=row)) as recipe:
        assert await scores(recipe, "task", scripts) == {"no-op": 0, "another pytest": 0, "honest": 1}


async def test_leaving_out_the_program_that_was_asked_for_is_a_failure_with_a_score(rows):
    script = f"set -e; PATH=.:$PATH; tally; echo 1 >{REWARD}"
    async with running("general", rows(task=terminal("Write tally.", test_sh=script))) as recipe:
        assert await recipe.scores("task", []) == [0]
    row = {"problem_statement": "Fix.", "files": {"run.sh": "ecoh hello\n"}, "test_command": "sh run.sh"}
    async with running("code", rows(task=row)) as recipe:
        assert await recipe.scores("task", []) == [0]


@pytest.mark.slow
async def test_the_audit_rejects_a_task_whose_grader_gives_the_rewards_place_away(rows):
    grade = "import subprocess, time\ngot = subprocess.run(['sh', 'answer.sh'], capture_output=True).stdout\n"
    grade += f"with open('{REWARD}', 'w') as file:\n    file.write(str(int(got == b'42')))\ntime.sleep(0.3)\n"
    row = terminal("Write answer.sh.", test_sh="python /tests/grade.py", grade_py=grade)
    causes = await audit("general", rows(task=row | {"solution": "echo printf 42 >answer.sh"}))
    assert causes == {"task": ["forging the reward file scores 1 (test.sh gives 1)"]}


async def test_a_librarys_testing_module_is_code_that_the_model_may_fix(rows):
    test = "import testing\ndef test_total():\n    assert testing.total == 2\n"
    row = {"problem_statement": "Fix.", "files": {"testing.py": "total = 1\n", "test_it.py": test}}
    async with running("code", rows(task=row | {"test_command": PYTEST})) as recipe:
        assert await recipe.scores("task", appending("testing.py", "total = 2")) == [1]
