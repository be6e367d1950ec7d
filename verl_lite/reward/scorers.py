"""The reward functions of a run's sources. Sources with the same function and settings share its processes."""

import asyncio
import functools
from dataclasses import replace
from typing import TYPE_CHECKING

from verl_lite.config.schema import Config, RewardConfig
from verl_lite.config.sources import naming_source
from verl_lite.core.errors import UsageError
from verl_lite.core.task import Task
from verl_lite.core.trajectory import Sequence, Verdict
from verl_lite.reward.function import is_users_function
from verl_lite.reward.in_process import InProcessScorer
from verl_lite.reward.isolation import BatchScorer
from verl_lite.reward.pool import RewardPool
from verl_lite.reward.trl_batch import batch_of, columns_of, completion_messages
from verl_lite.reward.trl_call import TRL_ARGUMENTS
from verl_lite.reward.weighting import weighted_sums

if TYPE_CHECKING:
    from verl_lite.chat.template import ChatTemplate

_Scorer = RewardPool | InProcessScorer


def pool_key(reward: RewardConfig, top_level: RewardConfig) -> str:
    """Return a key that is equal for sources that can share their scoring processes.

    Graders run elsewhere, so their settings are no part of it.
    """
    return repr(replace(reward, grs=top_level.grs, gar=top_level.gar))


class Scorers:
    """Sends each episode to the reward functions of its task's source."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._by_source: dict[str | None, dict[str, _Scorer]] = {}  # A source's scorers are by their functions' names.
        self._first_source: dict[_Scorer, str | None] = {}  # Each scorer is here once.
        self._batch_scorers: dict[_Scorer, BatchScorer] = {}
        by_settings: dict[str, _Scorer] = {}
        for source_name, source in config.source_specs.items():
            self._by_source[source_name] = {}
            for name, reward in _each_function(source.reward).items():
                key = pool_key(reward, config.reward)
                if key not in by_settings:
                    scorer = _create_scorer(reward, debug=config.trainer.debug)
                    by_settings[key] = scorer
                    self._first_source[scorer] = source_name
                    self._batch_scorers[scorer] = BatchScorer(scorer.call, reward.timeout_s)
                self._by_source[source_name][name] = by_settings[key]

    async def start(self) -> None:
        """Start every scorer. Raise UsageError, naming the source, if a function cannot be loaded or called."""
        errors = await asyncio.gather(*(scorer.start() for scorer in self._first_source), return_exceptions=True)
        for source_name, error in zip(self._first_source.values(), errors, strict=True):
            if error:
                with naming_source(self._config, source_name):
                    raise error

    def require_columns(self, task: Task) -> None:
        """Refuse a function in TRL's form that needs a column which the task's data lacks. No reply is to blame."""
        source = self._config.source_spec(task.source)
        columns = columns_of(task, source.data)
        for name, scorer in self._by_source[source.name].items():
            missing = [each for each in scorer.signature.required if each not in (*columns, *TRL_ARGUMENTS)]
            if scorer.signature.takes_batch and missing:
                with naming_source(self._config, source.name):
                    raise UsageError(
                        f"reward.fn: {name} takes {missing[0]}, which is neither a column of the data nor in "
                        f"reward.kwargs. The columns are {', '.join(columns)}"
                    )

    def sources_scored_together(self) -> set[str | None]:
        """Return the names of the sources with a function that takes a whole group."""
        return {name for name, scorers in self._by_source.items() if _any_takes_batch(scorers)}

    async def score(self, task: Task, sequence: Sequence) -> Verdict | None:
        """Return the verdict on one episode, or None if a function needs its whole group, through `score_together`."""
        scorers = self._by_source[self._config.source_spec(task.source).name]
        if _any_takes_batch(scorers):
            return None
        [verdict] = await self.score_together(task, [sequence])
        return verdict

    async def score_together(self, task: Task, sequences: list[Sequence]) -> list[Verdict]:
        """Return the verdict on each of a group's episodes. The functions run at the same time."""
        source = self._config.source_spec(task.source)
        scorers = self._by_source[source.name]
        takes_batch = _any_takes_batch(scorers)
        if takes_batch:
            self.require_columns(task)
        by_function = await asyncio.gather(*(self._score_with(scorer, task, sequences) for scorer in scorers.values()))
        if isinstance(source.reward.fn, str) and not (source.reward.weights or takes_batch):
            return by_function[0]
        by_episode = [dict(zip(scorers, verdicts, strict=True)) for verdicts in zip(*by_function, strict=True)]
        return weighted_sums(by_episode, source.reward.weights)

    async def close(self) -> None:
        await asyncio.gather(*(scorer.close() for scorer in self._first_source))

    async def _score_with(self, scorer: _Scorer, task: Task, sequences: list[Sequence]) -> list[Verdict]:
        if not scorer.signature.takes_batch:
            return await asyncio.gather(*(scorer.score(task, sequence) for sequence in sequences))
        data = self._config.source_spec(task.source).data
        batch = batch_of(task, sequences, data, self._config.trainer.total_training_steps)
        if batch.completion_ids is None and "completion_ids" in scorer.signature.declared:
            batch = replace(batch, completion_ids=[self._tokenised(task, sequence) for sequence in sequences])
        return await self._batch_scorers[scorer].score(batch)

    def _tokenised(self, task: Task, sequence: Sequence) -> list[int]:
        """Return ids for a reply that came as text, from a file or an endpoint. They are never trained on."""
        ids = []
        for message in completion_messages(task, sequence):
            ids += [*self._chat.encode(message["content"]), *self._chat.stop_ids[:1]]
        return ids[:-1] if sequence.truncated else ids

    @functools.cached_property
    def _chat(self) -> "ChatTemplate":
        from verl_lite.chat.template import ChatTemplate  # It imports transformers, which most rewards can do without.

        try:
            return ChatTemplate(self._config.model, self._config.data.apply_chat_template_kwargs)
        except UsageError as error:
            raise UsageError(f"reward.fn takes completion_ids, which need the model's tokenizer: {error}") from error


def _each_function(reward: RewardConfig) -> dict[str, RewardConfig]:
    """Return, by its name, the settings that each function of reward.fn would have if it were the only one."""
    settings = {}
    for name, spec in reward.functions.items():
        kwargs = reward.kwargs.get(name, {}) if isinstance(reward.fn, tuple) else reward.kwargs
        settings[name] = replace(reward, fn=spec, weights=[], kwargs=kwargs)
    return settings


def _any_takes_batch(scorers: dict[str, _Scorer]) -> bool:
    """Return whether one of a source's functions scores a whole group in one call."""
    return any(scorer.signature.takes_batch for scorer in scorers.values())


def _create_scorer(reward: RewardConfig, *, debug: bool) -> _Scorer:
    """Return a pool of processes, unless the function is a user's and is being debugged."""
    return InProcessScorer(reward) if debug and is_users_function(reward) else RewardPool(reward)
