"""Gets scores from an environment's `verify` and `score_group` methods."""

from dataclasses import replace
from typing import get_args

from verl_lite.agent.clock import ActiveClock
from verl_lite.agent.env_session import EnvSession
from verl_lite.agent.waiting import PAUSE_DEADLINE
from verl_lite.config.schema import RewardConfig
from verl_lite.core.errors import InfraError
from verl_lite.core.plugins import describe_error
from verl_lite.core.trajectory import Sequence, Status, Verdict
from verl_lite.reward.function import answer_id_of, read_result
from verl_lite.reward.verdicts import verdict_of_exception


async def verify(
    session: EnvSession, sequence: Sequence, config: RewardConfig, agent_timeout_s: float | None
) -> Verdict:
    """Call the environment's `verify`, and return its result, its exception or its timeout as a Verdict.

    reward.timeout_s limits only the verifier's own code. Commands in the sandbox have deadlines of their own, so that a
    model's endless loop reaches the verifier as a result, and together they may add `agent_timeout_s`. Time spent
    waiting for the judge counts against no deadline here, since it is not the model's doing.
    """
    code_clock = ActiveClock()
    total_clock = ActiveClock()
    session.sandbox.while_running = code_clock.held
    session.hold_while_waiting(code_clock, total_clock)
    total_timeout_s = agent_timeout_s + config.timeout_s if agent_timeout_s else None
    try:
        async with (
            total_clock.timeout(total_timeout_s) as total_deadline,
            code_clock.timeout(config.timeout_s) as code_deadline,
        ):
            return _as_verdict(await session.call("verify", sequence))
    except Exception as error:
        # The model's call may have blocked the thread that the environment's state belongs to.
        is_blocked = session.caller.changed_thread
        prefix = "after a tool call that never ended, verify: " if is_blocked else "verify: "
        timed_out = code_deadline.expired() or total_deadline.expired()
        if isinstance(error, InfraError) or not timed_out:
            return verdict_of_exception(error, prefix)
        limit = "agent.timeout_s" if total_deadline.expired() else f"reward.timeout_s={config.timeout_s:g}"
        score = 0.0 if is_blocked and config.timeout_score is None else config.timeout_score
        return Verdict(score, "timeout", f"{prefix}no result within {limit}")


async def score_group(
    session: EnvSession, sequences: list[Sequence], verdicts: list[Verdict], timeout_s: float
) -> list[Verdict]:
    """Return the group's verdicts after the environment's `score_group` has replaced their scores.

    Failed attempts and early stops are not given to it, so that it cannot raise their scores.
    """
    members = [
        member
        for member, verdict in enumerate(verdicts)
        if verdict.is_graded and sequences[member].ending != "early_stop"
    ]
    if not members:
        return verdicts
    new_verdicts = await _call_score_group(session, [sequences[member] for member in members], timeout_s)
    merged = list(verdicts)
    for member, new in zip(members, new_verdicts, strict=True):
        old = verdicts[member]
        merged[member] = replace(new, extra={**old.extra, **new.extra}, artifacts=None, is_unfinished=old.is_unfinished)
    return merged


async def _call_score_group(session: EnvSession, sequences: list[Sequence], timeout_s: float) -> list[Verdict]:
    """If the method fails, none of the episodes keeps a score, since those of `verify` may be on another scale."""
    clock = ActiveClock()
    earlier_pause = PAUSE_DEADLINE.set(clock.held)
    try:
        await session.open_without_setup()
        session.hold_while_waiting(clock)
        async with clock.timeout(timeout_s):
            results = list(await session.call("score_group", list(sequences)))
        if len(results) != len(sequences):
            raise ValueError(f"it returned {len(results)} scores for {len(sequences)} episodes")
        unscored = Verdict(None, "error", "score_group gave None")
        return [unscored if result is None else _as_verdict(result) for result in results]
    except Exception as error:
        return [Verdict(None, "error", f"score_group: {describe_error(error)}")] * len(sequences)
    finally:
        PAUSE_DEADLINE.reset(earlier_pause)
        await session.close(environment_too=False)


def _as_verdict(result: object) -> Verdict:
    """Return what `verify` returned as a checked Verdict. Raise ValueError if it may not return that."""
    if not isinstance(result, Verdict):
        score, extra = read_result(result)
        return Verdict(score, extra=extra, answer_id=answer_id_of(result))
    if result.status not in get_args(Status):
        raise ValueError(f"a Verdict's status must be one of {', '.join(get_args(Status))}, not {result.status!r}")
    if not all(isinstance(artifact, str | bytes) for artifact in (result.artifacts or {}).values()):
        raise ValueError("a Verdict's artifacts must be text or bytes")
    if result.status == "error" or (result.status == "timeout" and result.score is None):
        return replace(result, score=None, error=str(result.error or "verify gave no score"), extra={})
    score, extra = read_result({**result.extra, "score": result.score})
    return replace(result, score=score, extra=extra)
