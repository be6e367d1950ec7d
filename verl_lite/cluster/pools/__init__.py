"""The controller's view of the workers: one client for each role, and `Pools`, which starts and watches them all."""

import asyncio
import contextlib
import os
from collections.abc import Coroutine, Iterable
from typing import Any

from verl_lite.agent.tools.mcp_variables import variables_to_forward
from verl_lite.algo.method import Method
from verl_lite.cluster.placement import Placement
from verl_lite.cluster.pool import Pool
from verl_lite.cluster.pools.actor import ActorClient
from verl_lite.cluster.pools.critic import CriticClient
from verl_lite.cluster.pools.harness import HarnessClient
from verl_lite.cluster.pools.ranks import LearnerClient, StartingWeights
from verl_lite.cluster.pools.reference import ReferenceClient
from verl_lite.cluster.pools.reward import RewardClient
from verl_lite.cluster.pools.rollout import RolloutClient
from verl_lite.cluster.pools.spawning import PoolSpawner
from verl_lite.cluster.pools.weight_sync import WeightSync
from verl_lite.cluster.replacing_pool import ReplacingPool
from verl_lite.cluster.workers.harness import HarnessHost
from verl_lite.cluster.workers.host_setup import ContextLimits, HostSetup
from verl_lite.cluster.workers.peers import Peers
from verl_lite.cluster.workers.ranks import CriticRank, ReferenceRank, TrainerRank
from verl_lite.cluster.workers.replica import Replica
from verl_lite.cluster.workers.reward import RewardHost
from verl_lite.cluster.workers.store import PayloadStore
from verl_lite.config.schema import Config
from verl_lite.core.background import first_to_end
from verl_lite.core.errors import RunError
from verl_lite.core.redaction.known import SECRETS
from verl_lite.core.task import Task
from verl_lite.core.timeline import Span
from verl_lite.rollout.protocol import EngineName, Request

_CLOSE_TIMEOUT_S = 20.0
_MAX_PINGS_PER_SECOND = 100


class Pools:
    """All of a run's workers, from their start to their end. A role that the run does not need has an empty pool."""

    def __init__(self, config: Config, method: Method, placement: Placement, engine: EngineName) -> None:
        """Start the processes.

        `config` names the files that the workers open, which may be copies that the driver does not have. That is why
        `method` is passed too: it was made from the driver's own config.
        """
        layout = placement.layout
        self.layout = layout
        self.kv_tokens: int | None = None  # what the smallest KV cache holds, if the engines know once they run
        self.scored_together: set[str | None] = set()  # the sources whose reward function takes a whole group
        self._config = config

        spawner = PoolSpawner(config, placement)
        harness_slots = spawner.harness_slots()
        trainer_ranks = spawner.ranks("trainer rank", TrainerRank, layout.actor)
        replicas = spawner.replicas("replica", Replica, layout.rollout)
        reference_ranks = spawner.ranks("reference rank", ReferenceRank, layout.reference)
        critic_ranks = spawner.ranks("critic rank", CriticRank, layout.critic)
        reward_hosts = spawner.hosts("reward host", RewardHost, spawner.reward_slots())
        harness_hosts = spawner.hosts("harness host", HarnessHost, harness_slots)
        self.stores = spawner.one_per_node("payload store", PayloadStore)
        self.replaceable: dict[str, ReplacingPool[Any]] = {
            "rollout": replicas,
            "harness": harness_hosts,
            "reward": reward_hosts,
        }
        irreplaceable: list[Pool[Any]] = [trainer_ranks, critic_ranks, reference_ranks, self.stores]
        self._all_pools = [*irreplaceable, *self.replaceable.values()]

        # These are the pools' own lists, so a call that had to wait still sends the latest replacements.
        peers = [
            Peers(replicas.handles, reward_hosts.handles, self.stores.handles, slot.node) for slot in harness_slots
        ]
        self.actor = ActorClient(trainer_ranks, config, layout, self.stores)
        self.critic = CriticClient(critic_ranks, config, layout, self.stores)
        self.reference = ReferenceClient(reference_ranks, config, layout, self.stores, method)
        self.rollout = RolloutClient(replicas, config, engine, on_gpu=layout.on_gpu)
        self.harness = HarnessClient(harness_hosts, peers)
        self.reward = RewardClient(reward_hosts)
        self.weight_sync = WeightSync(config, self.actor, self.rollout, self.harness, self.stores)

    @property
    def learners(self) -> dict[str, LearnerClient[Any]]:
        """The models that are trained, by the name of their folder in a checkpoint."""
        clients: dict[str, LearnerClient[Any]] = {"actor": self.actor, "critic": self.critic}
        return {role: client for role, client in clients.items() if client.pool}

    async def start(
        self,
        limits: ContextLimits,
        weights: StartingWeights,
        probe: Request,
        examples: Iterable[Task] = (),
        *,
        has_images: bool = False,
    ) -> None:
        """Check everything that can be checked, and then load weights. The engines are left paused.

        `examples` are tasks of each source, which must have the columns that its reward functions need.
        """
        self._limits = limits
        await asyncio.gather(
            self.reward.start(self._host_setup(len(self.reward.pool))),
            self.rollout.prepare(limits.longest, takes_images=has_images),
            self.harness.prepare(self._host_setup(len(self.harness.pool))),
        )
        await self.reward.require_columns(list(examples))
        self.scored_together = await self.reward.sources_scored_together()
        if self._config.trainer.placement == "colocated" and self.layout.on_gpu:
            # The engines boot afterwards, because vLLM sizes its cache by the memory that is free when it starts.
            await self._start_models(weights)
        else:
            await asyncio.gather(self._start_models(weights), self.rollout.boot())
        await self.weight_sync.start(probe)
        self.kv_tokens = await self.rollout.smallest_kv_cache()

        for pool in self._all_pools:
            pool.has_started = True
        max_deaths = self._config.trainer.max_restarts
        self.rollout.pool.start_replacing(self._set_up_replica, max_deaths)
        self.harness.pool.start_replacing(self._set_up_harness_host, max_deaths)
        self.reward.pool.start_replacing(self._set_up_reward_host, max_deaths)

    async def watching(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` while replacing dead workers. Losing one that cannot be replaced ends `work` at once."""
        worker_count = sum(len(pool) for pool in self._all_pools)
        every_s = max(1.0, worker_count / _MAX_PINGS_PER_SECOND)
        watches = [pool.watch(index, every_s) for pool in self._all_pools for index in range(len(pool))]
        await first_to_end(work, self.weight_sync.serve_replacements(), *watches)

    def record_calls_into(self, spans: list[Span] | None) -> None:
        """Add each call of a worker to this list from now on. None ends that."""
        for pool in self._all_pools:
            pool.spans = spans

    def reset_death_counts(self) -> None:
        """Give every worker its full trainer.max_restarts again, after a step."""
        for pool in self.replaceable.values():
            pool.reset_death_counts()

    async def wind_down(self) -> None:
        """Prepare for the last save: the engines hand back the tokens that they have, and the dead are left out."""
        self._stop_replacing()
        replicas, hosts = await asyncio.gather(self.rollout.pool.answering(), self.harness.pool.answering())
        self.harness.saving_hosts = hosts
        if self.weight_sync.is_generating:
            with contextlib.suppress(RunError):
                await self.rollout.pause(among=replicas)
                await self.harness.settle()

    async def close(self) -> None:
        """Release the running episodes, and end the workers' child processes, which killing the workers might leave."""
        self._stop_replacing()
        with contextlib.suppress(TimeoutError):
            closing = asyncio.gather(self.rollout.close(), self.harness.close(), self.reward.close())
            await asyncio.wait_for(closing, _CLOSE_TIMEOUT_S)

    async def _start_models(self, weights: StartingWeights) -> None:
        """Load one model after another, since each may need the devices that the one before has just left."""
        await self.actor.verify(weights.unverified_files)
        await self.reference.start(weights)
        await self.critic.start(weights)
        await self.actor.start(weights)
        if self._config.trainer.placement == "colocated" and self.rollout.pool:
            await self.actor.offload()

    def _host_setup(self, host_count: int) -> HostSetup:
        # A cluster's workers do not inherit the keys of servers, and Ray would display them in a runtime environment.
        names = [self._config.reward.judge.api_key_env]
        names += [source.agent.user.api_key_env for source in self._config.source_specs.values()]
        secret_variables = {name: os.environ[name] for name in names if name in os.environ}
        secret_variables |= variables_to_forward()
        return HostSetup(self._config, host_count, self._limits, secret_variables, redacted=SECRETS.export())

    async def _set_up_replica(self, index: int) -> None:
        self.weight_sync.note_replacement(self.rollout.pool.names[index])
        await self.rollout.prepare_replacement(index)
        await self.harness.send_peers()

    async def _set_up_reward_host(self, index: int) -> None:
        await self.reward.start_replacement(index, self._host_setup(len(self.reward.pool)))
        await self.harness.send_peers()

    async def _set_up_harness_host(self, index: int) -> None:
        await self.harness.prepare_replacement(index, self._host_setup(len(self.harness.pool)))
        await self.harness.set_replacement_paused(index, paused=not self.weight_sync.is_generating)

    def _stop_replacing(self) -> None:
        for pool in self.replaceable.values():
            pool.stop_replacing()
