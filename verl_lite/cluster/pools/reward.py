"""The controller's client of the reward hosts."""

from verl_lite.cluster.replacing_pool import ReplacingPool
from verl_lite.cluster.workers.host_setup import HostSetup
from verl_lite.cluster.workers.reward import RewardHost
from verl_lite.core.task import Task


class RewardClient:
    """Starts and closes the reward hosts. Harness hosts send episodes straight to them for scoring."""

    def __init__(self, pool: ReplacingPool[RewardHost]) -> None:
        self.pool = pool

    async def start(self, setup: HostSetup) -> None:
        await self.pool.call(RewardHost.start, setup)

    async def require_columns(self, tasks: list[Task]) -> None:
        await self.pool.call(RewardHost.require_columns, tasks)

    async def sources_scored_together(self) -> set[str | None]:
        """Return the names of the sources with a reward function that takes a whole group."""
        return await self.pool.call_one(0, RewardHost.sources_scored_together) if self.pool else set()

    async def start_replacement(self, index: int, setup: HostSetup) -> None:
        await self.pool.call_new(index, RewardHost.start, setup)

    async def close(self) -> None:
        await self.pool.try_on_each(RewardHost.close)
