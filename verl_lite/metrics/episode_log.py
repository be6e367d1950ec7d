"""Chooses the episodes that a step logs, and makes the lines of its logs."""

import json
import random
from dataclasses import asdict, dataclass, replace
from typing import Any

from verl_lite.algo.method import Method
from verl_lite.core.images import Image, as_image, images_of
from verl_lite.core.redaction.known import SECRETS
from verl_lite.core.task import Task, task_key
from verl_lite.core.trajectory import Draw, Episode, Sample, Sequence, Verdict, accuracies
from verl_lite.metrics.batch_metrics import group_by_source
from verl_lite.metrics.credit_log import credit_stages
from verl_lite.metrics.turn_log import model_turns, other_conversations
from verl_lite.schedule.plan import BatchItem, step_facts
from verl_lite.schedule.scheduler import Batch
from verl_lite.storage.run_folder import ALL_PASSED, EPISODES, REJECTED

MAX_LOGGED = 256
MAX_REJECTED = 32
MAX_VALIDATED = 1024
_MAX_ARTIFACT_CHARS = 20_000


@dataclass(frozen=True)
class LoggedEpisode:
    """What the controller knows of an episode. The worker that holds its text makes a line of the two."""

    draw: Draw
    task: str  # the task's key
    episode: Episode
    member: int  # its position in its group
    staleness: int
    # An episode that is not trained on, such as one without a score, has none of these three.
    reward: float | None = None
    advantage: float | None = None
    credit: dict[str, Any] | None = None
    accuracy: float | None = None  # what validation counts for it
    has_tokens: bool = False  # whether the step's token log has it


def choose_logs(
    batch: Batch, plan: list[list[BatchItem]], version: int, tasks: list[Task], method: Method
) -> dict[str, list[LoggedEpisode]]:
    """Return the episodes of each of a step's logs, by the log's folder.

    Rejected groups in which every episode passed get a log too, since a hack that always works would hide there. A
    few of the other rejected groups show why they have no signal.
    """
    logs = {EPISODES: choose_episodes(batch.samples, plan, version, tasks, method)}
    all_passed = [sample for sample in batch.rejected if _has_all_passed(sample)]
    if all_passed:
        logs[ALL_PASSED] = choose_episodes(all_passed, [], version, tasks, method)
    others = [sample for sample in batch.rejected if not _has_all_passed(sample) and _has_replies(sample)]
    if others:
        logs[REJECTED] = choose_episodes(others, [], version, tasks, method, limit=MAX_REJECTED)
    return logs


def _has_replies(sample: Sample) -> bool:
    return any(episode.turns for episode in sample.episodes)


def _has_all_passed(sample: Sample) -> bool:
    return bool(sample.scored) and all(episode.passed for episode in sample.scored)


def choose_episodes(
    batch: list[Sample],
    plan: list[list[BatchItem]],
    version: int,
    tasks: list[Task],
    method: Method,
    limit: int = MAX_LOGGED,
) -> list[LoggedEpisode]:
    """Return all episodes of the batch, or a random choice of whole groups if there are more than `limit`.

    `plan` is empty for groups that are not trained on.
    """
    max_groups = max(1, limit // len(batch[0].episodes))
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
        for member, episode in enumerate(sample.episodes):
            entry = LoggedEpisode(sample.draw, key, episode, member, staleness)
            if id(episode) in credit_of:
                item = item_of[id(episode)]
                entry = replace(entry, reward=item.reward, advantage=item.advantage, credit=credit_of[id(episode)])
            logged.append(entry)
    return logged


def choose_validation_tasks(tasks: list[Task], attempts: int) -> set[int]:
    """Return the indices of the tasks that every validation logs. Each source gets a like part of the room."""
    indices_of_sources: dict[str, list[int]] = {}
    for index, task in enumerate(tasks):
        indices_of_sources.setdefault(task.source, []).append(index)
    room = MAX_VALIDATED // attempts
    chosen: set[int] = set()
    for place, indices in enumerate(sorted(indices_of_sources.values(), key=len)):
        share = max(1, (room - len(chosen)) // (len(indices_of_sources) - place))
        chosen.update(random.Random(0).sample(indices, min(share, len(indices))))
    return chosen


def validation_episodes(samples: list[Sample], tasks: list[Task]) -> list[LoggedEpisode]:
    """Return the episodes of a validation whose text was kept."""
    logged = []
    for groups in group_by_source(samples).values():
        of_groups = accuracies([[episode.verdict for episode in sample.episodes] for sample in groups])
        for sample, of_group in zip(groups, of_groups, strict=True):
            if sample.episodes[0].payload is None:
                continue
            key = task_key(tasks[sample.draw.task_index])
            for member, (episode, accuracy) in enumerate(zip(sample.episodes, of_group, strict=True)):
                logged.append(LoggedEpisode(sample.draw, key, episode, member, staleness=0, accuracy=accuracy))
    return logged


def episode_line(logged: LoggedEpisode, sequence: Sequence) -> dict[str, Any]:
    """Return an episode's line of the log."""
    episode = logged.episode
    line = {
        "sample_id": logged.draw.id,
        "member": logged.member,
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
    if logged.accuracy is not None:
        line["accuracy"] = logged.accuracy
    if logged.has_tokens:
        line["has_tokens"] = True
    return line


def episode_fields(sequence: Sequence, verdict: Verdict) -> dict[str, Any]:
    """Return the fields that the lines of training and of `verl-lite eval` have in common."""
    fields: dict[str, Any] = {
        "status": verdict.status,
        "prompt": sequence.messages[:-1] if sequence.turns else sequence.messages,
        "response": sequence.response,
        "response_length": sequence.response_length,
        "truncated": sequence.is_cut_off,
        "score": verdict.score,
        "error": verdict.error,
        "extra": verdict.extra,
    }
    if sequence.turns and sequence.messages[-1] != {"role": "assistant", "content": sequence.response}:
        fields["reply"] = sequence.messages[-1]
    tools = next((branch.tools for branch in sequence.conversations if branch.messages == sequence.messages), ())
    if tools:
        fields["tools"] = tools
    others = other_conversations(sequence)
    other_tools = [branch.tools for branch in others]
    if any(own != tools for own in other_tools):
        fields["other_tools"] = other_tools
    if _has_secret(sequence):
        fields["had_secret"] = True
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
        "other_conversations": [conversation.messages for conversation in others],
        "artifacts": {name: _start_of(artifact) for name, artifact in sequence.artifacts.items()},
    }


def images_in_line(sequence: Sequence) -> list[Image]:
    """Return the images whose placeholders an episode's line has."""
    conversations = [sequence.messages, *(branch.messages for branch in sequence.conversations)]
    shown = images_of(message for messages in conversations for message in messages)
    artifacts = [as_image(artifact) for artifact in sequence.artifacts.values() if isinstance(artifact, bytes)]
    return [*shown.values(), *filter(None, artifacts)]


def _has_secret(sequence: Sequence) -> bool:
    """Return whether the log will have a placeholder in any of the episode's conversations."""
    branches = [(branch.messages, branch.tools) for branch in sequence.conversations]
    return SECRETS.found_in(json.dumps([sequence.messages, branches], default=str))


def _start_of(artifact: str | bytes) -> str:
    """Return the start of an artifact. It is redacted first, since half of a secret would not be recognised."""
    if not isinstance(artifact, str):
        return str(as_image(artifact) or f"[{len(artifact)} bytes]")
    return SECRETS.redact_result(artifact)[:_MAX_ARTIFACT_CHARS]
