"""Decides how many calls of one reward function run at once, and in which of its processes."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Iterable
from statistics import median

_FIRST_CALLS = 8  # Their median duration is taken to be that of a call on an idle service.
_RECENT_CALLS = 32
_SHORTEST_WAIT_S = 0.02
_LARGEST_CPU_SHARE = 0.1  # of a call's duration, if the call counts as waiting
_LARGEST_SLOWDOWN = 1.5


class Slots:
    """The rights to call the function. A slot is held as the index of its process, and callers get them in turn.

    The first `base` slots are always in use. More are used while `limit` allows it, which makes the pool *crowded*.
    """

    def __init__(self, processes: Iterable[int]) -> None:
        self._free = deque(processes)
        self.base = len(self._free)
        self.limit = self.base
        self.ceiling = math.inf  # The limit stays below it. Failures lower it, and successes slowly raise it again.
        self.waiting = 0  # callers
        self.crowded_at = -math.inf  # the latest time at which the pool was crowded
        self._running = 0
        self._running_uncrowded = 0  # calls that must not be crowded
        self._turn = asyncio.Lock()
        self._has_changed = asyncio.Event()

    async def acquire(self, *, uncrowded: bool = False) -> int:
        """Wait for a slot. With `uncrowded`, no more than `base` calls run for as long as this one does."""
        self.waiting += 1
        try:
            async with self._turn:
                while self._running >= (self.base if uncrowded or self._running_uncrowded else self.limit):
                    self._has_changed.clear()
                    await self._has_changed.wait()
        finally:
            self.waiting -= 1
        self._running += 1
        self._running_uncrowded += uncrowded
        return self._free.popleft()

    def release(self, process: int, *, uncrowded: bool = False) -> None:
        if self._running > self.base:
            self.crowded_at = time.monotonic()
        self._running -= 1
        self._running_uncrowded -= uncrowded
        self._free.append(process)
        self._has_changed.set()

    @property
    def count(self) -> int:
        """The number of slots, with those that the limit keeps idle."""
        return len(self._free) + self._running

    def add(self, process: int) -> None:
        """Add a slot. It is used once the limit has been raised."""
        self._free.append(process)

    def set_limit(self, limit: int) -> None:
        self.limit = min(max(limit, self.base), self.count)
        self._has_changed.set()


class WaitWatch:
    """Tells from a plain function's calls whether more of them at once would get more done.

    That is so if they mostly wait, as for a network, and if what they wait for is as quick as it was at first.
    """

    def __init__(self, cores: int) -> None:
        """All calls together are to keep no more than `cores` busy."""
        self._cores = cores
        self._first_seconds: list[float] = []
        self._seconds: deque[float] = deque(maxlen=_RECENT_CALLS)
        self._cpu_seconds: deque[float] = deque(maxlen=_RECENT_CALLS)

    def add(self, seconds: float, cpu_seconds: float) -> None:
        """Learn from a call. `cpu_seconds` includes the programs that the function ran."""
        if len(self._first_seconds) < _FIRST_CALLS:
            self._first_seconds.append(seconds)
        self._seconds.append(seconds)
        self._cpu_seconds.append(cpu_seconds)

    def has_room_for(self, calls: int) -> bool:
        """Return whether so many calls should run at once."""
        if len(self._first_seconds) < _FIRST_CALLS:
            return False
        cpu_share = sum(self._cpu_seconds) / sum(self._seconds)
        mostly_waits = median(self._seconds) >= _SHORTEST_WAIT_S and cpu_share <= _LARGEST_CPU_SHARE
        is_as_quick = median(self._seconds) <= _LARGEST_SLOWDOWN * median(self._first_seconds)
        return mostly_waits and is_as_quick and calls * cpu_share <= self._cores
