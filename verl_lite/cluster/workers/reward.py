"""The worker that scores a node's episodes and grades its groups."""

import asyncio
import contextlib

from verl_lite.cluster.workers.host_setup import HostSetup
from verl_lite.config.sources import naming_source
from verl_lite.core.task import Task
from verl_lite.core.trajectory import Grade, Grading, Sequence, Verdict
from verl_lite.reward.grading.graders import Graders, check_judge
from verl_lite.reward.grading.judge import open_judge
from verl_lite.reward.scorers import Scorers


class RewardHost:
    """Runs the reward functions and the graders for the harness hosts of its node."""

    def __init__(self) -> None:
        self._stack = contextlib.AsyncExitStack()
        self._graders: dict[str | None, Graders] = {}
        self._has_started = asyncio.Event()  # A replacement may be called before its `start` has ended.

    async def start(self, setup: HostSetup) -> None:
        """Check that the judge answers, if there is one, and start the processes of the reward functions."""
        setup.adopt_secrets()
        config = setup.config
        self._config = config
        judge = None
        if config.reward.judge.base_url:
            judge = open_judge(config.reward.judge, setup.host_count, waits_out_outages=True)
            self._stack.push_async_callback(judge.close)
            await check_judge(judge)
        for name, source in config.source_specs.items():
            with naming_source(config, name):
                self._graders[name] = Graders(source.reward, judge)
        self._scorers = Scorers(config)
        self._stack.push_async_callback(self._scorers.close)
        await self._scorers.start()
        self._has_started.set()

    async def require_columns(self, tasks: list[Task]) -> None:
        """Raise UsageError if a reward function needs a column that the data of one of these tasks lacks."""
        for task in tasks:
            self._scorers.require_columns(task)

    async def sources_scored_together(self) -> set[str | None]:
        return self._scorers.sources_scored_together()

    async def score(self, task: Task, sequence: Sequence) -> Verdict | None:
        """Return reward.fn's verdict on one episode, or None if it needs the whole group."""
        await self._has_started.wait()
        return await self._scorers.score(task, sequence)

    async def score_together(self, task: Task, sequences: list[Sequence]) -> list[Verdict]:
        """Return reward.fn's verdict on each episode of a group."""
        await self._has_started.wait()
        return await self._scorers.score_together(task, sequences)

    async def grade(self, task: Task, episodes: list[Sequence]) -> tuple[dict[int, Grade], Grading]:
        """Return the grades of a group's episodes by their index, and the record of the grading."""
        await self._has_started.wait()
        source = self._config.source_spec(task.source)
        return await self._graders[source.name].grade(task, episodes)

    async def close(self) -> None:
        await self._stack.aclose()
