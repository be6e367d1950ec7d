"""`verl-lite score`: runs given responses through the reward workers that training uses."""

import argparse
import asyncio
import contextlib
import json
from collections import deque
from dataclasses import replace

from verl_lite.config.compose import compose
from verl_lite.config.reward_checks import locate_reward
from verl_lite.config.schema import Config
from verl_lite.config.sources import map_parts, parse_config
from verl_lite.data.files import read_rows
from verl_lite.data.task import Task, parse_task
from verl_lite.errors import UsageError
from verl_lite.reward.function import BUILT_INS
from verl_lite.reward.scorers import Scorers
from verl_lite.trajectory import Sequence, Verdict

_MAX_AHEAD = 4096  # rows that may be scored before the one that is printed next


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="verl-lite score", description="Prints a JSON line for each row, in order.")
    parser.add_argument("file", metavar="FILE", help="JSONL or parquet; each row is a task with a `response`")
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", help="as for train; reward.fn is required")
    options = parser.parse_args(arguments)

    values = compose(options.overrides)
    values["model"]["path"] = values["model"]["path"] or "unused"
    config = parse_config(values)
    config = replace(config, data=replace(config.data, val_files=[]))
    episodes = _read(options.file, config)
    named = {task.source: own for task, _ in episodes if (own := config.data.sources.get(task.source))}
    config = replace(config, data=replace(config.data, sources=named))
    asyncio.run(_score(episodes, map_parts(config, lambda part: replace(part, reward=locate_reward(part.reward)))))


def _read(file: str, config: Config) -> list[tuple[Task, Sequence]]:
    """In a mix, a row's data_source names the source whose keys score it."""
    episodes, parts = [], config.parts()
    for place, row in read_rows(file, "FILE"):
        if not isinstance(response := row.get("response"), str):
            raise UsageError(f"{place}: the field response is missing or is not text")
        rest = {name: value for name, value in row.items() if name != "response"}
        if not (part := parts.get(config.part_of(str(row.get("data_source"))))):
            raise UsageError(f"{place}: the field data_source must be one of {', '.join(config.data.sources)}")
        task = parse_task(rest, place, part.data, needs_answer=part.reward.fn in BUILT_INS, needs_prompt=False)
        episodes.append((task, Sequence((*task.prompt, {"role": "assistant", "content": response}), response=response)))
    if not episodes:
        raise UsageError(f"there are no rows in {file}")
    return episodes


async def _score(episodes: list[tuple[Task, Sequence]], config: Config) -> None:
    pool = Scorers(config)
    scoring: deque[asyncio.Task[Verdict]] = deque()
    try:
        await pool.start()
        with contextlib.suppress(BrokenPipeError):  # as under `| head`
            for episode in episodes:
                scoring.append(asyncio.create_task(pool.score(*episode)))
                if len(scoring) >= _MAX_AHEAD:
                    _print(await scoring.popleft())
            while scoring:
                _print(await scoring.popleft())
    finally:
        for task in scoring:
            task.cancel()
        await pool.close()


def _print(verdict: Verdict) -> None:
    details = {name: value for name, value in (("error", verdict.error), ("extra", verdict.extra)) if value}
    print(json.dumps({"score": verdict.score, "status": verdict.status} | details), flush=True)
