"""Turns a batch of groups into the work of each optimizer step and each rank, from metadata alone.

Loss weights are computed here, once, so no cut across ranks or micro-batches can change the gradient.
"""

import heapq
import itertools
from dataclasses import dataclass, field

import numpy as np

from verl_lite.algo.aggregation import token_weights
from verl_lite.algo.method import Method
from verl_lite.algo.shaping import Scales, segment_scales
from verl_lite.algo.whitening import Moments
from verl_lite.config.schema import SegmentPenaltyConfig
from verl_lite.core.trajectory import Draw, Episode, Sample
from verl_lite.schedule.credit import StepFacts, group_advantages, penalised_rewards

# Groups stay whole until a rank holds this much of its share; single episodes then even the ranks out.
_WHOLE_GROUP_SHARE = 0.9


@dataclass(slots=True)
class BatchItem:
    """A scored episode, with what its loss needs."""

    draw: Draw
    episode: Episode
    advantage: float
    weight: float  # on the loss of each of its tokens, as actor.loss_agg_mode decides
    reward: float = 0.0
    scales: Scales = (1.0, 1.0)  # on the advantage, in its clean turns and in those that the segment penalty flagged
    turn_advantages: tuple[float, ...] | None = None  # in the place of `advantage`, if each turn has its own
    columns: dict[str, object] = field(default_factory=dict)  # handles to per-token arrays in the object store
    greedy_reward: float = 0.0  # of its group's greedy episode, if the estimator takes that
    reference_kl: float = 0.0  # the sum over its tokens, once the reference has scored them
    kl_cost: float = 0.0  # what `reward` has lost for that, under algorithm.kl_reward_coef
    teacher_kl: float | None = None  # the mean over its tokens, once a teacher has scored them
    record_number: int | None = None  # If the trainer keeps the numbers of its tokens, it does so under this one.

    @property
    def has_advantage(self) -> bool:
        return bool(self.advantage) or any(self.turn_advantages or ())


def plan_step(batch: list[Sample], method: Method) -> list[list[BatchItem]]:
    """Return the episodes of each optimizer step, each with its advantage and its weight in the loss."""
    config = method.config
    size = config.actor.ppo_mini_batch_size
    # Due groups can make a batch larger or smaller; spreading them avoids a last step with a few groups.
    count = max(1, round(len(batch) / size)) if size else 1
    bounds = [index * len(batch) // count for index in range(count + 1)]
    plan = [_mini_batch_items(batch[start:end], method) for start, end in itertools.pairwise(bounds)]
    assign_advantages(batch, [item for mini_batch in plan for item in mini_batch], method)
    return plan


def _mini_batch_items(samples: list[Sample], method: Method) -> list[BatchItem]:
    """Return the episodes of one optimizer step with their weights, and without advantages yet."""
    config = method.config
    lengths = [[episode.response_length for episode in sample.scored] for sample in samples]
    counts = [min(1.0, config.rollout.n / sample.attempts) for sample in samples]
    horizon = config.actor.loss_scale_factor or config.data.max_response_length
    weights = iter(token_weights(lengths, config.actor.loss_agg_mode, counts, horizon).tolist())
    return [BatchItem(sample.draw, episode, 0.0, next(weights)) for sample in samples for episode in sample.scored]


def assign_advantages(batch: list[Sample], items: list[BatchItem], method: Method) -> None:
    """Set the reward and the advantage of each item. They are those of the batch's scored episodes, in their order."""
    if method.estimator.takes("batch_rewards"):  # All rewards must be known before any group's advantages.
        _set_rewards(batch, items, method)
    _credit_groups(batch, items, method)
    if method.estimator.is_whitened and not method.estimator.credits_tokens:
        _whiten([item for item in items if item.episode.trained_length])
    _set_segment_scales(items, method.config.algorithm.penalties.segment)


def step_facts(items: list[BatchItem]) -> StepFacts:
    """Return what the advantages of a group need to know of the whole step, whose items these are."""
    rewards = np.array([item.reward for item in items])
    rewards.flags.writeable = False  # All groups get the same array.
    return StepFacts(rewards, {id(item.episode): item.kl_cost for item in items if item.kl_cost})


def _set_rewards(batch: list[Sample], items: list[BatchItem], method: Method) -> None:
    kl_costs = step_facts(items).kl_costs
    item_of = {id(item.episode): item for item in items}
    for group in (group for sample in batch for group in sample.by_player()):
        for episode, reward in zip(group.scored, penalised_rewards(group, method, kl_costs).tolist(), strict=True):
            item_of[id(episode)].reward = reward


def _credit_groups(batch: list[Sample], items: list[BatchItem], method: Method) -> None:
    facts = step_facts(items)
    remaining_items = iter(items)
    for sample in batch:
        group = group_advantages(sample, method, facts)
        for index, item in enumerate(itertools.islice(remaining_items, len(group.rewards))):
            item.reward = group.rewards[index]
            item.advantage = group.advantages[index]
            item.greedy_reward = group.greedy_reward
            if group.of_turns:
                item.turn_advantages = group.of_turns[index]


def _whiten(items: list[BatchItem]) -> None:
    advantages = np.array([item.advantage for item in items])
    tokens = np.array([item.episode.trained_length for item in items])
    moments = Moments.of_sums(tokens.sum(), tokens @ advantages, tokens @ advantages**2)
    for item, advantage in zip(items, moments.whiten(advantages).tolist(), strict=True):
        item.advantage = advantage


def _set_segment_scales(items: list[BatchItem], config: SegmentPenaltyConfig) -> None:
    """Give each item the factors of the segment penalty, which are computed over the whole batch."""
    advantages = np.array([item.advantage for item in items])
    flagged_tokens = np.array([item.episode.penalties.shaped_tokens for item in items], float)
    clean_tokens = np.array([item.episode.trained_length for item in items]) - flagged_tokens
    positive, negative = segment_scales(advantages, clean_tokens, flagged_tokens, config)
    for item in items:
        item.scales = positive if item.advantage > 0 else negative


def with_gradient(items: list[BatchItem], method: Method) -> list[BatchItem]:
    """Return the episodes that add to the gradient. Their weights already count the tokens of those left out.

    If none is left the shortest stays, so that the optimizer steps and the sampler is compared as in any step.
    """
    items = [item for item in items if item.episode.trained_length]
    sources = {item.draw.source for item in items}
    always_trained = {source for source in sources if method.trains_without_advantage(source)}
    kept = [item for item in items if item.has_advantage or item.draw.source in always_trained]
    return kept or [min(items, key=lambda item: item.episode.total_length)]


def balance(items: list[BatchItem], n_ranks: int) -> list[list[BatchItem]]:
    """Return the items of each rank, with about equal numbers of tokens.

    The largest piece goes to the rank with the fewest tokens, again and again. A piece is a whole group where that is
    possible, since a group that stays on one rank computes its prompt only once.
    """
    groups: dict[int, list[int]] = {}  # the indices of each draw's items
    for index, item in enumerate(items):
        groups.setdefault(item.draw.id, []).append(index)
    tokens = [item.episode.total_length for item in items]
    whole_group_limit = _WHOLE_GROUP_SHARE * sum(tokens) / n_ranks

    # heapq pops the smallest entry, so the pieces' sizes are negated.
    pieces = [(-sum(tokens[index] for index in group), group) for group in groups.values()]
    heapq.heapify(pieces)
    loads = [(0, rank) for rank in range(n_ranks)]
    indices_of_ranks: list[list[int]] = [[] for _ in range(n_ranks)]
    while pieces:
        negated_size, piece = heapq.heappop(pieces)
        load, rank = loads[0]
        new_load = load - negated_size
        if len(piece) > 1 and new_load > whole_group_limit:
            for index in piece:
                heapq.heappush(pieces, (-tokens[index], [index]))
        else:
            indices_of_ranks[rank] += piece
            heapq.heapreplace(loads, (new_load, rank))
    return [[items[index] for index in sorted(indices)] for indices in indices_of_ranks]
