"""Spreads independent jobs over the cores of the run's nodes, and repeats a job whose worker has died.

The work itself is passed in, since this package cannot import the commands that use it.
"""

import asyncio
import contextlib
import logging
import os
import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar

from verl_lite.cluster import survey
from verl_lite.cluster.handle import InProcessHandle, Result, WorkerHandle
from verl_lite.cluster.nodes import refuse_job_folder
from verl_lite.cluster.placement import Placement
from verl_lite.cluster.pool import Pool, WorkerDied
from verl_lite.cluster.runtime import ray_session
from verl_lite.cluster.shipping.send import ship
from verl_lite.cluster.workers.host_setup import HostSetup
from verl_lite.config.planned import with_values
from verl_lite.config.schema import Config
from verl_lite.core.errors import InfraError, RunError, UsageError, WorkerLost
from verl_lite.core.redaction.known import SECRETS
from verl_lite.schedule.layout import DeviceSlot
from verl_lite.storage.run_folder import RunFolder

log = logging.getLogger(__name__)
Job = TypeVar("Job")
# It takes the config and the number of workers, and opens the function that does one job.
OpenWork = Callable[[Config, int], AbstractAsyncContextManager[Callable[[Job], Awaitable[Result]]]]
_CLOSE_TIMEOUT_S = 20.0
_SHARED_FOLDER_TIMEOUT_S = 60.0


class JobWorker:
    """The process that does the jobs, one at a time."""

    def __init__(self) -> None:
        self._stack = contextlib.AsyncExitStack()

    async def start(self, open_work: OpenWork[Any, Any], setup: HostSetup) -> None:
        setup.adopt_secrets()
        try:
            self._work = await self._stack.enter_async_context(open_work(setup.config, setup.host_count))
        except InfraError as error:  # It is no fault of the job that happened to come first.
            raise RunError(f"a worker cannot start: {error}") from None

    async def work(self, job: Any) -> Any:
        return await self._work(job)

    async def close(self) -> None:
        await self._stack.aclose()


class JobPool(Generic[Job, Result]):
    """Has `size` places for workers. A worker starts when a job first needs its place."""

    def __init__(
        self, config: Config, open_work: OpenWork[Job, Result], spawners: list[Callable[[], WorkerHandle[JobWorker]]]
    ) -> None:
        """Each of `spawners` starts a worker in one place."""
        self.size = len(spawners)
        self._trainer = config.trainer
        self._open_work = open_work
        self._spawners = spawners
        key_name = config.reward.judge.api_key_env
        judge_key = {key_name: os.environ[key_name]} if key_name in os.environ else {}
        self._setup = HostSetup(config, self.size, secret_variables=judge_key, redacted=SECRETS.export())
        self._workers: dict[int, Pool[JobWorker]] = {}  # by their places
        self._usable_places = self.size
        self._free_places = asyncio.LifoQueue[int]()  # The place that was freed last has a worker already.
        for place in reversed(range(self.size)):
            self._free_places.put_nowait(place)

    async def run(self, job: Job) -> Result:
        """Return the job's result. Raise InfraError if it hangs, or its worker dies more than max_restarts times."""
        deaths = 0
        while True:
            place = await self._take_place()
            try:
                result: Result = await self._workers[place].call_one(0, JobWorker.work, job)
                return result
            except WorkerLost as loss:
                await self._end_worker(place)
                if not isinstance(loss, WorkerDied):  # It would hang again, for just as long.
                    raise InfraError(str(loss)) from None
                deaths += 1
                if deaths > self._trainer.max_restarts:
                    raise InfraError(f"{deaths} workers died on it (trainer.max_restarts). Last, {loss}") from None
                log.warning("%s\nAnother takes its place, and does its job again.", loss)
            finally:
                self._free_places.put_nowait(place)

    async def close(self) -> None:
        await asyncio.gather(*map(self._end_worker, list(self._workers)))

    async def _take_place(self) -> int:
        """Return a free place that has a worker. One whose worker fails to start, as on a lost node, is given up."""
        while True:
            place = await self._free_places.get()
            try:
                if place not in self._workers:
                    await self._start_worker(place)
                return place
            except WorkerLost as loss:
                await self._end_worker(place)
                self._usable_places -= 1
                if not self._usable_places:
                    raise RunError(f"no worker is left: {loss}") from None
                log.warning("%s\nThe work goes on with %d workers.", loss, self._usable_places)

    async def _start_worker(self, place: int) -> None:
        timeout_s = self._setup.config.agent.setup_timeout_s
        worker = Pool([f"worker {place}"], lambda _: self._spawners[place](), self._trainer.stall_timeout_s)
        self._workers[place] = worker
        try:
            async with asyncio.timeout(timeout_s):
                await worker.call_without_deadline(0, JobWorker.start, self._open_work, self._setup)
        except TimeoutError:
            raise WorkerLost(f"worker {place} did not start in {timeout_s:g} s (agent.setup_timeout_s)") from None
        worker.has_started = True

    async def _end_worker(self, place: int) -> None:
        """Let a worker close its sandboxes and connections if it still can, and kill it."""
        worker = self._workers.pop(place)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(worker.try_on_each(JobWorker.close), _CLOSE_TIMEOUT_S)
        worker.handles[0].kill()


@contextlib.contextmanager
def job_pool(
    config: Config, open_work: OpenWork[Job, Result], size: int | None, shared: RunFolder
) -> Iterator[JobPool[Job, Result]]:
    """Yield a pool of `size` workers, or of one for each core of trainer.nnodes nodes. All must see `shared`.

    With a judge, there are at most reward.judge.max_concurrent workers, since each needs a share of at least one.
    Under trainer.debug, and where one worker on this machine is asked for, it works in this process, without Ray.
    """
    refuse_job_folder(shared)
    trainer = config.trainer
    judge = config.reward.judge
    max_size = judge.max_concurrent if judge.base_url else None
    is_alone = 1 in (size, max_size) and trainer.nnodes == 1 and not os.environ.get("RAY_ADDRESS")
    if trainer.debug or is_alone:
        yield JobPool(config, open_work, [lambda: InProcessHandle(JobWorker())])
        return
    with ray_session(trainer.nnodes):
        placement = Placement(with_values(config, {"trainer.n_gpus_per_node": 0}))
        try:
            if not placement.is_local:
                _check_nodes(placement, shared)
            shipment = ship(config, [], placement)
            nodes = _nodes_of_workers(placement.cores, size)[:max_size]
            yield JobPool(shipment.config, open_work, [_spawner(placement, node) for node in nodes])
        finally:
            placement.release()


def _spawner(placement: Placement, node: int) -> Callable[[], WorkerHandle[JobWorker]]:
    return lambda: placement.spawn(JobWorker, DeviceSlot(node), is_async=True)


def _nodes_of_workers(cores: list[int], size: int | None) -> list[int]:
    """Return the node of each worker. The nodes take turns, each for as long as it has a core left."""
    turns = [node for core in range(max(cores)) for node, count in enumerate(cores) if core < count]
    return [turns[worker % len(turns)] for worker in range(size or len(turns))]


def _check_nodes(placement: Placement, shared: RunFolder) -> None:
    """Raise UsageError unless every node has the driver's version of this package, and can write to the folder."""
    name = f".node-check-{secrets.token_hex(8)}"  # It is new, so an old copy of the folder does not have it.
    shared.write(name, name)
    try:
        surveys = placement.on_every_node(survey.survey, [], [f"{shared.url}/{name}"], False, _SHARED_FOLDER_TIMEOUT_S)
    finally:
        shared.remove(name)
    driver_digests = survey.source_digests()
    for address, node in zip(placement.addresses, surveys, strict=True):
        if node.source_digests != driver_digests:
            raise UsageError(f"the node {address} does not have the driver's version of verl_lite in {node.python}")
        for cause in node.marker_errors.values():
            raise UsageError(f"the node {address} cannot use {shared.url} ({cause}): put it on a shared file system")
