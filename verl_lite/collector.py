"""Keeps the scheduler's groups in flight in the background, and hands the controller its batches."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from verl_lite.config.schema import Config
from verl_lite.data.dataset import Dataset
from verl_lite.data.task import Task
from verl_lite.errors import RunError
from verl_lite.schedule.dispatch import LeastBusy, Order, Progress
from verl_lite.schedule.scheduler import Batch, Scheduler
from verl_lite.seeds import derive_seed
from verl_lite.trajectory import Draw, Sample

RunGroup = Callable[[Order, Task], Awaitable[Sample]]
AskProgress = Callable[[], Awaitable[list[Progress]]]
_REPORT_EVERY_S = 1.0


class Collector:
    def __init__(
        self, config: Config, dataset: Dataset, scheduler: Scheduler, run_group: RunGroup, progress: AskProgress
    ) -> None:
        self.scheduler, self.sampler = scheduler, scheduler.sampler
        self._config, self.dataset, self._run_group = config, dataset, run_group
        self._running: dict[Draw, asyncio.Future[Sample]] = {}
        self._watcher = asyncio.create_task(self._watch(progress)) if config.has_agents else None
        self._progress = asyncio.Event()
        self._failure: BaseException | None = None
        self._open = False  # until the first `advance`, so that stored groups are replayed before any starts

    def advance(self, version: int) -> None:
        """The engines now have `version`, which makes room for more groups."""
        self._open = True
        self.sampler.advance(version)
        self._admit()

    async def next_batch(self) -> Batch:
        while True:
            if self._failure:
                raise self._failure
            batch = self.scheduler.take(time.monotonic())
            self._admit()
            if batch:
                return batch
            await self._wait_for_progress(self.scheduler.deadline() - time.monotonic())

    async def validate(self, step: int) -> list[Sample]:
        """Every validation task, under the engines' present weights."""
        config, tasks = self._config, iter(enumerate(self.dataset.validation))
        replicas = LeastBusy(count := self.scheduler.dispatcher.capacity.replicas)
        samples: list[Sample] = []

        async def work() -> None:
            for index, task in tasks:
                seed, replica = derive_seed(config.trainer.seed, "validation", step, index), replicas.acquire()
                # The harness goes by the task alone, so that one step's figure can be compared with the next's.
                places = (replica,) * config.rollout.val_kwargs.n
                order = Order(Draw(index, index, task.source), places, seed, harness=index, validation=True)
                try:
                    samples.append(await self._run_group(order, task))
                finally:
                    replicas.release(replica)
                    self._progress.set()

        workers = asyncio.gather(*(work() for _ in range(count * config.rollout.max_num_seqs)))
        workers.add_done_callback(lambda _: self._progress.set())
        try:
            while not workers.done():
                if not await self._wait_for_progress(timeout := config.trainer.stall_timeout_s):
                    left = len(self.dataset.validation) - len(samples)
                    raise RunError(
                        f"none of {left} validation tasks finished in {timeout:g} s (trainer.stall_timeout_s)"
                    )
            workers.result()
        finally:
            workers.cancel()
        return sorted(samples, key=lambda sample: sample.draw.id)

    async def close(self) -> None:
        self._open = False
        calls: list[asyncio.Future[Any]] = [*self._running.values(), *filter(None, [self._watcher])]
        self._running = {}
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)

    def _admit(self) -> None:
        if not self._open or self._failure:
            return
        for draw in self.scheduler.cancelled():
            self._running.pop(draw).cancel()
        for order in self.scheduler.admit():
            group = asyncio.ensure_future(self._run_group(order, self.dataset.train[order.draw.task_index]))
            group.add_done_callback(functools.partial(self._on_done, order.draw))
            self._running[order.draw] = group

    def _on_done(self, draw: Draw, group: asyncio.Future[Sample]) -> None:
        if self._running.pop(draw, None) is None:
            return  # it was dropped
        with self._in_background():
            self.scheduler.finish(group.result())
            self._admit()
        self._progress.set()

    async def _watch(self, progress: AskProgress) -> None:
        """An episode frees its replica long before the last of its group ends."""
        with self._in_background():
            while True:
                await asyncio.sleep(_REPORT_EVERY_S)
                self.scheduler.dispatcher.observe(await progress())
                self._admit()

    @contextlib.contextmanager
    def _in_background(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failure = self._failure or error
            self._progress.set()

    async def _wait_for_progress(self, timeout: float) -> bool:
        self._progress.clear()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._progress.wait(), timeout)
        return self._progress.is_set()
