"""The controller's client of the trainer ranks, which hold the policy."""

from collections import Counter, defaultdict

from verl_lite.cluster.pool import Pool
from verl_lite.cluster.pools.ranks import LearnerClient, StartingWeights, stores_beside
from verl_lite.cluster.train_batch import TrainBatch
from verl_lite.cluster.workers.ranks import TrainerRank
from verl_lite.cluster.workers.store import PayloadRef, PayloadStore
from verl_lite.cluster.workers.weight_sender import Receivers
from verl_lite.config.schema import Config
from verl_lite.core.trajectory import Sample
from verl_lite.learner.rows import ADVANTAGES, REF_LOGPROBS
from verl_lite.schedule.layout import DeviceLayout
from verl_lite.schedule.plan import BatchItem
from verl_lite.storage.checksums import StoredFile
from verl_lite.storage.run_folder import RunFolder


class ActorClient(LearnerClient[TrainerRank]):
    """Trains the policy, which verl calls the actor."""

    def __init__(
        self, pool: Pool[TrainerRank], config: Config, layout: DeviceLayout, stores: Pool[PayloadStore]
    ) -> None:
        super().__init__(pool, config, layout)
        self._stores = stores_beside(layout.actor, stores)
        self._is_on_device = True

    async def start(self, weights: StartingWeights) -> None:
        await self._start_learner(weights.saved_urls.get("actor"), weights.initial_url)

    async def verify(self, files: list[StoredFile]) -> None:
        """Compare files with their checksums, with each rank reading some of them."""
        if files:
            count = len(self.pool)
            await self.pool.scatter(TrainerRank.verify, [(files[rank::count],) for rank in range(count)])

    async def update(self, batch: TrainBatch) -> None:
        """Take one optimizer step for each mini-batch."""
        await self.onload()
        shares = self._share_mini_batches(batch.mini_batches)
        metrics_of_ranks = await self.pool.scatter(TrainerRank.update, [(share, batch.version) for share in shares])
        batch.metrics |= metrics_of_ranks[0]  # Every rank returns the totals of all.

    async def recorded_tokens(self) -> list[PayloadRef]:
        """Return a reference to the numbers that each rank kept of the last update's tokens."""
        return await self.pool.scatter(TrainerRank.store_recorded_tokens, [(store,) for store in self._stores])

    async def add_base_logprobs(self, batch: TrainBatch) -> None:
        """Do what a reference pool would, with the model under the LoRA adapters."""
        was_on_device = self._is_on_device
        await self.onload()
        shares = self._share_items(batch.items)
        estimator = self._config.algorithm.kl_penalty
        arguments = [(share, store, estimator) for share, store in zip(shares, self._stores, strict=True)]
        columns_of_ranks = await self.pool.scatter(TrainerRank.score_with_base, arguments)
        for item, kl_sum in self._attach(REF_LOGPROBS, shares, columns_of_ranks):
            item.reference_kl = kl_sum
        if not was_on_device:  # A critic may need the room next.
            await self.offload()

    async def credit_tokens(self, batch: TrainBatch) -> None:
        """Give each episode a column of token advantages, whose mean becomes its advantage."""
        shares = self._share_items([item for item in batch.items if item.weight])  # A probe has no weight.
        columns_of_ranks = await self.pool.scatter(
            TrainerRank.credit_tokens, list(zip(shares, self._stores, strict=True))
        )
        for item, mean in self._attach(ADVANTAGES, shares, columns_of_ranks):
            item.advantage = mean

    async def mean_logprobs(self, samples: list[Sample]) -> dict[str, float]:
        """Return the policy's mean log-prob of the trained tokens in the groups, for each source."""
        items = [
            BatchItem(sample.draw, episode, advantage=0.0, weight=0.0)
            for sample in samples
            for episode in sample.scored
        ]
        shares = self._share_items(items)
        logprobs_of_ranks = await self.pool.scatter(TrainerRank.score, [(share,) for share in shares])
        logprob_sums = defaultdict[str, float](float)
        token_counts = Counter[str]()
        for share, logprobs in zip(shares, logprobs_of_ranks, strict=True):
            for item, logprob in zip(share, logprobs, strict=True):
                logprob_sums[item.draw.source] += logprob
                token_counts[item.draw.source] += item.episode.trained_length
        return {source: logprob_sums[source] / count for source, count in token_counts.items()}

    async def onload(self) -> None:
        """Bring the model back to its devices, unless it is there."""
        if not self._is_on_device:
            await self.pool.call(TrainerRank.onload)
            self._is_on_device = True

    async def offload(self) -> None:
        """Make room on the devices for the engines, unless that has been done."""
        if self._is_on_device:
            await self.pool.call(TrainerRank.offload)
            self._is_on_device = False

    async def connect(self, receivers: Receivers) -> None:
        """Tell the ranks which replicas get their weights."""
        await self.pool.call(TrainerRank.connect, receivers)

    async def send_weights(self) -> set[int]:
        """Send the weights to the replicas, and return the indices of those that died meanwhile."""
        dead_replicas_of_ranks = await self.pool.call(TrainerRank.send_weights)
        return dead_replicas_of_ranks[0]  # Only rank 0 talks to the replicas.

    async def start_profile(self) -> None:
        """Run torch's profiler on rank 0, until `save_profile`."""
        await self.pool.call_one(0, TrainerRank.start_profile)

    async def save_profile(self, folder: RunFolder, name: str) -> None:
        await self.pool.call_one(0, TrainerRank.save_profile, folder, name)

    async def free_gpu_bytes(self) -> list[int]:
        """Return the free memory of each rank's GPU, over all processes."""
        return await self.pool.call(TrainerRank.free_gpu_bytes)
