from pathlib import Path

from verl_lite.config.defaults import default_config

ROOT = Path(__file__).parents[2]


def make_config(overrides=None):
    return default_config(overrides or {})
