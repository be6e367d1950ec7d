"""Stores finished groups, and gives them to the first collection after a start or a restart."""

import logging
from collections import defaultdict
from statistics import fmean

from verl_lite.cluster.pools import Pools
from verl_lite.config.schema import Config
from verl_lite.checkpoint.catalog import Checkpoints
from verl_lite.observe.run_folder import RunFolder
from verl_lite.checkpoint.shelf import Shelf
from verl_lite.schedule.sampler import Sampler
from verl_lite.trajectory import Sample

log = logging.getLogger(__name__)


class Replay:
    def __init__(self, config: Config, checkpoints: Checkpoints, fingerprints: dict[str, str]) -> None:
        self._config, self._checkpoints, self._fingerprints = config, checkpoints, fingerprints
        self._first: Shelf | None = None
        if config.mixer.replay_dir:
            (folder := RunFolder(config.mixer.replay_dir, "mixer.replay_dir")).create()
            self._first = Shelf(folder, "", fingerprints)

    async def restore(self, pools: Pools, sampler: Sampler, step: int) -> None:
        shelf = self._checkpoints.shelf(step, self._fingerprints) if step else self._first
        if shelf and self._config.mixer.replay and (names := shelf.names()):
            results = await pools.load_groups(shelf, names)
            sampler.replay([result for result in results if isinstance(result, Sample)])
            if errors := [result for result in results if isinstance(result, str)]:
                log.warning("%d stored groups are damaged and are not replayed. %s", len(errors), errors[0])
        replayed, pending = len(sampler.ready()), sum(counts["pending"] for counts in sampler.ledger().values())
        if step:
            counts = step, replayed, pending - replayed
            log.info("Resuming after step %d. %d finished groups are replayed, and %d start again.", *counts)
        elif shelf:
            log.info("The first batch has %d groups from mixer.replay_dir.", replayed)

    async def keep_first(self, pools: Pools, batch: list[Sample]) -> None:
        """Of a run's first batch, the groups of each source that is slower than the mean and has none stored."""
        if not self._first:
            return
        by_source: defaultdict[str, list[Sample]] = defaultdict(list)
        for sample in batch:
            by_source[self._config.mixed_as(sample.draw.source)].append(sample)
        mean = fmean(sample.rollout_s for sample in batch)
        slow = [own for own in by_source.values() if fmean(sample.rollout_s for sample in own) >= mean]
        await pools.store_groups(
            self._first, [s for own in slow if not self._first.names(own[0].draw.source) for s in own]
        )

    async def keep_ready(self, pools: Pools, sampler: Sampler, step: int) -> None:
        """In the checkpoint of `step`."""
        if self._config.mixer.replay and (ready := sampler.ready()):
            await pools.store_groups(self._checkpoints.shelf(step, self._fingerprints), ready)
