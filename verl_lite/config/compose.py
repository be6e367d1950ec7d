"""Composition by Hydra: the defaults, a recipe, a preset, the hardware, then the user's overrides."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from verl_lite.config.defaults import CONF_DIR, RECIPES_DIR
from verl_lite.errors import UsageError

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
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=True))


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
