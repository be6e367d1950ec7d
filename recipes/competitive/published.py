"""Reads a row of APPS, TACO, CodeContests, open-r1/codeforces, LiveCodeBench or verl, or one in our own fields."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from .cases import CALLS_A_FUNCTION, TEST_FIELDS, cases_in, read_cases
from .comparing import DEFAULT_TOLERANCE
from .replies import fenced
from .rows import MAX_OUTPUT_BYTES, Case, Language, Problem, Ungradable

Fields = Mapping[str, Any]
Prompt = str | Sequence[Mapping[str, Any]] | None
# The fields that a task need not keep once they are read. They can take megabytes.
BULKY_FIELDS = (*TEST_FIELDS, "solutions", "incorrect_solutions", "generated_checker", "editorial")
_STATEMENT_FIELDS = ("problem", "question", "question_content", "description")
_CODEFORCES_SECTIONS = {"input_format": "Input", "output_format": "Output"}
ROW_FIELDS = frozenset(  # all that this file reads
    [
        *Problem.model_fields,
        *BULKY_FIELDS,
        *_STATEMENT_FIELDS,
        *_CODEFORCES_SECTIONS,
        *("examples", "note", "has_one_answer", "memory_limit_bytes"),
        *("starter_code", "interaction_format", "input_file", "output_file", "input_mode", "executable"),
    ]
)
_CODE_CONTESTS_LANGUAGES: dict[int, Language] = {3: "python", 2: "cpp"}  # Its 1 is Python 2.
_SECONDS = {"": 1.0, "s": 1.0, "sec": 1.0, "second": 1.0, "ms": 1e-3, "millisecond": 1e-3}
_MAX_SECONDS_WITHOUT_UNIT = 100
_MEBIBYTES = {"": 1.0, "mb": 1.0, "mib": 1.0, "megabyte": 1.0, "gb": 1024.0, "gigabyte": 1024.0}
_MEBIBYTES |= {"kb": 2**-10, "kilobyte": 2**-10, "byte": 2**-20}
_FLAG: TypeAdapter[bool | None] = TypeAdapter(bool | None)
_QUANTITY = re.compile(
    r"(?:[\d.]+ *- *)?(?P<number>\d+(?:\.\d+)?(?:e[-+]?\d+)?) *(?P<unit>[a-z]*)"
)  # "2 seconds" or "1 - 4 seconds"
_INTERACTIVE = re.compile(r"\bis an interactive (problem|task)|\bthis (problem|task) is interactive", re.IGNORECASE)
_SEVERAL_ANSWERS = re.compile(
    r"(?<!not )(?<!n't )\b(print|output) any\b|\b(print|output)\b[^.]{0,80}\bin (any|arbitrary) order"
    r"|\bany (one )?of them (will be|is|are) (accepted|considered correct)",
    re.IGNORECASE,
)
_STATED_ERROR = re.compile(r"\berror\b[^.]{0,120}?(?:10[\s^{(]*|1e)[-−]\s*(?P<exponent>[1-9]\d?)", re.IGNORECASE)


def read_problem(fields: Fields, prompt: Prompt, ground_truth: Any) -> tuple[str, Problem]:
    """Return the row's statement, which is its `prompt` if it has one, and its problem.

    Raise Ungradable if its tests cannot tell right from wrong, and ValueError if it is malformed.
    """
    fields = {name: value for name, value in fields.items() if not _is_nan(value)}  # pandas writes that for null.
    _refuse_other_kinds(fields)
    tests = cases_in(fields, ground_truth)
    if not tests:
        raise Ungradable("it has no tests")
    statement = _users_text(prompt) or _statement(fields)
    checker = fields.get("checker") or fields.get("generated_checker") or None
    # open-r1/codeforces has a checker for each problem that needs one.
    may_need_checker = not (checker or fields.get("official_tests") or _flag(fields, "has_one_answer"))
    plain_statement = _spaced(statement)
    _refuse_weak_grading(plain_statement, tests, may_need_checker)
    problem = Problem(
        tests=tests,
        time_limit=_time_limit(fields.get("time_limit")),
        memory_limit=_memory_limit(fields),
        tolerance=_tolerance(fields.get("tolerance"), plain_statement),
        checker=checker,
        language=fields.get("language") or None,
        reference_reply=fields.get("reference_reply") or _first_solution(fields, "solutions"),
        wrong_reply=fields.get("wrong_reply") or _first_solution(fields, "incorrect_solutions"),
    )
    return statement, problem


def _refuse_other_kinds(fields: Fields) -> None:
    """Refuse a problem whose program does not simply read standard input and write standard output."""
    if str(fields.get("starter_code") or "").strip():
        raise Ungradable(CALLS_A_FUNCTION)
    if fields.get("interaction_format"):
        raise Ungradable("it is interactive")
    if fields.get("input_file") or fields.get("output_file") or fields.get("input_mode") == "file":
        raise Ungradable("its program must read or write named files")
    if _flag(fields, "executable") is False:
        raise Ungradable("its data set marks it as not executable")


def _refuse_weak_grading(statement: str, tests: list[Case], may_need_checker: bool) -> None:
    if _INTERACTIVE.search(statement):
        raise Ungradable("it is interactive")
    if may_need_checker and _SEVERAL_ANSWERS.search(statement):
        raise Ungradable("its statement allows several answers, and it has neither a checker nor has_one_answer")
    if any(len(test.output) > MAX_OUTPUT_BYTES // 2 for test in tests):
        raise Ungradable("an expected output is above 16 MiB")
    if all(_spaced(test.input) in statement and _spaced(test.output) in statement for test in tests):
        raise Ungradable("its statement shows all its tests, so a program could print their outputs")


def _flag(fields: Fields, name: str) -> bool | None:
    """Return a field that is true or false, which a table has as text."""
    try:
        return _FLAG.validate_python(fields.get(name))
    except ValidationError:
        raise ValueError(f"the field {name} is {fields[name]!r:.60}, which is neither true nor false") from None


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _spaced(text: str) -> str:
    """Return the text with one space around each token, in the place of any other white space."""
    return " ".join(["", *text.split(), ""])


def _users_text(prompt: Prompt) -> str | None:
    """Return what a prompt asks. Its last message may instead be the start of the reply."""
    if prompt is None or isinstance(prompt, str):
        return prompt
    return "\n\n".join(str(message["content"]) for message in prompt if message["role"] == "user")


def _statement(fields: Fields) -> str:
    """Return the problem's text. open-r1/codeforces has its sections and its examples in fields of their own."""
    texts = [fields[name] for name in _STATEMENT_FIELDS if isinstance(fields.get(name), str) and fields[name].strip()]
    if not texts:
        raise Ungradable(f"it has no statement in prompt, {', '.join(_STATEMENT_FIELDS)}")
    parts = [texts[0].strip()]
    parts += [f"{title}\n{fields[name]}" for name, title in _CODEFORCES_SECTIONS.items() if fields.get(name)]
    for example in read_cases({"examples": fields.get("examples") or []}):
        parts.append(f"Example input\n{example.input.rstrip()}\n\nExample output\n{example.output.rstrip()}")
    if fields.get("note"):
        parts.append(f"Note\n{fields['note']}")
    return "\n\n".join(parts)


def _time_limit(value: Any) -> float | None:
    if isinstance(value, dict):  # CodeContests
        return (value.get("seconds") or 0) + (value.get("nanos") or 0) / 1e9 or None
    seconds = _quantity(value, _SECONDS, "time_limit")
    has_unit = str(value).strip()[-1:].isalpha()
    if seconds and seconds > _MAX_SECONDS_WITHOUT_UNIT and not has_unit:
        raise ValueError(f"the field time_limit is {seconds:g}, which may be milliseconds. Add the unit s or ms")
    return seconds


def _memory_limit(fields: Fields) -> float | None:
    """Return the limit in MiB. Less than one is no memory limit: TACO has CodeChef's limit on the source there."""
    if fields.get("memory_limit_bytes"):
        limit = _quantity(fields["memory_limit_bytes"], {"": 2**-20}, "memory_limit_bytes")
    else:
        limit = _quantity(fields.get("memory_limit"), _MEBIBYTES, "memory_limit")
    return limit if limit and limit >= 1 else None


def _quantity(value: Any, units: dict[str, float], name: str) -> float | None:
    """Read a number, or text with one of the `units`. Of a range it takes the upper end, and 0 means no limit."""
    if value is None or value == "":
        return None
    found = _QUANTITY.fullmatch(str(value).strip().lower())
    spellings = [found["unit"], found["unit"].removesuffix("s")] if found else []
    factors = [units[unit] for unit in spellings if unit in units]
    if not (found and factors):
        raise ValueError(f"the field {name} is {value!r:.60}, which is not a number, or one with a known unit")
    return float(found["number"]) * factors[0] or None


def _tolerance(given: Any, statement: str) -> Any:
    """Return the row's tolerance, or else the statement's. Expected outputs are rounded, so that one has a floor."""
    if given is not None:
        return given
    stated = _STATED_ERROR.search(statement)
    return max(10.0 ** -int(stated["exponent"]), DEFAULT_TOLERANCE) if stated else None


def _first_solution(fields: Fields, name: str) -> str | None:
    """Return a reply with the first Python 3 program of a field of solutions, or else with the first in C++."""
    solutions = fields.get(name)
    if isinstance(solutions, str) and solutions.strip():  # APPS and TACO have a list of Python programs, as JSON.
        try:
            solutions = json.loads(solutions)
        except ValueError as error:
            raise ValueError(f"the field {name} cannot be read: {error}") from None
    if isinstance(solutions, list) and solutions:
        return fenced(str(solutions[0]), "python")
    if isinstance(solutions, dict):
        for number, language in _CODE_CONTESTS_LANGUAGES.items():
            if number in solutions["language"]:
                return fenced(solutions["solution"][solutions["language"].index(number)], language)
    return None
