"""The run's pools, and how they take turns on shared devices."""

import asyncio
import contextlib
import os
from typing import Any

from verl_lite.cluster.harness_host import HarnessHost
from verl_lite.cluster.placement import Placement
from verl_lite.cluster.pool import Pool
from verl_lite.cluster.replica import Replica
from verl_lite.cluster.reward_host import RewardHost
from verl_lite.cluster.store import PayloadStore
from verl_lite.cluster.training_workers import ReferenceRank, TrainerRank
from verl_lite.cluster.weight_sync import Receivers, choose_transport
from verl_lite.config.schema import Config
from verl_lite.data.task import Task
from verl_lite.errors import RunError
from verl_lite.observe.episode_log import LoggedEpisode
from verl_lite.observe.run_folder import RunFolder
from verl_lite.checkpoint.shelf import Shelf
from verl_lite.rollout.protocol import EngineName, EngineSpec, Request
from verl_lite.schedule.dispatch import LeastBusy, Order, Progress
from verl_lite.schedule.layout import Seat
from verl_lite.schedule.plan import Assignment, balance
from verl_lite.training.objective import REFERENCE
from verl_lite.trajectory import Draw, Episode, Sample, Verdict

_CLOSE_TIMEOUT_S = 20.0
_PROBE_EVERY = 10


class Pools:
    def __init__(self, config: Config, placement: Placement, engine: EngineName) -> None:
        self.engine = engine
        self._config, self._placement, self.layout = config, placement, placement.layout
        self._colocated = config.trainer.placement == "colocated"
        self._reference_shares = self._colocated or self.layout.reference == self.layout.actor
        self._engines_awake = self._trainer_loaded = True
        self._transfers = 0
        self._probes: list[Assignment] = []

        nodes = [Seat(node) for node in range(self.layout.nnodes)]
        self.actor = self._spawn("actor", TrainerRank, self.layout.actor)
        self.rollout = self._spawn("rollout", Replica, self.layout.rollout, is_async=True)
        self.reference = self._spawn("reference", ReferenceRank, self.layout.reference)
        self.reward = self._spawn("reward", RewardHost, self._reward_seats(), is_async=True)
        self._host_seats = (nodes * config.agent.num_workers)[: config.agent.max_concurrent]
        self.harness = self._spawn("harness", HarnessHost, self._host_seats, is_async=True)
        self._hosts = LeastBusy(len(self.harness))
        self.store = self._spawn("store", PayloadStore, nodes)

    async def start(self, limits: dict[str | None, int], checkpoint: str | None, probe: Request) -> None:
        """Checks everything that can be checked, then loads weights. The engines are left paused.

        `limits` has the tokens of the longest Context of each part of the config.
        """
        self._probe = probe
        config, on_gpu = self._config, self.layout.on_gpu
        transport = choose_transport(self.engine, on_gpu=on_gpu, colocated=self._colocated)
        spec = EngineSpec(config.model, config.rollout, max(limits.values()), on_gpu, transport, self._colocated)
        # A cluster's workers do not inherit the judge's key, and Ray would show a runtime environment.
        secrets = {name: os.environ[name] for name in [config.reward.judge.api_key_env] if name in os.environ}
        common, rewards = (config, limits, len(self.harness), secrets, self.rollout.actors), self.reward.actors
        hosts = [(*common, rewards[s.node] if rewards else None, self.store.actors[s.node]) for s in self._host_seats]
        await asyncio.gather(
            self.reward.call("start", config, len(self.reward), secrets),
            self.rollout.call("prepare", self.engine, spec),
            self.harness.scatter("prepare", hosts),
        )
        if self._colocated and on_gpu:  # vLLM sizes its cache by what is free when it starts
            await self._start_models(checkpoint)
            await self._engines("start")
        else:
            await asyncio.gather(self._start_models(checkpoint), self._engines("start"))
        if self._colocated:
            await self._sleep_engines()
        width, bucket_bytes = config.rollout.tensor_model_parallel_size, int(config.rollout.sync_bucket_mb * 2**20)
        await self.actor.call("connect", Receivers(self.rollout.actors, self.engine, transport, width, bucket_bytes))

    async def run_group(self, order: Order, task: Task) -> Sample:
        host = self._hosts.acquire()
        try:
            sample: Sample = await self.harness.submit(host, "run_group", order, task)
        finally:
            self._hosts.release(host)
        return sample

    async def kv_tokens(self) -> int | None:
        """Of the replica with the smallest cache."""
        return min(filter(None, await self.rollout.call("control", "kv_tokens")), default=None)

    async def progress(self) -> list[Progress]:
        return await self.harness.call("progress")

    async def prepare_update(self, plan: list[list[Assignment]]) -> list[list[Assignment]]:
        """Hands the devices to the trainer, and returns the plan with all that `update` needs."""
        plan = [plan[0] + self._probes, *plan[1:]]
        if self._colocated:
            await self._sleep_engines()
        if self.reference:
            await self._add_reference_column([assignment for mini_batch in plan for assignment in mini_batch])
        await self._onload_trainer()
        return plan

    async def update(self, plan: list[list[Assignment]], version: int) -> dict[str, float]:
        """Under split, generation goes on meanwhile."""
        shares = zip(*(balance(mini_batch, len(self.actor)) for mini_batch in plan), strict=True)
        metrics: list[dict[str, float]] = await self.actor.scatter("update", [(list(s), version) for s in shares])
        return metrics[0]

    async def publish(self, version: int) -> None:
        """Gives the engines the trainer's weights. Unfinished episodes then go on under them."""
        if self._colocated:
            await self._offload_trainer()
            await self._engines("wake_up", "weights")
        else:
            await self._pause_engines()
        await self.actor.call("send_weights")
        if self._colocated:
            await self._engines("wake_up", "kv_cache")
            self._engines_awake = True
        await self._resume_engines(version)

    async def save(self, url: str) -> None:
        """Needs no engine, and works on offloaded shards too."""
        await self.actor.call("save", url)

    async def log_episodes(self, folder: RunFolder, step: int, logs: dict[str, list[LoggedEpisode]]) -> None:
        await self.harness.call_first("log_episodes", folder, step, logs)

    async def store_groups(self, shelf: Shelf, samples: list[Sample]) -> None:
        await self.harness.scatter("store_groups", [(shelf, share) for share in self._among_hosts(samples)])

    async def load_groups(self, shelf: Shelf, names: list[str]) -> list[Sample | str]:
        loaded = await self.harness.scatter("load_groups", [(shelf, share) for share in self._among_hosts(names)])
        return [result for own in loaded for result in own]

    async def close(self) -> None:
        """Releases the running episodes and ends the actors' child processes, which killing them might leave."""
        calls = self.harness.call("close"), self._engines("close"), self.reward.call("close")
        closing = asyncio.gather(*calls, return_exceptions=True)
        with contextlib.suppress(TimeoutError, RunError):
            await asyncio.wait_for(closing, _CLOSE_TIMEOUT_S)

    async def _start_models(self, checkpoint: str | None) -> None:
        if self.reference:
            await self._start_ranks(self.reference)
            if self._reference_shares:
                await self.reference.call("offload")
        await self._start_ranks(self.actor)
        if checkpoint:
            await self.actor.call("load", checkpoint)
        if self._colocated:
            await self._offload_trainer()

    async def _start_ranks(self, pool: Pool) -> None:
        address = await pool.call_first("open_rendezvous")
        common = self._config, self.layout.on_gpu, address
        await pool.scatter("start", [(*common, rank, len(pool)) for rank in range(len(pool))])

    async def _add_reference_column(self, assignments: list[Assignment]) -> None:
        shares = balance(assignments, len(self.reference))
        stores = [self.store.actors[seat.node] for seat in self.layout.reference]
        payloads = [[assignment.episode.payload for assignment in share] for share in shares]
        if self._reference_shares:
            await self.reference.call("onload")
        columns = await self.reference.scatter("score", list(zip(payloads, stores, strict=True)))
        if self._reference_shares:
            await self.reference.call("offload")
        for share, handles in zip(shares, columns, strict=True):
            for assignment, handle in zip(share, handles, strict=True):
                assignment.columns[REFERENCE] = handle

    async def _resume_engines(self, version: int) -> None:
        """Stale batches cannot show whether the weights arrived, so now and then each replica samples a few tokens.

        They join the next update with no weight, where they count for the sampler-trainer gap alone.
        """
        is_due = self._transfers == 1 or (self._transfers > 1 and version % _PROBE_EVERY == 0)
        probe = self._probe if is_due and self._config.rollout.max_staleness else None
        self._transfers += 1
        sequences = await self.rollout.call("resume", version, probe)
        await self.harness.call("set_paused", False)
        payloads = await self.store.call_first("put", sequences) if probe else []
        self._probes = [
            Assignment(Draw(-1, 0, "probe"), Episode.of(sequence, Verdict(), payload), 0.0, 0.0)
            for sequence, payload in zip(sequences, payloads, strict=False)
        ]

    async def _pause_engines(self) -> None:
        await asyncio.gather(self.harness.call("set_paused", True), self.rollout.call("pause"))

    async def _sleep_engines(self) -> None:
        if self._engines_awake:
            await self._pause_engines()
            await self._engines("sleep")
            self._engines_awake = False

    async def _onload_trainer(self) -> None:
        if not self._trainer_loaded:
            await self.actor.call("onload")
            self._trainer_loaded = True

    async def _offload_trainer(self) -> None:
        if self._trainer_loaded:
            await self.actor.call("offload")
            self._trainer_loaded = False

    async def _engines(self, method: str, *arguments: object) -> None:
        await self.rollout.call("control", method, *arguments)

    def _among_hosts(self, items: list[Any]) -> list[list[Any]]:
        return [items[host :: len(self.harness)] for host in range(len(self.harness))]

    def _spawn(self, name: str, worker: type, seats: list[Seat], *arguments: Any, is_async: bool = False) -> Pool:
        computes = worker in (TrainerRank, ReferenceRank, Replica)
        actors = [
            self._placement.spawn(
                worker, seat, *arguments, threads=self._threads(seat.node) if computes else 0, is_async=is_async
            )
            for seat in seats
        ]
        return Pool(name, actors, self._config.trainer.stall_timeout_s)

    def _reward_seats(self) -> list[Seat]:
        rewards, layout = self._config.rewards, self.layout
        on_gpu = layout.on_gpu and any(reward.model.device == "cuda" for reward in rewards)
        seats = [Seat(node, (layout.gpus_per_node - 1,) if on_gpu else ()) for node in range(layout.nnodes)]
        return seats if any(reward.fn or reward.has_graders or reward.judge.base_url for reward in rewards) else []

    def _threads(self, node: int) -> int:
        """A node's cores are divided among the processes that compute at the same time."""
        ranks = sum(seat.node == node for seat in self.layout.actor)
        engines = sum(seat.node == node for seat in self.layout.rollout)
        engines *= self._config.rollout.tensor_model_parallel_size
        overlap = not self._colocated and self._config.rollout.max_staleness > 0
        return max(1, self._placement.cores[node] // max(1, ranks + engines if overlap else max(ranks, engines)))
