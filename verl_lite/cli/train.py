"""`verl-lite train`: a Hydra app, so that --cfg, --multirun and --config-dir work."""

import os
import sys

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from verl_lite.cli.exits import exit_on_error
from verl_lite.config.checks import training_config
from verl_lite.config.compose import hydra_errors, register_recipes, resolve
from verl_lite.config.defaults import CONF_DIR


def run(arguments: list[str]) -> None:
    register_recipes()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then lets errors through, instead of printing a traceback
    sys.argv = ["verl-lite train", *arguments]
    with hydra_errors():
        hydra.main(str(CONF_DIR), "config", version_base="1.3")(_job)()


@exit_on_error()  # before Hydra sees the error and echoes the overrides, which may hold secrets
def _job(values: DictConfig) -> None:
    hydra_config = HydraConfig.get()
    job = hydra_config.job.num if hydra_config.mode == RunMode.MULTIRUN else None
    with hydra_errors():
        config = training_config(resolve(values), job)

    from verl_lite.launch import launch  # after the checks, because it takes seconds

    launch(config)
