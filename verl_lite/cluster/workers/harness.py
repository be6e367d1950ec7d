"""The worker that runs agents, and that does all of the controller's reading and writing of tokens."""

import asyncio
import contextlib
import functools
import json
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from ray.exceptions import ObjectLostError, RayActorError

from verl_lite.agent.journal import Journal
from verl_lite.agent.phases import Phase, PhaseClock
from verl_lite.agent.token_model import on_text_thread
from verl_lite.cluster.workers.group_player import GroupPlayer, RunningGroup
from verl_lite.cluster.workers.host_setup import HostSetup
from verl_lite.cluster.workers.peers import PeerClient, Peers
from verl_lite.cluster.workers.store import PayloadRef, fetch_async
from verl_lite.core.partial import PartialGroup
from verl_lite.core.task import Task
from verl_lite.core.timeline import Span
from verl_lite.core.trajectory import Sample
from verl_lite.metrics.episode_log import LoggedEpisode, episode_line, images_in_line
from verl_lite.metrics.token_log import LoggedTokens, token_line
from verl_lite.schedule.dispatch import Progress, RolloutOrder
from verl_lite.storage.group_files import Group
from verl_lite.storage.group_store import GroupStore
from verl_lite.storage.image_archive import ImageArchive
from verl_lite.storage.run_folder import TOKENS, RunFolder, log_name

_QUIET_S = 0.3  # After this long without a completion, no more are taken to be on their way.
_SETTLE_TIMEOUT_S = 5.0


class HarnessHost:
    """Plays and scores many groups on one event loop. Their tokens go to the store, and only metadata is returned."""

    def __init__(self) -> None:
        self._stack = contextlib.AsyncExitStack()
        self._running: set[RunningGroup] = set()
        self._phases = PhaseClock()

    async def prepare(self, setup: HostSetup, peers: Peers) -> None:
        """Load the agents, check their sandboxes, and get ready to play."""
        setup.adopt_secrets()
        self._group_size = setup.config.rollout.n
        self._logged_image_mb = setup.config.trainer.logged_image_mb
        self._peer_client = PeerClient(peers)
        self._player = GroupPlayer(setup, self._peer_client)
        self._runner = await self._player.create_runner()
        self._stack.push_async_callback(self._runner.close)
        await self._runner.start()

    async def set_peers(self, peers: Peers) -> None:
        """Call these workers from now on. The controller sends them when it has replaced one."""
        self._peer_client.peers = peers

    async def run_group(self, order: RolloutOrder, task: Task) -> Sample:
        """Play a group to its end, going on from a checkpoint's partial group if the order has one."""
        size = len(order.replicas)
        partial_group = order.partial_group
        journals = []
        earlier_s = 0.0
        if partial_group is not None:
            [partial_episodes] = await fetch_async([partial_group.payload])
            journals = [Journal(partial_episode) for partial_episode in partial_episodes[:size]]
            earlier_s = partial_group.rollout_s
        while len(journals) < size:  # Also for a partial group, since rollout.n may have grown since the checkpoint.
            journals.append(Journal())

        shape = (1, max(size, self._group_size))
        progress = Progress([order.draw.id], tokens=np.zeros(shape, np.int64), ended=np.zeros(shape, bool))
        group = RunningGroup(order, journals, progress, start_s=self._runner.clock.seconds() - earlier_s)
        self._running.add(group)
        try:
            with self._timed(group):
                return await self._player.play(group, task)
        finally:
            self._running.remove(group)

    async def progress(self) -> Progress:
        """Return how far the running training groups have come."""
        groups = self._training_groups()
        return Progress(
            draws=[group.order.draw.id for group in groups],
            tokens=np.array([group.progress.tokens[0] for group in groups]),
            ended=np.array([group.progress.ended[0] for group in groups]),
            earlier_attempts=[group.order.earlier_attempts for group in groups],
        )

    async def waits(self) -> list[tuple[str, float]]:
        """Return what each running episode is waiting for, and for how many seconds it has been."""
        now = time.monotonic()
        waits = [journal.waiting for group in self._running for journal in group.journals]
        return [(awaited, now - since) for awaited, since in waits]

    async def take_phase_seconds(self) -> dict[Phase, float]:
        return self._phases.take_seconds()

    async def record_spans(self) -> None:
        self._phases.record_spans()

    async def take_spans(self) -> list[Span]:
        return self._phases.take_spans()

    async def set_paused(self, paused: bool) -> None:
        """Stop or restart the episodes' clock, so that a pause of the engines does not count against their limits."""
        if paused:
            self._runner.clock.pause()
        else:
            self._runner.clock.resume()

    async def settle(self) -> None:
        """Wait for the turns that a pause has aborted, which are still on their way here just after it."""
        start = time.monotonic()
        while True:
            quiet_at = max(start, self._player.last_completion_s) + _QUIET_S
            remaining_s = min(quiet_at, start + _SETTLE_TIMEOUT_S) - time.monotonic()
            if remaining_s <= 0:
                return
            await asyncio.sleep(remaining_s)

    async def capture(self, patience_s: float) -> list[Group]:
        """Return the running training groups as partial groups. A tool call has `patience_s` seconds to end.

        A later round is left out, since it cannot go on without the earlier ones. Its draw then starts afresh.
        """
        groups = [group for group in self._training_groups() if not group.order.earlier_attempts]
        captured = await asyncio.gather(*(self._capture(group, patience_s) for group in groups))
        return [group for group in captured if group is not None]

    async def log_episodes(self, folder: RunFolder, step: int, logs: dict[str, list[LoggedEpisode]]) -> None:
        """Write a step's episodes, with their text, to each of the named logs."""
        for name, episodes in logs.items():
            sequences = await fetch_async([logged.episode.payload for logged in episodes])
            lines = [episode_line(logged, sequence) for logged, sequence in zip(episodes, sequences, strict=True)]
            images = ImageArchive(self._logged_image_mb)
            for sequence in sequences:
                images.add(images_in_line(sequence))
            await asyncio.to_thread(images.write, folder, log_name(name, step))
            await asyncio.to_thread(folder.write_episodes, step, lines, name)

    async def log_tokens(
        self, folder: RunFolder, step: int, episodes: list[LoggedTokens], of_trainer: list[PayloadRef]
    ) -> None:
        """Write a step's token log. `of_trainer` has each rank's numbers, by the positions in `episodes`."""
        sequences = await fetch_async([logged.episode.payload for logged in episodes])
        columns = {number: kept for of_rank in await fetch_async(of_trainer) for number, kept in of_rank.items()}

        def as_text() -> str:
            texts_of = self._player.chat.token_texts.of
            numbered = enumerate(zip(episodes, sequences, strict=True))
            lines = [token_line(*episode, columns.get(number, {}), texts_of) for number, episode in numbered]
            return "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)

        await asyncio.to_thread(folder.write, log_name(TOKENS, step), await on_text_thread(as_text))

    async def store_groups(self, group_store: GroupStore, groups: list[Group]) -> None:
        """Write groups to files, with their tokens."""
        for group in groups:
            # A payload may have been lost with its node. The group's draw is pending, so it will start again.
            with contextlib.suppress(ObjectLostError):
                payloads = await fetch_async(_payloads_of(group))
                await asyncio.to_thread(group_store.write, _with_payloads(group, payloads))

    async def load_groups(self, group_store: GroupStore, names: list[str]) -> list[Group | str]:
        """Return each group with its tokens in the store, or the reason why it cannot be read."""
        results: list[Group | str] = []
        for name in names:
            result = await asyncio.to_thread(group_store.read, name)
            if not isinstance(result, str):
                result = await self._move_payloads_to_store(result)
            results.append(result)
        return results

    async def close(self) -> None:
        await self._stack.aclose()

    @contextlib.contextmanager
    def _timed(self, group: RunningGroup) -> Iterator[None]:
        """Let the phase clock follow a group's episodes within a block."""
        order = group.order
        kind = "validation task" if order.validation else "draw"
        members = enumerate(group.journals, start=order.earlier_attempts)
        journals = {f"{kind} {order.draw.id}, episode {member}": journal for member, journal in members}
        for name, journal in journals.items():
            journal.on_wait = functools.partial(self._phases.note, name)
        try:
            yield
        finally:
            for name, journal in journals.items():
                journal.on_wait = lambda what, phase: None  # The episodes of a cancelled group may take a while to end.
                self._phases.end(name)

    def _training_groups(self) -> list[RunningGroup]:
        return [group for group in self._running if not group.order.validation]

    async def _capture(self, group: RunningGroup, patience_s: float) -> Group | None:
        partial_episodes = await asyncio.gather(*(journal.capture(patience_s) for journal in group.journals))
        rollout_s = self._runner.clock.seconds() - group.start_s
        partial_group = PartialGroup.of(group.order.draw, partial_episodes, rollout_s)
        if partial_group is None:
            return None
        try:
            return await self._move_payloads_to_store(partial_group)
        except RayActorError:  # A dead store must not keep the weights from being saved.
            return None

    async def _move_payloads_to_store(self, group: Group) -> Group:
        references = await self._peer_client.store(_payloads_of(group))
        return _with_payloads(group, references)


def _payloads_of(group: Group) -> list[Any]:
    """Return a group's payloads, which are either values or references to them."""
    if isinstance(group, PartialGroup):
        return [group.payload]
    return [episode.payload for episode in group.episodes]


def _with_payloads(group: Group, payloads: list[Any]) -> Group:
    if isinstance(group, PartialGroup):
        return replace(group, payload=payloads[0])
    episodes = [replace(episode, payload=payload) for episode, payload in zip(group.episodes, payloads, strict=True)]
    return replace(group, episodes=tuple(episodes))
