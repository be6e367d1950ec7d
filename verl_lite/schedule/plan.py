"""From a batch of groups to the work of each rank, using metadata alone."""

import heapq
from dataclasses import dataclass, field

import numpy as np

from verl_lite.algo.aggregation import token_weights
from verl_lite.algo.shaping import Scales, segment_scales
from verl_lite.config.schema import Config, SegmentPenaltyConfig
from verl_lite.schedule.credit import credit
from verl_lite.trajectory import Draw, Episode, Sample

# Groups stay whole until a rank holds this much of its share; single episodes then even the ranks out.
_WHOLE_GROUP_SHARE = 0.9


@dataclass(slots=True)
class Assignment:
    """A scored episode with what its loss needs. `columns` holds store handles to per-token arrays."""

    draw: Draw
    episode: Episode
    advantage: float
    weight: float
    reward: float = 0.0
    scales: Scales = (1.0, 1.0)
    columns: dict[str, object] = field(default_factory=dict)
    teacher_kl: float | None = None  # the mean over its tokens, once a teacher has scored them


def plan_step(batch: list[Sample], config: Config) -> list[list[Assignment]]:
    """The episodes of each optimizer step."""
    size = config.actor.ppo_mini_batch_size
    # Due groups can make a batch larger or smaller; spreading them avoids a last step with a few groups.
    count = max(1, round(len(batch) / size)) if size else 1
    plan = [_assign(batch[i * len(batch) // count : (i + 1) * len(batch) // count], config) for i in range(count)]
    _rebalance([assignment for part in plan for assignment in part], config.algorithm.penalties.segment)
    return plan


def _assign(samples: list[Sample], config: Config) -> list[Assignment]:
    lengths = [[episode.response_length for episode in sample.scored] for sample in samples]
    weights = iter(token_weights(lengths, config.actor.loss_agg_mode).tolist())
    return [
        Assignment(sample.draw, episode, advantage, next(weights), reward)
        for sample, own in ((sample, credit(sample, config)) for sample in samples)
        for episode, advantage, reward in zip(sample.scored, own.advantages, own.rewards, strict=True)
    ]


def _rebalance(assignments: list[Assignment], config: SegmentPenaltyConfig) -> None:
    flagged = np.array([assignment.episode.faults.shaped_tokens for assignment in assignments], float)
    clean = np.array([assignment.episode.trained_length for assignment in assignments]) - flagged
    positive, negative = segment_scales(np.array([a.advantage for a in assignments]), clean, flagged, config)
    for assignment in assignments:
        assignment.scales = positive if assignment.advantage > 0 else negative


def with_gradient(assignments: list[Assignment], config: Config) -> list[Assignment]:
    """Leaves out the episodes whose every loss term is 0. The others' weights already count their tokens.

    If none is left the shortest stays, so that the optimizer steps and the sampler is compared as in any step.
    """
    assignments = [assignment for assignment in assignments if assignment.episode.trained_length]
    if config.actor.kl_loss_coef or config.actor.entropy_coeff or config.has_critic or config.is_supervised:
        return assignments
    kept = [a for a in assignments if a.advantage or config.distill_of(a.draw.source).teacher]
    return kept or [min(assignments, key=lambda assignment: assignment.episode.total_length)]


def balance(assignments: list[Assignment], n_ranks: int) -> list[list[Assignment]]:
    """Evens out tokens across ranks, largest first. A group that stays on one rank shares its prompt there."""
    groups: dict[int, list[int]] = {}
    for index, assignment in enumerate(assignments):
        groups.setdefault(assignment.draw.id, []).append(index)
    tokens = [assignment.episode.total_length for assignment in assignments]
    limit = _WHOLE_GROUP_SHARE * sum(tokens) / n_ranks

    pieces = [(-sum(tokens[i] for i in group), group) for group in groups.values()]
    heapq.heapify(pieces)
    loads = [(0, rank) for rank in range(n_ranks)]
    chosen: list[list[int]] = [[] for _ in range(n_ranks)]
    while pieces:
        negative_size, piece = heapq.heappop(pieces)
        load, rank = loads[0]
        if len(piece) > 1 and load - negative_size > limit:
            for index in piece:
                heapq.heappush(pieces, (-tokens[index], [index]))
        else:
            chosen[rank] += piece
            heapq.heapreplace(loads, (load - negative_size, rank))
    return [[assignments[index] for index in sorted(indices)] for indices in chosen]
