"""`verl-lite doctor`: whether this machine can train, tried on a tiny random model."""

import argparse
import math
import signal
import sys

from verl_lite.core.errors import UsageError
from verl_lite.doctor.catalog import CHECKS, with_prerequisites


def run(arguments: list[str]) -> None:
    names = [check.name for check in CHECKS]
    parser = argparse.ArgumentParser(
        "verl-lite doctor",
        description="Checks that this machine can train. It downloads nothing, and its output is for a bug report.",
    )
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="rollout.name, trainer.n_gpus_per_node, agent.sandbox, sandbox.image or sandbox.namespace; "
        "or rollout.speculative.method, rollout.kv_offload_gib or rollout.quantization, to try that",
    )
    parser.add_argument(
        "--only",
        action="append",
        choices=names,
        metavar="CHECK",
        help=f"run this check and those that it needs: {', '.join(names)}",
    )
    parser.add_argument("--deadline", type=float, metavar="SECONDS", help="the time for each check, on a slow machine")
    options = parser.parse_intermixed_args(arguments)
    if options.deadline is not None and not 0 < options.deadline < math.inf:
        raise UsageError("--deadline must be a number of seconds above 0")

    # These imports take seconds, and --help should not.
    from verl_lite.doctor.report import examine
    from verl_lite.doctor.settings import read_overrides

    config = read_overrides(options.overrides)
    for number in (signal.SIGTERM, signal.SIGHUP):  # By default, these would skip the clean-up.
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    if not examine(config, with_prerequisites(options.only or names), options.deadline):
        sys.exit(1)
