"""The bookkeeping of a step: its episode log, its timings and its metrics."""

from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager
from dataclasses import replace
from typing import Protocol

from verl_lite.cluster.pools import Pools
from verl_lite.cluster.train_batch import TrainBatch, flatten
from verl_lite.core.trajectory import Sample
from verl_lite.metrics.batch_metrics import batch_metrics
from verl_lite.metrics.engine_metrics import engine_metrics
from verl_lite.metrics.episode_log import LoggedEpisode, choose_logs, validation_episodes
from verl_lite.metrics.reporter import Reporter
from verl_lite.metrics.shaping_metrics import shaping_metrics
from verl_lite.metrics.source_metrics import scheduler_metrics, source_metrics
from verl_lite.metrics.timing import Stopwatch
from verl_lite.metrics.token_log import choose_tokens
from verl_lite.preflight.run import Run
from verl_lite.schedule.scheduler import Scheduler
from verl_lite.storage.run_folder import EPISODES, VALIDATION
from verl_lite.train.replay import Replay
from verl_lite.train.restarts import RestartBudget


class _UsesGpus(Protocol):
    async def take_peak_memory(self) -> list[int]: ...


class StepRecorder:
    """Gathers what each stage of the loop shows about a step, and writes it to the run folder and the trackers."""

    def __init__(
        self, run: Run, pools: Pools, scheduler: Scheduler, reporter: Reporter, restarts: RestartBudget, replay: Replay
    ) -> None:
        self._run = run
        self._pools = pools
        self._scheduler = scheduler
        self._reporter = reporter
        self._restarts = restarts
        self._replay = replay
        self.stopwatch = Stopwatch()

    def restart_clock(self) -> None:
        """Begin to time the first step, so that the run's start does not count as part of it."""
        self.stopwatch = Stopwatch()

    def timing(self, phase: str) -> AbstractContextManager[None]:
        """Time a block as the metric timing_s/PHASE of the next report."""
        return self.stopwatch.time(phase)

    @asynccontextmanager
    async def timing_the_wait(self) -> AsyncIterator[None]:
        """Time the wait for a batch, and divide it into sampling, tools, grading and idle time."""
        harness = self._pools.harness
        with self.timing("bookkeeping"):
            await harness.take_phase_seconds()  # What the episodes did during the update has cost no time.
        with self.timing("gen"):
            yield
        with self.timing("bookkeeping"):
            self.stopwatch.divide_wait(await harness.take_phase_seconds())

    async def log_episodes(self, batch: TrainBatch) -> None:
        """Write the batch's episodes, with their text, rewards and advantages, to the run folder."""
        run = self._run
        run.lock.check()
        logs = choose_logs(batch.groups, batch.plan, batch.version, run.dataset.train, run.method)
        if not batch.logged_tokens:  # A second log of the step keeps the choice of the first.
            self._choose_tokens(batch, logs[EPISODES])
        with_tokens = {id(logged.episode) for logged in batch.logged_tokens}
        logs[EPISODES] = [replace(entry, has_tokens=id(entry.episode) in with_tokens) for entry in logs[EPISODES]]
        await self._pools.harness.log_episodes(run.folder, batch.step, logs)

    async def log_validation(self, step: int, samples: list[Sample]) -> None:
        self._run.lock.check()
        episodes = validation_episodes(samples, self._run.dataset.validation)
        await self._pools.harness.log_episodes(self._run.folder, step, {VALIDATION: episodes})

    def measure_groups(self, batch: TrainBatch) -> None:
        """Add the metrics of the batch's groups: their scores, lengths, staleness, shaping and sources."""
        samples = batch.groups.samples
        rejected = batch.groups.rejected
        with self.timing("bookkeeping"):
            batch.metrics |= batch_metrics(samples, rejected, batch.plan, batch.version)
            batch.metrics |= shaping_metrics(samples, rejected, flatten(batch.plan), self._run.method)
            batch.metrics |= source_metrics(batch.groups, self._scheduler.sampler.labels(), batch.version)

    async def after_update(self, batch: TrainBatch) -> None:
        """Record the update's peak memory, final advantages and tokens, and store the first batch for other runs."""
        with self.timing("bookkeeping"):
            await self._measure_peak_memory(batch, "update_actor", self._pools.actor)
            await self._measure_peak_memory(batch, "update_critic", self._pools.critic)
            await self._measure_peak_memory(batch, "ref", self._pools.reference)
            method = self._run.method
            if any(map(method.has_late_advantages, method.config.weights)):  # The first log could not know them.
                await self.log_episodes(batch)
            if batch.logged_tokens:
                of_trainer = await self._pools.actor.recorded_tokens()
                await self._pools.harness.log_tokens(self._run.folder, batch.step, batch.logged_tokens, of_trainer)
            if batch.version == 0:
                await self._replay.keep_first(batch.groups.samples)

    async def after_weight_sync(self, batch: TrainBatch) -> None:
        """Record the memory that the trainer needed for the sync, and what the engines needed during the step."""
        with self.timing("bookkeeping"):
            await self._measure_peak_memory(batch, "update_weights", self._pools.actor)
            await self._measure_peak_memory(batch, "gen", self._pools.rollout)
            batch.metrics |= engine_metrics(await self._pools.rollout.take_counts())

    def report(self, batch: TrainBatch) -> None:
        """Add the scheduler's counters, the faults and the timings, and write the step's metrics."""
        metrics = batch.metrics
        metrics |= self.stopwatch.lap(metrics["perf/total_num_tokens"], metrics["perf/tokens/rollout"])
        with self.timing("bookkeeping"):  # This is part of the next step.
            metrics |= scheduler_metrics(self._scheduler)
            metrics |= self._restarts.after_step(batch.step, self._pools)
            self._reporter.report(batch.step, metrics)

    def _choose_tokens(self, batch: TrainBatch, logged: list[LoggedEpisode]) -> None:
        """Choose the episodes of the token log, and number them so that the trainer keeps their numbers."""
        budget = self._run.config.trainer.logged_tokens
        batch.logged_tokens = choose_tokens(logged, batch.items, budget, seed=batch.version)
        for number, chosen in enumerate(batch.logged_tokens):
            if chosen.item:
                chosen.item.record_number = number

    async def _measure_peak_memory(self, batch: TrainBatch, phase: str, client: _UsesGpus) -> None:
        """Add the largest peak among a pool's GPUs since the pool was last asked."""
        if not self._pools.layout.on_gpu:
            return
        peak_bytes = max(await client.take_peak_memory(), default=0)
        if peak_bytes:
            batch.metrics[f"perf/peak_memory_gib/{phase}"] = peak_bytes / 2**30
