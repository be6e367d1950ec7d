"""The controller's client of the critic ranks, which hold the value model."""

from verl_lite.cluster.pool import Pool
from verl_lite.cluster.pools.ranks import LearnerClient, StartingWeights, stores_beside
from verl_lite.cluster.train_batch import TrainBatch, flatten
from verl_lite.cluster.workers.ranks import CriticRank
from verl_lite.cluster.workers.store import PayloadStore
from verl_lite.config.schema import Config
from verl_lite.learner.rows import ADVANTAGES
from verl_lite.schedule.layout import DeviceLayout


class CriticClient(LearnerClient[CriticRank]):
    """Trains the critic, and gives each token its advantage. In a run without a critic it does nothing.

    The critic shares the actor's devices, and is on them only while it works.
    """

    def __init__(
        self, pool: Pool[CriticRank], config: Config, layout: DeviceLayout, stores: Pool[PayloadStore]
    ) -> None:
        super().__init__(pool, config, layout)
        self._stores = stores_beside(layout.critic, stores)

    async def start(self, weights: StartingWeights) -> None:
        if not self.pool:
            return
        # A critic with a model of its own cannot start from the policy of trainer.init_from.
        initial_url = None if self._config.critic.model.path else weights.initial_url
        await self._start_learner(weights.saved_urls.get("critic"), initial_url)
        await self.pool.call(CriticRank.offload)

    async def update(self, batch: TrainBatch) -> None:
        """Train on the batch. Each episode gets a column of token advantages, whose mean becomes its advantage."""
        if not self.pool:
            return
        without_probes = [[item for item in mini_batch if item.weight] for mini_batch in batch.mini_batches]
        shares = self._share_mini_batches(without_probes)
        arguments = [(share, batch.version, store) for share, store in zip(shares, self._stores, strict=True)]
        await self.pool.call(CriticRank.onload)
        results = await self.pool.scatter(CriticRank.update, arguments)
        await self.pool.call(CriticRank.offload)

        columns_of_ranks = [columns for columns, _ in results]
        for item, mean in self._attach(ADVANTAGES, [flatten(share) for share in shares], columns_of_ranks):
            item.advantage = mean
        _, metrics = results[0]  # Every rank returns the totals of all.
        batch.metrics |= metrics
