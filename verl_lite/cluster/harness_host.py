"""The actor that plays and scores groups on one event loop. Their tokens go to the store, and only metadata returns."""

import asyncio
import contextlib
import functools
import os
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import ray

from verl_lite.agent.blueprint import Blueprints
from verl_lite.agent.chat import Chat
from verl_lite.agent.model import Model
from verl_lite.agent.runner import Runner
from verl_lite.agent.token_model import Generator, TokenModel
from verl_lite.config.schema import Config
from verl_lite.data.task import Task
from verl_lite.observe.episode_log import LoggedEpisode, episode_line
from verl_lite.observe.run_folder import RunFolder
from verl_lite.checkpoint.shelf import Shelf
from verl_lite.rollout.protocol import Completion, Request, Sampling
from verl_lite.schedule.dispatch import Order, Progress
from verl_lite.seeds import derive_seed
from verl_lite.trajectory import Episode, Grading, Sample, Sequence


class HarnessHost:
    _runner: Runner | None = None

    async def prepare(
        self,
        config: Config,
        limits: dict[str | None, int],
        hosts: int,
        secrets: dict[str, str],
        replicas: list[Any],
        reward: Any,
        store: Any,
    ) -> None:
        os.environ.update(secrets)
        self._config, self._limits, self._replicas, self._store = config, limits, replicas, store
        self._chat = Chat(config.model, config.data.apply_chat_template_kwargs)
        self._blueprints, self._reward = Blueprints(config), reward
        self._progress: dict[int, Progress] = {}  # of each training group, by its draw
        await self._blueprints.check_sandboxes()
        self._runner = Runner(self._blueprints, reward and reward.score.remote, hosts)
        await self._runner.start()

    async def run_group(self, order: Order, task: Task) -> Sample:
        assert self._runner
        blueprint, training, size = self._blueprints.of(task), not order.validation, len(order.replicas)
        harnesses = blueprint.training if training else blueprint.validation
        progress = Progress([order.draw.id], np.zeros((1, size), np.int64), np.zeros((1, size), bool))
        models = [self._model(order, task, member, progress) for member in range(size)]
        start, harness = self._runner.clock.seconds(), harnesses[order.harness % len(harnesses)]
        with self._reporting(progress) if training else contextlib.nullcontext():
            ends = functools.partial(np.put, progress.ended, v=True)
            usage = Counter[str]()
            played = await self._runner.run_group(
                task, harness, models, training=training, on_generated=ends, usage=usage
            )
            sequences, rollout_s = [sequence for sequence, _ in played], self._runner.clock.seconds() - start
            payloads = await self._store.put.remote(sequences) if training else [None] * size
            episodes = tuple(Episode.of(*result, payload) for result, payload in zip(played, payloads, strict=True))
            sample = Sample(order.draw, episodes, rollout_s, Grading(dict(usage)))
            is_graded = training and blueprint.config.reward.has_graders
            return await self._graded(sample, task, sequences) if is_graded else sample

    async def progress(self) -> Progress:
        own = list(self._progress.values())
        return Progress(list(self._progress), np.array([p.tokens[0] for p in own]), np.array([p.ended[0] for p in own]))

    @contextlib.contextmanager
    def _reporting(self, progress: Progress) -> Iterator[None]:
        self._progress[draw := progress.draws[0]] = progress
        try:
            yield
        finally:
            del self._progress[draw]

    def _model(self, order: Order, task: Task, member: int, progress: Progress) -> Model:
        async def generate(request: Request) -> Completion:
            tokens = progress.tokens[0]
            tokens[member] = max(tokens[member], len(request.token_ids))
            completion = await _generate(self._replicas[order.replicas[member]], request)
            tokens[member] = max(tokens[member], len(request.token_ids) + len(completion.token_ids))
            return completion

        config = self._blueprints.of(task).config
        sampling = Sampling.for_validation(config) if order.validation else Sampling.for_training(config)
        limits = config.data.max_response_length, self._limits[self._config.part_of(task.source)]
        generator = Generator(self._chat, generate, sampling, *limits, order.waves[member] if order.waves else 1)
        return TokenModel(generator, derive_seed(order.seed, member))

    async def _graded(self, sample: Sample, task: Task, sequences: list[Sequence]) -> Sample:
        scored = [index for index, sequence in enumerate(sequences) if sequence.score is not None]
        if len(scored) < 2:
            return sample
        start, episodes = time.monotonic(), list(sample.episodes)
        grades, grading = await self._reward.grade.remote(task, [replace(sequences[i], contexts=()) for i in scored])
        for place, grade in grades.items():
            episodes[scored[place]] = replace(episodes[scored[place]], grade=grade)
        counts = Counter(sample.grading.counts) + Counter(grading.counts)
        return replace(
            sample, episodes=tuple(episodes), grading=Grading(dict(counts), grading.error, time.monotonic() - start)
        )

    async def set_paused(self, paused: bool) -> None:
        assert self._runner
        self._runner.clock.pause() if paused else self._runner.clock.resume()

    async def log_episodes(self, folder: RunFolder, step: int, logs: dict[str, list[LoggedEpisode]]) -> None:
        for name, episodes in logs.items():
            handles: list[Any] = [logged.episode.payload for logged in episodes]
            lines = [episode_line(*pair) for pair in zip(episodes, await asyncio.gather(*handles), strict=True)]
            await asyncio.to_thread(folder.write_episodes, step, lines, name)

    async def store_groups(self, shelf: Shelf, samples: list[Sample]) -> None:
        for sample in samples:
            handles: list[Any] = [episode.payload for episode in sample.episodes]
            await asyncio.to_thread(shelf.write, _with_payloads(sample, await asyncio.gather(*handles)))

    async def load_groups(self, shelf: Shelf, names: list[str]) -> list[Sample | str]:
        """Each group, or why it cannot be read."""
        results: list[Sample | str] = []
        for name in names:
            result = await asyncio.to_thread(shelf.read, name)
            if isinstance(result, Sample):
                result = _with_payloads(result, await self._store.put.remote([e.payload for e in result.episodes]))
            results.append(result)
        return results

    async def close(self) -> None:
        if self._runner:
            await self._runner.close()


def _with_payloads(sample: Sample, payloads: list[Any]) -> Sample:
    return replace(
        sample, episodes=tuple(replace(e, payload=p) for e, p in zip(sample.episodes, payloads, strict=True))
    )


async def _generate(replica: Any, request: Request) -> Completion:
    call = replica.generate.remote(request)
    try:
        completion: Completion = await call
    except asyncio.CancelledError:
        ray.cancel(call)  # or the engine would go on to the turn's last token
        raise
    return completion
