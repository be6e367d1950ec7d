"""Runs given responses through the reward workers or the verifier that training uses."""

import asyncio
import contextlib
import json
import os
from collections import deque
from dataclasses import replace

from verl_lite.agent.runner import Runner
from verl_lite.agent.spec import AgentSpecs
from verl_lite.config.schema import Config
from verl_lite.config.sources import naming_source, parse_config
from verl_lite.core.errors import UsageError
from verl_lite.core.task import Task
from verl_lite.core.trajectory import Verdict
from verl_lite.data.columns import Columns
from verl_lite.data.files import read_rows
from verl_lite.data.task import Row
from verl_lite.offline.scripted import open_runner, play_scripts
from verl_lite.preflight.settings.checks import scoring_config
from verl_lite.preflight.settings.compose import compose
from verl_lite.reward.trl_batch import with_absent_columns

_MAX_AHEAD = 4096  # This many groups of rows may be scored while the one that is printed next is awaited.


def score_file(file: str, overrides: list[str]) -> None:
    """Score the response in each row of a file, and print a JSON line for each, in order."""
    values = compose(overrides)
    values["model"]["path"] = values["model"]["path"] or "unused"  # No model is loaded, but the config must name one.
    config = parse_config(values)
    columns = Columns.of([config.data, *(config.source_spec(name).data for name in config.data.sources)], "response")
    rows = list(read_rows(file, "FILE", columns))
    if not rows:
        raise UsageError(f"there are no rows in {file}")
    agent_specs = AgentSpecs(_config_for(rows, config))
    episodes = _read_responses(rows, config, agent_specs)
    asyncio.run(_score(agent_specs, _grouped(episodes, agent_specs)))


def _read_responses(rows: list[tuple[str, Row]], config: Config, agent_specs: AgentSpecs) -> list[tuple[Task, str]]:
    """Return the task and the response of each row. A row comes with its place in the file, for messages."""
    readers = {name: agent_spec.reader(None) for name, agent_spec in agent_specs.by_source.items()}
    episodes = []
    for place, row in rows:
        response = row.get("response")
        if not isinstance(response, str):
            raise UsageError(f"{place}: the field response is missing or is not text. The row has {', '.join(row)}")
        del row["response"]
        reader = readers[config.source_spec(str(row.get("data_source"))).name]
        episodes.append((reader.parse(row, place, needs_prompt=False), response))
    return episodes


def _grouped(episodes: list[tuple[Task, str]], agent_specs: AgentSpecs) -> list[tuple[Task, list[str]]]:
    """Join neighbouring rows of one task, whose responses a function of reward.fn may compare."""
    tasks = with_absent_columns([task for task, _ in episodes], agent_specs.config.data)
    groups: list[tuple[Task, list[str]]] = []
    for task, (_, response) in zip(tasks, episodes, strict=True):
        # Tasks with the answers 1, 1.0 and true are equal, so their texts are compared.
        is_same_task = groups and repr(groups[-1][0]) == repr(task)
        if is_same_task and agent_specs.of(task).source.reward.fn:
            groups[-1][1].append(response)
        else:
            groups.append((task, [response]))
    return groups


def _config_for(rows: list[tuple[str, Row]], config: Config) -> Config:
    """Return the config with only the sources that the rows use. In a mix, a row's data_source names its source."""
    sources = {}
    if config.data.sources:
        for place, row in rows:
            name = str(row.get("data_source"))
            if name not in config.data.sources:
                raise UsageError(f"{place}: the field data_source must be one of {', '.join(config.data.sources)}")
            sources[name] = config.data.sources[name]
    config = replace(config, data=replace(config.data, val_files=[], sources=sources))
    return scoring_config(config)


async def _check_sandboxes(agent_specs: AgentSpecs, tasks: list[Task]) -> None:
    """Try the sandbox of each verifier first, so that a missing program is named once and not for every row."""
    for name, agent_spec in agent_specs.by_source.items():
        if agent_spec.verifies:
            with naming_source(agent_specs.config, name):
                await agent_spec.check_sandbox()
                source_tasks = (task for task in tasks if agent_specs.of(task) is agent_spec)
                await agent_spec.survey(agent_spec.training_harnesses[0], source_tasks)


async def _score(agent_specs: AgentSpecs, groups: list[tuple[Task, list[str]]]) -> None:
    """Score the responses, many at once, and print their verdicts in the order of the rows."""
    await _check_sandboxes(agent_specs, [task for task, _ in groups])
    # Only a verifier needs a slot, since it starts a sandbox. The reward workers have a queue of their own.
    slots = asyncio.Semaphore(agent_specs.config.agent.max_concurrent or os.cpu_count() or 1)

    async def score(runner: Runner, task: Task, responses: list[str]) -> list[Verdict]:
        async with slots if agent_specs.of(task).verifies else contextlib.nullcontext():
            played = await play_scripts(runner, task, [[response] for response in responses])
            return [verdict for _, verdict in played[: len(responses)]]  # A game adds its other players' episodes.

    scoring: deque[asyncio.Task[list[Verdict]]] = deque()
    async with open_runner(agent_specs) as runner:
        try:
            with contextlib.suppress(BrokenPipeError):  # The reader may leave early, as `| head` does.
                for task, responses in groups:
                    scoring.append(asyncio.create_task(score(runner, task, responses)))
                    if len(scoring) >= _MAX_AHEAD:
                        _print(await scoring.popleft())
                while scoring:
                    _print(await scoring.popleft())
        finally:
            for waiting in scoring:
                waiting.cancel()


def _print(verdicts: list[Verdict]) -> None:
    for verdict in verdicts:
        line: dict[str, object] = {"score": verdict.score, "status": verdict.status}
        if verdict.error:
            line["error"] = verdict.error
        if verdict.extra:
            line["extra"] = verdict.extra
        print(json.dumps(line), flush=True)
