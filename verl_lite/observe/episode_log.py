"""The lines of episodes/step_N.jsonl."""

import random
from dataclasses import dataclass
from typing import Any

from verl_lite.schedule.plan import Assignment
from verl_lite.trajectory import Draw, Episode, Sample, Sequence

MAX_LOGGED = 256


@dataclass(frozen=True)
class LoggedEpisode:
    draw: Draw
    episode: Episode
    advantage: float | None  # an episode without a score has none
    staleness: int


def choose_episodes(batch: list[Sample], plan: list[list[Assignment]], version: int) -> list[LoggedEpisode]:
    """All episodes of the batch, or a random choice of whole groups if there are more than MAX_LOGGED."""
    count = max(1, MAX_LOGGED // len(batch[0].episodes))
    if count < len(batch):
        batch = [batch[index] for index in sorted(random.Random(version).sample(range(len(batch)), count))]
    advantages = {id(assignment.episode): assignment.advantage for part in plan for assignment in part}
    return [
        LoggedEpisode(sample.draw, episode, advantages.get(id(episode)), version - sample.oldest_version)
        for sample in batch
        for episode in sample.episodes
    ]


def episode_line(logged: LoggedEpisode, sequence: Sequence) -> dict[str, Any]:
    episode, verdict = logged.episode, logged.episode.verdict
    return {
        "sample_id": logged.draw.id,
        "task_index": logged.draw.task_index,
        "source": logged.draw.source,
        "status": verdict.status,
        "prompt": sequence.messages[:-1],
        "response": sequence.response,
        "response_length": episode.response_length,
        "truncated": episode.truncated,
        "score": verdict.score,
        "reward": verdict.score,
        "advantage": logged.advantage,
        "staleness": logged.staleness,
        "oldest_version": episode.oldest_version,
        "newest_version": episode.newest_version,
        "error": verdict.error,
        "extra": verdict.extra,
    }
