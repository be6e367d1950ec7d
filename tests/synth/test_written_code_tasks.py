"""The request, spec and long-horizon paths, with a scripted writer, real sandboxes and the real gates."""

import pytest

from tests.support.factory import write_files
from tests.support.writers import SHOP, ScriptedWriter, build_first, edit, run_factory, write_rows
from verl_lite import UsageError
from verl_lite.offline.synth.protocol import Rejected

pytestmark = [pytest.mark.slow, pytest.mark.bubblewrap]
OLD_TEST = "tests/test_receipts.py::test_receipt"


def file_of_tests(name, imports, **assertions):
    tests = "".join(f"\n\ndef {test}():\n    assert {claim}\n" for test, claim in assertions.items())
    return [{"path": f"tests/test_{name}.py", "text": f"{imports}\n{tests}"}]


def adding_discount(expression):
    function = f"def discounted(price, percent):\n    return {expression}\n"
    return [edit("prices.py", "sum(prices)\n", f"sum(prices)\n\n\n{function}")]


def on_shop(tmp_path, path, **row):
    write_files(tmp_path / "shop", SHOP)
    return [f"path={path}", f"repo={tmp_path / 'shop'}", f"input={write_rows(tmp_path / 'input.jsonl', row)}"]


REQUEST = "I'd like to take a percentage off a price. It must never go below zero."
DISCOUNT = {
    "details": "Add `discounted(price, percent)` to prices.py.",
    "solution": adding_discount("max(0, price * (100 - percent) / 100)"),
    "tests": file_of_tests(
        "discount",
        "from prices import discounted",
        test_share="discounted(200, 10) == 180",
        test_floor="discounted(200, 150) == 0",
    ),
    "outdated_tests": [],
}


def test_a_request_becomes_an_admitted_task_after_repairs_from_real_output(tmp_path):
    drafts = [
        DISCOUNT | {"solution": adding_discount("price - percent")},
        DISCOUNT | {"solution": [*DISCOUNT["solution"], edit("receipts.py", "Total", "Sum")]},
        DISCOUNT | {"tests": file_of_tests("discount", "import prices", test_nothing="prices.total([]) == 0")},
        DISCOUNT,
    ]
    writer = ScriptedWriter(RequestDraft=drafts)
    rows, rejected = run_factory(writer, tmp_path / "out", *on_shop(tmp_path, "request", request=REQUEST))
    assert rejected == []
    first, second, *_ = writer.questions["RequestDraft"]
    assert first["files"] == SHOP
    assert "assert 190 == 180" in second["evidence"]
    failing, breaking, idle = writer.flaws("RequestDraft")
    assert "test_share" in failing and OLD_TEST in breaking and "passes without the solution" in idle
    [row] = rows
    assert row["problem_statement"] == f"{REQUEST}\n\n{DISCOUNT['details']}"
    assert row["fail_to_pass"] == ["tests/test_discount.py::test_share", "tests/test_discount.py::test_floor"]
    assert row["pass_to_pass"] == [OLD_TEST]


async def test_a_request_may_outdate_a_test_and_hidden_tests_may_not_bring_source(tmp_path):
    draft = {
        "details": "",
        "solution": [edit("receipts.py", "Total", "Sum")],
        "tests": file_of_tests("sum", "from receipts import receipt", test_sum="receipt([4]) == 'Sum: 4'"),
        "outdated_tests": ["test_receipt"],
    }
    with_source = draft | {"tests": [*draft["tests"], {"path": "wording.py", "text": "WORD = 'Sum'\n"}]}
    writer = ScriptedWriter(RequestDraft=[with_source, draft])
    row = await build_first(writer, tmp_path / "out", *on_shop(tmp_path, "request", request="Say Sum, not Total."))
    assert "unlike wording.py" in writer.flaws("RequestDraft")[0]
    assert (row["outdated_tests"], row["pass_to_pass"]) == ([OLD_TEST], [])


async def test_the_slips_of_a_weak_writer_are_flaws(tmp_path):
    [tests] = DISCOUNT["tests"]
    printing = "from prices import discounted\n\n\ndef test_it():\n    print(discounted(1, 2))\n"
    overwriting = [*DISCOUNT["solution"], edit("receipts.py", "def receipt", "def bill")]
    slips = {
        "again and again": {"details": "It takes a percentage off. " * 20},
        "quotes tests/test_discount.py": {"details": f"```python\n{tests['text']}```"},
        "has no assertion": {"tests": [tests | {"text": printing}]},
        "may have only letters": {"tests": [tests | {"path": "@tests/test_discount.py"}]},
        "no test of tests/test_discount.py ran": {"tests": [tests | {"text": f"```python\n{tests['text']}```"}]},
        "removes receipt,": {"solution": overwriting, "outdated_tests": ["test_receipt"]},
    }
    writer = ScriptedWriter(RequestDraft=[*(DISCOUNT | slip for slip in slips.values()), DISCOUNT])
    arguments = [*on_shop(tmp_path, "request", request=REQUEST), f"reward.judge.max_retries={len(slips)}"]
    # A file that the command leaves out does not make it one that runs only the files which it names.
    write_files(tmp_path / "shop", {"tests/test_slow.py": "def test_slow():\n    assert False\n"})
    command = "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python3 -m pytest --continue-on-collection-errors"
    command += " --ignore=tests/test_slow.py"
    row = await build_first(writer, tmp_path / "out", *arguments, f"test_command={command}")
    for expected, flaw in zip(slips, writer.flaws("RequestDraft"), strict=True):
        assert expected in flaw
    assert (row["test_command"], row["pass_to_pass"]) == (command, [OLD_TEST])


async def test_a_repository_whose_tests_cannot_run_is_refused_before_the_writer_is_asked(tmp_path):
    arguments = on_shop(tmp_path, "request", request=REQUEST)
    (tmp_path / "shop/prices.py").write_text("import a_package_that_is_missing\n")
    with pytest.raises(UsageError, match=r"(?s)none of its tests passes.*a_package_that_is_missing"):
        await build_first(ScriptedWriter(), tmp_path / "out", *arguments)


SPECIFICATION = "# Discounts\n\n- `discounted(price, percent)` takes that share off.\n- The result is never negative."
CONSTRAINTS = {
    "constraints": [{"passage": 2, "text": "It takes the share off."}, {"passage": 3, "text": "It is not negative."}],
    "background": [1],
}
SHARE = {"constraint": 1, "tests": ["test_share"], "violation": [edit("prices.py", "/ 100", "/ 10")]}
FLOOR = {"constraint": 2, "tests": ["test_floor"], "violation": [edit("prices.py", "max(0,", "max(-999,")]}


def test_each_constraint_of_a_specification_gets_a_check_that_can_fail(tmp_path):
    checks = [
        [SHARE],
        [SHARE | {"tests": ["test_floor"]}, FLOOR | {"tests": ["test_share"]}],
        [SHARE | {"violation": [edit("prices.py", "/ 100", "/ /")]}, FLOOR],
        [SHARE, FLOOR],
    ]
    writer = ScriptedWriter(
        ConstraintList=[CONSTRAINTS | {"constraints": CONSTRAINTS["constraints"][:1]}, CONSTRAINTS],
        SpecDraft=[DISCOUNT | {"checks": entries} for entries in checks],
    )
    rows, rejected = run_factory(writer, tmp_path / "out", *on_shop(tmp_path, "spec", specification=SPECIFICATION))
    assert rejected == []
    assert "passages [3] have no constraint" in writer.flaws("ConstraintList")[0]
    missing, unnoticed, broken = writer.flaws("SpecDraft")
    assert "must be for [1, 2]" in missing and "its tests still pass" in unnoticed and "every test fails" in broken
    [row] = rows
    assert row["constraints"] == [
        {"text": "It takes the share off.", "tests": ["tests/test_discount.py::test_share"]},
        {"text": "It is not negative.", "tests": ["tests/test_discount.py::test_floor"]},
    ]
    assert "max(-999," in row["wrong_patch"]


async def test_one_violation_does_not_stand_for_two_constraints(tmp_path):
    both = SHARE | {"tests": ["test_share", "test_floor"]}
    draft = DISCOUNT | {"checks": [both, both | {"constraint": 2}]}
    writer = ScriptedWriter(ConstraintList=[CONSTRAINTS], SpecDraft=[draft])
    with pytest.raises(Rejected, match="shares its `violation`"):
        await build_first(writer, tmp_path / "out", *on_shop(tmp_path, "spec", specification=SPECIFICATION))


async def test_a_specification_can_start_from_a_repository_without_code(tmp_path):
    function = "def discounted(price, percent):\n    return max(0, price * (100 - percent) / 100)\n"
    draft = DISCOUNT | {"solution": [edit("prices.py", "", function)], "checks": [SHARE, FLOOR]}
    write_files(tmp_path, {"new/README.md": "# Discounts\n", "spec.md": SPECIFICATION})
    arguments = ["path=spec", f"repo={tmp_path / 'new'}", f"input={tmp_path / 'spec.md'}"]
    arguments.append("test_command=PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python3 -m pytest")
    row = await build_first(
        ScriptedWriter(ConstraintList=[CONSTRAINTS], SpecDraft=[draft]), tmp_path / "out", *arguments
    )
    assert (len(row["fail_to_pass"]), row["pass_to_pass"]) == (2, [])


@pytest.mark.needs("node")
async def test_a_request_about_javascript(tmp_path):
    def node_test(name, claim):
        head = 'const assert = require("node:assert");\nconst sums = require("../sums.js");\n'
        return f'{head}require("node:test")("{name}", () => assert.ok({claim}));\n'

    files = {"sums.js": "exports.one = 1;\n", "test/one.test.js": node_test("one", "sums.one === 1")}
    draft = {
        "details": "",
        "solution": [edit("sums.js", "1;\n", "1;\nexports.two = 2;\n")],
        "tests": [{"path": "test/two.test.js", "text": node_test("two", "sums.two === 2")}],
        "outdated_tests": [],
    }
    requests = write_rows(tmp_path / "requests.jsonl", {"request": "Export `two` from sums.js."})
    arguments = ["path=request", f"repo={write_files(tmp_path / 'sums', files)}", f"input={requests}"]
    row = await build_first(ScriptedWriter(RequestDraft=[draft]), tmp_path / "out", *arguments)
    assert (row["fail_to_pass"], row["pass_to_pass"]) == (["test/two.test.js::two"], ["test/one.test.js::one"])


HUNK = "--- a/prices.py\n+++ b/prices.py\n@@ -1,2 +1,2 @@\n def total(prices):\n"
# The task to extend runs only the tests that it names, and has left a strict one out of its lists.
BASE = {
    "instance_id": "total",
    "problem_statement": "Implement `total(prices)` in prices.py, which adds the prices up.",
    "files": SHOP | {"tests/test_strict.py": "import prices\n\n\ndef test_strict():\n    assert prices\n"},
    "start_patch": f"{HUNK}-    return sum(prices)\n+    pass\n",
    "reference_patch": f"{HUNK}-    pass\n+    return sum(prices)\n",
    "test_command": "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python3 -m pytest -q tests/test_receipts.py tests/test_strict.py",
    "FAIL_TO_PASS": f'["{OLD_TEST}"]',
}
TAX = {
    "requirement": "Add `gross(prices)` to a new taxes.py. It is the total with a fifth added.",
    "solution": [
        edit("taxes.py", "", "from prices import total\n\n\ndef gross(prices):\n    return total(prices) * 1.2\n")
    ],
    "tests": file_of_tests("taxes", "from taxes import gross", test_gross="gross([10, 40]) == 60"),
}
GROSS_LINE = '\n\ndef gross_line(prices):\n    return f"Gross: {gross(prices):.2f}"\n'
LINE = {
    "requirement": "Add `gross_line(prices)` to receipts.py. It gives the gross amount, as in `Gross: 6.00`.",
    "solution": [
        edit("receipts.py", "import total\n", "import total\nfrom taxes import gross\n"),
        edit("receipts.py", '(prices)}"\n', '(prices)}"\n' + GROSS_LINE),
    ],
    "tests": file_of_tests("line", "from receipts import gross_line", test_line="gross_line([10]) == 'Gross: 12.00'"),
}


def test_a_task_grows_by_parts_that_depend_on_it_and_keep_its_tests(tmp_path):
    independent = TAX | {"solution": [edit("taxes.py", "", "def gross(prices):\n    return sum(prices) * 1.2\n")]}
    in_one_file = LINE | {
        "solution": [edit("taxes.py", "1.2\n", "1.2\n" + GROSS_LINE)],
        "tests": file_of_tests("line", "from taxes import gross_line", test_line="gross_line([10]) == 'Gross: 12.00'"),
    }
    writer = ScriptedWriter(RoundDraft=[independent, TAX, in_one_file, LINE])
    rows, rejected = run_factory(
        writer, tmp_path / "out", "path=long-horizon", f"input={write_rows(tmp_path / 'tasks.jsonl', BASE)}"
    )
    assert rejected == []
    alone, narrow = writer.flaws("RoundDraft")
    assert "with the new solution alone" in alone and "several source files" in narrow
    last_question = writer.questions["RoundDraft"][-1]
    assert "def gross" in last_question["files"]["taxes.py"] and last_question["parts"][1] == TAX["requirement"]
    [row] = rows
    assert row["problem_statement"].endswith(f"{TAX['requirement']}\n\n## Part 3\n\n{LINE['requirement']}")
    assert row["fail_to_pass"] == [OLD_TEST, "tests/test_taxes.py::test_gross", "tests/test_line.py::test_line"]
    assert row["pass_to_pass"] == []
    assert "def gross(" in row["wrong_patch"] and "gross_line" not in row["wrong_patch"]


async def test_a_part_that_breaks_an_earlier_one_is_rejected(tmp_path):
    writer = ScriptedWriter(RoundDraft=[TAX | {"solution": [*TAX["solution"], edit("receipts.py", "Total", "Net")]}])
    write_files(tmp_path / "shop", BASE["files"])
    tasks = write_rows(tmp_path / "tasks.jsonl", BASE | {"files": None, "repository": "shop"})
    with pytest.raises(Rejected, match=f"Round 1 failed. These no longer pass: {OLD_TEST}"):
        await build_first(writer, tmp_path / "out", "path=long-horizon", f"input={tasks}", "reward.judge.max_retries=0")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reference_patch": None}, "row 1: the field reference_patch"),
        ({"docker_image": "a/b"}, "docker_image cannot be extended"),
        ({"files": {"../up.py": ""}}, "the field files: The path"),
        ({"files": None, "repository": "gone"}, "there is no folder"),
    ],
)
async def test_a_task_that_cannot_be_extended_is_refused(tmp_path, change, message):
    tasks = write_rows(tmp_path / "tasks.jsonl", BASE | change)
    with pytest.raises(UsageError, match=message):
        await build_first(ScriptedWriter(), tmp_path / "out", "path=long-horizon", f"input={tasks}")
