"""`verl-lite score`: runs given responses through the reward workers or the verifier that training uses."""

import argparse

from verl_lite.cli.arguments import refuse_unknown_flags


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="verl-lite score",
        description="Scores the response in each row, and prints a JSON line for each, in order.",
    )
    parser.add_argument(
        "file", metavar="FILE", help="a file of tasks in any format; each row is a task with a `response`"
    )
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", help="as for train, with reward.fn or agent.env")
    options, unknown = parser.parse_known_args(arguments)
    refuse_unknown_flags(unknown)

    from verl_lite.offline.scoring import score_file  # This import takes seconds, which --help need not wait for.

    score_file(options.file, options.overrides)
