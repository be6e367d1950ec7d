"""Composition by Hydra: the defaults, a recipe, a preset, the hardware, then the user's overrides."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from verl_lite.config.defaults import CONF_DIR, RECIPES_DIR, default_values
from verl_lite.config.schema import SOURCE_DATA_KEYS
from verl_lite.config.sources import RUN_WIDE, merged
from verl_lite.errors import UsageError

log = logging.getLogger(__name__)
_GROUPS = ("recipe", "preset", "hardware")


@functools.cache
def register_recipes() -> None:
    """Makes each recipes/NAME/config.yaml the option NAME of the `recipe` group."""
    OmegaConf.register_new_resolver("recipe_dir", lambda name: str(RECIPES_DIR / name))
    OmegaConf.register_new_resolver("if_hub", lambda files, value: value if str(files).startswith("hf://") else None)
    for file in sorted(RECIPES_DIR.glob("*/config.yaml")):
        ConfigStore.instance().store(file.parent.name, OmegaConf.load(file), group="recipe", package="_global_")


def compose(overrides: Sequence[str] | Mapping[str, Any]) -> dict[str, Any]:
    """The resolved values, from KEY=VALUE strings or from a mapping with nested or dotted keys."""
    values: Mapping[str, Any] = {}
    if isinstance(overrides, Mapping):
        values = resolve(overrides) if isinstance(overrides, DictConfig) else overrides
        overrides = [f"{group}={values[group]}" for group in _GROUPS if values.get(group)]
    register_recipes()
    outer = GlobalHydra.instance().hydra  # the caller may be a Hydra app too
    GlobalHydra.instance().clear()
    try:
        with hydra_errors(), hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
            config = hydra.compose("config", list(overrides))
            OmegaConf.set_struct(config, False)  # parsing names unknown keys, with a suggestion
            for key, value in values.items():
                if key not in _GROUPS:
                    OmegaConf.update(config, key, value)
            return resolve(config)
    finally:
        GlobalHydra.instance().hydra = outer


def resolve(config: DictConfig) -> dict[str, Any]:
    values = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    sources = values["data"].get("sources") if isinstance(values.get("data"), dict) else None
    if not isinstance(sources, dict):  # parsing says so
        return values
    for name, own in sources.items():
        if isinstance(own, dict) and "recipe" in own:
            recipe = _as_source(str(own.pop("recipe")), key := f"data.sources.{name}")
            sources[name] = merged(recipe, own)
            for setting in _shadowed(recipe, own, values | values["data"], (top := default_values()) | top["data"]):
                log.warning(
                    "The source %s keeps its recipe's %s. To change it, set +%s.%s.", name, setting, key, setting
                )
    return values


def _shadowed(recipe: dict[str, Any], own: Any, top: Any, defaults: Any) -> Iterator[str]:
    """The keys that the user changed at the top level, and that a recipe sets otherwise for its source."""
    own, top, defaults = (section if isinstance(section, dict) else {} for section in (own, top, defaults))
    for name, value in recipe.items():
        if isinstance(value, dict):
            yield from (f"{name}.{k}" for k in _shadowed(value, own.get(name), top.get(name), defaults.get(name)))
        elif name not in (*own, "env", "fn", "val_files") and top.get(name) not in (defaults.get(name), value):
            yield name


def _as_source(recipe: str, key: str) -> dict[str, Any]:
    """Those of a recipe's keys that a source can have."""
    names = sorted(file.parent.name for file in RECIPES_DIR.glob("*/config.yaml"))
    if recipe not in names:
        raise UsageError(f"{key}.recipe must be one of {', '.join(names)}, not {recipe!r}")
    register_recipes()
    values = cast(
        dict[str, Any], OmegaConf.to_container(OmegaConf.load(RECIPES_DIR / recipe / "config.yaml"), resolve=True)
    )
    data = values["data"]
    source = {name: data[name] for name in (*SOURCE_DATA_KEYS, "val_files") if name in data}
    sections = {"agent": {"env": None}, "reward": {"fn": None}}  # a recipe's reward is whole without the top level's
    sections = merged(sections, {name: values[name] for name in ("agent", "sandbox", "reward") if name in values})
    for section, settings in RUN_WIDE.items():
        sections[section] = {name: value for name, value in sections[section].items() if name not in settings}
    return source | sections | {"files": data.get("train_files")}


@contextlib.contextmanager
def hydra_errors() -> Iterator[None]:
    """Turns Hydra's complaints about the user's overrides into usage errors."""
    try:
        yield
    except OverrideParseException as error:
        raise UsageError(
            f"cannot read the override {error.override!r}. Write KEY=VALUE, "
            "and quote a value with unusual characters: \"KEY='VALUE'\""
        ) from error
    except (HydraException, OmegaConfBaseException) as error:
        raise UsageError(str(error).partition("Config search path:")[0].strip()) from error
