"""The scheduler joins the sampler, which picks tasks, to the dispatcher, which picks replicas, and adds deadlines.

The training loop and the simulator of scripts/bench both drive it, and tell it the time.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from verl_lite.config.schema import Config
from verl_lite.core.errors import RunError
from verl_lite.core.seeds import derive_seed
from verl_lite.core.trajectory import Draw, Sample
from verl_lite.schedule.adaptive import AttemptPolicy, joined
from verl_lite.schedule.credit import with_lowest_scores
from verl_lite.schedule.dispatch import Capacity, Dispatcher, RolloutOrder
from verl_lite.schedule.lengths import Lengths
from verl_lite.schedule.sampler import Sampler


@dataclass(frozen=True)
class Batch:
    """The groups of one training step."""

    samples: list[Sample]
    rejected: list[Sample]  # the groups that were filtered or failed since the batch before, for the metrics


def capacity_of(config: Config, replicas: int, kv_tokens: int | None) -> Capacity:
    """Return how much the dispatcher may put on each replica, whose KV cache holds `kv_tokens`.

    Single-turn episodes get no limit. They hold nothing between turns, and an engine queues them better by itself.
    """
    if not replicas or not config.has_agents:
        return Capacity(max(1, replicas))
    dispatch = config.rollout.dispatch
    usable_tokens = kv_tokens / dispatch.kv_margin if kv_tokens and dispatch.kv_margin else math.inf
    return Capacity(replicas, episodes=dispatch.max_episodes or config.rollout.max_num_seqs, kv_tokens=usable_tokens)


class Scheduler:
    """Hands out the groups to generate (`admit`), takes their results (`finish`), and makes batches (`take`)."""

    def __init__(
        self,
        config: Config,
        sampler: Sampler,
        capacity: Capacity,
        limits: dict[str, list[int]],
        *,
        lockstep: bool = False,
        scored_together: Collection[str | None] = (),
        estimator: Callable[[list[int]], Lengths] = Lengths,
    ) -> None:
        """`limits` has, for each harness of each source, the tokens of its longest context.

        In `lockstep`, groups start in waves. A wave starts when the one before has ended, and its results count in the
        order of drawing. Timing then changes nothing, so the run can be reproduced.

        `scored_together` is as for AttemptPolicy.
        """
        self.sampler = sampler
        self.waiting: Draw | None = None  # the next draw, if it waits for room on the replicas
        kinds = [(name, harness) for name, by_harness in limits.items() for harness in range(len(by_harness))]
        lengths = estimator([limits[name][harness] for name, harness in kinds])
        self.dispatcher = Dispatcher(capacity, config.rollout.n, lengths)
        self._config = config
        self._limits = limits
        self._lockstep = lockstep
        self._kinds = {kind: index for index, kind in enumerate(kinds)}
        self._attempts = AttemptPolicy(sampler, scored_together)
        self._earlier_rounds: dict[Draw, Sample] = {}  # of the groups that get more attempts
        self._next_rounds: dict[Draw, int] = {}  # the attempts that wait for room on the replicas
        self._running: set[Draw] = set()
        self._running_by_source = Counter[str]()
        self._finished: list[Sample] = []  # The sampler has not seen these yet.
        self._cancelled: list[Draw] = []
        self._rejected: list[Sample] = []
        # Two clocks run while a step waits. One is since any group finished. The other is, for each source that the
        # step is short of, since it finished a group, or under mixer.starved_after_s since it had one accepted.
        self._stalled_since = math.inf
        self._silent_since: dict[str, float] = {}

    def admit(self) -> list[RolloutOrder]:
        """Start every group that may start now, and return the orders to generate them."""
        if self._is_mid_wave():
            return []
        orders = self._admit_next_rounds()
        if not self._next_rounds:  # A group that has begun goes before new draws, since it is due first.
            orders += self._admit_draws()

        # An episode of a partial group may need no more tokens, so the size of a wave with one is not known.
        if self._lockstep and not any(order.partial_group for order in orders):
            requests = Counter(replica for order in orders for replica in order.replicas)
            method = self.sampler.method
            requests.update(order.replicas[0] for order in orders if method.plays_greedy_episode(order.draw.source))
            orders = [replace(order, waves=tuple(requests[replica] for replica in order.replicas)) for order in orders]
        return orders

    def finish(self, sample: Sample) -> None:
        """Take a group, or a round of one, that has been generated and scored."""
        draw = sample.draw
        self._release(draw, sample.context_tokens)
        self._stalled_since = math.inf
        if draw in self._earlier_rounds:
            sample = joined(self._earlier_rounds.pop(draw), sample)
        more_attempts = self._attempts.next_round(sample)
        if more_attempts:
            self._earlier_rounds[draw] = sample
            self._next_rounds[draw] = more_attempts
        else:
            self._finished.append(sample)
        counts_as_silence = self._config.mixer.starved_after_s and self.sampler.rejection(sample)
        if not counts_as_silence:
            self._silent_since.pop(self._config.mixed_as(sample.draw.source), None)
        self._settle()

    def take(self, now: float) -> Batch | None:
        """Return the next batch, or None while it has to wait. Raises RunError if it has waited too long."""
        samples = self.sampler.take()
        while samples is None:
            # A source with no group running is not to blame. Others keep it out, by filling the replicas or a wave.
            short = [name for name in self.sampler.short() if self._running_by_source[name]]
            self._silent_since = {name: self._silent_since.get(name, now) for name in short}
            self._stalled_since = min(self._stalled_since, now)
            if now < self.deadline():
                return None
            self._give_up(now)
            samples = self.sampler.take()

        self._stop_abandoned()
        self._silent_since = {}
        self._stalled_since = math.inf
        batch = Batch(with_lowest_scores(samples), self._rejected)
        self._rejected = []
        return batch

    def deadline(self) -> float:
        """Return the time by which `take` has to be called again."""
        stall_timeout_s = self._config.trainer.stall_timeout_s
        silence_timeout_s = self._config.mixer.starved_after_s or stall_timeout_s
        silent_since = min(self._silent_since.values(), default=math.inf)
        return min(self._stalled_since + stall_timeout_s, silent_since + silence_timeout_s)

    def finished(self) -> list[Sample]:
        """Return the groups that have ended and are neither trained on nor rejected, also those of an unended wave."""
        return [*self.sampler.ready(), *self._finished]

    def cancelled(self) -> list[Draw]:
        """Return the running groups that were dropped since the last call. Their results must not come back."""
        draws = self._cancelled
        self._cancelled = []
        return draws

    def _admit_next_rounds(self) -> list[RolloutOrder]:
        orders = []
        for draw in sorted(self._next_rounds, key=lambda draw: draw.id):
            order = self._start(draw, self._next_rounds[draw])
            if order is None:
                break
            del self._next_rounds[draw]
            orders.append(order)
        return orders

    def _admit_draws(self) -> list[RolloutOrder]:
        orders = []
        while draw := self.sampler.peek():
            order = self._start(draw, self._attempts.first_round(draw))
            if order is None:
                break
            orders.append(replace(order, partial_group=self.sampler.start()))
        if draw is not None and draw != self.waiting:
            self.dispatcher.counts["waited_groups"] += 1
        self.waiting = draw
        return orders

    def _is_mid_wave(self) -> bool:
        return self._lockstep and bool(self._running)

    def _settle(self) -> None:
        """Hand the sampler the finished groups, and stop those that it has dropped."""
        self._stop_abandoned()
        if not self._is_mid_wave():
            finished = sorted(self._finished, key=lambda sample: sample.draw.id)
            self._finished = []
            for sample in finished:
                if not self.sampler.is_running(sample.draw):  # It was dropped while it waited here.
                    continue
                is_accepted = self.sampler.finish(sample)
                if not is_accepted:
                    self._rejected.append(sample)
        self._stop_abandoned()

    def _stop_abandoned(self) -> None:
        while self.sampler.abandoned:
            draw = self.sampler.abandoned.pop()
            self._earlier_rounds.pop(draw, None)
            self._next_rounds.pop(draw, None)
            if draw in self._running:
                self._release(draw, tokens=None)
                self._cancelled.append(draw)

    def _start(self, draw: Draw, attempts: int) -> RolloutOrder | None:
        """Choose the seed, the harness and the replicas of a round. Return None if the replicas have no room for it."""
        name = self._config.mixed_as(draw.source)
        seed = derive_seed(self._config.trainer.seed, "draw", draw.id)
        harness = derive_seed(seed, "harness") % len(self._limits[name])
        earlier_attempts = self._earlier_rounds[draw].attempts if draw in self._earlier_rounds else 0
        replicas = self.dispatcher.place(draw.id, self._kinds[name, harness], attempts, earlier_attempts)
        if not replicas:
            return None
        self._running.add(draw)
        self._running_by_source[name] += 1
        version = self.sampler.engine_version
        return RolloutOrder(draw, replicas, seed, harness, version=version, earlier_attempts=earlier_attempts)

    def _give_up(self, now: float) -> None:
        """Starve the source that has been silent longest. If none is short of groups, a straggler ends the run."""
        step = self.sampler.train_version + 1
        reason = f"no group finished in {self._config.trainer.stall_timeout_s:g} s (trainer.stall_timeout_s)"
        if not self._silent_since:
            raise RunError(f"{reason}, and step {step} waits for the source {', '.join(self.sampler.awaited())}")
        name = min(self._silent_since, key=lambda source: self._silent_since[source])
        patience = self._config.mixer.starved_after_s
        if patience and now >= self._silent_since[name] + patience:
            reason = f"no group was accepted in {patience:g} s (mixer.starved_after_s)"
        running = self._running_by_source[name]
        self.sampler.starve(name, f"{reason}. Step {step} waits for it, and {running} are running.")
        self._settle()
        self._stalled_since = math.inf

    def _release(self, draw: Draw, tokens: list[int] | None) -> None:
        self._running.remove(draw)
        self._running_by_source[self._config.mixed_as(draw.source)] -= 1
        self.dispatcher.release(draw.id, tokens)
