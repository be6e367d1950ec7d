"""The actors that make episodes: engine replicas, harness hosts and reward hosts."""

import asyncio
import os
from typing import Any

from verl_lite.agent.chat import Chat
from verl_lite.agent.episode import Agent
from verl_lite.config.schema import Config
from verl_lite.data.task import Task
from verl_lite.observe.episode_log import LoggedEpisode, episode_line
from verl_lite.observe.run_folder import RunFolder
from verl_lite.rollout.protocol import Completion, EngineName, EngineSpec, Request, Sampling
from verl_lite.rollout.selection import create_engine
from verl_lite.schedule.dispatch import Order
from verl_lite.seeds import derive_seed
from verl_lite.trajectory import Context, Episode, Sample, Segment, Sequence, Verdict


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
        return Sequence((), (Context((Segment(probe.token_ids), Segment(turn.token_ids, turn.sampled))),))

    async def control(self, method: str, *arguments: object) -> None:
        """Any other method of the engine protocol."""
        await getattr(self._engine, method)(*arguments)


class HarnessHost:
    """Plays and scores groups on one event loop. Their tokens go to the store, and only metadata returns."""

    async def prepare(self, config: Config, replicas: list[Any], reward: Any, store: Any) -> None:
        self._config, self._replicas, self._reward, self._store = config, replicas, reward, store
        self._chat = Chat(config.model, config.data.apply_chat_template_kwargs)

    async def run_group(self, order: Order, task: Task) -> Sample:
        config, validation = self._config, order.validation
        sampling = Sampling.for_validation(config) if validation else Sampling.for_training(config)
        agent = Agent(
            self._chat, self._replicas[order.replica].generate.remote, sampling, config.data.max_response_length
        )

        async def play(member: int) -> tuple[Sequence, Verdict]:
            sequence = await agent.play(task, derive_seed(order.seed, member), order.wave)
            return sequence, await self._reward.score.remote(task, sequence)

        size = config.rollout.val_kwargs.n if validation else config.rollout.n
        played = await asyncio.gather(*map(play, range(size)))
        payloads = [None] * size if validation else await self._store.put.remote([sequence for sequence, _ in played])
        episodes = (Episode.of(*result, payload) for result, payload in zip(played, payloads, strict=True))
        return Sample(order.draw, tuple(episodes))

    async def log_episodes(self, folder: RunFolder, step: int, episodes: list[LoggedEpisode]) -> None:
        handles: list[Any] = [logged.episode.payload for logged in episodes]
        sequences = await asyncio.gather(*handles)
        lines = [episode_line(*pair) for pair in zip(episodes, sequences, strict=True)]
        await asyncio.to_thread(folder.write_episodes, step, lines)
