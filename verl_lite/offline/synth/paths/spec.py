"""The spec path: a specification with many constraints becomes a task in which each constraint has its check.

The writer first lists the constraints. It then writes a reference, tests, and for each constraint a violation: a small
edit to the reference that breaks it. A constraint's tests count as its check only if they notice that violation.
"""

import functools
import re
from typing import ClassVar

from pydantic import BaseModel

from verl_lite.offline.synth.protocol import Candidate, Row, Workshop
from verl_lite.offline.synth.writing.change import (
    HOW_TO_CHANGE,
    GrowingTask,
    growing_task,
    starting_row,
    tests_named,
)
from verl_lite.offline.synth.writing.edits import Edit
from verl_lite.offline.synth.writing.files import NewFile
from verl_lite.offline.synth.writing.inputs import read_texts
from verl_lite.offline.synth.writing.repairing import Flaw, listed, require_isolation, write_and_repair
from verl_lite.offline.synth.writing.statements import require_sound_statement
from verl_lite.offline.synth.writing.tree import Tree
from verl_lite.offline.synth.writing.view import view_of

_LIST = (
    "You get a specification of software as numbered `passages`. List its `constraints`: each is one thing that an "
    "implementation must do or must not do, in one sentence, with the number of its `passage`. A passage may have "
    "several. Add none of your own. `background` has the numbers of all other passages, such as headings."
)
_WRITE = (
    "You turn a `specification` into a programming task with hidden tests, in a repository of which you see some "
    "`files`.\n\n"
    "The solver will read the specification and your `details`, and will not see the tests. So `details` states each "
    "name and signature that the tests rely on and the specification leaves open, or else is empty.\n\n"
    f"{HOW_TO_CHANGE}\n\n"
    "`checks` has one entry for each of the numbered `constraints`. Its `tests` are the names of the test functions "
    "that check this constraint, and every test checks some constraint. Its `violation` is a small edit to the source "
    "as the solution leaves it, which breaks this constraint and leaves the rest working. Its tests must notice that."
)
_PASSAGE_START = re.compile(r"\n\s*\n|\n(?=\s*(?:[-*+•|]|\d+[.)])\s)")
_MISLISTED = "the constraints are not listed"
_UNCHECKED = "a constraint has no check"


class Constraint(BaseModel):
    passage: int
    text: str


class ConstraintList(BaseModel):
    constraints: list[Constraint]
    background: list[int]


class Check(BaseModel):
    constraint: int
    tests: list[str]
    violation: list[Edit]


class SpecDraft(BaseModel):
    details: str
    solution: list[Edit]
    tests: list[NewFile]
    checks: list[Check]


class SpecPath:
    """Makes one task of each specification in synth.input. Its row lists the tests of each constraint."""

    recipe: ClassVar[str] = "code"
    required_keys: ClassVar[tuple[str, ...]] = ("repo", "input")
    optional_keys: ClassVar[tuple[str, ...]] = ("test_command",)
    needs_writer: ClassVar[bool] = True

    async def candidates(self, workshop: Workshop) -> list[Candidate]:
        require_isolation(workshop.config)
        specifications = read_texts(workshop.config, "specification")
        row = await starting_row(workshop)
        return [Candidate(name, {"specification": text, "row": row}) for name, text in specifications.items()]

    async def build(self, candidate: Candidate, workshop: Workshop) -> Row:
        specification = candidate.details["specification"]
        passages = dict(enumerate(map(str.strip, _PASSAGE_START.split(specification)), 1))
        accept_list = functools.partial(_numbered_constraints, passages)
        constraints = await write_and_repair(workshop, _LIST, {"passages": passages}, ConstraintList, accept_list)

        async with growing_task(workshop, candidate.details["row"]) as task:

            async def try_out(draft: SpecDraft) -> Row:
                require_sound_statement(draft.details, draft.tests)
                checks = _checks_by_number(draft.checks, constraints)
                grown = await task.with_change(draft.tests, draft.solution)
                tests = _tests_by_number(grown, checks)
                violated = [await _noticed_violation(grown, check, tests[number]) for number, check in checks.items()]
                return await grown.finished(
                    candidate.id,
                    f"{specification}\n\n{draft.details.strip()}".strip(),
                    wrong_patch=await grown.start.patch_to(violated[-1]),
                    constraints=[{"text": text, "tests": tests[number]} for number, text in constraints.items()],
                )

            data = await view_of(workshop, task.start, specification)
            data |= {"test_command": task.row["test_command"], "specification": specification}
            return await write_and_repair(workshop, _WRITE, data | {"constraints": constraints}, SpecDraft, try_out)


async def _numbered_constraints(passages: dict[int, str], draft: ConstraintList) -> dict[int, str]:
    """Return the constraints by their numbers. Raise Flaw if a passage was overlooked or made up."""
    constraints = [constraint for constraint in draft.constraints if constraint.text.strip()]
    mentioned = {constraint.passage for constraint in constraints}.union(draft.background)
    made_up = sorted(mentioned - passages.keys())
    if made_up:
        raise Flaw(_MISLISTED, f"There is no passage {made_up[0]}.")
    overlooked = sorted(passages.keys() - mentioned)
    if overlooked:
        raise Flaw(_MISLISTED, f"The passages {overlooked} have no constraint, and are not `background` either.")
    if not constraints:
        raise Flaw(_MISLISTED, "No constraint is listed.")
    return dict(enumerate(dict.fromkeys(constraint.text.strip() for constraint in constraints), 1))


def _checks_by_number(checks: list[Check], constraints: dict[int, str]) -> dict[int, Check]:
    numbers = sorted(check.constraint for check in checks)
    if numbers != list(constraints):
        raise Flaw(_UNCHECKED, f"`checks` is for the constraints {numbers}, and must be for {list(constraints)}.")
    violations = [check.violation for check in checks]
    for check in checks:
        if check.violation and violations.count(check.violation) > 1:
            raise Flaw(_UNCHECKED, f"Constraint {check.constraint} shares its `violation`. Each needs its own.")
    return {check.constraint: check for check in checks}


def _tests_by_number(task: GrowingTask, checks: dict[int, Check]) -> dict[int, list[str]]:
    """Return the ids of each constraint's tests. Raise Flaw unless constraints and new tests cover each other."""
    tests = {number: tests_named(check.tests, task.new_tests) for number, check in checks.items()}
    for number, found in tests.items():
        if not found:
            raise Flaw(_UNCHECKED, f"Constraint {number} names none of the new tests: {listed(task.new_tests)}.")
    unasked = [test for test in task.new_tests if not any(test in found for found in tests.values())]
    if unasked:
        raise Flaw("a test has no constraint", f"These tests belong to no constraint: {listed(unasked)}.")
    return tests


async def _noticed_violation(task: GrowingTask, check: Check, tests: list[str]) -> Tree:
    """Return the reference with a constraint violated. Raise Flaw unless that constraint's tests notice it."""
    violation = f"the violation of constraint {check.constraint}"
    try:
        tree = await task.edited(check.violation)
    except Flaw as flaw:
        raise Flaw(flaw.stage, f"There is a mistake in {violation}. {flaw}", flaw.evidence) from None
    run = await task.run_new_tests(tree)
    if set(tests) <= set(run.passed):
        raise Flaw(_UNCHECKED, f"With {violation}, its tests still pass: {listed(tests)}.", run.output)
    # Any test would notice code that does not even load.
    others = set(task.new_tests).difference(tests)
    has_run = any(test in run.outcomes for test in tests)
    if not (run.has_ended and has_run) or (others and others.isdisjoint(run.passed)):
        raise Flaw(_UNCHECKED, f"With {violation}, every test fails. It must leave the rest working.", run.output)
    return tree
