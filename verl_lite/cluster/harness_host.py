"""The actor that plays and scores groups on one event loop. Their tokens go to the store, and only metadata returns."""

import asyncio
import functools
import time
from dataclasses import replace
from typing import Any

import ray

from verl_lite.agent.blueprint import Blueprint
from verl_lite.agent.chat import Chat
from verl_lite.agent.model import Model
from verl_lite.agent.runner import Runner
from verl_lite.agent.token_model import Generator, TokenModel
from verl_lite.config.schema import Config
from verl_lite.data.task import Task
from verl_lite.observe.episode_log import LoggedEpisode, episode_line
from verl_lite.observe.run_folder import RunFolder
from verl_lite.rollout.protocol import Completion, Request, Sampling
from verl_lite.schedule.dispatch import Order
from verl_lite.seeds import derive_seed
from verl_lite.trajectory import Episode, Sample, Sequence


class HarnessHost:
    _runner: Runner | None = None

    async def prepare(
        self, config: Config, max_model_len: int, hosts: int, replicas: list[Any], reward: Any, store: Any
    ) -> None:
        self._config, self._max_model_len, self._replicas, self._store = config, max_model_len, replicas, store
        self._chat = Chat(config.model, config.data.apply_chat_template_kwargs)
        self._blueprint, self._reward = Blueprint(config), reward
        await self._blueprint.check_sandbox()
        self._runner = Runner(self._blueprint, reward and reward.score.remote, hosts)
        await self._runner.start()

    async def run_group(self, order: Order, task: Task) -> Sample:
        assert self._runner
        config, validation = self._config, order.validation
        if validation:  # by the task alone, so that one step's figure can be compared with the next's
            harnesses, pick = self._blueprint.validation, order.draw.task_index
            sampling, size = Sampling.for_validation(config), config.rollout.val_kwargs.n
        else:
            harnesses, pick = self._blueprint.training, derive_seed(order.seed, "harness")
            sampling, size = Sampling.for_training(config), config.rollout.n
        generate = functools.partial(_generate, self._replicas[order.replica])
        limits = config.data.max_response_length, self._max_model_len
        generator = Generator(self._chat, generate, sampling, *limits, order.wave)
        models: list[Model] = [TokenModel(generator, derive_seed(order.seed, member)) for member in range(size)]
        start = time.monotonic()
        played = await self._runner.run_group(task, harnesses[pick % len(harnesses)], models, training=not validation)
        sequences, rollout_s = [sequence for sequence, _ in played], time.monotonic() - start
        payloads = [None] * size if validation else await self._store.put.remote(sequences)
        episodes = tuple(Episode.of(*result, payload) for result, payload in zip(played, payloads, strict=True))
        sample = Sample(order.draw, episodes, rollout_s)
        return await self._graded(sample, task, sequences) if config.reward.has_graders and not validation else sample

    async def _graded(self, sample: Sample, task: Task, sequences: list[Sequence]) -> Sample:
        scored = [index for index, sequence in enumerate(sequences) if sequence.score is not None]
        if len(scored) < 2:
            return sample
        start, episodes = time.monotonic(), list(sample.episodes)
        grades, grading = await self._reward.grade.remote(task, [replace(sequences[i], contexts=()) for i in scored])
        for place, grade in grades.items():
            episodes[scored[place]] = replace(episodes[scored[place]], grade=grade)
        return replace(sample, episodes=tuple(episodes), grading=replace(grading, seconds=time.monotonic() - start))

    async def set_paused(self, paused: bool) -> None:
        assert self._runner
        self._runner.clock.pause() if paused else self._runner.clock.resume()

    async def log_episodes(self, folder: RunFolder, step: int, episodes: list[LoggedEpisode]) -> None:
        handles: list[Any] = [logged.episode.payload for logged in episodes]
        sequences = await asyncio.gather(*handles)
        lines = [episode_line(*pair) for pair in zip(episodes, sequences, strict=True)]
        await asyncio.to_thread(folder.write_episodes, step, lines)

    async def close(self) -> None:
        if self._runner:
            await self._runner.close()


async def _generate(replica: Any, request: Request) -> Completion:
    call = replica.generate.remote(request)
    try:
        completion: Completion = await call
    except asyncio.CancelledError:
        ray.cancel(call)  # or the engine would go on to the turn's last token
        raise
    return completion
