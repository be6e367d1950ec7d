"""Chooses the episodes that a step logs, and makes the lines of episodes/step_N.jsonl."""

import random
from dataclasses import asdict, dataclass, replace
from typing import Any

from verl_lite.algo.method import Method
from verl_lite.core.redaction.known import SECRETS
from verl_lite.core.task import Task, task_key
from verl_lite.core.trajectory import Draw, Episode, Sample, Sequence, Verdict
from verl_lite.metrics.credit_log import credit_stages
from verl_lite.metrics.turn_log import model_turns, other_conversations
from verl_lite.schedule.plan import BatchItem, step_facts
from verl_lite.schedule.scheduler import Batch
from verl_lite.storage.run_folder import ALL_PASSED, EPISODES

MAX_LOGGED = 256
_MAX_ARTIFACT_CHARS = 20_000


@dataclass(frozen=True)
class LoggedEpisode:
    """What the controller knows of an episode. The worker that holds its text makes a line of the two."""

    draw: Draw
    task: str  # the task's key
    episode: Episode
    staleness: int
    # An episode that is not trained on, such as one without a score, has none of these three.
    reward: float | None = None
    advantage: float | None = None
    credit: dict[str, Any] | None = None


def choose_logs(
    batch: Batch, plan: list[list[BatchItem]], version: int, tasks: list[Task], method: Method
) -> dict[str, list[LoggedEpisode]]:
    """Return the episodes of each of a step's logs, by the log's folder.

    Rejected groups in which every episode passed get a log too, since a hack that always works would hide there.
    """
    logs = {EPISODES: choose_episodes(batch.samples, plan, version, tasks, method)}
    all_passed = [sample for sample in batch.rejected if _has_all_passed(sample)]
    if all_passed:
        logs[ALL_PASSED] = choose_episodes(all_passed, [], version, tasks, method)
    return logs


def _has_all_passed(sample: Sample) -> bool:
    return bool(sample.scored) and all(episode.passed for episode in sample.scored)


def choose_episodes(
    batch: list[Sample], plan: list[list[BatchItem]], version: int, tasks: list[Task], method: Method
) -> list[LoggedEpisode]:
    """Return all episodes of the batch, or a random choice of whole groups if there are more than MAX_LOGGED.

    `plan` is empty for groups that are not trained on.
    """
    max_groups = max(1, MAX_LOGGED // len(batch[0].episodes))
    if len(batch) > max_groups:
        chosen = random.Random(version).sample(range(len(batch)), max_groups)
        batch = [batch[index] for index in sorted(chosen)]

    # Two episodes may be equal in every field, so they are looked up by identity.
    item_of = {id(item.episode): item for mini_batch in plan for item in mini_batch}
    step = step_facts(list(item_of.values()))
    logged = []
    for sample in batch:
        key = task_key(tasks[sample.draw.task_index])
        staleness = version - sample.oldest_version
        items = [item_of[id(episode)] for episode in sample.scored] if plan else []
        stages = credit_stages(sample, items, method, step) if items else []
        credit_of = {id(item.episode): credit for item, credit in zip(items, stages, strict=True)}
        for episode in sample.episodes:
            entry = LoggedEpisode(sample.draw, key, episode, staleness)
            if id(episode) in credit_of:
                item = item_of[id(episode)]
                entry = replace(entry, reward=item.reward, advantage=item.advantage, credit=credit_of[id(episode)])
            logged.append(entry)
    return logged


def episode_line(logged: LoggedEpisode, sequence: Sequence) -> dict[str, Any]:
    """Return an episode's line of the log."""
    episode = logged.episode
    return {
        "sample_id": logged.draw.id,
        "task_index": logged.draw.task_index,
        "task": logged.task,
        "source": logged.draw.source,
        **episode_fields(sequence, episode.verdict),
        "reward": logged.reward,
        "advantage": logged.advantage,
        "credit": logged.credit,
        **asdict(episode.grade),
        "flags": episode.penalties.flags,
        "staleness": logged.staleness,
        "oldest_version": episode.oldest_version if episode.turns else None,
        "newest_version": episode.newest_version if episode.turns else None,
        "model_turns": model_turns(sequence),
    }


def episode_fields(sequence: Sequence, verdict: Verdict) -> dict[str, Any]:
    """Return the fields that the lines of training and of `verl-lite eval` have in common."""
    fields: dict[str, Any] = {
        "status": verdict.status,
        "prompt": sequence.messages[:-1] if sequence.turns else sequence.messages,
        "response": sequence.response,
        "response_length": sequence.response_length,
        "truncated": sequence.truncated,
        "score": verdict.score,
        "error": verdict.error,
        "extra": verdict.extra,
    }
    activity = sequence.activity
    if not activity:
        return fields
    if sequence.turn_rewards is not None:
        fields["turn_rewards"] = sequence.turn_rewards
    if sequence.game is not None:
        fields |= {"game": sequence.game, "player": sequence.player}
    return fields | {
        "harness": activity.harness,
        "ending": sequence.ending,
        "turns": sequence.turns,
        "counts": activity.counts,
        "agent_output": activity.agent_output,
        "other_conversations": [conversation.messages for conversation in other_conversations(sequence)],
        "artifacts": {name: _start_of(artifact) for name, artifact in sequence.artifacts.items()},
    }


def _start_of(artifact: str | bytes) -> str:
    """Return the start of an artifact. It is redacted first, since half of a secret would not be recognised."""
    if not isinstance(artifact, str):
        return f"[{len(artifact)} bytes]"
    return SECRETS.redact_result(artifact)[:_MAX_ARTIFACT_CHARS]
