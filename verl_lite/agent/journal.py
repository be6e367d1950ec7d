"""Lets an episode survive a restart.

A resumed episode runs its loop again from the start, and the journal answers for the model and the tools until the
saved partial episode is used up. So nothing is sampled or executed twice, and every Context is rebuilt by the code that
built it.
"""

import asyncio
import contextlib
import hashlib
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from verl_lite.agent.env_session import EnvSession
from verl_lite.agent.phases import Phase
from verl_lite.core.partial import Observation, PartialEpisode, Turn
from verl_lite.core.plugins import describe_error
from verl_lite.core.trajectory import Completion, ImageSpan, Ints, Sequence, Verdict

log = logging.getLogger(__name__)


class CannotResume(Exception):
    """A saved partial episode no longer fits the run, so the episode must start again from its prompt."""


class Journal:
    """Records one episode's turns and tool results for checkpoints, and replays them after a restart."""

    partial_episode: PartialEpisode  # the one that it was made with, the last that was captured, or the result
    _turns: list[tuple[str, list[Completion]]]  # for each turn, the digest of its prompt and the chunks sampled so far
    _observations: list[Observation]
    _session: EnvSession | None  # None unless the episode is being played
    _seconds_used: Callable[[], float]

    def __init__(self, partial_episode: PartialEpisode | None = None) -> None:
        self.acting = asyncio.Lock()  # Whatever may change the environment holds it, so that a snapshot is consistent.
        self.on_clear: Callable[[], None] = lambda: None
        self.on_wait: Callable[[str, Phase | None], None] = lambda what, phase: None
        self._load(partial_episode or PartialEpisode())
        self.waits_for("a place under agent.max_concurrent", None)

    def waits_for(self, what: str, phase: Phase | None) -> None:
        """Note what the episode waits for from now on, for the timings and for the report of a stalled run."""
        self.waiting = what, time.monotonic()
        self.on_wait(what, phase)

    async def enter(self, session: EnvSession, now: Callable[[], float]) -> None:
        """Restore the saved state into a session that has been set up, and start to record.

        Until then, `capture` gives the partial episode that the journal was made with.
        """
        if self.partial_episode.snapshot is not None:
            try:
                await session.restore(self.partial_episode.snapshot)
            except Exception as error:
                raise CannotResume(f"agent.env: restore failed with {describe_error(error)}") from error
        started_at = now() - self.partial_episode.seconds
        self._session = session
        self._seconds_used = lambda: now() - started_at

    def next_turn(self, prompt: Ints, images: tuple[ImageSpan, ...] = ()) -> list[Completion]:
        """Return the chunks of the next turn that were sampled before a restart. The caller appends new ones to it."""
        placeholders = "".join(span.image for span in images).encode()
        digest = hashlib.blake2b(prompt.tobytes() + placeholders, digest_size=16).hexdigest()
        if self._turns_played == len(self._turns):
            self._turns.append((digest, []))
        saved_digest, chunks = self._turns[self._turns_played]
        if digest != saved_digest:
            raise CannotResume("the chat template or the tools now give another prompt")
        self._turns_played += 1
        return chunks

    async def observe(
        self, what: str, run: Callable[[], Awaitable[Observation]], *, may_outlast_save: bool = False
    ) -> Observation:
        """Return the result of the next tool call or step, which `what` names. `run` is called only if none was saved.

        With `may_outlast_save`, the episode is captured first, since a checkpoint could not wait for `run` to end.
        """
        if self._calls_played == len(self._observations):
            self.waits_for(what, "tools")
            async with self.acting:
                if may_outlast_save and self._session and self._session.can_snapshot:
                    await self._take_snapshot(self._session)
                self._observations.append(await run())
        observation = self._observations[self._calls_played]
        self._calls_played += 1
        return observation

    def finish(self, results: list[tuple[Sequence, Verdict | None]]) -> None:
        """Keep each player's result, after which no session is needed. One without a verdict waits for reward.fn."""
        first, *others = [PartialEpisode(sequence=sequence, verdict=verdict) for sequence, verdict in results]
        self._load(replace(first, other_players=tuple(others)))
        if all(verdict for _, verdict in results):
            self.waits_for("the rest of its group", None)
        else:
            self.waits_for("reward.fn", "grading")

    def clear(self) -> None:
        """Forget everything, so that the episode starts again from its prompt."""
        self._load(PartialEpisode())
        self.on_clear()

    async def capture(self, patience_s: float) -> PartialEpisode:
        """Return the episode so far, for a checkpoint.

        The result is empty if tools have changed an environment that cannot be restored. It is that of an earlier
        capture if a running tool call does not end within `patience_s`.
        """
        session = self._session
        if not session:
            return self.partial_episode
        if not self._observations or session.is_stateless:
            return self._so_far(snapshot=None)
        if not session.can_snapshot:
            return PartialEpisode()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.acting.acquire(), patience_s)
            try:
                await self._take_snapshot(session)
            finally:
                self.acting.release()
        return self.partial_episode

    async def _take_snapshot(self, session: EnvSession) -> None:
        if self._session is not session:  # The episode ended while the capture waited for the lock.
            return
        try:
            snapshot = await session.snapshot()
        except Exception as error:
            log.warning("agent.env: snapshot failed with %s", describe_error(error))
            return
        if self._session is session:  # It may also end during the snapshot.
            self.partial_episode = self._so_far(snapshot)

    def _so_far(self, snapshot: str | bytes | None) -> PartialEpisode:
        turns = tuple(Turn(digest, Completion.join(chunks)) for digest, chunks in self._turns if chunks)
        return PartialEpisode(turns, tuple(self._observations), snapshot, self._seconds_used())

    def _load(self, partial_episode: PartialEpisode) -> None:
        self.partial_episode = partial_episode
        self._turns = [(turn.prompt, [turn.completion]) for turn in partial_episode.turns]
        self._observations = list(partial_episode.observations)
        self._turns_played = 0
        self._calls_played = 0
        self._session = None
