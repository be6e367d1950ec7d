"""Keeps groups in flight in the background, and hands the controller its batches."""

import asyncio
import functools
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from verl_lite.config.schema import Config
from verl_lite.data.dataset import Dataset
from verl_lite.data.task import Task
from verl_lite.errors import RunError
from verl_lite.schedule.dispatch import Dispatcher, Order
from verl_lite.schedule.sampler import Sampler
from verl_lite.seeds import derive_seed
from verl_lite.trajectory import Draw, Sample

RunGroup = Callable[[Order, Task], Awaitable[Sample]]


@dataclass(frozen=True)
class Batch:
    """`rejected` has the groups that were filtered or failed since the batch before."""

    samples: list[Sample]
    rejected: list[Sample]


class Collector:
    def __init__(
        self, config: Config, dataset: Dataset, sampler: Sampler, run_group: RunGroup, replicas: int, *, lockstep: bool
    ) -> None:
        """In `lockstep`, groups start in waves and none starts while one runs, so timing changes nothing."""
        self.sampler = sampler
        self._config, self._dataset, self._run_group, self._lockstep = config, dataset, run_group, lockstep
        self._dispatcher = Dispatcher(replicas)
        self._validation_slots = replicas * config.rollout.max_num_seqs
        self._running: dict[Draw, asyncio.Future[Sample]] = {}
        self._rejected: list[Sample] = []
        self._progress = asyncio.Event()
        self._failure: BaseException | None = None
        self._open = True

    def advance(self, version: int) -> None:
        """The engines now have `version`, which makes room for more groups."""
        self.sampler.buffer.engine_version = version
        self._admit()

    async def next_batch(self) -> Batch:
        while True:
            if self._failure:
                raise self._failure
            if taken := self.sampler.take():
                break
            await self._wait_for_progress(f"{len(self._running)} training groups")
        samples, late = taken
        for draw in late:
            if group := self._running.pop(draw, None):
                group.cancel()
        self._admit()
        rejected, self._rejected = self._rejected, []
        return Batch(samples, rejected)

    async def validate(self, step: int) -> list[Sample]:
        """Every validation task, under the engines' present weights."""
        tasks = iter(enumerate(self._dataset.validation))
        samples: list[Sample] = []

        async def work() -> None:
            for index, task in tasks:
                seed = derive_seed(self._config.trainer.seed, "validation", step, index)
                order = Order(Draw(index, index, task.source), self._dispatcher.acquire(), seed, validation=True)
                try:
                    samples.append(await self._run_group(order, task))
                finally:
                    self._dispatcher.release(order.replica)
                    self._progress.set()

        workers = asyncio.gather(*(work() for _ in range(self._validation_slots)))
        workers.add_done_callback(lambda _: self._progress.set())
        try:
            while not workers.done():
                await self._wait_for_progress(f"{len(self._dataset.validation) - len(samples)} validation tasks")
            workers.result()
        finally:
            workers.cancel()
        return sorted(samples, key=lambda sample: sample.draw.id)

    async def close(self) -> None:
        self._open = False
        groups, self._running = list(self._running.values()), {}
        for group in groups:
            group.cancel()
        await asyncio.gather(*groups, return_exceptions=True)

    def _admit(self) -> None:
        if not self._open or self._failure or (self._lockstep and self._running):
            return
        placed = [(draw, self._dispatcher.acquire()) for draw in self.sampler.draw()]
        groups = Counter(replica for _, replica in placed)
        for draw, replica in placed:
            wave = groups[replica] * self._config.rollout.n if self._lockstep else 1
            order = Order(draw, replica, derive_seed(self._config.trainer.seed, "draw", draw.id), wave)
            group = asyncio.ensure_future(self._run_group(order, self._dataset.train[draw.task_index]))
            group.add_done_callback(functools.partial(self._on_done, order))
            self._running[draw] = group

    def _on_done(self, order: Order, group: asyncio.Future[Sample]) -> None:
        self._dispatcher.release(order.replica)
        if self._running.pop(order.draw, None) is None:
            return  # it was dropped
        try:
            if not self.sampler.finish(sample := group.result()):
                self._rejected.append(sample)
            self._admit()
        except Exception as error:
            self._failure = self._failure or error
        self._progress.set()

    async def _wait_for_progress(self, awaited: str) -> None:
        timeout = self._config.trainer.stall_timeout_s
        self._progress.clear()
        try:
            await asyncio.wait_for(self._progress.wait(), timeout)
        except TimeoutError:
            raise RunError(f"none of {awaited} finished in {timeout:g} s (trainer.stall_timeout_s)") from None
