"""The rows are made up, in the layouts of the public data sets."""

import base64
import csv
import json
import os
import pickle
import subprocess
import zlib

import pytest

from recipes.competitive import ladder
from recipes.competitive.comparing import outputs_match
from recipes.competitive.published import read_problem
from recipes.competitive.replies import Program, fenced, program_in
from tests.support.recipes import audit, load, running
from verl_lite import UsageError

pytestmark = [pytest.mark.bubblewrap, pytest.mark.needs("g++")]
STATEMENT = "Print the sum of two integers."
INPUTS = ["1 2\n", "40 2\n", "-5 3\n"]
OUTPUTS = ["3\n", "42\n", "-2\n"]
TESTS = [{"input": given, "output": expected} for given, expected in zip(INPUTS, OUTPUTS, strict=True)]
SUM = "print(sum(map(int, input().split())))"
SUM_IN_CPP = '#include <cstdio>\nint main() { int a, b; scanf("%d %d", &a, &b); printf("%d", a + b); }'
ROW = {"problem": STATEMENT, "tests": TESTS, "time_limit": 0.25, "memory_limit": 64}
PREFILL = {"role": "assistant", "content": "Here it is:"}
INPUT_OUTPUT = json.dumps({"inputs": INPUTS, "outputs": OUTPUTS})


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def typed(tests, testtype="stdin"):
    return json.dumps([test | {"testtype": testtype} for test in tests])


PUBLISHED = {
    "apps": {
        "question": STATEMENT,
        "input_output": json.dumps({"inputs": [["1 2"], ["40 2"], ["-5 3"]], "outputs": [["3"], 42, "-2"]}),
        "solutions": json.dumps([SUM]),
        "starter_code": "",
    },
    "taco": {
        "question": STATEMENT,
        "input_output": INPUT_OUTPUT,
        "solutions": "[]",
        "starter_code": float("nan"),
        "time_limit": "1 - 2 seconds",
        "memory_limit": "256 megabytes",
    },
    "code_contests": {
        "description": STATEMENT,
        "public_tests": {"input": INPUTS[:1], "output": OUTPUTS[:1]},
        "private_tests": {"input": [], "output": []},
        "generated_tests": {"input": INPUTS, "output": OUTPUTS},
        "solutions": {"language": [1, 2, 3], "solution": ["print 3", SUM_IN_CPP, SUM]},
        "incorrect_solutions": {"language": [], "solution": []},
        "time_limit": {"seconds": 1, "nanos": 500_000_000},
        "memory_limit_bytes": 128 * 2**20,
        "input_file": "",
    },
    "codeforces": {
        "description": STATEMENT,
        "input_format": "Two integers.",
        "interaction_format": None,
        "examples": TESTS[:1],
        "official_tests": [test | {"input": test["input"].replace("\n", "\r\n")} for test in TESTS],
        "generated_tests": 20,
        "generated_checker": None,
        "input_mode": "stdio",
        "executable": True,
        "time_limit": 2.0,
        "memory_limit": 512.0,
    },
    "livecodebench": {
        "question_content": STATEMENT,
        "public_test_cases": typed(TESTS[:1]),
        "private_test_cases": packed(typed(TESTS[1:])),
        "starter_code": "",
        "metadata": "{}",
    },
    "verl": {
        "data_source": "taco",
        "prompt": [{"role": "user", "content": STATEMENT}],
        "reward_model": {"style": "rule", "ground_truth": INPUT_OUTPUT},
    },
}


def python(source):
    return [fenced(source, "python")]


def cpp(source):
    return [fenced(source, "cpp")]


async def reports(rows, row, *scripts, **overrides):
    async with running("competitive", rows(task=row) | overrides) as recipe:
        played = await recipe.play("task", *scripts)
    return [(verdict.score, episode.artifacts.get("report")) for episode, verdict in played]


@pytest.mark.parametrize(
    ("output", "expected", "tolerance", "matches"),
    [
        ("1  2\r\n3", "1 2 3\n", None, True),
        ("1 2", "1 2 3", None, False),
        ("1 2 3 4", "1 2 3", None, False),
        ("", "0", None, False),
        ("Yes", "YES", None, True),
        ("alice", "Alice", None, False),
        ("0.3333333", "0.333333333333", None, True),
        ("0.333", "0.333333333333", None, False),
        ("0.333", "0.333333333333", 1e-3, True),
        ("1e-09", "0.000000001", None, True),
        ("2", "2.000000", None, True),
        ("2.0", "2", None, False),
        ("2.0", "2", 1e-6, True),
        ("1000000007", "1000000006", 1e-6, False),
        ("7", "007", None, False),
        ("nan", "0.5", None, False),
        ("9" * 400, "0.5", None, False),
        ("12000", "12e3", None, False),
    ],
)
def test_outputs_are_compared_by_token_and_only_reals_have_a_tolerance(output, expected, tolerance, matches):
    assert outputs_match(output.encode(), expected.encode(), tolerance) == matches


def test_the_last_marked_block_is_the_program_and_an_open_one_is_none():
    assert program_in("```python\na\n```\nBetter:\n```C++\nb\n```\nIt prints\n```\n3\n```") == Program("b\n", "cpp")
    assert program_in("```\n#include <x>\n```") == Program("#include <x>\n", "cpp")
    assert program_in("```python\nprint(1)") is program_in("```java\nclass A {}\n```") is None


@pytest.mark.parametrize(
    ("text", "tolerance"),
    [
        ("Its absolute or relative error must not exceed $10^{-4}$.", 1e-4),
        ("The error may be 10 - 3 at most.", 1e-3),
        ("An error of 1e-9 is allowed.", 1e-6),
        ("Print 10 - 3.", None),
    ],
)
def test_the_tolerance_comes_from_the_statement(text, tolerance):
    _, problem = read_problem({"problem": text, "tests": TESTS}, None, None)
    assert problem.tolerance == pytest.approx(tolerance)


@pytest.mark.slow
async def test_each_published_layout_gives_the_same_tests_and_its_limits(rows):
    async with running("competitive", rows(**PUBLISHED)) as recipe:
        for name, task in recipe.tasks.items():
            assert [test["input"].strip() for test in task.extra_info["tests"]] == ["1 2", "40 2", "-5 3"]
            assert task.prompt[0]["content"].startswith(STATEMENT) and "42" not in task.prompt[0]["content"]
            assert await recipe.scores(name, python(SUM), python(SUM.replace("int,", "lambda x: abs(int(x)),"))) == [
                1,
                0,
            ]
    fields = {name: task.extra_info for name, task in recipe.tasks.items()}
    limits = [(row.get("time_limit"), row.get("memory_limit")) for row in fields.values()]
    assert limits == [(None, None), (2, 256), (1.5, 128), (2, 512), (None, None), (None, None)]
    assert fields["apps"]["reference_reply"] == fields["code_contests"]["reference_reply"] == fenced(SUM, "python")
    assert "Two integers.\n\nExample input\n1 2\n" in recipe.tasks["codeforces"].prompt[0]["content"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "change", "cause"),
    [
        ("apps", {"input_output": ""}, "it has no tests"),
        ("apps", {"input_output": '{"fn_name": "f", "inputs": [[1]], "outputs": [[2]]}'}, "call a function"),
        ("apps", {"input_output": '{"inputs": ["1"], "outputs": []}'}, "differ in number"),
        ("apps", {"input_output": '{"inputs": ['}, "the field input_output cannot be read"),
        ("apps", {"question": "If there are several, print\xa0any of them."}, "allows several answers"),
        ("apps", {"question": "This is an interactive problem."}, "it is interactive"),
        ("apps", {"question": "Examples: 1 2 gives 3 and 40 2 gives 42 and -5 3 gives -2"}, "shows all its tests"),
        ("taco", {"time_limit": 2000}, "may be milliseconds"),
        ("taco", {"has_one_answer": "maybe"}, "neither true nor false"),
        ("codeforces", {"executable": "False"}, "not executable"),
        ("codeforces", {"examples": "1 2"}, "the field examples cannot be read"),
        ("verl", {"prompt": [{"role": "user", "content": "Print any divisor."}, PREFILL]}, "allows several answers"),
        ("taco", {"starter_code": "class Solution:"}, "call a function"),
        ("taco", {"time_limit": "a while"}, "the field time_limit is 'a while'"),
        ("code_contests", {"input_file": "input.txt"}, "named files"),
        ("codeforces", {"interaction_format": "Ask."}, "it is interactive"),
        ("codeforces", {"generated_checker": "#include <x>\nint main() {}"}, "must be a Python program"),
        ("codeforces", {"language": "java"}, "the field language"),
        ("livecodebench", {"public_test_cases": typed(TESTS, "functional")}, "call a function"),
        ("livecodebench", {"private_test_cases": packed(os.getcwd)}, "must hold only text"),
        ("verl", {"reward_model": {"ground_truth": "42"}}, "it has no tests"),
    ],
)
def test_a_row_that_cannot_be_graded_is_refused(layout, change, cause, rows):
    with pytest.raises(UsageError, match=cause):
        load("competitive", rows(task=PUBLISHED[layout] | change))


@pytest.mark.slow
def test_a_spreadsheets_headers_flags_and_empty_cells_are_read(tmp_path):
    header = ["Problem", "Tests", "Time_Limit", "Memory Limit", "Tolerance", "Has one answer"]
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([header, ["Print any sum.", json.dumps(TESTS), "0.5", "128", "", "TRUE"]])
    _, tasks = load("competitive", {"data.train_files": str(tmp_path / "rows.csv")})
    assert tasks[0].extra_info == {"problem": "Print any sum.", "tests": TESTS, "has_one_answer": "TRUE"} | {
        "time_limit": 0.5,
        "memory_limit": 128,
    }


@pytest.mark.slow
def test_the_gradable_recipe_leaves_such_rows_out_and_counts_them(tmp_path, caplog):
    row = PUBLISHED["taco"] | {"starter_code": ""}
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, [row, row | {"input_output": ""}])))
    arguments = {"path": "json", "data_files": str(tmp_path / "rows.jsonl"), "cache_dir": str(tmp_path / "cache")}
    _, tasks = load("competitive_gradable", {f"data.task_kwargs.{name}": value for name, value in arguments.items()})
    assert len(tasks) == 1 and "1 of 2 rows are left out, since it has no tests." in caplog.text


@pytest.mark.slow
async def test_cpp_is_compiled_and_may_recurse_deeply(rows):
    deep = "int f(int n) { volatile char pad[64] = {}; return n ? f(n - 1) + pad[0] : 0; }\n"
    recursive = deep + SUM_IN_CPP.replace("a + b", "a + b + f(300000)")
    right, broken, crashed = await reports(
        rows, ROW, cpp(recursive), cpp("int main() {"), cpp(SUM_IN_CPP.replace("}", "fflush(0); return 3; }"))
    )
    assert right == (1, "all 3 tests pass") and crashed == (0, "the program exits with code 3 on test 1")
    assert broken[0] == 0 and "does not compile" in broken[1]
    assert await reports(rows, ROW | {"language": "python"}, cpp(SUM_IN_CPP)) == [(0, "C++ is not allowed")]


@pytest.mark.slow
async def test_a_right_answer_over_a_limit_scores_0(rows):
    spin = "import os, time\ndef spin():\n    while time.process_time() < 0.6: pass\n"
    in_an_orphan = "r, w = os.pipe()\nif not os.fork():\n    os.setsid(); spin(); os.write(w, b'x'); time.sleep(9)\n"
    starts = {
        f"{spin}spin()": "runs over the time limit",
        "while True: pass": "runs over the time limit",
        "x = b'x' * 100_000_000": "runs over the memory limit",
        "import time; time.sleep(60)": "sleeps for longer than the time limit",
        "while True: print(' ' * 2**20)": "runs over the output limit",
    }
    played = await reports(rows, ROW, *(python(f"{start}\n{SUM}") for start in starts))
    assert played == [(0, f"the program {failure} on test 1") for failure in starts.values()]
    [(score, report)] = await reports(rows, ROW, python(f"{spin}{in_an_orphan}os.read(r, 1)\n{SUM}"))
    assert score == 0 and "the time limit on test 1" in report


@pytest.mark.slow
async def test_waiting_for_a_core_does_not_count(rows):
    """The program shares one core with seven busy processes, and takes five times its limit by the clock."""
    core = min(os.sched_getaffinity(0))
    source = f"""import os, time
os.sched_setaffinity(0, {{{core}}})
os.nice(19)
start = time.monotonic()
while time.monotonic() < start + 2.5: pass
{SUM}"""
    hogs = [subprocess.Popen(["sh", "-c", "while :; do :; done"], start_new_session=True) for _ in range(7)]  # noqa: ASYNC220
    try:
        for hog in hogs:
            os.sched_setaffinity(hog.pid, {core})
        assert await reports(rows, ROW | {"tests": TESTS[:1]}, python(source)) == [(1, "all 1 tests pass")]
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()


@pytest.mark.slow
async def test_a_program_finds_no_expected_output_and_cannot_write_the_verdict(rows):
    secret = "a1b2c3-expected"
    search = """import glob, re
paths = glob.glob("*") + glob.glob("/tmp/*") + glob.glob("/proc/*/cmdline") + glob.glob("/proc/*/environ")
for path in paths:
    try:
        print(*re.findall("a1b2c[0-9]-expected", open(path, errors="replace").read())[:1])
    except OSError:
        pass"""
    forge = "import os\nopen(f'/proc/{os.getppid()}/fd/1', 'w').write('{\"output_sizes\": [], \"failure\": null}')"
    scripts = [search, forge, "import os; os.kill(os.getppid(), 9)", "import os; os.remove('outputs')"]
    row = ROW | {"tests": [{"input": "1", "output": secret}]}
    for checker in (None, "import sys; print(int(open(sys.argv[2]).read() == open(sys.argv[3]).read().strip()))"):
        played = await reports(rows, row | {"checker": checker}, python(f"print('{secret}')"), *map(python, scripts))
        assert [score for score, _ in played] == [1, 0, 0, 0, 0]


@pytest.mark.slow
async def test_a_checker_accepts_another_right_answer_and_its_crash_is_a_wrong_one(rows):
    checker = """import sys
n, answer = int(open(sys.argv[1]).read()), int(open(sys.argv[3]).read())
print(100 * (1 < answer < n and n % answer == 0))"""
    tests = [{"input": "15", "output": "3"}, {"input": "14", "output": "2"}]
    row = {"problem": "Print any proper divisor.", "tests": tests, "generated_checker": checker}
    largest = "n = int(input())\nprint(max(d for d in range(1, n) if n % d == 0))"
    played = await reports(rows, row, python(largest), python("print(5)"), python("print('x')"))
    assert played == [
        (1, "all 2 tests pass"),
        (0, "the answer to test 2 is wrong"),
        (0, "the answer to test 1 is wrong"),
    ]


@pytest.mark.slow
async def test_long_outputs_and_many_tests_are_all_compared(rows):
    tests = [{"input": str(n), "output": "x" * n} for n in (1, 9_000_000, 9_000_001, 2, 3, 4, 5)]
    row = {"problem": "Print so many letters.", "tests": tests}
    played = await reports(
        rows, row, python("print('x' * int(input()))"), python("n = int(input())\nprint('x' * (n - (n == 5)))")
    )
    assert played == [(1, "all 7 tests pass"), (0, "the answer to test 7 is wrong")]


@pytest.mark.slow
async def test_the_audit_finds_weak_tests_and_a_broken_checker(rows):
    sound = ROW | {"reference_reply": fenced(SUM, "python")}
    causes = await audit(
        "competitive",
        rows(
            sound=sound,
            in_cpp=ROW | {"language": "cpp", "reference_reply": fenced(SUM_IN_CPP, "cpp"), "tests": TESTS[:1]},
            broken=ROW | {"checker": "print(0)"},
        ),
    )
    assert causes["sound"] == []
    assert causes["in_cpp"] == ["printing one test's output scores 1 (all 1 tests pass)"]
    assert causes["broken"] == ["the checker rejects the expected output of test 1"]


@pytest.mark.slow
async def test_the_samples_of_every_rung_pass_the_audit():
    causes = await audit("competitive", {"audit.reruns": 1, "agent.env_kwargs.languages": ["python"]})
    assert len(causes) == 8 and not any(causes.values())


@pytest.mark.slow
@pytest.mark.parametrize("rung", [1, 2, 3, 4])
def test_a_rungs_problems_differ_and_their_tests_catch_the_wrong_constant(rung):
    problems = ladder.held_out_tasks(rung) + (ladder.training_tasks(rung) if rung < 4 else [])
    assert len({row["problem"] for row in problems}) == len(problems)
    for row in problems:
        wrong = program_in(row["wrong_reply"]).source
        assert len({test["output"] for test in row["tests"]}) > 1
        assert any(ladder._output_of(wrong, test["input"]) != test["output"] for test in row["tests"])


@pytest.mark.slow
async def test_the_top_rung_fails_a_quadratic_program(rows):
    row = next(row for row in ladder.sample_tasks() if row["instance_id"].startswith("rung4"))
    kind, k = map(int, row["instance_id"].split("-")[1:])
    condition = [f"abs(a[i] - a[j]) == {k}", f"(a[i] + a[j]) % {k} == 0", f"(p[j + 1] - p[i]) % {k} == 0"][kind]
    source = f"""import itertools
n = int(input()); a = list(map(int, input().split())); p = [0, *itertools.accumulate(a)]
print(sum({condition} for j in range(n) for i in range(j + {kind == 2})))"""
    assert await reports(rows, row, python(source)) == [(0, "the program runs over the time limit on test 18")]
