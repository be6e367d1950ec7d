"""The training loop. Synchronous or not, colocated or split, this is the only one.

It waits in two places. `next_batch` returns when enough groups are accepted and none that is due is still
running; groups finishing in the background release it. `update` returns when every rank has stepped.
"""

import logging
from dataclasses import dataclass

from verl_lite.cluster.pools import Pools
from verl_lite.collector import Collector
from verl_lite.config.schema import Config
from verl_lite.errors import RunError
from verl_lite.observe.checkpoints import Checkpoints
from verl_lite.observe.episode_log import choose_episodes
from verl_lite.observe.metrics import Stopwatch, batch_metrics, ledger_metrics, validation_metrics
from verl_lite.observe.reporter import Reporter
from verl_lite.schedule.plan import plan_step

log = logging.getLogger(__name__)


@dataclass
class Controller:
    config: Config
    pools: Pools
    collector: Collector
    checkpoints: Checkpoints
    reporter: Reporter
    step: int  # updates so far, which is also the version of the trainer's weights
    total_steps: int
    validates: bool

    async def run(self) -> None:
        await self.pools.publish(self.step)
        if self.step == 0 and self.validates and self.config.trainer.val_before_train:
            self.reporter.report(0, validation_metrics(await self.collector.validate(0)))
        clock = Stopwatch()
        while self.step < self.total_steps:
            await self._train_step(clock)

    async def _train_step(self, clock: Stopwatch) -> None:
        trainer, version = self.config.trainer, self.step

        self.collector.advance(version)
        try:
            with clock.time("gen"):
                batch = await self.collector.next_batch()
        except RunError:
            await self._rescue()
            raise

        with clock.time("update_actor"):
            plan = plan_step(batch.samples, self.config)
            metrics = await self.pools.update(plan, version)
        self.step += 1
        metrics |= batch_metrics(batch.samples, batch.rejected, plan, version)
        await self.pools.log_episodes(self.reporter.folder, self.step, choose_episodes(batch.samples, plan, version))

        if saves := self._is_due(trainer.save_freq):
            with clock.time("save_checkpoint"):
                await self.pools.save(self.checkpoints.begin(self.step))
        with clock.time("update_weights"):
            await self.pools.publish(self.step)
        if self.validates and self._is_due(trainer.test_freq):
            with clock.time("testing"):
                metrics |= validation_metrics(await self.collector.validate(self.step))

        metrics |= ledger_metrics(self.collector.sampler.ledger()) | clock.lap(metrics["perf/total_num_tokens"])
        self.reporter.report(self.step, metrics)
        if saves:  # last, so that a run never resumes after a step whose metrics are missing
            self.checkpoints.commit(self.step, self.collector.sampler.state())

    def _is_due(self, frequency: int) -> bool:
        return frequency > 0 and (self.step % frequency == 0 or self.step == self.total_steps)

    async def _rescue(self) -> None:
        """When rollouts fail the trainer is still sound, so its updates are saved before the run stops."""
        if self.config.trainer.save_freq > 0 and self.step > self.checkpoints.latest_step():
            try:
                await self.pools.save(self.checkpoints.begin(self.step))
                self.checkpoints.commit(self.step, self.collector.sampler.state())
                log.info("Saved step %d before stopping.", self.step)
            except RunError as error:
                log.warning("Step %d could not be saved: %s", self.step, error)
