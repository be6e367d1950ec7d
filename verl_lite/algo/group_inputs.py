"""What an advantage estimator or a group filter may ask to know of a group."""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from verl_lite.core.trajectory import Activity, Episode, Verdict

GROUP_INPUTS = ("rewards", "lengths", "episodes")


def group_inputs(rewards: ArrayLike, episodes: list[Episode]) -> dict[str, Any]:
    """Return the inputs by name, each with one entry for each scored episode. A plug-in may change its copies."""
    return {
        "rewards": np.array(rewards, np.float64),
        "lengths": np.array([episode.response_length for episode in episodes]),
        "episodes": list(episodes),
    }


def reward_figures(episodes: list[Episode], name: str) -> NDArray[np.float64]:
    """Return a figure that the reward gave for each episode. `acc` is the score of a reward that gives no such figure.

    An episode that forfeits its score, such as a failed attempt, gets 0 or the group's lowest figure if that is lower.
    """
    figures = {}
    for index, episode in enumerate(episodes):
        verdict = episode.verdict
        if episode.forfeits:
            continue
        known = {"score": verdict.score or 0.0, "acc": verdict.accuracy, **verdict.extra}
        if name not in known:
            raise ValueError(f"the reward returned no {name}, only {', '.join(known)}")
        figures[index] = known[name]
    floor = min([0.0, *figures.values()])
    return np.array([figures.get(index, floor) for index in range(len(episodes))], np.float64)


def rewards_of_turns(reward: float, episode: Episode) -> NDArray[np.float64]:
    """Return a reward for each of the episode's turns. They sum to `reward`, since the last turn gets the outcome."""
    rewards = np.array(episode.turn_rewards or [0.0] * episode.turns, np.float64)
    rewards[-1] = reward - rewards[:-1].sum()
    return rewards


def example_episodes(rewards: list[float], lengths: list[int]) -> list[Episode]:
    """Return made-up episodes, for trying a plug-in."""
    return [_example_episode(reward, length) for reward, length in zip(rewards, lengths, strict=True)]


def _example_episode(reward: float, length: int) -> Episode:
    # Nothing says which other numbers a reward gives or an agent counts, so the example has one under any name.
    return Episode(
        Verdict(reward, extra=defaultdict(lambda: reward, acc=reward)),
        length,
        total_length=length + 8,
        turns=1,
        ending="finished",
        oldest_version=0,
        newest_version=0,
        activity=Activity("example", counts=defaultdict(lambda: 1)),
    )
