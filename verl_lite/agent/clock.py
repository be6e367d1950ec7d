"""Deadlines that leave out some of the time, such as that for which generation is paused."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator


class ActiveClock:
    def __init__(self) -> None:
        self._paused, self._holders = False, 0
        self._left: dict[asyncio.Timeout, float] = {}  # seconds, as of the last pause
        self._seconds, self._since = 0.0, time.monotonic()

    def seconds(self) -> float:
        """That have passed while it was not paused."""
        return self._seconds + (not self._paused) * (time.monotonic() - self._since)

    def pause(self) -> None:
        self._seconds, self._since = self.seconds(), time.monotonic()
        self._paused, now = True, asyncio.get_running_loop().time()
        for deadline in self._left:
            if (when := deadline.when()) is not None and not deadline.expired():
                self._left[deadline] = when - now
                deadline.reschedule(None)

    def resume(self) -> None:
        self._seconds, self._since = self.seconds(), time.monotonic()
        self._paused, now = False, asyncio.get_running_loop().time()
        for deadline, left in self._left.items():
            if deadline.when() is None:
                deadline.reschedule(now + left)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Pauses until the last of those who hold it lets go."""
        self._holders += 1
        self.pause()
        try:
            yield
        finally:
            self._holders -= 1
            if not self._holders:
                self.resume()

    @contextlib.asynccontextmanager
    async def timeout(self, seconds: float | None) -> AsyncIterator[asyncio.Timeout]:
        async with asyncio.timeout(None if self._paused else seconds) as deadline:
            if seconds is not None:
                self._left[deadline] = seconds
            try:
                yield deadline
            finally:
                self._left.pop(deadline, None)
