"""Composes the values with Hydra: the defaults, a recipe, a preset, the hardware, then the user's overrides."""

import argparse
import contextlib
import functools
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from verl_lite.compat.verl.arguments import for_hydra
from verl_lite.compat.verl.translation import take_foreign, translate
from verl_lite.config.defaults import CONF_DIR, RECIPES_DIR, default_values
from verl_lite.config.environment import note_references, watch_environment
from verl_lite.config.hiding import protect, redact_overrides, refuse_hidden
from verl_lite.config.keys import GROUPS, is_our_key, is_typed, key_of, leaves
from verl_lite.config.parse import did_you_mean
from verl_lite.config.recipes import read_recipes
from verl_lite.config.references import REFERENCES
from verl_lite.config.schema import SAMPLING_KEYS, SOURCE_DATA_KEYS
from verl_lite.config.sources import RUN_WIDE, merged
from verl_lite.core.errors import UsageError
from verl_lite.core.problems import Problems
from verl_lite.core.redaction.shapes import looks_random
from verl_lite.preflight.settings.checks import training_config
from verl_lite.preflight.settings.unknown_keys import describe_unknown, take_unknown
from verl_lite.preflight.settings.values import value_problems

log = logging.getLogger(__name__)


@functools.cache
def register_recipes() -> None:
    """Make each recipe an option of the `recipe` group."""
    watch_environment()
    OmegaConf.register_new_resolver("recipe_dir", lambda name: str(RECIPES_DIR / name))
    OmegaConf.register_new_resolver("share_of", _share_of)
    OmegaConf.register_new_resolver("if_hub", lambda files, value: value if str(files).startswith("hf://") else None)
    for name, values in read_recipes().items():
        ConfigStore.instance().store(name, OmegaConf.create(values), group="recipe", package="_global_")


def _share_of(share: float, count: object) -> int:
    return round(share * count) if isinstance(count, int) else 0  # Parsing reports a count that is none.


def compose(overrides: Sequence[str] | Mapping[str, Any]) -> dict[str, Any]:
    """Return the resolved values, from KEY=VALUE strings or from a mapping with nested or dotted keys."""
    register_recipes()
    REFERENCES.clear()
    values: Mapping[str, Any] = {}
    if isinstance(overrides, Mapping):
        values = _plain(overrides) if isinstance(overrides, DictConfig) else overrides
        overrides = [f"{group}={values[group]}" for group in GROUPS if values.get(group)]
    keys = [key for key, _ in leaves(values) if key not in GROUPS]
    overrides = _without_flags(for_hydra(overrides, keys))
    outer = GlobalHydra.instance().hydra  # The caller may be a Hydra app too.
    GlobalHydra.instance().clear()
    try:
        with hydra_errors(overrides), hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
            config = hydra.compose("config", overrides)
            OmegaConf.set_struct(config, False)  # `resolve` refuses unknown keys itself, with a suggestion.
            for key, value in values.items():
                if key not in GROUPS:
                    OmegaConf.update(config, key, value)
            return resolve(config, [*overrides, *keys])
    finally:
        GlobalHydra.instance().hydra = outer


def compose_for_evaluation(overrides: Sequence[str] | Mapping[str, Any]) -> dict[str, Any]:
    """An evaluation samples as validation does. A given rollout.n or the like would be ignored, so it is copied."""
    values = compose(overrides)
    given = [key for key, _ in leaves(overrides)] if isinstance(overrides, Mapping) else list(map(key_of, overrides))
    for name in SAMPLING_KEYS:
        if f"rollout.{name}" in given and f"rollout.val_kwargs.{name}" not in given:
            values["rollout"]["val_kwargs"][name] = values["rollout"][name]
    return values


def _without_flags(arguments: list[str]) -> list[str]:
    """Turn --config-dir into an override, and refuse other flags. Only `train` is a Hydra app, which reads them."""
    parser = argparse.ArgumentParser("verl-lite", add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", dest="folder")
    options, rest = parser.parse_known_args(arguments)
    flags = [argument for argument in rest if argument.startswith("-")]
    if flags:
        raise UsageError(f"{key_of(flags[0])} is not a flag of this command. Of Hydra's, it takes --config-dir")
    return [*rest, f"hydra.searchpath=['file://{os.path.abspath(options.folder)}']"] if options.folder else rest


def resolve(config: DictConfig, overrides: Sequence[str]) -> dict[str, Any]:
    """Return plain values that have only our keys. `overrides` are those that `config` was composed with."""
    values = _plain(config)
    foreign = take_foreign(values)
    protect(values)
    _expand_recipes(values)
    unknown = take_unknown(values)
    problems = Problems(unknown)
    with problems.collecting():
        translate(values, foreign, overrides)
    if problems.messages:
        protect(values)
        problems.messages += _further_problems(values, has_unknown_keys=bool(unknown))
    problems.raise_any()
    refuse_hidden(values)
    protect(values)  # verl's keys may have added secrets.
    return values


def _further_problems(values: dict[str, Any], *, has_unknown_keys: bool) -> list[str]:
    """Return what later checks would refuse, without what may only follow from a key that is misspelt or refused."""
    problems = Problems(value_problems(values))
    if not has_unknown_keys:
        with problems.collecting():
            training_config(values)
    return [message for message in problems.messages if " is required" not in message]


def _plain(config: DictConfig) -> dict[str, Any]:
    """Return the config as nested dicts with its interpolations resolved, and record those that read variables."""
    written = cast(dict[str, Any], OmegaConf.to_container(config))
    resolved = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    note_references(written, resolved)
    return resolved


def _expand_recipes(values: dict[str, Any]) -> None:
    """Replace each source's `recipe` key by the keys of that recipe. What the source sets itself wins."""
    sources = values["data"].get("sources") if isinstance(values.get("data"), dict) else None
    if not isinstance(sources, dict):  # Parsing reports it.
        return
    for name, source in sources.items():
        if not (isinstance(source, dict) and "recipe" in source):
            continue
        key = f"data.sources.{name}"
        recipe = _as_source(str(source.pop("recipe")), key)
        sources[name] = merged(recipe, source)
        defaults = default_values()
        # A source has the keys of `data` beside its sections, so the top level is given the same shape.
        for setting in _shadowed(recipe, source, values | values["data"], defaults | defaults["data"]):
            log.warning("The source %s keeps its recipe's %s. To change it, set +%s.%s.", name, setting, key, setting)


def _shadowed(recipe: dict[str, Any], source: Any, top_level: Any, defaults: Any) -> Iterator[str]:
    """Yield the keys that the user changed at the top level, and that a recipe sets otherwise for its source."""
    source = source if isinstance(source, dict) else {}
    top_level = top_level if isinstance(top_level, dict) else {}
    defaults = defaults if isinstance(defaults, dict) else {}
    for name, value in recipe.items():
        if isinstance(value, dict):
            for inner in _shadowed(value, source.get(name), top_level.get(name), defaults.get(name)):
                yield f"{name}.{inner}"
        elif name not in (*source, "env", "fn", "val_files") and top_level.get(name) not in (defaults.get(name), value):
            yield name


def _as_source(recipe: str, key: str) -> dict[str, Any]:
    """Return those of a recipe's keys that a source can have."""
    recipes = read_recipes()
    names = list(recipes)
    if recipe not in names:
        suggestion = did_you_mean(recipe, names)
        raise UsageError(f"{key}.recipe must be one of {', '.join(names)}, not {recipe!r}{suggestion}")
    register_recipes()
    recipe_config = OmegaConf.create(recipes[recipe])
    values = cast(dict[str, Any], OmegaConf.to_container(recipe_config, resolve=True))
    data = values["data"]
    source = {name: data[name] for name in (*SOURCE_DATA_KEYS, "val_files") if name in data}
    # A recipe says in full how it is scored, so it must not inherit the top level's environment or reward function.
    sections = {"agent": {"env": None}, "reward": {"fn": None}}
    sections = merged(sections, {name: values[name] for name in ("agent", "sandbox", "reward") if name in values})
    for section, settings in RUN_WIDE.items():
        sections[section] = {name: value for name, value in sections[section].items() if name not in settings}
    return source | sections | {"files": data.get("train_files")}


@contextlib.contextmanager
def hydra_errors(overrides: Sequence[str]) -> Iterator[None]:
    """Turn Hydra's complaints about the user's overrides into usage errors, which do not quote a value."""
    try:
        yield
    except OverrideParseException as error:
        raise UsageError(
            f"cannot read {_name_override(error.override)}. Write KEY=VALUE, "
            "and quote a value with unusual characters: \"KEY='VALUE'\""
        ) from None
    except (HydraException, OmegaConfBaseException) as error:
        raise UsageError(redact_overrides(_reworded(error), overrides)) from None


def _name_override(override: str) -> str:
    """Name an override by its key. A word that is not like a key may be a piece of a password, and is left out."""
    key = key_of(override)
    is_like_a_key = re.fullmatch(r"[\w/]+(\.[\w/-]+)+", key) and not looks_random(key)
    return f"the override of {key}" if is_like_a_key or key in GROUPS else "one of the arguments"


def _reworded(error: Exception) -> str:
    """Return Hydra's message in our words. Hydra itself would advise adding a misspelt key with `+`."""
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return f"{group} must be one of {', '.join(error.options)}, not {name!r}{did_you_mean(name, error.options)}"
    text = str(error).partition("Config search path:")[0].strip()
    absent = re.match(r"Could not override '([^']+)'\.\s+To append", text)
    if not absent:
        return text
    key = absent[1]
    if not is_our_key(key):
        return describe_unknown(key)
    # It is an entry of a free-form mapping, so only the mapping's present entries can show that it is misspelt.
    section, _, name = str(getattr(error.__cause__, "full_key", None) or key).rpartition(".")
    entries = getattr(error.__cause__, "parent_node", None) or ()
    suggestion = did_you_mean(name, list(map(str, entries)), f"{section}.")
    if suggestion and is_typed(key):  # A source's name is misspelt, and a plus would only add a source without files.
        return f"{section} has no entry {name}{suggestion}"
    return f"{section} has no entry {name}{suggestion or '.'} To add one, write +{key}=…"
