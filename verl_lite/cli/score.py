"""`verl-lite score`: runs given responses through the reward workers that training uses."""

import argparse
import asyncio
import contextlib
import json
from collections import deque

from verl_lite.config.compose import compose
from verl_lite.config.parse import parse
from verl_lite.config.reward_checks import locate_reward
from verl_lite.config.schema import Config, DataConfig, RewardConfig
from verl_lite.data.files import read_rows
from verl_lite.data.task import Task, parse_task
from verl_lite.errors import UsageError
from verl_lite.reward.function import BUILT_INS
from verl_lite.reward.pool import RewardPool
from verl_lite.trajectory import Sequence, Verdict

_MAX_AHEAD = 4096  # rows that may be scored before the one that is printed next


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="verl-lite score", description="Prints a JSON line for each row, in order.")
    parser.add_argument("file", metavar="FILE", help="JSONL or parquet; each row is a task with a `response`")
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", help="as for train; reward.fn is required")
    options = parser.parse_args(arguments)

    values = compose(options.overrides)
    values["model"]["path"] = values["model"]["path"] or "unused"
    config = parse(Config, values)
    reward = locate_reward(config.reward)
    asyncio.run(_score(_read(options.file, config.data, needs_answer=reward.fn in BUILT_INS), reward))


def _read(file: str, config: DataConfig, *, needs_answer: bool) -> list[tuple[Task, Sequence]]:
    episodes = []
    for place, row in read_rows(file, "FILE"):
        if not isinstance(response := row.get("response"), str):
            raise UsageError(f"{place}: the field response is missing or is not text")
        rest = {name: value for name, value in row.items() if name != "response"}
        task = parse_task(rest, place, config, needs_answer=needs_answer, needs_prompt=False)
        episodes.append((task, Sequence((*task.prompt, {"role": "assistant", "content": response}), response=response)))
    if not episodes:
        raise UsageError(f"there are no rows in {file}")
    return episodes


async def _score(episodes: list[tuple[Task, Sequence]], config: RewardConfig) -> None:
    pool = RewardPool(config)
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
