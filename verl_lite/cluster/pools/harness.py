"""The controller's client of the harness hosts, which run the agents."""

import asyncio
import itertools

from verl_lite.agent.phases import Phase
from verl_lite.cluster.pool import WorkerDied
from verl_lite.cluster.replacing_pool import ReplacingPool
from verl_lite.cluster.workers.harness import HarnessHost
from verl_lite.cluster.workers.host_setup import HostSetup
from verl_lite.cluster.workers.peers import Peers
from verl_lite.cluster.workers.store import PayloadRef
from verl_lite.core.errors import RunError, WorkerLost
from verl_lite.core.task import Task
from verl_lite.core.timeline import Span
from verl_lite.core.trajectory import Sample
from verl_lite.metrics.episode_log import LoggedEpisode
from verl_lite.metrics.token_log import LoggedTokens
from verl_lite.schedule.dispatch import LeastBusy, Progress, RolloutOrder
from verl_lite.storage.group_files import Group
from verl_lite.storage.group_store import GroupStore
from verl_lite.storage.run_folder import RunFolder

_ANSWER_TIMEOUT_S = 5.0


class HarnessClient:
    """Runs groups on the harness hosts, and has them read and write all files that hold tokens."""

    def __init__(self, pool: ReplacingPool[HarnessHost], peers_of_hosts: list[Peers]) -> None:
        self.pool = pool
        self.saving_hosts = list(range(len(pool)))  # A run's last save leaves out the hosts that do not answer.
        self._peers_of_hosts = peers_of_hosts
        self._load = LeastBusy(len(pool))

    async def prepare(self, setup: HostSetup) -> None:
        await self.pool.scatter(HarnessHost.prepare, [(setup, peers) for peers in self._peers_of_hosts])

    async def prepare_replacement(self, index: int, setup: HostSetup) -> None:
        await self.pool.call_new(index, HarnessHost.prepare, setup, self._peers_of_hosts[index])

    async def set_replacement_paused(self, index: int, paused: bool) -> None:
        await self.pool.call_new(index, HarnessHost.set_paused, paused)

    async def send_peers(self) -> None:
        """Tell every host of the present replicas and reward hosts, after one of those has been replaced."""
        try:
            await self.pool.scatter(HarnessHost.set_peers, [(peers,) for peers in self._peers_of_hosts])
        except WorkerDied as death:  # It must not be taken for the death of the replacement that is being set up.
            raise WorkerLost(str(death)) from None

    async def run_group(self, order: RolloutOrder, task: Task) -> Sample:
        """Play, score and grade a group on the host that is running the fewest groups."""
        host = self._load.acquire()
        try:
            return await self.pool.call_without_deadline(host, HarnessHost.run_group, order, task)
        finally:
            self._load.release(host)

    async def set_paused(self, paused: bool) -> None:
        """Stop or restart the clock of the episodes' time limits."""
        await self.pool.call(HarnessHost.set_paused, paused)

    async def progress(self) -> list[Progress]:
        return await self.pool.call(HarnessHost.progress)

    async def take_phase_seconds(self) -> list[dict[Phase, float]]:
        """Return, for each host, the seconds that its episodes spent in each phase since the last call."""
        return await self.pool.call(HarnessHost.take_phase_seconds)

    async def record_spans(self) -> None:
        await self.pool.call(HarnessHost.record_spans)

    async def take_spans(self) -> list[Span]:
        """Return what each episode has waited for since `record_spans`."""
        return list(itertools.chain.from_iterable(await self.pool.call(HarnessHost.take_spans)))

    async def waits(self) -> list[tuple[str, float]]:
        """Return what each running episode is waiting for, and for how many seconds it has been."""
        waits_of_hosts = await asyncio.gather(*(self._waits_of(host) for host in range(len(self.pool))))
        return list(itertools.chain.from_iterable(waits_of_hosts))

    async def log_episodes(self, folder: RunFolder, step: int, logs: dict[str, list[LoggedEpisode]]) -> None:
        await self.pool.call_one(0, HarnessHost.log_episodes, folder, step, logs)

    async def log_tokens(
        self, folder: RunFolder, step: int, episodes: list[LoggedTokens], of_trainer: list[PayloadRef]
    ) -> None:
        await self.pool.call_one(0, HarnessHost.log_tokens, folder, step, episodes, of_trainer)

    async def settle(self) -> None:
        """Wait until the hosts have received the turns that a pause of the engines has aborted."""
        await self.pool.call_among(self.saving_hosts, HarnessHost.settle)

    async def capture(self, patience_s: float) -> list[Group]:
        """Return the running groups, with the tokens that they had at the engines' last pause."""
        groups_of_hosts = await self.pool.call_among(self.saving_hosts, HarnessHost.capture, patience_s)
        return list(itertools.chain.from_iterable(groups_of_hosts))

    async def store_groups(self, group_store: GroupStore, groups: list[Group]) -> None:
        """Write groups to files, with each host writing some of them."""
        count = len(self.saving_hosts)
        arguments = [(group_store, groups[start::count]) for start in range(count)]
        await self.pool.scatter(HarnessHost.store_groups, arguments, among=self.saving_hosts)

    async def load_groups(self, group_store: GroupStore, names: list[str]) -> list[Group | str]:
        """Return each of the stored groups, or the reason why it cannot be read, in no particular order."""
        count = len(self.saving_hosts)
        arguments = [(group_store, names[start::count]) for start in range(count)]
        results_of_hosts = await self.pool.scatter(HarnessHost.load_groups, arguments, among=self.saving_hosts)
        return list(itertools.chain.from_iterable(results_of_hosts))

    async def close(self) -> None:
        await self.pool.try_on_each(HarnessHost.close)

    async def _waits_of(self, host: int) -> list[tuple[str, float]]:
        try:
            return await asyncio.wait_for(self.pool.call_without_deadline(host, HarnessHost.waits), _ANSWER_TIMEOUT_S)
        except (TimeoutError, RunError):
            return [(f"{self.pool.names[host]}, which does not answer", _ANSWER_TIMEOUT_S)]
