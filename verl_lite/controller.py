"""The training loop. Synchronous or not, colocated or split, this is the only one.

It waits in two places. `next_batch` returns when enough groups are accepted and none that is due is still
running; groups finishing in the background release it. `update` returns when every rank has stepped.
"""

import contextlib
import logging
from dataclasses import dataclass

from verl_lite.cluster.pools import Pools
from verl_lite.collector import Collector
from verl_lite.config.schema import Config
from verl_lite.errors import RunError
from verl_lite.checkpoint.catalog import Checkpoints
from verl_lite.observe.episode_log import choose_logs
from verl_lite.observe.metrics import Metrics, Stopwatch, batch_metrics, validation_metrics
from verl_lite.observe.reporter import Reporter
from verl_lite.observe.shaping_metrics import shaping_metrics
from verl_lite.observe.source_metrics import scheduler_metrics, source_metrics
from verl_lite.replay import Replay
from verl_lite.schedule.plan import plan_step, with_gradient
from verl_lite.schedule.state import SamplerState

log = logging.getLogger(__name__)


@dataclass
class Controller:
    config: Config
    pools: Pools
    collector: Collector
    checkpoints: Checkpoints
    replay: Replay
    reporter: Reporter
    step: int  # updates so far, which is also the version of the trainer's weights
    total_steps: int
    validates: bool
    _boundary: SamplerState | None = None  # the sampler as of `step`; None while an update may be half applied

    async def run(self) -> None:
        await self.replay.restore(self.pools, self.collector.sampler, self.step)
        await self.pools.publish(self.step)
        if self.step == 0 and self.validates and self.config.trainer.val_before_train:
            self.reporter.report(0, validation_metrics(await self.collector.validate(0)))
        clock = Stopwatch()
        try:
            while self.step < self.total_steps:
                await self._train_step(clock)
        except RunError:
            await self._rescue()
            raise

    async def _train_step(self, clock: Stopwatch) -> None:
        version, sampler = self.step, self.collector.sampler
        self.collector.advance(version)
        with clock.time("gen"):
            batch = await self.collector.next_batch()

        with clock.time("update_actor"):
            plan = plan_step(batch.samples, self.config)
            needed = [with_gradient(mini_batch, self.config.actor) for mini_batch in plan]
            work = await self.pools.prepare_update(needed)
            self._boundary = None
            metrics = await self.pools.update(work, version)
        self.step, self._boundary = version + 1, sampler.state()
        metrics |= batch_metrics(batch.samples, batch.rejected, plan, version)
        metrics |= shaping_metrics(batch.samples, batch.rejected, [a for part in plan for a in part], self.config)
        metrics |= source_metrics(batch, sampler.labels(), version)
        metrics["actor/skipped_episodes"] = sum(map(len, plan)) - sum(map(len, needed))

        saved = False
        try:
            logged = choose_logs(batch, plan, version, self.collector.dataset.train)
            await self.pools.log_episodes(self.reporter.folder, self.step, logged)
            if version == 0:
                await self.replay.keep_first(self.pools, batch.samples)
            if self._is_due(self.config.trainer.save_freq):
                with clock.time("save_checkpoint"):
                    await self.pools.save(self.checkpoints.begin(self.step))
                    saved = True
                    await self.replay.keep_ready(self.pools, sampler, self.step)
            metrics |= await self._publish_and_validate(clock)
        finally:  # the update has happened, whatever followed it
            metrics |= scheduler_metrics(self.collector.scheduler) | clock.lap(metrics["perf/total_num_tokens"])
            self.reporter.report(self.step, metrics)
            if saved:  # last, so that a run never resumes after a step whose metrics are missing
                self.checkpoints.commit(self.step, sampler.state())

    async def _publish_and_validate(self, clock: Stopwatch) -> Metrics:
        with clock.time("update_weights"):
            await self.pools.publish(self.step)
        if not (self.validates and self._is_due(self.config.trainer.test_freq)):
            return {}
        with clock.time("testing"):
            return validation_metrics(await self.collector.validate(self.step))

    def _is_due(self, frequency: int) -> bool:
        return frequency > 0 and (self.step % frequency == 0 or self.step == self.total_steps)

    async def _rescue(self) -> None:
        """When another pool fails the trainer is still sound, so its updates are saved before the run stops."""
        if self._boundary and self.config.trainer.save_freq > 0 and self.step > self.checkpoints.latest_step():
            try:
                await self.pools.save(self.checkpoints.begin(self.step))
                with contextlib.suppress(RunError):  # the pool that failed may be the one that has the groups
                    await self.replay.keep_ready(self.pools, self.collector.sampler, self.step)
                self.checkpoints.commit(self.step, self._boundary)
                log.info("Saved step %d before stopping.", self.step)
            except RunError as error:
                log.warning("Step %d could not be saved: %s", self.step, error)
