"""Grades a training group once: by its task's rubrics if there are any, and else by a ranking."""

import asyncio
import dataclasses
import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any

from verl_lite.agent.caller import Caller
from verl_lite.config.schema import JudgeConfig, RewardConfig
from verl_lite.data.task import Task
from verl_lite.errors import InfraError, UsageError
from verl_lite.grading import ranking
from verl_lite.grading.judge import Judge
from verl_lite.grading.rubrics import Rubrics, read_rubrics, rubric_factor, task_key
from verl_lite.grading.transcript import transcript
from verl_lite.plugins import describe_error, load_plugin
from verl_lite.trajectory import PASS_SCORE, Grade, Grading, Sequence


def open_judge(config: JudgeConfig, sharers: int = 1) -> Judge:
    options = dataclasses.asdict(dataclasses.replace(config, max_concurrent=max(1, config.max_concurrent // sharers)))
    del options["max_episode_chars"]
    return Judge(**options)


class Graders:
    def __init__(self, config: RewardConfig, sharers: int = 1) -> None:
        """This is one of `sharers`, which divide the judge's concurrency."""
        self._config = config
        self._rubrics = read_rubrics(config.grs.rubrics) if config.grs.rubrics else {}
        self._ranker = _load_ranker(config.gar.ranker) if config.gar.enable else None
        self._judge = open_judge(config.judge, sharers) if config.judge.base_url else None

    async def grade(self, task: Task, episodes: list[Sequence]) -> tuple[dict[int, Grade], Grading]:
        """By the place of the episode. After any failure there are none, so no episode gains by being ungraded."""
        counts: Counter[str] = Counter()
        passes = [index for index, episode in enumerate(episodes) if (episode.score or 0) >= PASS_SCORE]
        if rubrics := self._rubrics and self._rubrics.get(task_key(task)):
            kind, work = "grs", self._by_rubrics(task, episodes, rubrics, counts)
        elif self._config.gar.enable and 0 < len(passes) < len(episodes):
            kind, work = "gar", self._by_ranking(task, episodes, passes, counts)
        else:
            return {}, Grading()
        try:
            grades = await work
        except InfraError as error:
            return {}, Grading(dict(counts) | {f"{kind}_fallbacks": 1}, str(error))
        return grades, Grading(dict(counts) | {f"{kind}_groups": 1})

    async def close(self) -> None:
        if self._judge:
            await self._judge.close()

    async def _by_rubrics(
        self, task: Task, episodes: list[Sequence], rubrics: Rubrics, counts: Counter[str]
    ) -> dict[int, Grade]:
        assert self._judge
        rewarded = {index: episode for index, episode in enumerate(episodes) if (episode.score or 0) > 0}
        calls = (rubric_factor(self._judge, task, rubrics, self._shown(e), counts) for e in rewarded.values())
        grades = {}
        for index, factor in zip(rewarded, await asyncio.gather(*calls, return_exceptions=True), strict=True):
            if isinstance(factor, BaseException):
                raise factor
            grades[index] = Grade(rubric=factor)
        return grades

    async def _by_ranking(
        self, task: Task, episodes: list[Sequence], passes: list[int], counts: Counter[str]
    ) -> dict[int, Grade]:
        if not self._ranker:
            assert self._judge
            shown = list(map(self._shown, episodes))
            return await ranking.rank_by_judge(self._judge, task, shown, passes, self._config.gar, counts)
        caller, keywords = Caller(), {"task": task} if "task" in inspect.signature(self._ranker).parameters else {}
        try:
            async with asyncio.timeout(self._config.timeout_s) as deadline:
                values = await caller.call(self._ranker, [episodes[index] for index in passes], **keywords)
            return ranking.grades_from_values(values, passes, self._config.gar)
        except Exception as error:
            cause = "no result within reward.timeout_s" if deadline.expired() else describe_error(error)
            raise InfraError(f"reward.gar.ranker: {cause}") from error
        finally:
            caller.close()

    def _shown(self, episode: Sequence) -> dict[str, Any]:
        return transcript(episode, self._config.judge.max_episode_chars)


def _load_ranker(spec: str | None) -> Callable[..., Any] | None:
    if spec in (None, "judge"):
        return None
    ranker = ranking.smallest if spec == "smallest" else load_plugin(str(spec), "reward.gar.ranker")
    signature = inspect.signature(ranker)
    try:
        signature.bind([], **({"task": None} if "task" in signature.parameters else {}))
    except TypeError as error:
        raise UsageError(f"reward.gar.ranker: {spec} must take (episodes) or (episodes, task): {error}") from None
    return ranker
