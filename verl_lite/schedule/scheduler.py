"""Joins the sampler to the dispatcher. The training loop and the simulator both drive this, and tell it the time."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from verl_lite.config.schema import Config
from verl_lite.schedule.dispatch import Capacity, Dispatcher, Order
from verl_lite.schedule.lengths import Lengths
from verl_lite.schedule.sampler import Sampler
from verl_lite.seeds import derive_seed
from verl_lite.trajectory import Draw, Sample


@dataclass(frozen=True)
class Batch:
    """`rejected` has the groups that were filtered or failed since the batch before."""

    samples: list[Sample]
    rejected: list[Sample]


def capacity_of(config: Config, replicas: int, kv_tokens: int | None) -> Capacity:
    """Lone replies get no limit: they hold nothing between turns, and an engine queues them better by itself."""
    rollout, dispatch = config.rollout, config.rollout.dispatch
    if not config.has_agents:
        return Capacity(replicas)
    usable = kv_tokens / dispatch.kv_margin if kv_tokens and dispatch.kv_margin else math.inf
    return Capacity(replicas, dispatch.max_episodes or rollout.max_num_seqs, usable)


class Scheduler:
    def __init__(
        self,
        config: Config,
        sampler: Sampler,
        capacity: Capacity,
        limits: dict[str, list[int]],
        *,
        lockstep: bool = False,
        estimator: Callable[[list[int]], Lengths] = Lengths,
    ) -> None:
        """`limits` has, for each harness of each source, the tokens of its longest context.

        In `lockstep`, groups start in waves, whose results count in the order of drawing: timing changes nothing.
        """
        self.sampler = sampler
        self.waiting: Draw | None = None  # for room on the replicas
        kinds = [(name, harness) for name, own in limits.items() for harness in range(len(own))]
        self.dispatcher = Dispatcher(capacity, config.rollout.n, estimator([limits[name][h] for name, h in kinds]))
        self._config, self._limits, self._lockstep = config, limits, lockstep
        self._kinds = {kind: index for index, kind in enumerate(kinds)}
        self._running: set[Draw] = set()
        self._finished: list[Sample] = []
        self._cancelled: list[Draw] = []
        self._rejected: list[Sample] = []
        self._awaited_since: dict[str, float] = {}

    def admit(self) -> list[Order]:
        """Every group that may start now."""
        if self._lockstep and self._running:
            return []
        orders = []
        while (draw := self.sampler.peek()) and (order := self._place(draw)):
            self.sampler.start()
            self._running.add(draw)
            orders.append(order)
        self.dispatcher.counts["waited_groups"] += draw is not None and draw != self.waiting
        self.waiting = draw
        if self._lockstep:
            requests = Counter(replica for order in orders for replica in order.replicas)
            orders = [replace(order, waves=tuple(requests[r] for r in order.replicas)) for order in orders]
        return orders

    def finish(self, sample: Sample) -> None:
        self._running.remove(sample.draw)
        self.dispatcher.release(sample.draw.id, [episode.longest_context for episode in sample.episodes])
        self._finished.append(sample)
        self._settle()

    def take(self, now: float) -> Batch | None:
        """The next batch, or None while it has to wait. A source that it has waited for too long starves."""
        self._awaited_since = {name: self._awaited_since.get(name, now) for name in self.sampler.awaited()}
        if now >= self.deadline():
            # One with no group running is only kept out by those that have, which fill the replicas or hold up a wave.
            running = {self._config.mixed_as(draw.source) for draw in self._running}
            name = min(self._awaited_since, key=lambda name: (name not in running, self._awaited_since[name]))
            self.sampler.starve(name, self._describe_wait(name, now - self._awaited_since[name]))
            self._settle()
            self._awaited_since = dict.fromkeys(self.sampler.awaited(), now)  # the others have more to give now
        if (samples := self.sampler.take()) is None:
            return None
        self._stop_abandoned()
        self._awaited_since.clear()
        rejected, self._rejected = self._rejected, []
        return Batch(samples, rejected)

    def deadline(self) -> float:
        """When `take` has to be called again at the latest."""
        patience = self._config.mixer.starved_after_s or self._config.trainer.stall_timeout_s
        return min(self._awaited_since.values(), default=math.inf) + patience

    def cancelled(self) -> list[Draw]:
        """The running groups that were dropped since the last call. Their results must not come back."""
        draws, self._cancelled = self._cancelled, []
        return draws

    def _settle(self) -> None:
        """Hands the sampler the finished groups, and stops those that it has dropped."""
        self._stop_abandoned()
        if not (self._lockstep and self._running):
            finished, self._finished = sorted(self._finished, key=lambda sample: sample.draw.id), []
            for sample in filter(lambda sample: self.sampler.is_running(sample.draw), finished):
                if self.sampler.finish(sample):
                    self._awaited_since.pop(self._config.mixed_as(sample.draw.source), None)
                else:
                    self._rejected.append(sample)
        self._stop_abandoned()

    def _stop_abandoned(self) -> None:
        while self.sampler.abandoned:
            if (draw := self.sampler.abandoned.pop()) in self._running:
                self._running.remove(draw)
                self.dispatcher.release(draw.id, None)
                self._cancelled.append(draw)

    def _place(self, draw: Draw) -> Order | None:
        name, seed = self._config.mixed_as(draw.source), derive_seed(self._config.trainer.seed, "draw", draw.id)
        harness = derive_seed(seed, "harness") % len(self._limits[name])
        replicas = self.dispatcher.place(draw.id, self._kinds[name, harness])
        return Order(draw, replicas, seed, harness) if replicas else None

    def _describe_wait(self, name: str, seconds: float) -> str:
        source = self.sampler.sources[name]
        key = "mixer.starved_after_s" if self._config.mixer.starved_after_s else "trainer.stall_timeout_s"
        return (
            f"step {self.sampler.train_version + 1} has waited {seconds:.0f} s for a group to be accepted ({key}). "
            f"{len(source.buffer.running)} are running, and {len(source.rejected_in_a_row)} in a row were rejected."
        )
