"""`verl-lite train`: a Hydra app, so that --cfg, --multirun and --config-dir work."""

import argparse
import contextlib
import io
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from verl_lite.cli.arguments import refuse_unknown_flags
from verl_lite.cli.exits import exit_on_error
from verl_lite.compat.verl.arguments import PRESET, for_hydra, is_foreign
from verl_lite.config.defaults import CONF_DIR
from verl_lite.config.hiding import hide, redact_overrides
from verl_lite.config.keys import GROUPS, key_of
from verl_lite.config.recipes import read_recipes
from verl_lite.config.references import REFERENCES
from verl_lite.core.redaction.streams import redacted_output
from verl_lite.preflight.settings.checks import training_config
from verl_lite.preflight.settings.compose import compose, hydra_errors, register_recipes, resolve


def run(arguments: list[str]) -> None:
    """Train, or answer one of Hydra's flags. What Hydra prints is redacted, since it may quote secrets."""
    arguments = for_hydra(arguments)
    sys.argv = ["verl-lite train"]
    options, unknown = get_args_parser().parse_known_intermixed_args(arguments)
    refuse_unknown_flags(unknown)
    flags = [argument for argument in arguments if argument not in options.overrides]
    if options.cfg:
        _show_config(options, flags)
    elif options.help:
        print(_help())
        _show_config(argparse.Namespace(**vars(options) | {"cfg": "job"}), ["--cfg", "job"])
    elif options.info:
        printed = _printed_by_hydra([*options.overrides, *flags])
        print(redact_overrides(printed, options.overrides), end="")
    elif options.shell_completion:
        _run_hydra(arguments)
    else:
        with _without_hydras_files() as settings:
            _run_hydra([*options.overrides, *settings, *flags])


def _help() -> str:
    """Return what --help prints above the config. Hydra's own help takes seconds, as it copies each recipe 64 times."""
    options = {group: sorted(path.stem for path in (CONF_DIR / group).glob("*.yaml")) for group in GROUPS}
    options["recipe"] = sorted(read_recipes())
    groups = "".join(f"{group}: {', '.join(names)}\n" for group, names in options.items())
    return (
        "usage: verl-lite train [GROUP=OPTION…] [KEY=VALUE…]\n\n"
        "It is a Hydra app, and --hydra-help lists flags such as --cfg and --multirun.\n\n"
        f"== Groups ==\n{groups}\n== Keys ==\n"
    )


def _show_config(options: argparse.Namespace, flags: list[str]) -> None:
    """Print the config for --cfg as a run would store it, without secrets."""
    overrides = options.overrides
    is_verl = PRESET in overrides or any(is_foreign(key_of(override)) for override in overrides)
    if is_verl and options.cfg == "job" and not (options.package or options.config_dir or options.config_name):
        values = compose(overrides)  # Hydra would print verl's keys beside ours, untranslated.
    else:
        REFERENCES.clear()
        printed = _printed_by_hydra([*overrides, *flags])
        # Under --package it may be a lone value, which is no YAML document for OmegaConf.
        indented = "".join(f"  {line}" for line in printed.splitlines(keepends=True))
        document: Any = OmegaConf.to_container(OmegaConf.create(f"value:\n{indented}"))
        values = document["value"]
    key = "" if options.package in (None, "_global_") else options.package
    redacted = hide(REFERENCES.restore(values, key), key)
    print(OmegaConf.to_yaml(redacted).rstrip() if isinstance(redacted, dict | list) else redacted)


def _printed_by_hydra(arguments: list[str]) -> str:
    """Run Hydra, and return its output instead of printing it."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            _run_hydra(arguments)
        except SystemExit as stop:
            if stop.code:
                raise
    return printed.getvalue()


@contextlib.contextmanager
def _without_hydras_files() -> Iterator[list[str]]:
    """Yield the overrides under which Hydra keeps no copy of the config, which would have every secret in it.

    No setting turns multirun.yaml off, so it is a link to the null device.
    """
    with tempfile.TemporaryDirectory(prefix="verl-lite-sweep-") as folder:
        Path(folder, "multirun.yaml").symlink_to(os.devnull)
        callback = f"{{_target_:{__name__}.SweepRecordMover,folder:'{folder}'}}"
        yield ["hydra.output_subdir=null", f"+hydra.callbacks.sweep_record={callback}"]


class SweepRecordMover(Callback):
    """Makes the sweeper write multirun.yaml into `folder`. Each job still gets the user's hydra.sweep.dir."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        with read_write(config.hydra.sweep):
            config.hydra.sweep.dir = self._folder


def _run_hydra(arguments: list[str]) -> None:
    register_recipes()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then lets errors through, instead of printing a traceback.
    sys.argv = ["verl-lite train", *arguments]
    with hydra_errors(arguments):
        hydra.main(str(CONF_DIR), "config", version_base="1.3")(_job)()


@exit_on_error()  # This exits before Hydra sees the error and echoes the overrides.
def _job(values: DictConfig) -> None:
    """Train with one composed config. Under --multirun, Hydra calls this once for each."""
    hydra_config = HydraConfig.get()
    job = hydra_config.job.num if hydra_config.mode == RunMode.MULTIRUN else None
    overrides = OmegaConf.to_container(hydra_config.overrides.task)  # These are as typed, and not resolved.
    assert isinstance(overrides, list)
    REFERENCES.clear()
    with hydra_errors(overrides):
        config = training_config(resolve(values, overrides), job)

    # This import takes seconds, so a mistake in the arguments is reported before it.
    from verl_lite.train.launch import launch

    with redacted_output():  # Here stdout is a log too, with what the workers print.
        launch(config)
