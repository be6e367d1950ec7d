"""Tries an advantage estimator and a group filter on made-up groups."""

import logging
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from verl_lite.algo.estimator import Estimator
from verl_lite.algo.group_filter import GroupFilter
from verl_lite.algo.group_inputs import example_episodes
from verl_lite.algo.method import Method
from verl_lite.config.schema import Config
from verl_lite.core.errors import UsageError
from verl_lite.core.trajectory import Activity, Episode, Verdict
from verl_lite.preflight.plugin_trials.parameters import warn_of_empty_parameters

log = logging.getLogger(__name__)
_REWARDS = (1.0, 0.0, 0.5, 0.0)
_TOKEN_REWARDS = np.array([0.0, 0.0, 1.0])
_MAX_NUMBERS_SHOWN = 8
_ROUNDING = 1e-5  # An advantage below this is taken to be 0.


def try_estimator(method: Method) -> list[str]:
    """Return a description of the estimator. Raises UsageError if it fails, or gives other results when asked again."""
    estimator = method.estimator
    warn_of_empty_parameters(estimator)
    lines = [f"The estimator {estimator.name} takes {', '.join(estimator.inputs)}."]
    if estimator.needs_critic:
        values = np.array([0.25, 0.5, 0.75], np.float32)
        estimator.of_tokens(np.zeros(1), values[:1])
        by_token = estimator.of_tokens(_TOKEN_REWARDS, values)
        lines.append(f"  The values {_show(values)} and the reward 1 give the advantages {_show(by_token)}.")
        lines.append("  The critic learns the values plus the advantages. The actor gets the advantages whitened.")
        return lines
    if estimator.credits_tokens:
        estimator.of_tokens(np.zeros(1))
        by_token = estimator.of_tokens(_TOKEN_REWARDS)
        return [*lines, f"  The token rewards {_show(_TOKEN_REWARDS)} give the advantages {_show(by_token)}."]

    group_size = method.config.rollout.n
    rewards, episodes = _example_group(group_size)
    advantages = estimator.of_group(rewards, episodes)
    if not np.array_equal(advantages, estimator.of_group(rewards, episodes)):
        raise UsageError(
            f"{estimator.key}: {estimator.name} gives the same group other advantages the second time. It must keep no "
            "state and draw no random numbers, since it is called more than once for a group, and is not checkpointed"
        )
    lines.append(f"  The rewards {_show(rewards)} give the advantages {_show(advantages)}.")

    if estimator.credits_turns:
        lines.append(_try_turns(estimator, rewards, episodes))
    _try_smaller_groups(estimator, group_size)
    _try_equal_episodes(estimator, group_size)
    _warn_if_worse_is_preferred(estimator, group_size)
    _try_failed_attempt(estimator.of_group, method.config)
    if method.group_filter and method.group_filter.is_built_in:
        _warn_if_filter_drops_advantages(estimator, group_size)
    if any(reward.gar.enable for reward in method.config.rewards) and abs(advantages.mean()) > _ROUNDING:
        log.warning(
            "%s: the advantages of %s do not sum to 0, and reward.gar.enable subtracts their mean in each group whose "
            "passes differ in quality.",
            estimator.key,
            estimator.name,
        )
    return lines


def try_filter(group_filter: GroupFilter, method: Method) -> list[str]:
    """Return what the filter does with a group whose rewards differ, and with one whose rewards do not."""
    warn_of_empty_parameters(group_filter)
    estimator = method.estimator
    group_size = method.config.rollout.n

    def keeps(rewards: list[float], episodes: list[Episode]) -> bool:
        # The estimator has had its own trial, so it gets plain examples, and any failure here is the filter's.
        examples = example_episodes(rewards, _lengths(group_size))
        advantages = None if estimator.credits_tokens else estimator.of_group(rewards, examples).tolist()
        return group_filter.keeps(rewards, episodes, advantages)

    lines = [f"The group filter {group_filter.name} takes {', '.join(group_filter.inputs) or 'nothing'}."]
    varied, _ = _example_group(group_size)
    for rewards in (varied, [0.0] * group_size):
        verdict = "keeps" if keeps(rewards, example_episodes(rewards, _lengths(group_size))) else "rejects"
        lines.append(f"  It {verdict} a group with the rewards {_show(rewards)}.")
    _try_failed_attempt(keeps, method.config)
    return lines


def _warn_if_worse_is_preferred(estimator: Estimator, group_size: int) -> None:
    """Try one better episode among equal ones. Dividing by a mean, for example, turns negative rewards round."""
    for worse in (0.0, -2.0):
        rewards = [1.0 + worse, *[worse] * (group_size - 1)]
        try:
            with warnings.catch_warnings(action="ignore"):
                advantages = estimator.of_group(rewards, example_episodes(rewards, [10] * group_size))
        except UsageError:  # It need not take rewards that this run may never give. If it gets them, the run says so.
            continue
        if advantages[0] < advantages[-1] - _ROUNDING:
            log.warning(
                "%s: %s gives the rewards %s the advantages %s, which prefers the worse episodes.",
                estimator.key,
                estimator.name,
                _show(rewards),
                _show(advantages),
            )
            return


def _try_turns(estimator: Estimator, rewards: list[float], episodes: list[Episode]) -> str:
    """Try episodes that differ in their number of turns, as those of a real group do."""
    dialogues = [replace(episode, turns=3 - member % 3) for member, episode in enumerate(episodes)]
    first, *_ = estimator.of_turns(rewards, dialogues)
    return f"  With 3, 2, 1… turns and no turn rewards, the first episode's turns get {_show(first)}."


def _try_smaller_groups(estimator: Estimator, group_size: int) -> None:
    for size in range(estimator.min_group_size, group_size):
        try:
            estimator.of_group(*_example_group(size))
        except UsageError as error:
            raise UsageError(
                f"{error}. An episode that the infrastructure loses leaves its group, so a group may have only {size}"
            ) from error


def _try_equal_episodes(estimator: Estimator, group_size: int) -> None:
    """Equal rewards are common, and show a division by zero. The estimator gets them before the filter does."""
    for reward in (0.0, 1.0, 0.7):
        rewards = [reward] * group_size
        advantages = estimator.of_group(rewards, example_episodes(rewards, [10] * group_size))
        if not np.allclose(advantages, advantages[0]):
            log.warning(
                "%s: %s gives equal episodes the advantages %s. Ties are broken by position, which trains on noise.",
                estimator.key,
                estimator.name,
                _show(advantages),
            )
            return


def _try_failed_attempt(plugin: Callable[[list[float], list[Episode]], object], config: Config) -> None:
    """Warn if a plug-in counts on details that not every episode has. A run may never meet such an episode."""
    rewards, episodes = _example_group(config.rollout.n)
    rewards[-1] = 0.0
    activity = Activity("example", counts={}) if config.has_agents else None
    episodes[-1] = replace(episodes[-1], verdict=Verdict.failed_attempt("an example"), activity=activity)
    try:
        plugin(rewards, episodes)
    except UsageError as error:
        log.warning(
            "%s. The last of those episodes is a failed attempt, and a real one would stop the run. Its verdict.extra "
            "is empty. Also, activity is None without an agent, and activity.counts may lack a count of 0.",
            error,
        )


def _warn_if_filter_drops_advantages(estimator: Estimator, group_size: int) -> None:
    """The default filter looks at the rewards, so it also drops groups that this estimator would learn from."""
    rewards = [1.0] * group_size
    advantages = estimator.of_group(rewards, example_episodes(rewards, _lengths(group_size)))
    if np.abs(advantages).max() > _ROUNDING:
        log.warning(
            "%s: %s gives a group with equal rewards the advantages %s, but the default filter drops such groups. "
            "To train on them, set algorithm.filter_groups.enable=false, or write a filter that takes `advantages`.",
            estimator.key,
            estimator.name,
            _show(advantages),
        )


def _example_group(size: int) -> tuple[list[float], list[Episode]]:
    rewards = [_REWARDS[member % len(_REWARDS)] for member in range(size)]
    return rewards, example_episodes(rewards, _lengths(size))


def _lengths(size: int) -> list[int]:
    return [10 + 7 * member for member in range(size)]


def _show(values: Iterable[float]) -> str:
    texts = [f"{value:.3g}" for value in values]
    if len(texts) > _MAX_NUMBERS_SHOWN:
        texts = [*texts[:_MAX_NUMBERS_SHOWN], "…"]
    return f"[{', '.join(texts)}]"
