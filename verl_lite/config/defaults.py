"""Where the shipped configs are, and their defaults without Hydra."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from verl_lite.config.schema import Config
from verl_lite.config.sources import parse_config

_PACKAGE = Path(__file__).parents[1]
# A wheel has conf/ and recipes/ inside the package; a checkout has them beside it.
_ROOT = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent
CONF_DIR, RECIPES_DIR = _ROOT / "conf", _ROOT / "recipes"


def default_values() -> dict[str, Any]:
    values: dict[str, Any] = yaml.safe_load((CONF_DIR / "config.yaml").read_bytes())
    del values["defaults"], values["hydra"]
    return values


def default_config(overrides: Mapping[str, Any]) -> Config:
    """For running the trainer or the torch engine where only torch and transformers are. Keys are dotted."""
    values = default_values()
    for key, value in {"model.path": "unused", "reward.fn": "math", **overrides}.items():
        *sections, name = key.split(".")
        section = values
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = value
    return parse_config(values)
