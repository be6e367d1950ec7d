"""The worker that holds a rollout engine. rollout/protocol.py describes the engine's methods."""

import asyncio
import contextlib
import logging
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Literal, TypeVar

from verl_lite.core.trajectory import Completion, Context, Segment, Sequence
from verl_lite.models.state import Bucket
from verl_lite.rollout.protocol import CountingEngine, Engine, EngineDead, EngineName, EngineSpec, Request
from verl_lite.rollout.selection import create_engine

log = logging.getLogger(__name__)
T = TypeVar("T")
EngineMemory = Literal["weights", "kv_cache"]


class Replica:
    """One copy of the policy that samples tokens.

    Until `boot`, requests wait and all other calls do nothing, because a replacement gets calls that were meant for
    the dead replica.
    """

    def __init__(self) -> None:
        self._is_serving = asyncio.Event()
        self._has_booted = False

    async def prepare(self, name: EngineName, spec: EngineSpec) -> None:
        """Construct the engine, which checks its spec but loads no weights."""
        # On a CPU, vLLM warns at each step that sleep does nothing there.
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING" if spec.on_gpu else "ERROR")
        self._engine = create_engine(name, spec)
        self._spec = spec

    async def boot(self) -> None:
        """Start the engine unless it is running, and leave it in the state of the others before a weight transfer."""
        if self._has_booted:
            return
        with _exiting_if_engine_dies():
            await self._engine.start()
            if self._spec.shares_device:
                await self._engine.pause()
                await self._engine.sleep()
        self._has_booted = True

    async def generate(self, request: Request) -> Completion:
        await self._is_serving.wait()
        with _exiting_if_engine_dies():
            return await self._engine.generate(request)

    async def pause(self) -> None:
        self._is_serving.clear()
        await self._if_booted(lambda engine: engine.pause())

    async def resume(self, version: int, probe: Request | None) -> Sequence | None:
        """Serve requests under `version`. Return the answer to `probe`, which runs first, in an empty engine."""
        if not self._has_booted:
            return None
        answer = None
        with _exiting_if_engine_dies():
            await self._engine.resume(version)
            if probe is not None:
                answer = _as_sequence(probe, await self._engine.generate(probe))
        self._is_serving.set()
        return answer

    async def sleep(self) -> None:
        await self._if_booted(lambda engine: engine.sleep())

    async def wake_up(self, memory: EngineMemory) -> None:
        await self._if_booted(lambda engine: engine.wake_up(memory))

    async def init_weight_transfer(self, init_info: dict[str, Any]) -> None:
        await self._if_booted(lambda engine: engine.init_weight_transfer(init_info))

    async def start_weight_update(self) -> None:
        await self._if_booted(lambda engine: engine.start_weight_update())

    async def update_weights(self, update: object) -> None:
        await self._if_booted(lambda engine: engine.update_weights(update))

    async def finish_weight_update(self) -> None:
        await self._if_booted(lambda engine: engine.finish_weight_update())

    async def update_adapters(self, factors: Bucket) -> None:
        await self._if_booted(lambda engine: engine.update_adapters(factors))

    async def fill_with_nan(self) -> None:
        await self._if_booted(lambda engine: engine.fill_with_nan())

    async def kv_tokens(self) -> int | None:
        return await self._if_booted(lambda engine: engine.kv_tokens())

    async def take_peak_memory(self) -> int | None:
        return await self._if_booted(lambda engine: engine.take_peak_memory())

    async def take_counts(self) -> Counter[str]:
        if self._has_booted and isinstance(self._engine, CountingEngine):
            return self._engine.take_counts()
        return Counter()

    async def close(self) -> None:
        await self._if_booted(lambda engine: engine.close())

    async def _if_booted(self, action: Callable[[Engine], Awaitable[T]]) -> T | None:
        if not self._has_booted:
            return None
        with _exiting_if_engine_dies():
            return await action(self._engine)


def _as_sequence(request: Request, completion: Completion) -> Sequence:
    prompt = Segment(request.token_ids)
    reply = Segment(completion.token_ids, completion.sampled)
    return Sequence((), (Context((prompt, reply), completion.routes),))


@contextlib.contextmanager
def _exiting_if_engine_dies() -> Iterator[None]:
    """End the replica's process with its engine, so that callers have one kind of death to recover from."""
    try:
        yield
    except EngineDead as error:
        log.error("The engine is dead, so its replica exits: %s", error)
        os._exit(1)
