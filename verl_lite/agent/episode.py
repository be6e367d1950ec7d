"""Plays one episode, either in an environment or along a recorded conversation. Its batch source chooses which.

The result goes into the episode's journal, so that a checkpoint can keep it while the rest of the group still runs.
"""

import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from verl_lite.agent.clock import ActiveClock
from verl_lite.agent.dialogue import Dialogue
from verl_lite.agent.env_session import EnvSession
from verl_lite.agent.game import Game
from verl_lite.agent.gateway.program import run_program
from verl_lite.agent.gateway.server import Gateway
from verl_lite.agent.harness import Harness
from verl_lite.agent.journal import Journal
from verl_lite.agent.loop import AgentLoop
from verl_lite.agent.model import ChatRequest, Model, RequestError
from verl_lite.agent.penalties import PenaltyRules
from verl_lite.agent.verifying import verify
from verl_lite.agent.waiting import PAUSE_DEADLINE
from verl_lite.config.schema import AgentConfig, SourceSpec
from verl_lite.core.errors import InfraError, ResourceLost
from verl_lite.core.task import Task
from verl_lite.core.trajectory import Ending, Message, Sequence, Verdict
from verl_lite.reward.verdicts import verdict_of_failure

_DEFAULT_TIMEOUT_S = 1800.0
_CATCH_UP_S = 60.0


@dataclass(frozen=True)
class EpisodeJob:
    """Everything that is needed to play one episode."""

    task: Task
    source: SourceSpec
    harness: Harness
    rules: PenaltyRules
    model: Model
    journal: Journal
    clock: ActiveClock  # It stands still while generation is paused.
    gateway: Gateway | None  # There is one if any source has an agent.command.
    new_session: Callable[[], EnvSession]
    release_session: Callable[[EnvSession], Awaitable[None]]
    on_generated: Callable[[], None]  # It is called, perhaps repeatedly, once the episode needs its model no more.


async def play_in_environment(job: EpisodeJob) -> None:
    """Set the environment up, let the agent act in it, verify the result and release the environment."""
    game = Game(job.task, job.model, job.harness, job.rules, job.journal)
    harness_name = None if job.source.agent.is_plain else job.harness.name
    session = job.new_session()
    # `step` and `verify` each give the sandbox their own deadline to pause, so it is looked up at each use.
    PAUSE_DEADLINE.set(lambda: session.sandbox.while_running())
    try:
        job.journal.waits_for("setup", "tools")
        await session.open(job.harness.tools)
        ending = await _act_until_deadline(job, game, session)
        sequences = [replace(each, tool_rewards=session.tool_rewards) for each in game.record(ending, harness_name)]
        job.on_generated()
        await _verify_and_finish(job, game, session, sequences)
    except (InfraError, RequestError) as error:
        job.on_generated()
        # What the model wrote can kill its sandbox, or make the conversation one that the template refuses.
        # In a game, any of the players may have written it.
        blames_model = game.has_begun and isinstance(error, ResourceLost | RequestError)
        verdict = verdict_of_failure(error, blames_model=blames_model)
        job.journal.finish([(sequence, verdict) for sequence in game.record("error", harness_name)])
    finally:
        await job.release_session(session)


async def play_recording(job: EpisodeJob, histories: list[list[Message]], max_turn_tokens: int | None) -> None:
    """Get one reply to each of `histories`. The conversation has already happened, so no environment or tool runs."""
    task = job.task
    dialogue = Dialogue(job.model, len(task.prompt), max_turn_tokens, job.rules)
    empty_session = EnvSession(job.source, environment=None, task=task)
    await job.journal.enter(empty_session, job.clock.seconds)
    try:
        for history in histories:
            reply = await dialogue.reply(ChatRequest(history, task.tools or []))
        ending: Ending = "length" if reply.truncated else "finished"
        job.journal.finish([(dialogue.record(task.prompt, ending, harness=None), None)])
    except RequestError as error:
        sequence = dialogue.record(task.prompt, "error", harness=None)
        job.journal.finish([(sequence, Verdict(None, "error", str(error)))])


async def _act_until_deadline(job: EpisodeJob, game: Game, session: EnvSession) -> Ending:
    agent = job.source.agent
    if not agent.command:  # A program's own state cannot be restored, so its episode is not journalled.
        await job.journal.enter(session, job.clock.seconds)
    limits = [_timeout_s(agent), await session.time_limit()]
    timeout_s = min(filter(None, limits), default=None)
    seconds_left = _seconds_left(timeout_s, used_s=job.journal.partial_episode.seconds)
    try:
        async with job.clock.timeout(seconds_left) as deadline:
            return await _act(job, game, session)
    except TimeoutError:
        if not deadline.expired():
            raise
        if not game.has_begun:
            raise InfraError(f"the model gave no reply within agent.timeout_s={timeout_s:g}") from None
        return "timeout"


async def _act(job: EpisodeJob, game: Game, session: EnvSession) -> Ending:
    """Run the user's own agent program if there is one, and otherwise the built-in loop."""
    agent = job.source.agent
    if job.gateway and agent.command:
        job.journal.waits_for("agent.command", "tools")
        return await run_program(job.gateway, agent.command, job.task, game.dialogue, session.sandbox)
    new_loop = functools.partial(
        AgentLoop,
        harness=job.harness,
        tools=session.tools,
        tool_timeout_s=agent.tool_timeout_s,
        max_response_length=job.source.data.max_response_length,
        journal=job.journal,
        max_turn_calls=agent.max_turn_calls,
        row_tools=job.task.tools,
        give_rewards=game.apply_step,
    )
    return await game.play(session, new_loop)


async def _verify_and_finish(job: EpisodeJob, game: Game, session: EnvSession, sequences: list[Sequence]) -> None:
    job.journal.waits_for("verify", "grading")
    async with job.journal.acting:
        job.journal.finish([(sequence, await _outcome(job, game, session, sequence)) for sequence in sequences])


async def _outcome(job: EpisodeJob, game: Game, session: EnvSession, sequence: Sequence) -> Verdict | None:
    """Return the verdict on a player's episode without its turn rewards, or None if reward.fn is to give it."""
    if game.failure and sequence.player == game.player:
        return game.failure
    if sequence.ending == "early_stop":
        return Verdict(0.0)
    if session.has_method("verify"):
        return await verify(session, sequence, job.source.reward, _timeout_s(job.source.agent))
    if job.source.reward.fn:
        return None  # It is called once the environment is released.
    return Verdict(0.0)


def _timeout_s(agent: AgentConfig) -> float | None:
    """Return the episode's time limit. A single reply has none by default, since its tokens are limited."""
    if agent.timeout_s:
        return agent.timeout_s
    return None if agent.is_plain else _DEFAULT_TIMEOUT_S


def _seconds_left(timeout_s: float | None, used_s: float) -> float | None:
    """Return what remains of the time limit. A resumed episode always has the time to get back to where it was."""
    if timeout_s is None:
        return None
    return max(timeout_s - used_s, min(timeout_s, _CATCH_UP_S))
