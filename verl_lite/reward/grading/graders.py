"""Grades a training group once: by its task's rubrics (GRS) if there are any, and else by a ranking (GAR)."""

import asyncio
import inspect
import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from verl_lite.config.schema import RewardConfig
from verl_lite.core.caller import Caller
from verl_lite.core.errors import InfraError, UsageError
from verl_lite.core.plugins import describe_error, load_choice
from verl_lite.core.task import Task, task_key
from verl_lite.core.trajectory import Grade, Grading, Sequence
from verl_lite.reward.grading import ranking
from verl_lite.reward.grading.judge import Judge
from verl_lite.reward.grading.judge_errors import TOO_LONG_STATUSES, JudgeError
from verl_lite.reward.grading.rubrics import Rubrics, grade_by_rubrics, read_rubrics
from verl_lite.reward.grading.transcript import transcript

log = logging.getLogger(__name__)
T = TypeVar("T")
_BUILT_IN_RANKERS = {"smallest": "verl_lite.reward.grading.ranking:smallest"}
_DIVISORS = (1, 3, 9)  # reward.judge.max_chars is divided by each in turn, until the judge takes the question.


async def check_judge(judge: Judge) -> None:
    """Raise UsageError if the judge's key, name or path is wrong. One that is only down may come back, so just warn."""
    failure = await judge.probe()
    if failure and failure.status in (401, 403, 404):
        raise UsageError(f"{failure}. Check reward.judge.base_url, model and api_key_env")
    if failure:
        log.warning("The judge failed a first question, and nothing that needs it trains while it does. %s", failure)


class Graders:
    """The rubrics and the ranker of one source, which grade its groups after every episode has its score."""

    def __init__(self, config: RewardConfig, judge: Judge | None) -> None:
        self._config = config
        self._judge = judge
        self._rubrics = read_rubrics(config.grs.rubrics) if config.grs.rubrics else {}
        self._ranker = _load_ranker(config.gar.ranker) if config.gar.enable else None

    async def grade(self, task: Task, episodes: list[Sequence]) -> tuple[dict[int, Grade], Grading]:
        """Return the grades by the index of their episode. After any failure there are none, and `Grading` says why."""
        counts: Counter[str] = Counter()
        passes = [index for index, episode in enumerate(episodes) if episode.passed]
        rubrics = self._rubrics.get(task_key(task)) if self._rubrics else None
        if rubrics:
            kind = "grs"
            pending_grades = self._grade_by_rubrics(task, episodes, rubrics, counts)
        elif self._config.gar.enable and passes:  # Even if all passed, since a hack that always works hides there.
            kind = "gar"
            pending_grades = self._grade_by_ranking(task, episodes, passes, counts)
        else:
            return {}, Grading()
        try:
            grades = await pending_grades
        except InfraError as error:
            return {}, Grading(dict(counts) | {f"{kind}_fallbacks": 1}, str(error))
        return grades, Grading(dict(counts) | {f"{kind}_groups": 1})

    async def _grade_by_rubrics(
        self, task: Task, episodes: list[Sequence], rubrics: Rubrics, counts: Counter[str]
    ) -> dict[int, Grade]:
        """Ask the judge about each episode that has a reward to be multiplied, in a question of its own."""
        judge = self._judge
        assert judge

        def ask(transcripts: list[dict[str, Any]]) -> Awaitable[Grade]:
            return grade_by_rubrics(judge, task, rubrics, transcripts[0], counts)

        rewarded = {index: episode for index, episode in enumerate(episodes) if (episode.score or 0) > 0}
        questions = [self._ask_about(task, [episode], ask, counts) for episode in rewarded.values()]
        answers = await asyncio.gather(*questions, return_exceptions=True)
        grades = {}
        for index, answer in zip(rewarded, answers, strict=True):
            if isinstance(answer, BaseException):
                raise answer
            grades[index] = answer
        return grades

    async def _grade_by_ranking(
        self, task: Task, episodes: list[Sequence], passes: list[int], counts: Counter[str]
    ) -> dict[int, Grade]:
        if self._ranker:
            return await self._rank_by_function(self._ranker, task, episodes, passes)
        judge = self._judge
        assert judge

        def ask(transcripts: list[dict[str, Any]]) -> Awaitable[dict[int, Grade]]:
            return ranking.rank_by_judge(judge, task, transcripts, passes, self._config.gar, counts)

        return await self._ask_about(task, episodes, ask, counts)

    async def _rank_by_function(
        self, ranker: Callable[..., Any], task: Task, episodes: list[Sequence], passes: list[int]
    ) -> dict[int, Grade]:
        """Call the ranking function on the passes. Whatever goes wrong in it is an InfraError."""
        passed_episodes = [episodes[index] for index in passes]
        keywords = _ranker_keywords(ranker, task)
        caller = Caller()
        try:
            async with asyncio.timeout(self._config.timeout_s) as deadline:
                values = await caller.call(ranker, passed_episodes, **keywords)
            return ranking.grades_from_values(values, passes, self._config.gar)
        except Exception as error:
            cause = "no result within reward.timeout_s" if deadline.expired() else describe_error(error)
            raise InfraError(f"reward.gar.ranker: {cause}") from error
        finally:
            caller.close()

    async def _ask_about(
        self,
        task: Task,
        episodes: list[Sequence],
        ask: Callable[[list[dict[str, Any]]], Awaitable[T]],
        counts: Counter[str],
    ) -> T:
        """Call `ask` with the transcripts of the episodes, and with shorter ones if the judge refuses those.

        Otherwise a model could escape grading with text that takes many tokens.
        """
        for divisor in _DIVISORS:
            max_chars = self._config.judge.max_chars // divisor // len(episodes)
            transcripts = [
                await asyncio.to_thread(transcript, episode, max_chars, has_prompt=bool(task.prompt))
                for episode in episodes
            ]
            try:
                result = await ask(transcripts)
                break
            except JudgeError as error:
                if error.status not in TOO_LONG_STATUSES or divisor == _DIVISORS[-1]:
                    raise
        counts["cut_episodes"] += sum(attempt["is_cut"] for attempt in transcripts)
        return result


def _load_ranker(spec: str | None) -> Callable[..., Any] | None:
    """Return the ranking function that reward.gar.ranker names, or None if the judge ranks."""
    if spec is None or spec == "judge":
        return None
    ranker = load_choice(spec, "reward.gar.ranker", _BUILT_IN_RANKERS)
    keywords = _ranker_keywords(ranker, task=None)
    try:
        inspect.signature(ranker).bind([], **keywords)
    except TypeError as error:
        raise UsageError(f"reward.gar.ranker: {spec} must take (episodes) or (episodes, task): {error}") from None
    return ranker


def _ranker_keywords(ranker: Callable[..., Any], task: Task | None) -> dict[str, Task | None]:
    """Return what a ranking function gets beside the episodes, which is the task if it names that."""
    return {"task": task} if "task" in inspect.signature(ranker).parameters else {}
