"""Which dotted keys exist, and which one a misspelt key was meant to be."""

import dataclasses
import difflib
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, get_args, get_origin

from verl_lite.config.parse import key_types
from verl_lite.config.schema import Config
from verl_lite.config.verl_keys import PREFIX, known_keys, row_of
from verl_lite.errors import UsageError

GROUPS = ("recipe", "preset", "hardware")
_SOURCE = "data.sources.NAME"
_CLOSE_ENOUGH = 0.58


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+")


def leaves(values: Mapping[str, Any], section: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that is not a section, with its dotted key."""
    for name, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from leaves(value, f"{section}{name}.")
        else:
            yield f"{section}{name}", value


def is_own(key: str) -> bool:
    """Whether it is one of our keys or sections, or an entry of a free-form mapping."""
    parts = _generic_parts(key)
    below = (".".join([*parts[:length], "*"]) for length in range(1, len(parts)))
    return ".".join(parts) in _own_names() or any(name in _own_keys() for name in below)


def is_typed(key: str) -> bool:
    """Whether the schema gives its type, as it does not for an entry of a free-form mapping."""
    return ".".join(_generic_parts(key)) in _own_keys() and not key.endswith("*")


def is_foreign(key: str) -> bool:
    """Whether verl has it and we do not."""
    return not is_own(key) and row_of(key) is not None


def refuse_unknown(values: Mapping[str, Any]) -> None:
    for key, _ in leaves(values):
        # Parsing says what a key wants that was given a mapping.
        if not is_own(key) and key.rpartition(".")[0] not in _own_keys():
            raise UsageError(describe_unknown(key))


def describe_unknown(key: str) -> str:
    first, _, rest = key.partition(".")
    is_prefixed = difflib.SequenceMatcher(None, f"{first}.", PREFIX).ratio() > 0.75
    if any(name.startswith(f"{key}.") for name in known_keys()):
        return f"{key} is a section of verl's config: give one of its keys"
    if first == PREFIX[:-1] and is_own(rest):
        return f"unknown key {key}; did you mean {rest}?"
    source = ".".join(["data.sources", *key.split(".")[2:3]])
    own = [name.replace(_SOURCE, source) for name in _own_keys() if _SOURCE not in name or "sou" in key.lower()]
    # Of two that are about as close, the likelier is verl's if it has verl's prefix, and else ours.
    handicaps = dict.fromkeys(known_keys(), 0.1 * (not is_prefixed))
    handicaps |= dict.fromkeys([*GROUPS, *own], 0.1 * is_prefixed)
    ratings = []
    for name, handicap in handicaps.items():
        likeness, meant = _likeness(rest if is_prefixed else key, name.removeprefix(PREFIX))
        ratings.append((handicap - likeness, len(name), PREFIX * name.startswith(PREFIX) + meant))
    if -(best := min(ratings))[0] < _CLOSE_ENOUGH:
        return f"unknown key {key}; `verl-lite train --help` lists the keys"
    return f"unknown key {key}; did you mean {best[2]}?"


def advice(name: str, names: Iterable[str], prefix: str = "") -> str:
    return "".join(f"; did you mean {prefix}{close}?" for close in difflib.get_close_matches(name, list(names), n=1))


def _generic_parts(key: str) -> list[str]:
    """With NAME in the place of a source's name."""
    parts = key.split(".")
    return [*_SOURCE.split("."), *parts[3:]] if key.startswith("data.sources.") else parts


def _likeness(key: str, known: str) -> tuple[float, str]:
    """From 0 to 1, with the key to suggest. The last name counts by itself too, as it may be in the wrong section."""
    entries: list[str] = []
    if known.endswith(".*"):
        depth = known.count(".")
        known, key, entries = known[:-2], ".".join(key.split(".")[:depth]), key.split(".")[depth:]
    (section, _, typed), (own_section, _, name) = key.lower().rpartition("."), known.rpartition(".")
    last = difflib.SequenceMatcher(None, typed, name).ratio()
    words = typed.split("_")
    if set(words) < set(name.split("_")) or (len(words) > 1 and "".join(word[:1] for word in words) == name):
        last = max(last, 0.85)  # as `epochs` is for total_epochs, and `learning_rate` for lr
    if last < 0.4:
        return 0.0, known
    whole = difflib.SequenceMatcher(None, key.lower(), known).ratio()
    return 0.55 * last + 0.4 * whole + 0.05 * (section == own_section), ".".join([known, *entries])


@functools.cache
def _own_keys() -> frozenset[str]:
    """That of a free-form mapping ends in `.*`."""

    def keys(hint: Any, key: str) -> Iterator[str]:
        if dataclasses.is_dataclass(hint):
            for name, own in key_types(hint).items():
                yield from keys(own, f"{key}.{name}".lstrip("."))
        elif get_origin(hint) is dict:
            yield from [f"{key}.*"] if get_args(hint)[1] is Any else keys(get_args(hint)[1], f"{key}.NAME")
        else:
            yield key

    return frozenset([*keys(Config, ""), f"{_SOURCE}.recipe"])


@functools.cache
def _own_names() -> frozenset[str]:
    return frozenset(key.rsplit(".", depth)[0] for key in _own_keys() for depth in range(key.count(".") + 1))
