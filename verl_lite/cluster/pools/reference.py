"""The controller's client of the reference ranks, which hold every frozen model: the reference and the teachers."""

from collections import Counter, defaultdict

from verl_lite.algo.method import Method
from verl_lite.cluster.pool import Pool
from verl_lite.cluster.pools.ranks import RanksClient, StartingWeights, stores_beside
from verl_lite.cluster.train_batch import TrainBatch
from verl_lite.cluster.workers.ranks import ReferenceRank
from verl_lite.cluster.workers.store import PayloadStore
from verl_lite.config.schema import Config, KlEstimator
from verl_lite.learner.rows import REF_LOGPROBS, TEACHER_LOGPROBS
from verl_lite.schedule.layout import DeviceLayout
from verl_lite.schedule.plan import BatchItem

_REFERENCE = REF_LOGPROBS  # The ranks know the reference by the name of its column, and a teacher by its path.


class ReferenceClient(RanksClient[ReferenceRank]):
    """Adds the log-probs of frozen models to a batch. In a run without such a model it does nothing.

    A model that shares the actor's devices is on them only while it works.
    """

    def __init__(
        self,
        pool: Pool[ReferenceRank],
        config: Config,
        layout: DeviceLayout,
        stores: Pool[PayloadStore],
        method: Method,
    ) -> None:
        super().__init__(pool, config, layout)
        self._stores = stores_beside(layout.reference, stores)
        self._has_reference = method.needs_reference_model
        self._shares_devices = config.trainer.placement == "colocated" or layout.reference == layout.actor

    async def start(self, weights: StartingWeights) -> None:
        if not self.pool:
            return
        await self._start_ranks()
        if self._has_reference:
            await self._add_model(_REFERENCE, self._config, weights.initial_url)
        for teacher in self._config.teachers:
            await self._add_model(teacher, self._config.for_model(teacher), initial_url=None)

    async def add_logprobs(self, batch: TrainBatch) -> None:
        """Give each episode a column of the reference's log-probs, and one of its teacher's if it has a teacher."""
        if self._has_reference:
            estimator = self._config.algorithm.kl_penalty
            for item, kl_sum in await self._add_column(_REFERENCE, REF_LOGPROBS, batch.items, estimator):
                item.reference_kl = kl_sum

        kl_sums = defaultdict[str, float](float)
        token_counts = Counter[str]()
        for teacher in self._config.teachers:
            items = [item for item in batch.items if item.weight and self._teacher_of(item) == teacher]
            if not items:
                continue
            for item, kl_sum in await self._add_column(teacher, TEACHER_LOGPROBS, items, "kl"):
                kl_sums[item.draw.source] += kl_sum
                token_counts[item.draw.source] += item.episode.trained_length
                item.teacher_kl = kl_sum / item.episode.trained_length
        for source, count in token_counts.items():
            batch.metrics[f"distill/{source}/kl"] = kl_sums[source] / count

    async def _add_model(self, name: str, config: Config, initial_url: str | None) -> None:
        await self.pool.call(ReferenceRank.add, name, config, initial_url)
        if self._shares_devices:
            await self.pool.call(ReferenceRank.offload, name)

    async def _add_column(
        self, model: str, column_name: str, items: list[BatchItem], estimator: KlEstimator
    ) -> list[tuple[BatchItem, float]]:
        """Add one model's log-probs to the episodes. Return each with its KL to that model, summed over its tokens."""
        shares = self._share_items(items)
        arguments = [(model, share, store, estimator) for share, store in zip(shares, self._stores, strict=True)]
        if self._shares_devices:
            await self.pool.call(ReferenceRank.onload, model)
        columns_of_ranks = await self.pool.scatter(ReferenceRank.score, arguments)
        if self._shares_devices:
            await self.pool.call(ReferenceRank.offload, model)
        return self._attach(column_name, shares, columns_of_ranks)

    def _teacher_of(self, item: BatchItem) -> str | None:
        return self._config.source_spec(item.draw.source).distill.teacher_of(item.draw.source)
