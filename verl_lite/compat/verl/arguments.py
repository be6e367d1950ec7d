"""Makes a verl command line one that Hydra can compose with our config. translation.py gives it meaning."""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import OmegaConf

from verl_lite.compat.verl.keys import MODEL, row_of
from verl_lite.config.keys import GROUPS, VERL_PREFIX, enclosing_keys, is_our_key, key_of, leaves, our_keys
from verl_lite.core.errors import UsageError

MODEL_PATH = f"{MODEL}.path"  # Every verl script sets this key, so it marks a command line as verl's.
PRESET = "preset=verl"
_BASES = ("ppo_trainer", "ppo_megatron_trainer")  # verl's own configs, for which the preset stands


def for_hydra(arguments: Sequence[str], other_keys: Sequence[str] = ()) -> list[str]:
    """Return the arguments with verl's keys marked as additions, and with verl's preset if they imply it.

    Hydra's flags may be among `arguments`. `other_keys` are the keys that the caller sets after composing.
    """
    arguments = _with_config_file(list(arguments))
    keys = [*map(key_of, arguments), *other_keys]
    is_verl = MODEL_PATH in keys or PRESET in arguments
    # Hydra would stop at the first key that does not exist. Its flags may bring further groups, or only print.
    reports_unknown = not any(argument.startswith(("-", "hydra.searchpath")) for argument in arguments)

    def forced(argument: str) -> str:
        # `++` sets a key whether or not it exists. A script's `+` says only that verl's config lacks the key.
        key = key_of(argument)
        adds_our_key = is_verl and argument.startswith("+") and is_our_key(key)
        is_forced = is_foreign(key) or adds_our_key or (reports_unknown and _is_unknown(key))
        return f"++{argument.lstrip('+')}" if is_forced else argument

    changed = [forced(argument) if "=" in argument else argument for argument in arguments]
    if MODEL_PATH in keys and "preset" not in keys:
        changed.insert(_first_override(changed), PRESET)  # Hydra wants no flag between two overrides.
    return changed


def _is_unknown(key: str) -> bool:
    """Return whether this is a plain key that is neither ours nor Hydra's, and lies under none that takes a value."""
    is_plain = re.fullmatch(r"\w+(\.\w+)*", key) and key.partition(".")[0] not in (*GROUPS, "hydra")
    return bool(is_plain) and not is_our_key(key) and our_keys().isdisjoint(enclosing_keys(key))


def _first_override(arguments: list[str]) -> int:
    """Return the index of the first KEY=VALUE, or 0 if there is none."""
    for index, argument in enumerate(arguments):
        if "=" in argument and not argument.startswith("-"):
            return index
    return 0


def _with_config_file(arguments: list[str]) -> list[str]:
    """Replace --config-path and --config-name by the keys of the file, if it extends verl's config."""
    parser = argparse.ArgumentParser(prog="verl-lite", add_help=False, allow_abbrev=False)
    parser.add_argument("--config-path", "-cp", "--config-dir", "-cd", dest="folder", default=".")
    parser.add_argument("--config-name", "-cn", dest="name")
    if not any(argument.startswith(("--config-", "-cn", "-cp")) for argument in arguments):
        return arguments
    options, rest = parser.parse_known_args(["--cfg" if argument == "-c" else argument for argument in arguments])
    has_verl_keys = any(key_of(argument).startswith(VERL_PREFIX) for argument in rest)
    if not options.name:
        has_path = any(argument.startswith(("--config-path", "-cp")) for argument in arguments)
        return rest if has_verl_keys and has_path else arguments
    name = options.name.removesuffix(".yaml")
    path = Path(options.folder, f"{name}.yaml").expanduser()
    if name in _BASES and not path.is_file():
        return rest
    if not path.is_file():
        if has_verl_keys:
            raise UsageError(f"--config-name: there is no file {path.absolute()}")
        return arguments
    values = _read(path)
    bases = [base for base in values.pop("defaults", None) or () if base != "_self_"]
    looks_like_verl = has_verl_keys or VERL_PREFIX.rstrip(".") in values or any(base in _BASES for base in bases)
    if "config" in bases or not looks_like_verl:  # The file extends our config, so Hydra can read it.
        return arguments
    for base in bases:
        if base not in _BASES:
            raise UsageError(
                f"{path}: its defaults may name only {', '.join(_BASES)} and _self_, not {base}. "
                "Leave --config-name out, and give what you changed as KEY=VALUE"
            )
    values.pop("hydra", None)
    overrides = [f"++{key}={_written(value)}" for key, value in leaves(values) if value != {} and "_target_" not in key]
    index = _first_override(rest)
    return [*rest[:index], *overrides, *rest[index:]]


def _read(path: Path) -> dict[str, Any]:
    try:
        values = OmegaConf.to_container(OmegaConf.load(path))  # Unlike PyYAML, it takes 1e-6 for a number.
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UsageError(f"--config-name: cannot read {path}: {error}") from error
    if not isinstance(values, dict):
        raise UsageError(f"--config-name: {path} must hold a mapping")
    return {str(name): value for name, value in values.items()}


def _written(value: object) -> str:
    """Return the value in the grammar of a Hydra override."""
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    if isinstance(value, dict):
        entries = [f"{name}:{_written(item)}" for name, item in value.items()]
        return "{" + ",".join(entries) + "}"
    return QuotedString(value, Quote.single).with_quotes() if isinstance(value, str) else json.dumps(value)


def is_foreign(key: str) -> bool:
    """Return whether verl has the key and we do not."""
    return not is_our_key(key) and row_of(key) is not None
