"""Chooses the engine replica for each episode. All its turns go there, since that replica has its prefix cached.

An agent's episode keeps its context in the KV cache between turns. If a replica takes too many, they evict each other,
and every turn has to read its whole context again. So the dispatcher books room for them before they start.
"""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from verl_lite.core.partial import PartialGroup
from verl_lite.core.trajectory import Draw
from verl_lite.schedule.lengths import Indices, Lengths

# What the dispatcher knows of an episode: its kind, its replica, its length so far, and the KV cache booked for it.
_EPISODE_FIELDS = [("kind", int), ("replica", int), ("tokens", int), ("kv_tokens", float), ("is_running", bool)]


@dataclass(frozen=True)
class RolloutOrder:
    """An order to generate one group, or under adaptive rollout one round of it."""

    draw: Draw
    replicas: tuple[int, ...]  # the replica of each episode
    seed: int
    harness: int = 0  # an index into the harnesses of its source
    waves: tuple[int, ...] = ()  # for each episode, how many requests its replica gets at once, if that is known
    validation: bool = False
    partial_group: PartialGroup | None = None  # what a checkpoint has of this group, to go on from
    version: int = 0  # the version of the engines' weights when the order was placed
    under_trained_harness: bool = False  # A validation then takes a harness of training, for comparison.
    earlier_attempts: int = 0  # in the group's rounds before this one
    is_logged: bool = False  # A validation then keeps its text, for the log.


@dataclass(frozen=True)
class Progress:
    """A report on how far some running groups have got."""

    draws: list[int]  # the id of each group
    tokens: Indices  # [groups, rollout.n], the longest context so far, and 0 beyond the episodes of a smaller round
    ended: NDArray[np.bool_]  # [groups, rollout.n], whether generation has ended
    earlier_attempts: list[int] | None = None  # of each group's order, which tells its rounds apart


@dataclass(frozen=True)
class Capacity:
    """The number of replicas, and the episodes and the tokens that each of them holds."""

    replicas: int
    episodes: int = 2**40
    kv_tokens: float = math.inf


class Dispatcher:
    """Books, for each running episode, a slot on a replica and KV cache for the length that it is expected to reach.

    A *kind* of episode is a source under one harness, since harnesses differ in length on the same tasks.
    """

    def __init__(self, capacity: Capacity, size: int, lengths: Lengths) -> None:
        """`size` is the most episodes that are placed at once."""
        self.capacity = capacity
        self.counts = Counter[str]()  # for the metrics
        self.episodes = np.zeros(capacity.replicas, np.int64)  # [replicas], the running episodes
        self.reserved = np.zeros(capacity.replicas)  # [replicas], the booked tokens of KV cache
        self._group_size = size
        self._lengths = lengths
        # One array of [groups, episodes], so that `observe` revises thousands of episodes without a Python loop.
        self._table = np.zeros((0, size), _EPISODE_FIELDS)
        self._row_of_draw: dict[int, int] = {}
        self._round_of_draw: dict[int, int] = {}  # the `earlier_attempts` of the round that is booked
        self._free_rows: list[int] = []

    def place(
        self, draw: int, kind: int, count: int | None = None, earlier_attempts: int = 0
    ) -> tuple[int, ...] | None:
        """Book and return a replica for each episode of a group, or for `count`. Return None if it has to wait.

        The episodes share a prompt, so they stay together on the roomiest replica for as long as they fit there.
        """
        capacity = self.capacity
        size = count or self._group_size
        kv_tokens = float(self._lengths.expected(np.array([kind]), np.array([0]))[0])
        # [replicas], how many more such episodes fit
        room = np.minimum(capacity.episodes - self.episodes, (capacity.kv_tokens - self.reserved) / kv_tokens)
        fitting = int(np.floor(np.maximum(room, 0)).sum(dtype=float))

        # A group waits until it fits, or until half of the cluster is free. A cluster that holds only a few groups
        # would otherwise run empty before each, and one that holds less than a group would never start any.
        fitting_when_empty = capacity.replicas * int(min(capacity.episodes, capacity.kv_tokens / kv_tokens))
        required = max(1, min(size, fitting_when_empty // 2))
        if self.episodes.any() and fitting < required:
            return None

        replicas: list[int] = []
        while len(replicas) < size:
            roomiest = int(room.argmax())
            placed = min(max(1, int(room[roomiest])), size - len(replicas))
            replicas += [roomiest] * placed
            room[roomiest] -= placed
        self.counts.update(split_groups=len(set(replicas)) > 1, overbooked_episodes=max(0, size - fitting))
        self._book(draw, kind, replicas, kv_tokens)
        self._round_of_draw[draw] = earlier_attempts
        return tuple(replicas)

    def observe(self, reports: list[Progress]) -> None:
        """Free what ended episodes had booked, and revise the expected lengths of the others."""
        for report in reports:
            rounds = zip(report.draws, report.earlier_attempts or [0] * len(report.draws), strict=True)
            rows = np.array([self._row_of_round(*each) for each in rounds], int)
            is_known = rows >= 0  # A group's result may have overtaken its report.
            if is_known.any():
                self._record_progress(rows[is_known], report.tokens[is_known], report.ended[is_known])

        is_running = self._table["is_running"]
        kinds = self._table["kind"][is_running]
        tokens = self._table["tokens"][is_running]
        replicas = self._table["replica"][is_running]
        self._lengths.refresh(kinds, tokens)
        kv_tokens = self._lengths.expected(kinds, tokens)
        self._table["kv_tokens"][is_running] = kv_tokens
        self.episodes = np.bincount(replicas, minlength=self.capacity.replicas)
        self.reserved = np.bincount(replicas, weights=kv_tokens, minlength=self.capacity.replicas).astype(float)

    def release(self, draw: int, tokens: list[int] | None) -> None:
        """Free what a group had booked. `tokens` has each episode's longest context, or is None if it was cancelled."""
        row = self._row_of_draw.pop(draw)
        del self._round_of_draw[draw]
        self._free_rows.append(row)
        booked = self._table[row][self._table["is_running"][row]]
        np.subtract.at(self.episodes, booked["replica"], 1)
        np.subtract.at(self.reserved, booked["replica"], booked["kv_tokens"])
        if tokens:
            padded = np.zeros((1, self._group_size), np.int64)
            padded[0, : len(tokens)] = tokens
            self._record_progress(np.array([row]), padded, ended=np.ones_like(padded, bool))
        self._table["is_running"][row] = False

    def _row_of_round(self, draw: int, earlier_attempts: int) -> int:
        """Return the row of a round, or −1 if it is booked no more."""
        return self._row_of_draw[draw] if self._round_of_draw.get(draw) == earlier_attempts else -1

    def _book(self, draw: int, kind: int, replicas: list[int], kv_tokens: float) -> None:
        if not self._free_rows:
            row_count = len(self._table)
            new_rows = np.zeros((row_count // 2 + 1, self._group_size), self._table.dtype)
            self._table = np.concatenate([self._table, new_rows])
            self._free_rows += range(row_count, len(self._table))
        row = self._free_rows.pop()
        self._row_of_draw[draw] = row
        self._table[row, : len(replicas)] = [(kind, replica, 0, kv_tokens, True) for replica in replicas]
        np.add.at(self.episodes, replicas, 1)
        np.add.at(self.reserved, replicas, kv_tokens)

    def _record_progress(self, rows: Indices, tokens: Indices, ended: NDArray[np.bool_]) -> None:
        table = self._table
        # An episode that failed before its first turn says nothing about lengths.
        has_just_ended = table["is_running"][rows] & ended & (tokens > 0)
        self._lengths.add(table["kind"][rows][has_just_ended], tokens[has_just_ended])
        table["tokens"][rows] = tokens
        table["is_running"][rows] &= ~ended


class LeastBusy:
    """Hands out the one of `count` workers that has the fewest jobs."""

    def __init__(self, count: int) -> None:
        self._jobs = [0] * count

    def acquire(self) -> int:
        """Return the index of a worker, and count one more job for it until `release`."""
        worker = self._jobs.index(min(self._jobs))
        self._jobs[worker] += 1
        return worker

    def release(self, worker: int) -> None:
        self._jobs[worker] -= 1
