"""Plays and scores groups of episodes on one event loop, for training and for evaluation."""

import asyncio
import contextlib
import functools
import logging
import math
import resource
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from verl_lite.agent.batch_sources import BatchSource
from verl_lite.agent.clock import ActiveClock
from verl_lite.agent.env_session import EnvSession
from verl_lite.agent.episode import EpisodeJob
from verl_lite.agent.gateway.server import Gateway
from verl_lite.agent.harness import Harness
from verl_lite.agent.journal import CannotResume, Journal
from verl_lite.agent.model import Model
from verl_lite.agent.penalties import PenaltyRules
from verl_lite.agent.simulated_user import SimulatedUser, UserEndpoint
from verl_lite.agent.spec import AgentSpec, AgentSpecs
from verl_lite.agent.verifying import score_group
from verl_lite.config.schema import UserConfig
from verl_lite.core.background import tracked
from verl_lite.core.players import indices_by_player
from verl_lite.core.task import Task
from verl_lite.core.trajectory import Sequence, Verdict
from verl_lite.reward.grading.judge import Judge, open_judge

log = logging.getLogger(__name__)
Score = Callable[[Task, Sequence], Awaitable[Verdict | None]]
ScoreTogether = Callable[[Task, list[Sequence]], Awaitable[list[Verdict]]]
Played = tuple[Sequence, Verdict]
_Result = tuple[Sequence, Verdict | None]
_DEFAULT_AGENTS_PER_HOST = 256
_WANTED_OPEN_FILES = 65536


class Runner:
    """Runs the groups of one host. It owns what their episodes share: the clock, the gateway and the judge."""

    def __init__(
        self,
        agent_specs: AgentSpecs,
        score: Score | None,
        hosts: int = 1,
        *,
        score_together: ScoreTogether | None = None,
        waits_out_outages: bool = False,
    ) -> None:
        """This is one of `hosts` runners, which share agent.max_concurrent.

        `score` calls reward.fn for one episode. Where it gives None, `score_together` gets the whole group.
        """
        self.clock = ActiveClock()
        self.agent_specs = agent_specs
        self._config = agent_specs.config
        self._score = score
        self._score_together = score_together
        max_concurrent = self._config.agent.max_concurrent
        self._slots = asyncio.Semaphore(max(1, max_concurrent // hosts) if max_concurrent else _DEFAULT_AGENTS_PER_HOST)
        self._episodes: set[asyncio.Task[Any]] = set()
        self._releases: set[asyncio.Task[Any]] = set()
        self._gateway: Gateway | None = None
        self._user_endpoints: dict[UserConfig, UserEndpoint] = {}
        self.judge: Judge | None = None
        if agent_specs.any_asks_judge:
            self.judge = open_judge(self._config.reward.judge, hosts, waits_out_outages=waits_out_outages)

    async def start(self) -> None:
        _raise_open_file_limit()
        if any(source.agent.command for source in self._config.source_specs.values()):
            self._gateway = Gateway(self._config.model.path)
            await self._gateway.start()

    async def run_group(
        self,
        task: Task,
        harness: Harness,
        models: list[Model],
        *,
        training: bool,
        on_generated: Callable[[int], None] = lambda member: None,
        usage: Counter[str] | None = None,
        journals: list[Journal] | None = None,
        first_game: int = 0,
    ) -> list[Played]:
        """Play and score the task once with each of `models`. A game of several players gives an episode for each.

        A failure of the engine is raised, while a failure of one episode becomes its Verdict. `on_generated` gets the
        index of an episode that needs its model no more, which is before it is verified. `usage` counts what the
        environment asks the judge. `journals` are those that the models write to. Games are numbered from `first_game`.
        """
        agent_spec = self.agent_specs.of(task)
        batch_source = agent_spec.batch_source
        rules = PenaltyRules(self._config.algorithm.penalties, acts=training and batch_source.acts_on_penalties)
        judge = None
        if self.judge:
            judge = self.judge.counting_in(Counter() if usage is None else usage)
        journals = journals or [Journal() for _ in models]
        jobs = [
            EpisodeJob(
                task=task,
                source=agent_spec.source,
                harness=harness,
                rules=rules,
                model=model,
                journal=journals[member],
                clock=self.clock,
                gateway=self._gateway,
                new_session=functools.partial(agent_spec.session, task, judge, self._user(agent_spec, model)),
                release_session=self._release,
                on_generated=functools.partial(on_generated, member),
            )
            for member, model in enumerate(models)
        ]
        episodes = [tracked(self._play_and_score(batch_source, job), self._episodes) for job in jobs]
        results = _flattened(await asyncio.gather(*episodes), first_game)
        for journal in journals:
            journal.waits_for("the scores of its group", "grading")
        played = await self._with_all_verdicts(task, results)
        if not getattr(agent_spec.environment, "needs_reward_fn", False):  # A mere chat has no loss to escape.
            played = [(sequence, _marked_if_unfinished(verdict, sequence)) for sequence, verdict in played]
        if training and agent_spec.scores_groups:
            new_session = functools.partial(agent_spec.session, task, judge)
            return await _rescored_as_group(new_session, played, agent_spec.source.reward.timeout_s)
        return played

    async def close(self) -> None:
        """Cancel the running episodes, and wait until their environments are released."""
        for episode in self._episodes:
            episode.cancel()
        await asyncio.gather(*self._episodes, return_exceptions=True)
        await asyncio.gather(*self._releases, return_exceptions=True)
        if self._gateway:
            await self._gateway.close()
        if self.judge:
            await self.judge.close()
        for endpoint in self._user_endpoints.values():
            await endpoint.aclose()

    def _user(self, agent_spec: AgentSpec, model: Model) -> SimulatedUser | None:
        """Return the simulated user of the episode that `model` plays, if its environment takes one."""
        if not agent_spec.takes_user:
            return None
        config = agent_spec.source.agent.user
        if not config.base_url:
            return SimulatedUser(model.untrained, config.max_tokens)
        if config not in self._user_endpoints:
            self._user_endpoints[config] = UserEndpoint(config)
        return self._user_endpoints[config].new_user()

    async def _play_and_score(self, batch_source: BatchSource, job: EpisodeJob) -> list[_Result]:
        """Return the episode of each player. One has no verdict yet if reward.fn needs its whole group."""
        journal = job.journal
        if not journal.partial_episode.sequence:  # Otherwise it had ended before a restart.
            await self._play(batch_source, job)
        job.on_generated()
        results = journal.partial_episode.results
        for index, (sequence, verdict) in enumerate(results):
            if verdict is None and job.source.reward.fn:
                assert self._score
                results[index] = sequence, await self._score(job.task, sequence)
                journal.finish(results)
                if results[index][1] is None:
                    journal.waits_for("the rest of its group, and then reward.fn", None)
            elif verdict is None:  # A teacher or a transcript stands in for the reward.
                results[index] = sequence, Verdict(0.0)
        return results

    async def _with_all_verdicts(self, task: Task, results: list[_Result]) -> list[Played]:
        """Have reward.fn score the episodes that wait for their group, those of one player at a time.

        These verdicts go into no journal, so that a resumed group is again scored as a whole.
        """
        verdicts = {member: verdict for member, (_, verdict) in enumerate(results) if verdict}
        sequences = [sequence for sequence, _ in results]
        for members in indices_by_player(sequences).values():
            waiting = [member for member in members if member not in verdicts]
            if waiting:
                assert self._score_together
                scored = await self._score_together(task, [sequences[member] for member in waiting])
                verdicts |= dict(zip(waiting, scored, strict=True))
        pass_score = self._config.source_spec(task.source).reward.pass_score
        return [_as_played(sequence, verdicts[member], pass_score) for member, sequence in enumerate(sequences)]

    async def _play(self, batch_source: BatchSource, job: EpisodeJob) -> None:
        agent = job.source.agent
        needs_slot = agent.max_concurrent or not agent.is_plain
        async with self._slots if needs_slot else contextlib.nullcontext():
            try:
                await batch_source.play(job)
            except CannotResume as error:
                log.warning("An episode starts again from its prompt: %s.", error)
                job.journal.clear()
                await batch_source.play(job)

    async def _release(self, session: EnvSession) -> None:
        """Close the session in a task of its own, so that cancelling the episode cannot cut that short."""
        await asyncio.shield(tracked(session.close(), self._releases))


def _as_played(sequence: Sequence, verdict: Verdict, pass_score: float) -> Played:
    """Return the episode with its whole score."""
    verdict = _with_turn_rewards(verdict, sequence)
    # Artifacts may be large, so they move to the sequence, which never reaches the controller.
    scored = replace(sequence, score=verdict.score, pass_score=pass_score, artifacts=dict(verdict.artifacts or {}))
    return scored, replace(verdict, artifacts=None)


def _with_turn_rewards(verdict: Verdict, sequence: Sequence) -> Verdict:
    """Add an episode's turn rewards to its outcome.

    A failed attempt or an early stop keeps them only if they are a loss. It then also counts as unfinished, or breaking
    the environment would pay better than playing on.
    """
    if sequence.turn_rewards is None or verdict.score is None:
        return verdict
    total = math.fsum(sequence.turn_rewards)
    if verdict.is_failed_attempt or sequence.ending == "early_stop":
        return replace(verdict, score=verdict.score + total, is_unfinished=True) if total < 0 else verdict
    return replace(verdict, score=verdict.score + total, extra={**verdict.extra, "turn_rewards": total})


def _marked_if_unfinished(verdict: Verdict, sequence: Sequence) -> Verdict:
    """This holds for every player, or one who is losing could make another reach a limit or break `step`."""
    if sequence.is_unfinished and verdict.is_graded and sequence.ending != "early_stop":
        return replace(verdict, is_unfinished=True)
    return verdict


def _flattened(games: list[list[_Result]], first_game: int) -> list[_Result]:
    """Return the episodes of all games. Where there are several players, each episode is told its game."""
    if all(sequence.player is None for game in games for sequence, _ in game):
        return [result for game in games for result in game]
    numbered = enumerate(games, start=first_game)
    return [(replace(sequence, game=number), verdict) for number, game in numbered for sequence, verdict in game]


async def _rescored_as_group(
    new_session: Callable[[], EnvSession], played: list[Played], timeout_s: float
) -> list[Played]:
    """Return the episodes with the scores of `score_group`, which compares those of one player at a time."""
    rescored = list(played)
    for members in indices_by_player(sequence for sequence, _ in played).values():
        sequences = [played[member][0] for member in members]
        verdicts = await score_group(new_session(), sequences, [played[member][1] for member in members], timeout_s)
        for member, sequence, verdict in zip(members, sequences, verdicts, strict=True):
            rescored[member] = replace(sequence, score=verdict.score), verdict
    return rescored


def _raise_open_file_limit() -> None:
    """A sandbox takes three file descriptors, and the usual limit is 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = _WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(_WANTED_OPEN_FILES, hard)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))
