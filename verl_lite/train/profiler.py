"""Profiles the steps of trainer.profile_steps."""

import asyncio
import logging
import time

from verl_lite.cluster.pools import Pools
from verl_lite.core.timeline import Span, trace_of
from verl_lite.preflight.run import Run
from verl_lite.train.recorder import StepRecorder

log = logging.getLogger(__name__)


class StepProfiler:
    """Writes two traces of a step: a timeline of the loop, the workers and the episodes, and rank 0's kernels."""

    def __init__(self, run: Run, pools: Pools, recorder: StepRecorder) -> None:
        self._run = run
        self._steps = run.config.trainer.profile_steps or []
        self._pools = pools
        self._recorder = recorder
        self._spans: list[Span] = []
        self._start_s = 0.0

    async def begin_if_due(self, step: int) -> None:
        if step not in self._steps:
            return
        with self._recorder.timing("bookkeeping"):
            await self._pools.actor.start_profile()
            await self._pools.harness.record_spans()
        self._start_s = time.time()
        self._spans = []
        self._record_into(self._spans)

    async def end_if_due(self, step: int) -> None:
        if step not in self._steps:
            return
        self._record_into(None)
        folder = self._run.folder
        name = f"profiles/step_{step}"
        with self._recorder.timing("bookkeeping"):
            self._spans += await self._pools.harness.take_spans()
            self._run.lock.check()
            await asyncio.to_thread(folder.write, f"{name}/timeline.json", trace_of(self._spans, self._start_s))
            await self._pools.actor.save_profile(folder, f"{name}/torch.json.gz")
        log.info("The traces of step %d are in %s/%s. Open them in Perfetto.", step, folder.url, name)

    def _record_into(self, spans: list[Span] | None) -> None:
        self._recorder.stopwatch.spans = spans
        self._pools.record_calls_into(spans)
