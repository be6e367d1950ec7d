"""Configs from the shipped defaults without Hydra, for machines that have only torch and transformers."""

from pathlib import Path

import yaml

from verl_lite.config.parse import parse
from verl_lite.config.schema import Config

ROOT = Path(__file__).parents[2]


def make_config(overrides=None):
    values = yaml.safe_load((ROOT / "conf/config.yaml").read_text())
    del values["defaults"], values["hydra"]
    for key, value in ({"model.path": "unused", "reward.fn": "math"} | (overrides or {})).items():
        *sections, name = key.split(".")
        section = values
        for part in sections:
            section = section[part]
        section[name] = value
    return parse(Config, values)
