"""Runs an estimator that credits single tokens. The ranks do that, since the controller has no tokens.

The time steps of an episode are its trained tokens alone, through all its rows.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from verl_lite.algo.kl import kl_estimate
from verl_lite.algo.method import Method
from verl_lite.algo.whitening import Moments
from verl_lite.config.schema import KlEstimator
from verl_lite.core.trajectory import Floats
from verl_lite.learner.rows import REF_LOGPROBS, Row


@dataclass(frozen=True)
class ScoredEpisode:
    """An episode's rows, in the order in which they were made, and what it earned."""

    rows: list[Row]
    reward: float  # without the cost of its KL to the reference
    greedy_reward: float = 0.0  # of its group's greedy episode, if the estimator takes that


def token_kl(row: Row, other_logprobs: Floats, estimator: KlEstimator) -> Floats:
    """Return each trained token's estimate of the KL from the policy that sampled it to another model."""
    kl = kl_estimate(torch.tensor(row.sampled.logprobs), torch.tensor(other_logprobs), estimator)
    return np.asarray(kl.where(kl.isfinite(), 0.0))


def token_advantages(episode: ScoredEpisode, method: Method, values: list[Floats] | None = None) -> list[Floats]:
    """Return the estimator's advantages for each of the episode's rows. `values` are a critic's, for each row."""
    algorithm = method.config.algorithm
    lengths = [len(row.positions) for row in episode.rows]
    rewards = np.zeros(sum(lengths))
    if algorithm.kl_reward_coef:
        kl = [token_kl(row, row.columns[REF_LOGPROBS], algorithm.kl_penalty) for row in episode.rows]
        rewards -= algorithm.kl_reward_coef * np.concatenate(kl, dtype=np.float64)
    rewards[-1] += episode.reward
    all_values = None if values is None else np.concatenate(values)
    advantages = method.estimator.of_tokens(rewards, all_values, episode.greedy_reward)
    return np.split(advantages, np.cumsum(lengths)[:-1])


def advantages_without_critic(episodes: list[ScoredEpisode], method: Method) -> list[list[Floats]]:
    """Return the advantages by episode, row and trained token. Every rank must call this, with its own episodes."""
    advantages = [token_advantages(episode, method) for episode in episodes]
    if not method.estimator.is_whitened:
        return advantages
    all_tokens = np.concatenate([np.zeros(0), *(of_row for of_episode in advantages for of_row in of_episode)])
    moments = moments_over_ranks(all_tokens, method.config.actor.context_parallel_size)
    return [[moments.whiten(of_row).astype(np.float32) for of_row in of_episode] for of_episode in advantages]


def moments_over_ranks(numbers: NDArray[np.float64], copies: int) -> Moments:
    """Return the moments of all ranks' numbers. Under context parallelism, `copies` ranks have the same ones."""
    sums = torch.tensor([len(numbers), numbers.sum(), np.square(numbers).sum()], dtype=torch.float64)
    dist.all_reduce(sums)
    return Moments.of_sums(*(sums / copies).tolist())
