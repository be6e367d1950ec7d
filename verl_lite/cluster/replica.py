"""The actor that holds an engine."""

import asyncio
import os

from verl_lite.rollout.protocol import Completion, EngineName, EngineSpec, Request
from verl_lite.rollout.selection import create_engine
from verl_lite.trajectory import Context, Segment, Sequence


class Replica:
    async def prepare(self, name: EngineName, spec: EngineSpec) -> None:
        # On a CPU, vLLM warns at each step that sleep does nothing there.
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING" if spec.on_gpu else "ERROR")
        self._engine = create_engine(name, spec)
        self._open = asyncio.Event()

    async def generate(self, request: Request) -> Completion:
        await self._open.wait()
        return await self._engine.generate(request)

    async def pause(self) -> None:
        self._open.clear()
        await self._engine.pause()

    async def resume(self, version: int, probe: Request | None) -> Sequence | None:
        """Answers `probe` first, while the engine is empty."""
        await self._engine.resume(version)
        turn = await self._engine.generate(probe) if probe else None
        self._open.set()
        if not (probe and turn):
            return None
        return Sequence((), (Context((Segment(probe.token_ids), Segment(turn.token_ids, turn.sampled)), turn.routes),))

    async def control(self, method: str, *arguments: object) -> object:
        """Any other method of the engine protocol."""
        return await getattr(self._engine, method)(*arguments)
