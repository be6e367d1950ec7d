"""Builds the objects that the loop works with, and does what comes before its first step and after a failure."""

import contextlib
from collections.abc import Iterator

from verl_lite.cluster.pools import Pools
from verl_lite.cluster.shipping.shipment import Shipment
from verl_lite.core.errors import RunError, Stopped, UsageError, WorkerLost
from verl_lite.core.task import Task
from verl_lite.core.trajectory import Sample
from verl_lite.metrics.reporter import Reporter
from verl_lite.preflight.run import Run
from verl_lite.schedule.dispatch import RolloutOrder
from verl_lite.schedule.sampler import Sampler
from verl_lite.schedule.scheduler import Scheduler, capacity_of
from verl_lite.storage.resume import Start, note_failure
from verl_lite.train.collector import Collector
from verl_lite.train.loop import train_steps
from verl_lite.train.profiler import StepProfiler
from verl_lite.train.progress import TrainingProgress
from verl_lite.train.recorder import StepRecorder
from verl_lite.train.replay import Replay
from verl_lite.train.restarts import RestartBudget
from verl_lite.train.saver import Saver
from verl_lite.train.signals import StopSignals
from verl_lite.train.validation import validator_class_for


class Controller:
    """Drives one set of started workers from a checkpoint, or from the beginning, to the run's end or to a failure."""

    def __init__(
        self,
        run: Run,
        start: Start,
        sampler: Sampler,
        pools: Pools,
        shipment: Shipment,
        reporter: Reporter,
        restarts: RestartBudget,
    ) -> None:
        self._run = run
        self._start = start
        self._sampler = sampler
        self._pools = pools
        self._shipment = shipment
        self._reporter = reporter

        harness = pools.harness
        scheduler = _create_scheduler(run, sampler, pools)
        validator_class = validator_class_for(run.config)
        self._collector = Collector(
            run.config, run.dataset, scheduler, self._run_group, harness.progress, harness.waits
        )
        self._replay = Replay(run, harness)
        self._recorder = StepRecorder(run, pools, scheduler, reporter, restarts, self._replay)
        self._validator = validator_class(run, self._collector, pools.actor, self._recorder)
        self._saver = Saver(run, pools, scheduler, self._recorder, on_failure=self._collector.interrupt)
        self._progress = TrainingProgress(run, start.step, sampler, pools, self._recorder, self._saver)

    async def train(self, signals: StopSignals) -> None:
        """Train to the last step. Whatever ends the loop before that, what it has trained is saved."""
        with signals.passed_to(self._collector.interrupt), _noting_failure(self._run):
            await self._pools.watching(self._begin())
            try:
                await self._pools.watching(self._loop())
            except (Exception, Stopped) as error:
                await self._progress.rescue(error)
                raise

    @property
    def last_save_s(self) -> float:
        """The seconds for which a finished run has waited for its last checkpoint."""
        return self._recorder.stopwatch.seconds_of("save_checkpoint")

    async def close(self) -> None:
        """Cancel the save and the groups that are under way."""
        try:
            await self._saver.close()
        finally:
            await self._collector.close()

    async def _begin(self) -> None:
        """Restore the stored groups, give the engines their first weights, and validate if that is due."""
        step = self._start.step
        await self._replay.restore(self._start, self._sampler)
        await self._pools.weight_sync.publish(step)
        if not self._start.manifest and self._run.validates_at(0):
            self._reporter.report(0, await self._validator.measure(0))
        elif self._run.owes_validation(self._start):  # The validation of the checkpoint's step was cut short.
            metrics = await self._validator.measure(step)
            self._reporter.report(step, metrics, amends=True)
            await self._saver.start(step, self._saver.score(step, metrics))

    async def _loop(self) -> None:
        self._recorder.restart_clock()
        await train_steps(
            method=self._run.method,
            source=self._collector,
            reference=self._pools.reference,
            critic=self._pools.critic,
            actor=self._pools.actor,
            weight_sync=self._pools.weight_sync,
            validator=self._validator,
            saver=self._saver,
            recorder=self._recorder,
            profiler=StepProfiler(self._run, self._pools, self._recorder),
            progress=self._progress,
        )

    async def _run_group(self, order: RolloutOrder, task: Task) -> Sample:
        sample = await self._pools.harness.run_group(order, self._shipment.task(task))
        self._reporter.notice_failures(sample)
        return sample


def _create_scheduler(run: Run, sampler: Sampler, pools: Pools) -> Scheduler:
    config = run.config
    capacity = capacity_of(config, len(pools.rollout.pool), pools.kv_tokens)
    limits_of_harnesses = {}
    for source, harness_count in run.harnesses.items():
        limit = run.workload.limits[config.source_spec(source).name]
        limits_of_harnesses[source] = [limit] * harness_count
    # A wave needs all its requests at once, which an agent's turns and a cap on episodes do not allow.
    can_run_in_waves = pools.rollout.engine == "torch" and not config.has_agents and not config.agent.max_concurrent
    lockstep = can_run_in_waves and config.rollout.max_staleness == 0
    scored_together = run.scored_together | pools.scored_together
    return Scheduler(config, sampler, capacity, limits_of_harnesses, lockstep=lockstep, scored_together=scored_together)


@contextlib.contextmanager
def _noting_failure(run: Run) -> Iterator[None]:
    """Record an error that the user's code may have caused, which entitles them to repair that code and resume."""
    try:
        yield
    except WorkerLost:
        raise
    except (RunError, UsageError):
        with contextlib.suppress(RunError, UsageError):
            run.lock.check()
            note_failure(run.checkpoints)
        raise
