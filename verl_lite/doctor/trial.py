"""The tiny job on the real pools, driven by hand so that a check can step in between the controller's calls."""

import asyncio
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from verl_lite.cluster.placement import Placement
from verl_lite.cluster.pools import Pools
from verl_lite.cluster.pools.ranks import StartingWeights
from verl_lite.cluster.train_batch import TrainBatch
from verl_lite.cluster.workers.host_setup import ContextLimits
from verl_lite.cluster.workers.store import PayloadStore
from verl_lite.core.errors import RunError
from verl_lite.core.trajectory import Completion, Context, Draw, Episode, Ints, Segment, Sequence, Verdict
from verl_lite.doctor.gap import Gap
from verl_lite.preflight.run import prepare
from verl_lite.preflight.settings.checks import training_config
from verl_lite.preflight.settings.compose import compose
from verl_lite.rollout.protocol import Request, Sampling
from verl_lite.schedule.plan import BatchItem
from verl_lite.schedule.scheduler import Batch

if TYPE_CHECKING:
    from verl_lite.doctor.bench import Bench

_REPLIES_PER_REPLICA = 4
_REPLY_TOKENS = 32


class NotFinite(Exception):
    """An engine's log-probabilities are NaN or infinite."""


class Trial:
    """A trainer and its engines. A round is `publish`, `sample`, `begin_update` and `update`, as in training."""

    def __init__(self, bench: "Bench", placement: str, settings: dict[str, Any]) -> None:
        changes = {
            "trainer.placement": placement,
            "actor.fsdp_config.param_offload": placement == "colocated",
            "actor.fsdp_config.optimizer_offload": placement == "colocated",
        }
        if bench.engine == "vllm":  # Compiling takes most of its start, and the check of training covers that.
            changes["rollout.engine_kwargs.enforce_eager"] = True
        self.placement = placement
        self.settings = settings
        self.config = training_config(compose(bench.job(changes | settings)))
        self._run = prepare(self.config)
        self._devices = Placement(self.config)
        self.pools = Pools(self.config, self._run.method, self._devices, bench.engine)
        self._version = 0

    async def start(self) -> None:
        limits = ContextLimits(training=self._run.workload.limits, validation=self._run.workload.val_limits)
        await self.pools.start(limits, StartingWeights(), self._run.probe, has_images=self._run.dataset.has_images)

    async def fill_engines_with_nan(self) -> None:
        """Spoil the engines' weights. They load the trainer's files, so an empty sync would pass otherwise."""
        if self.placement == "colocated":  # These engines start asleep.
            await self.pools.rollout.wake_up("weights")
        await self.pools.rollout.fill_with_nan()

    async def publish(self) -> None:
        await self.pools.weight_sync.publish(self._version)

    async def sample(self) -> TrainBatch:
        """Return a batch of replies from every replica. The prompt is always the same, so a stale KV cache shows."""
        prompt = Segment(self._run.probe.token_ids)
        sequences = []
        for reply in await self._generate():
            if not np.isfinite(reply.sampled.logprobs).all():
                raise NotFinite
            sequences.append(Sequence((), (Context((prompt, Segment(reply.token_ids, reply.sampled))),)))
        payloads = await self.pools.stores.call_one(0, PayloadStore.put, sequences)
        weight = 1 / (len(sequences) * _REPLY_TOKENS)
        items = []
        for index, (sequence, payload) in enumerate(zip(sequences, payloads, strict=True)):
            advantage = 1.0 if index % 2 else -1.0
            episode = Episode.of(sequence, Verdict(), payload)
            items.append(BatchItem(Draw(index, 0, "doctor"), episode, advantage, weight))
        return TrainBatch(Batch(samples=[], rejected=[]), self._version, mini_batches=[items])

    async def begin_update(self, batch: TrainBatch) -> None:
        """Put colocated engines to sleep."""
        await self.pools.weight_sync.begin_update(batch)

    async def update(self, batch: TrainBatch) -> Gap:
        """Change the trainer's weights. Return how far it was from the engines before that."""
        await self.pools.actor.update(batch)
        self._version += 1
        return Gap.of(batch.metrics, on_gpu=self.pools.layout.on_gpu)

    async def reply_to(self, token_ids: Ints, max_tokens: int) -> Ints:
        """Return exactly `max_tokens` with which the first replica goes on from these, greedily."""
        request = Request(token_ids, max_tokens, stop_ids=(), sampling=Sampling(temperature=0), seed=0)
        completion = await self.pools.rollout.generate(0, request)
        return completion.token_ids

    async def close(self) -> None:
        await self.pools.close()
        self._devices.release()

    async def _generate(self) -> list[Completion]:
        replicas = len(self.pools.rollout.pool)
        calls = []
        for seed in range(replicas * _REPLIES_PER_REPLICA):
            request = replace(self._run.probe, max_tokens=_REPLY_TOKENS, seed=seed)
            calls.append(self.pools.rollout.generate(seed % replicas, request))
        try:
            return await asyncio.gather(*calls)
        except RunError as error:
            if "FloatingPointError" in str(error):  # The torch engine refuses to sample from NaN, and vLLM does not.
                raise NotFinite from error
            raise
