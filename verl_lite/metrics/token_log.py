"""Chooses the episodes whose tokens a step logs, and makes the lines of tokens/step_N.jsonl."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from verl_lite.core.redaction.known import SECRETS
from verl_lite.core.trajectory import Episode, Floats, Segment, Sequence
from verl_lite.metrics.episode_log import LoggedEpisode
from verl_lite.schedule.plan import BatchItem

_HIDDEN_TOKEN = "·"


@dataclass(frozen=True)
class LoggedTokens:
    """An episode whose first `count` generated tokens are logged."""

    sample_id: int
    member: int  # its position in its group
    episode: Episode
    count: int
    item: BatchItem | None  # None if the episode does not reach the trainer


def choose_tokens(logged: list[LoggedEpisode], trained: list[BatchItem], budget: int, seed: int) -> list[LoggedTokens]:
    """Return logged episodes with at most `budget` tokens in all, group by group. Groups with a gradient come first."""
    item_of = {id(item.episode): item for item in trained}
    trained_groups = {item.draw.id for item in trained}
    groups = list(dict.fromkeys(entry.draw.id for entry in logged))
    random.Random(seed).shuffle(groups)
    rank_of = {group: (group not in trained_groups, place) for place, group in enumerate(groups)}
    chosen = []
    for entry in sorted(logged, key=lambda entry: rank_of[entry.draw.id]):
        count = min(budget, entry.episode.response_length)
        if count:
            item = item_of.get(id(entry.episode))
            chosen.append(LoggedTokens(entry.draw.id, entry.member, entry.episode, count, item))
            budget -= count
    return chosen


def token_line(
    logged: LoggedTokens,
    sequence: Sequence,
    of_trainer: Mapping[str, Floats],
    texts_of: Callable[[list[int]], list[str]],
) -> dict[str, Any]:
    """Return an episode's line, whose turns are in the order of its `model_turns`.

    `of_trainer` has a number for each trained token, context after context, and is empty if there was no such pass.
    """
    turns = []
    start = 0
    for segment in (segment for context in sequence.contexts for segment in context.segments if segment.sampled):
        end = start + len(segment.token_ids) if segment.is_trained else start
        turns.append((segment, {name: values[start:end] for name, values in of_trainer.items() if end > start}))
        start = end

    records = []
    remaining = logged.count
    for segment, columns in sorted(turns, key=lambda turn: turn[0].request or 0):
        if remaining > 0:
            records.append(_turn_record(segment, columns, remaining, texts_of))
        remaining -= len(segment.token_ids)
    return {"sample_id": logged.sample_id, "member": logged.member, "turns": records}


def _turn_record(
    segment: Segment, columns: Mapping[str, Floats], count: int, texts_of: Callable[[list[int]], list[str]]
) -> dict[str, list[Any]]:
    assert segment.sampled
    texts = texts_of(segment.token_ids.tolist())
    if SECRETS.found_in("".join(texts)):  # In pieces, no later redaction would recognise the secret.
        texts = [_HIDDEN_TOKEN] * len(texts)
    numbers = {"sampler_logprob": segment.sampled.logprobs, **columns}
    return {
        "text": texts[:count],
        "version": segment.sampled.versions[:count].tolist(),
        **{name: _shortest(values[:count]) for name, values in numbers.items()},
    }


def _shortest(values: Floats) -> list[float]:
    """Return the numbers with as few digits as give the same fp32 values back."""
    return list(map(float, values.astype(np.str_).tolist()))
