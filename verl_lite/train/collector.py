"""Keeps the scheduler's groups in flight in the background, and hands the loop its batches."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from typing import Any

from verl_lite.cluster.train_batch import TrainBatch
from verl_lite.config.schema import Config
from verl_lite.core.errors import RunError
from verl_lite.core.seeds import validation_seed
from verl_lite.core.task import Task
from verl_lite.core.trajectory import Draw, Sample
from verl_lite.data.dataset import Dataset
from verl_lite.metrics.episode_log import choose_validation_tasks
from verl_lite.metrics.stalls import describe_episodes, describe_step
from verl_lite.reward.grading.outage import GAVE_UP
from verl_lite.schedule.dispatch import LeastBusy, Progress, RolloutOrder
from verl_lite.schedule.scheduler import Scheduler

log = logging.getLogger(__name__)
RunGroup = Callable[[RolloutOrder, Task], Awaitable[Sample]]
GetProgress = Callable[[], Awaitable[list[Progress]]]
GetWaits = Callable[[], Awaitable[list[tuple[str, float]]]]
_REPORT_EVERY_S = 1.0
_STALL_WARNING_S = 300.0


class Collector:
    """The loop's source of batches. The Scheduler decides which groups run and when; this class runs them and waits."""

    def __init__(
        self,
        config: Config,
        dataset: Dataset,
        scheduler: Scheduler,
        run_group: RunGroup,
        get_progress: GetProgress,
        get_waits: GetWaits,
    ) -> None:
        """The three functions are those of a HarnessClient: `run_group`, `progress` and `waits`."""
        self.sampler = scheduler.sampler
        self._config = config
        self._dataset = dataset
        self._scheduler = scheduler
        self._run_group = run_group
        self._get_waits = get_waits
        self._running: dict[Draw, asyncio.Future[Sample]] = {}
        self._has_news = asyncio.Event()  # It is set when a group ends or something fails.
        self._failure: BaseException | None = None
        self._is_admitting = False  # No group starts before the first `advance`, so stored groups are replayed first.
        self._progress_task = asyncio.create_task(self._follow_progress(get_progress)) if config.has_agents else None

    def advance(self, version: int) -> None:
        """Note that the engines now have the weights of `version`, and start the groups for which that makes room."""
        self._is_admitting = True
        self.sampler.advance(version)
        self._admit()

    def interrupt(self, error: BaseException) -> None:
        """Start no more groups, and raise `error` in the loop when it next waits for some."""
        if self._failure is None:
            self._failure = error
        self._has_news.set()

    async def next_batch(self, version: int) -> TrainBatch:
        """Return the batch for the weights of `version`, once enough groups are accepted and no due one is running."""
        self.advance(version)
        while True:
            self._raise_failure()
            try:
                groups = self._scheduler.take(time.monotonic())
            except RunError as error:
                report = await self._stall_report(describe_step(self._scheduler))
                raise RunError(f"{error}{report}") from None
            self._admit()
            if groups is not None:
                return TrainBatch(groups, version)
            timeout_s = self._scheduler.deadline() - time.monotonic()
            await self._wait_for_news(timeout_s, lambda: describe_step(self._scheduler))

    async def validate(self) -> list[Sample]:
        """Play every validation task under the engines' present weights, and return the groups in the tasks' order."""
        tasks = self._dataset.validation
        logged = choose_validation_tasks(tasks, self._config.rollout.val_kwargs.n)
        orders = [self._validation_order(index, task) for index, task in enumerate(tasks)]
        return await self._play_validation([replace(order, is_logged=order.draw.id in logged) for order in orders])

    async def validate_under_trained_harnesses(self, task_indices: list[int]) -> list[Sample]:
        """Play these validation tasks with the seeds of validation, and the harnesses of training."""
        orders = [self._validation_order(index, self._dataset.validation[index]) for index in task_indices]
        # Their own indices may all leave the same remainder, which would always choose the same harness.
        return await self._play_validation(
            [replace(order, harness=position, under_trained_harness=True) for position, order in enumerate(orders)]
        )

    async def _play_validation(self, orders: list[RolloutOrder]) -> list[Sample]:
        """Give each order the replica that is least busy, and return the groups in the tasks' order."""
        waiting_orders = iter(orders)  # The players share this iterator.
        replica_count = self._scheduler.dispatcher.capacity.replicas
        replicas = LeastBusy(replica_count)
        samples: list[Sample] = []

        async def play_tasks() -> None:
            for order in waiting_orders:
                replica = replicas.acquire()
                placed = replace(order, replicas=(replica,) * self._config.rollout.val_kwargs.n)
                try:
                    sample = await self._run_group(placed, self._dataset.validation[order.draw.task_index])
                    self._raise_if_judge_is_down(sample)
                    samples.append(sample)
                finally:
                    replicas.release(replica)
                    self._has_news.set()

        player_count = replica_count * self._config.rollout.max_num_seqs
        players = asyncio.gather(*(play_tasks() for _ in range(player_count)))
        players.add_done_callback(lambda _: self._has_news.set())
        timeout_s = self._config.trainer.stall_timeout_s
        try:
            while not players.done():
                self._raise_failure()
                if not await self._wait_for_news(timeout_s, lambda: ["validation waits"]):
                    remaining = len(orders) - len(samples)
                    stall = f"none of {remaining} validation tasks finished in {timeout_s:g} s"
                    raise RunError(f"{stall} (trainer.stall_timeout_s){await self._stall_report([])}")
            players.result()
        finally:
            players.cancel()
        return sorted(samples, key=lambda sample: sample.draw.id)

    async def close(self) -> None:
        """Cancel the running groups, and wait until they have ended."""
        self._is_admitting = False
        tasks: list[asyncio.Future[Any]] = list(self._running.values())
        if self._progress_task is not None:
            tasks.append(self._progress_task)
        self._running = {}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _validation_order(self, index: int, task: Task) -> RolloutOrder:
        return RolloutOrder(
            Draw(index, index, task.source),
            replicas=(),  # They are chosen when the group starts.
            seed=validation_seed(self._config.trainer.seed, index),
            harness=index,  # It depends on the task alone, so that one step's score can be compared with the next's.
            validation=True,
        )

    def _admit(self) -> None:
        """Cancel the groups that the scheduler has dropped, and start those for which it has room."""
        if not self._is_admitting or self._failure is not None:
            return
        for draw in self._scheduler.cancelled():
            self._running.pop(draw).cancel()
        for order in self._scheduler.admit():
            task = self._dataset.train[order.draw.task_index]
            group = asyncio.ensure_future(self._run_group(order, task))
            group.add_done_callback(functools.partial(self._on_group_done, order.draw))
            self._running[order.draw] = group

    def _on_group_done(self, draw: Draw, group: asyncio.Future[Sample]) -> None:
        if draw not in self._running:  # It was dropped.
            return
        del self._running[draw]
        with self._passing_errors_to_the_loop():
            sample = group.result()
            self._raise_if_judge_is_down(sample)
            self._scheduler.finish(sample)
            self._admit()
        self._has_news.set()

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _raise_if_judge_is_down(self, sample: Sample) -> None:
        """Stop the run if the group has waited in vain. Its draw stays pending, so a resumed run plays it again."""
        if not sample.grading.counts.get(GAVE_UP):
            return
        causes = [sample.grading.error, *(episode.verdict.error for episode in sample.episodes)]
        cause = next(filter(None, causes), "it answers no question")
        seconds = self._config.reward.judge.outage_timeout_s
        raise RunError(
            f"the judge has been down for {seconds:g} s (reward.judge.outage_timeout_s): {cause}. "
            "Once it is back, resume with this run's trainer.run_dir"
        )

    async def _follow_progress(self, get_progress: GetProgress) -> None:
        """Tell the dispatcher of running episodes, since one frees its replica long before its whole group ends."""
        with self._passing_errors_to_the_loop():
            while True:
                await asyncio.sleep(_REPORT_EVERY_S)
                self._scheduler.dispatcher.observe(await get_progress())
                self._admit()

    @contextlib.contextmanager
    def _passing_errors_to_the_loop(self) -> Iterator[None]:
        """Nothing awaits the work in the background, so its errors would otherwise be lost."""
        try:
            yield
        except Exception as error:
            self.interrupt(error)

    async def _wait_for_news(self, timeout_s: float, describe_wait: Callable[[], list[str]]) -> bool:
        """Return whether something happened in time. Warn of a long silence, and again whenever it has doubled."""
        self._has_news.clear()
        start = time.monotonic()
        warn_after_s = min(_STALL_WARNING_S, self._config.trainer.stall_timeout_s / 2)
        while True:
            wake_at = start + min(warn_after_s, timeout_s)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), wake_at - time.monotonic())
            if self._has_news.is_set():
                return True
            if warn_after_s >= 0.99 * timeout_s:  # A warning just before the error would only repeat it.
                return False
            log.warning("No group has finished in %g s.%s", warn_after_s, await self._stall_report(describe_wait()))
            warn_after_s *= 2

    async def _stall_report(self, first_lines: list[str]) -> str:
        """Return indented lines that say what the running episodes are waiting for, to be appended to a message."""
        lines = [*first_lines, *describe_episodes(await self._get_waits())]
        return "".join(f"\n  {line}" for line in lines)
