"""`verl-lite train`: a Hydra app, so that --cfg, --multirun and --config-dir work."""

import argparse
import os
import sys

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from verl_lite.cli.exits import exit_on_error
from verl_lite.config.checks import training_config
from verl_lite.config.compose import compose, hydra_errors, register_recipes, resolve
from verl_lite.config.defaults import CONF_DIR
from verl_lite.config.keys import is_foreign, key_of
from verl_lite.config.verl_arguments import PRESET, for_hydra


def run(arguments: list[str]) -> None:
    arguments = for_hydra(arguments)
    if overrides := _verl_line_to_show(arguments):
        print(OmegaConf.to_yaml(compose(overrides)), end="")
        return
    register_recipes()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then lets errors through, instead of printing a traceback
    sys.argv = ["verl-lite train", *arguments]
    with hydra_errors():
        hydra.main(str(CONF_DIR), "config", version_base="1.3")(_job)()


def _verl_line_to_show(arguments: list[str]) -> list[str]:
    """The overrides, if `--cfg job` is asked of them. Hydra would print verl's keys beside ours, untranslated."""
    parser = argparse.ArgumentParser(prog="verl-lite train", add_help=False, allow_abbrev=False)
    parser.add_argument("--cfg", "-c")
    parser.add_argument("--resolve", action="store_true")
    if not (PRESET in arguments or any(is_foreign(key_of(argument)) for argument in arguments)):
        return []
    options, rest = parser.parse_known_args(arguments)
    return rest if options.cfg == "job" and not any(argument.startswith("-") for argument in rest) else []


@exit_on_error()  # before Hydra sees the error and echoes the overrides, which may hold secrets
def _job(values: DictConfig) -> None:
    hydra_config = HydraConfig.get()
    job = hydra_config.job.num if hydra_config.mode == RunMode.MULTIRUN else None
    with hydra_errors():
        config = training_config(resolve(values, hydra_config.overrides.task), job)

    from verl_lite.launch import launch  # after the checks, because it takes seconds

    launch(config)
