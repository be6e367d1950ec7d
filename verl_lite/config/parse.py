"""Builds the schema's dataclasses from nested dicts.

It uses the standard library alone, so that the trainer and the engines can be configured on a machine
that has only torch and transformers.
"""

import dataclasses
import difflib
import math
from collections.abc import Callable, Iterable
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from verl_lite.core.errors import UsageError
from verl_lite.core.problems import Problems

T = TypeVar("T")
_KINDS = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}


@dataclasses.dataclass(frozen=True)
class Rule:
    """A condition on a value, with the words that complete "KEY must be …"."""

    text: str
    holds: Callable[[Any], bool]


def parse(schema: type[T], values: object, key: str = "") -> T:
    """Return `values` as a `schema`. Refuse all unknown keys, and all values of the wrong type or range."""
    return cast(T, _parse(schema, values, key))


def key_types(schema: Any) -> dict[str, Any]:
    """Return the type of each key of a section. A field with a default is derived from the keys, and is not one."""
    hints = get_type_hints(schema, include_extras=True)
    fields = dataclasses.fields(schema)
    return {field.name: hints[field.name] for field in fields if field.default is dataclasses.MISSING}


def did_you_mean(name: str, names: Iterable[str], prefix: str = "") -> str:
    """Return the end of a message that suggests the closest of `names`, or "" if none is close."""
    matches = difflib.get_close_matches(name, list(names), n=1)
    return f"; did you mean {prefix}{matches[0]}?" if matches else ""


def _parse(hint: Any, value: Any, key: str) -> Any:
    origin = get_origin(hint)
    args = get_args(hint)
    if origin in (Union, UnionType):  # The only unions are `X | None` and `X | tuple[X, ...] | None`.
        if isinstance(value, list | tuple) and get_origin(args[1]) is tuple:
            return tuple(_parse(args[0], item, key) for item in value) or None
        return None if value is None else _parse(args[0], value, key)
    if origin is Annotated:
        rule = args[1]
        parsed = _parse(args[0], value, key)
        _require(rule.holds(parsed), key, rule.text, value)
        return parsed
    if origin is Literal:
        _require(value in args, key, f"one of {', '.join(args)}", value)
        return value
    if origin is list:
        if value is None:
            return []
        items = value if isinstance(value, list) else [value]  # A lone value is a list of one.
        return [_parse(args[0], item, key) for item in items]
    if origin is dict:
        _require(isinstance(value, dict), key, "a mapping", value)
        if args[1] is Any:
            return value
        return {name: _parse(args[1], item, f"{key}.{name}") for name, item in value.items()}
    if dataclasses.is_dataclass(hint):
        _require(isinstance(value, dict), key, "a mapping", value)
        return _parse_section(hint, value, key)
    return _parse_scalar(hint, value, key)


def _parse_section(schema: Any, values: dict[str, Any], section: str) -> Any:
    hints = key_types(schema)
    prefix = f"{section}." if section else ""
    unknown = [str(name) for name in values if name not in hints]
    Problems(f"unknown key {prefix}{name}{did_you_mean(name, hints, prefix)}" for name in unknown).raise_any()
    problems = Problems()
    fields = {}
    for name, hint in hints.items():
        with problems.collecting():
            fields[name] = _parse(hint, values.get(name), prefix + name)
    problems.raise_any()
    return schema(**fields)


def _parse_scalar(kind: type, value: Any, key: str) -> Any:
    if value is None:
        raise UsageError(f"{key} is required: add {key}=…")
    if type(value) is int and kind in (float, str):
        value = kind(value)
    finite = not isinstance(value, float) or math.isfinite(value)
    _require(finite and type(value) is kind, key, _KINDS[kind], value)
    return value


def _require(holds: bool, key: str, wanted: str, value: object) -> None:
    if not holds:
        raise UsageError(f"{key} must be {wanted}, not {value!r}")
