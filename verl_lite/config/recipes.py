"""Reads the recipes that come with the package.

recipes/NAME/config.yaml is the recipe NAME. A VARIANT.yaml beside it is the recipe NAME_VARIANT, if its key `extends`
names the recipe whose keys it changes.
"""

import functools
from typing import Any

import yaml

from verl_lite.config.defaults import RECIPES_DIR
from verl_lite.config.sources import merged


@functools.cache
def read_recipes() -> dict[str, dict[str, Any]]:
    """Return the keys of each recipe by its name, with unresolved interpolations. Callers must not change them."""
    written = {}
    for file in sorted(RECIPES_DIR.glob("*/*.yaml")):
        values = yaml.safe_load(file.read_bytes())
        if file.stem == "config":
            written[file.parent.name] = values
        elif "extends" in values:
            written[f"{file.parent.name}_{file.stem}"] = values
    return {name: _with_inherited_keys(name, written) for name in sorted(written)}


def _with_inherited_keys(name: str, written: dict[str, dict[str, Any]]) -> dict[str, Any]:
    values = dict(written[name])
    base = values.pop("extends", None)
    return merged(_with_inherited_keys(base, written), values) if base else values
