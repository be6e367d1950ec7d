"""Finds the tests in a row, in each of the shapes in which data sets publish them."""

import base64
import io
import json
import pickle
import zlib
from collections.abc import Mapping
from typing import Any

from .rows import Case, Ungradable

TEST_FIELDS = (
    "tests",  # ours
    "input_output",  # APPS and TACO
    "public_tests",  # CodeContests
    "private_tests",
    "generated_tests",
    "official_tests",  # open-r1/codeforces
    "public_test_cases",  # LiveCodeBench
    "private_test_cases",
)
CALLS_A_FUNCTION = "its tests call a function, and do not use standard input and output"
_MAX_UNPACKED_BYTES = 2**30


def cases_in(fields: Mapping[str, Any], ground_truth: Any) -> list[Case]:
    """Return the row's tests, each once. verl's rows have them as their `ground_truth`."""
    # In open-r1/codeforces, generated_tests only counts tests that are in other files.
    values = {name: fields[name] for name in TEST_FIELDS if isinstance(fields.get(name), str | list | dict)}
    if not values and _may_hold_tests(ground_truth):
        values = {"ground_truth": ground_truth}
    return read_cases(values)


def read_cases(values: Mapping[str, Any]) -> list[Case]:
    """Return the tests in all these fields, each once."""
    pairs = []
    for name, value in values.items():
        try:
            pairs += _pairs(_decoded(value, is_packed=name == "private_test_cases"))
        except Ungradable:
            raise
        except (ValueError, zlib.error, pickle.UnpicklingError, EOFError) as error:
            raise ValueError(f"the field {name} cannot be read: {error}") from None
    return [Case(input=given, output=expected) for given, expected in dict.fromkeys(pairs)]


def _may_hold_tests(ground_truth: Any) -> bool:
    """Return whether a ground truth is meant as tests. verl's files often have maths rows among the problems."""
    return isinstance(ground_truth, dict | list) or (isinstance(ground_truth, str) and '"input' in ground_truth)


class _TextUnpickler(pickle.Unpickler):
    """An unpickler that builds plain values only, so that a data set cannot run code here."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it holds a {module}.{name}, and must hold only text")


def _decoded(value: Any, is_packed: bool) -> Any:
    """Return the value of a field that may be JSON text. LiveCodeBench also pickles and compresses that text."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return []
    if is_packed and not value.lstrip().startswith("["):
        pickled = zlib.decompressobj().decompress(base64.b64decode(value), _MAX_UNPACKED_BYTES)
        value = str(_TextUnpickler(io.BytesIO(pickled)).load())
    return json.loads(value, parse_int=str, parse_float=str)  # A number stays as it was written, however long.


def _pairs(tests: Any) -> list[tuple[str, str]]:
    """Return the input and the output of each test, given a list of tests, or a list of inputs and one of outputs."""
    if isinstance(tests, dict):
        if tests.get("fn_name"):
            raise Ungradable(CALLS_A_FUNCTION)
        inputs = tests.get("inputs", tests.get("input"))
        outputs = tests.get("outputs", tests.get("output"))
        if not (isinstance(inputs, list) and isinstance(outputs, list)):
            raise ValueError("it needs the lists inputs and outputs")
        if len(inputs) != len(outputs):
            raise Ungradable("its inputs and its outputs differ in number")
        return [(_text(given), _text(expected)) for given, expected in zip(inputs, outputs, strict=True)]
    if not (isinstance(tests, list) and all(isinstance(test, dict) for test in tests)):
        raise ValueError("it must be a list of objects with an input and an output")
    if any(test.get("testtype") == "functional" or test.get("fn_name") for test in tests):
        raise Ungradable(CALLS_A_FUNCTION)
    return [(_text(test.get("input")), _text(test.get("output"))) for test in tests]


def _text(value: Any) -> str:
    """Return an input or an output as text with Unix line ends. APPS gives some as lists of lines."""
    lines = value if isinstance(value, list) else [value]
    if not all(type(line) in (str, int, float) for line in lines):
        raise Ungradable("a test's input or output is missing, or is not text")
    return "\n".join(map(str, lines)).replace("\r\n", "\n")
