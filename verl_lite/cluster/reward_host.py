"""The actor that scores a node's episodes and grades its groups."""

import os

from verl_lite.config.schema import RewardConfig
from verl_lite.data.task import Task
from verl_lite.grading.graders import Graders
from verl_lite.reward.pool import RewardPool
from verl_lite.trajectory import Grade, Grading, Sequence, Verdict


class RewardHost:
    _pool: RewardPool | None = None
    _graders: Graders | None = None

    async def start(self, config: RewardConfig, hosts: int, judge_key: str | None) -> None:
        if judge_key:  # a cluster's workers do not inherit it, and Ray would show a runtime environment
            os.environ[config.judge.api_key_env] = judge_key
        self._graders = Graders(config, hosts)
        await self._graders.check_judge()
        if config.fn:
            self._pool = RewardPool(config)
            await self._pool.start()

    async def score(self, task: Task, sequence: Sequence) -> Verdict:
        assert self._pool
        return await self._pool.score(task, sequence)

    async def grade(self, task: Task, episodes: list[Sequence]) -> tuple[dict[int, Grade], Grading]:
        assert self._graders
        return await self._graders.grade(task, episodes)

    async def close(self) -> None:
        if self._pool:
            await self._pool.close()
        if self._graders:
            await self._graders.close()
