"""The controller's client of the replicas, which hold the rollout engines."""

from collections import Counter

from verl_lite.cluster.replacing_pool import ReplacingPool
from verl_lite.cluster.workers.replica import EngineMemory, Replica
from verl_lite.cluster.workers.weight_sender import Receivers, choose_transport
from verl_lite.config.schema import Config
from verl_lite.core.trajectory import Completion, Sequence
from verl_lite.rollout.protocol import EngineName, EngineSpec, Request
from verl_lite.rollout.selection import is_plugin_engine


class RolloutClient:
    """Starts, pauses and wakes the engines. A run on transcripts has no replicas, and then it does nothing.

    The requests of episodes do not pass through here. Harness hosts send them straight to a replica.
    """

    def __init__(self, pool: ReplacingPool[Replica], config: Config, engine: EngineName, *, on_gpu: bool) -> None:
        self.pool = pool
        # A user's engine is loaded from the workers' copy of its file, which their config names.
        self.engine = config.rollout.name if is_plugin_engine(engine) else engine
        self._config = config
        self._on_gpu = on_gpu
        self._is_colocated = config.trainer.placement == "colocated"
        self.transport = choose_transport(engine, on_gpu=on_gpu, colocated=self._is_colocated)

    async def prepare(self, max_model_len: int, *, takes_images: bool) -> None:
        """Construct the engines, which checks their settings but loads no weights."""
        self._spec = EngineSpec(
            model=self._config.model,
            rollout=self._config.rollout,
            max_model_len=max_model_len,
            on_gpu=self._on_gpu,
            transport=self.transport,
            shares_device=self._is_colocated,
            takes_images=takes_images,
        )
        await self.pool.call(Replica.prepare, self.engine, self._spec)

    async def prepare_replacement(self, index: int) -> None:
        await self.pool.call_new(index, Replica.prepare, self.engine, self._spec)

    async def boot(self) -> None:
        """Start the engines that are not running yet."""
        await self.pool.call(Replica.boot)

    def receivers(self) -> Receivers:
        """Return what the trainer needs in order to send weights to the present replicas."""
        rollout = self._config.rollout
        return Receivers(
            replicas=list(self.pool.handles),
            engine=self.engine,
            transport=self.transport,
            devices_per_replica=rollout.tensor_model_parallel_size,
            bucket_bytes=int(rollout.sync_bucket_mb * 2**20),
            takes_images=self._spec.takes_images,
        )

    async def pause(self, among: list[int] | None = None) -> None:
        """Abort the running requests of every replica, or of those in `among`, and make new requests wait."""
        indices = range(len(self.pool)) if among is None else among
        await self.pool.call_among(indices, Replica.pause)

    async def resume(self, version: int, probe: Request | None) -> list[Sequence]:
        """Generate again, with weights of `version`. Return the replicas' answers to `probe`, if one is given."""
        answers = await self.pool.call(Replica.resume, version, probe)
        return [answer for answer in answers if answer is not None]

    async def sleep(self) -> None:
        await self.pool.call(Replica.sleep)

    async def wake_up(self, memory: EngineMemory) -> None:
        await self.pool.call(Replica.wake_up, memory)

    async def generate(self, replica: int, request: Request) -> Completion:
        return await self.pool.call_one(replica, Replica.generate, request)

    async def fill_with_nan(self) -> None:
        await self.pool.call(Replica.fill_with_nan)

    async def smallest_kv_cache(self) -> int | None:
        """Return the tokens that the smallest KV cache holds, or None if no engine knows."""
        sizes = await self.pool.call(Replica.kv_tokens)
        return min(filter(None, sizes), default=None)

    async def take_peak_memory(self) -> list[int]:
        """Return each engine's peak of GPU memory in bytes since the last call. New replacements are left out."""
        peaks = await self.pool.call(Replica.take_peak_memory)
        return [peak for peak in peaks if peak is not None]

    async def take_counts(self) -> Counter[str]:
        """Return the sums of what the engines have counted since the last call."""
        if self.engine == "torch":  # It counts nothing.
            return Counter()
        return sum(await self.pool.call(Replica.take_counts), Counter())

    async def close(self) -> None:
        await self.pool.try_on_each(Replica.close)
