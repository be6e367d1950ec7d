"""Calls on a group of actors, with a deadline and with errors in the user's terms."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from verl_lite.errors import RunError, UsageError


class Pool:
    def __init__(self, name: str, actors: list[Any], timeout_s: float) -> None:
        self.name, self.actors, self._timeout_s = name, actors, timeout_s

    def __len__(self) -> int:
        return len(self.actors)

    async def call(self, method: str, *arguments: object) -> list[Any]:
        """The same call on every actor."""
        return await self.scatter(method, [arguments] * len(self.actors))

    async def scatter(self, method: str, arguments: Sequence[tuple[object, ...]]) -> list[Any]:
        """One tuple of arguments for each actor."""
        calls = [getattr(actor, method).remote(*own) for actor, own in zip(self.actors, arguments, strict=True)]
        return await self._wait(method, calls)

    async def call_first(self, method: str, *arguments: object) -> Any:
        return (await self._wait(method, [getattr(self.actors[0], method).remote(*arguments)]))[0]

    async def submit(self, index: int, method: str, *arguments: object) -> Any:
        """A call that may wait through many steps, so its deadline is the caller's. Cancelling reaches the actor."""
        call = getattr(self.actors[index], method).remote(*arguments)
        try:
            with self._errors(method):
                return await call
        except asyncio.CancelledError:
            ray.cancel(call)
            raise

    async def _wait(self, method: str, calls: list[Any]) -> list[Any]:
        try:
            async with asyncio.timeout(self._timeout_s):
                with self._errors(method):
                    return await asyncio.gather(*calls)
        except TimeoutError:
            raise RunError(
                f"the {self.name} pool did not finish `{method}` in {self._timeout_s:g} s (trainer.stall_timeout_s)"
            ) from None

    @contextlib.contextmanager
    def _errors(self, method: str) -> Iterator[None]:
        try:
            yield
        except RayError as error:
            cause: BaseException = error
            while isinstance(cause, RayTaskError):
                cause = cause.cause
            if isinstance(cause, UsageError | RunError):
                raise cause from None
            raise RunError(f"the {self.name} pool failed in `{method}`: {error}") from None
