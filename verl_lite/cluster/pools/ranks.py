"""What the clients of the actor, the critic and the reference have in common."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from verl_lite.cluster.handle import WorkerHandle
from verl_lite.cluster.pool import Pool
from verl_lite.cluster.train_batch import MiniBatches
from verl_lite.cluster.workers.ranks import LearningRank, ModelRank, StoredColumn
from verl_lite.cluster.workers.store import PayloadStore
from verl_lite.config.schema import Config
from verl_lite.schedule.layout import DeviceLayout, DeviceSlot
from verl_lite.schedule.plan import BatchItem, balance
from verl_lite.storage.checksums import StoredFile

AnyRank = TypeVar("AnyRank", bound=ModelRank)
AnyLearningRank = TypeVar("AnyLearningRank", bound=LearningRank)


@dataclass(frozen=True)
class StartingWeights:
    """The checkpoints that the models start from. A model that has none here starts from its path."""

    saved_urls: dict[str, str] = field(default_factory=dict)  # in this run's own checkpoint, by role
    initial_url: str | None = None  # of trainer.init_from
    unverified_files: list[StoredFile] = field(default_factory=list)  # those too large for the driver to read


class RanksClient(Generic[AnyRank]):
    """Starts a pool of ranks, and divides episodes among them."""

    def __init__(self, pool: Pool[AnyRank], config: Config, layout: DeviceLayout) -> None:
        self.pool = pool
        self._config = config
        self._layout = layout
        self._ranks_per_sequence = config.actor.context_parallel_size

    async def take_peak_memory(self) -> list[int]:
        """Return the most bytes that each rank's tensors took on its GPU since the last call."""
        return await self.pool.call(ModelRank.take_peak_memory)

    async def _start_ranks(self) -> None:
        """Form the process group, and build the model."""
        address = await self.pool.call_one(0, ModelRank.open_rendezvous)
        size = len(self.pool)
        arguments = [(self._config, self._layout.on_gpu, address, rank, size) for rank in range(size)]
        await self.pool.scatter(ModelRank.start, arguments)

    def _share_items(self, items: list[BatchItem]) -> list[list[BatchItem]]:
        """Return each rank's share of the episodes. The ranks that split a sequence among them get the same share."""
        shares = balance(items, len(self.pool) // self._ranks_per_sequence)
        return [share for share in shares for _ in range(self._ranks_per_sequence)]

    def _attach(
        self, name: str, shares: list[list[BatchItem]], columns_of_ranks: list[list[StoredColumn]]
    ) -> list[tuple[BatchItem, float]]:
        """Give each episode the column that its rank has made, and return it with the column's summary."""
        summaries = []
        # The ranks that split a sequence all return the same, so one of them stands for the rest.
        for rank in range(0, len(self.pool), self._ranks_per_sequence):
            for item, column in zip(shares[rank], columns_of_ranks[rank], strict=True):
                item.columns[name] = column.reference
                summaries.append((item, column.summary))
        return summaries

    def _share_mini_batches(self, mini_batches: MiniBatches) -> list[MiniBatches]:
        """Return, for each rank, its share of every mini-batch."""
        shares_of_mini_batches = [self._share_items(mini_batch) for mini_batch in mini_batches]
        return [list(shares) for shares in zip(*shares_of_mini_batches, strict=True)]


class LearnerClient(RanksClient[AnyLearningRank]):
    """The client of a model that is trained, and so is loaded from checkpoints and saved in them."""

    async def start_save(self, url: str) -> None:
        """Return once every rank has copied its state. The ranks write their copies in the background."""
        await self.pool.call(LearningRank.start_save, url)

    async def has_saved(self) -> bool:
        return all(await self.pool.call(LearningRank.has_saved))

    async def saved_checksums(self) -> dict[str, str]:
        """Return the checksum of each file that the ranks wrote in the last save."""
        checksums: dict[str, str] = {}
        for checksums_of_rank in await self.pool.call(LearningRank.saved_checksums):
            checksums |= checksums_of_rank
        return checksums

    async def _start_learner(self, saved_url: str | None, initial_url: str | None) -> None:
        await self._start_ranks()
        if saved_url:
            await self.pool.call(LearningRank.load, saved_url)
        elif initial_url:
            await self.pool.call(LearningRank.start_from, initial_url)


def stores_beside(slots: list[DeviceSlot], stores: Pool[PayloadStore]) -> list[WorkerHandle[PayloadStore]]:
    """Return the store on the node of each slot."""
    return [stores.handles[slot.node] for slot in slots]
