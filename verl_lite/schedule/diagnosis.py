"""Notices that a source yields nothing to train on, and explains why.

The sampler replaces every rejected group, so without these watches a broken reward would make a run spin for ever.
"""

import math
from collections import Counter, deque

from verl_lite.core.trajectory import Sample, Verdict

_MIN_WINDOW_EPISODES = 256
_FAILURES_AT_THE_START = 64
_FAILURES_LATER = 1024


class BrokenRewardWatch:
    """Notices a reward that fails on every reply. Each such failure scores 0, so nothing else would stop the run.

    A reward that has worked once gets more patience, since a weak model may break it on most replies.
    """

    def __init__(self) -> None:
        self._failures_in_a_row = 0
        self._limit = _FAILURES_AT_THE_START
        self._latest: Verdict | None = None

    def add(self, sample: Sample) -> None:
        verdicts = [episode.verdict for episode in sample.scored]
        if any(verdict.is_graded for verdict in verdicts):
            self._failures_in_a_row = 0
            self._limit = _FAILURES_LATER
        elif verdicts:
            self._failures_in_a_row += len(verdicts)
            self._latest = verdicts[-1]

    def diagnose(self) -> str | None:
        """Return a message if the reward has failed too often in a row, and otherwise None."""
        if self._latest is None or self._failures_in_a_row < self._limit:
            return None
        return f"the reward failed on all of the last {self._failures_in_a_row} replies. {_last_failure(self._latest)}"


def _last_failure(verdict: Verdict) -> str:
    if verdict.traceback:
        return f"The last was:\nTraceback (most recent call last):\n{verdict.traceback}{verdict.error}\n"
    return f"The last was {verdict.error}."


class FailureWindow:
    """Notices that too many of a source's latest episodes got no score, which means that the infrastructure is failing.

    The window holds as many groups as the source has in a batch, and at least enough for 256 episodes.
    """

    def __init__(self) -> None:
        self._groups: deque[tuple[int, list[str]]] = deque()  # each group's size, and its episodes' errors
        self._episodes = 0
        self._failed = 0
        self._full_window_episodes = 0

    def add(self, sample: Sample, share: float) -> None:
        """Add a finished group. `share` is the number of groups that its source has in a batch."""
        size = len(sample.episodes)
        if sample.grading.error:
            errors = [sample.grading.error] * size
        else:
            errors = [str(episode.verdict.error) for episode in sample.episodes if episode.verdict.score is None]
        self._groups.append((size, errors))
        self._episodes += size
        self._failed += len(errors)

        while len(self._groups) - 1 >= share and self._episodes - self._groups[0][0] >= _MIN_WINDOW_EPISODES:
            oldest_size, oldest_errors = self._groups.popleft()
            self._episodes -= oldest_size
            self._failed -= len(oldest_errors)
        self._full_window_episodes = max(self._episodes, math.ceil(max(share, _MIN_WINDOW_EPISODES / size)) * size)

    def diagnose(self, max_rate: float) -> str | None:
        """Return a message if more than `max_rate` of the window failed. Its unfilled places count as successes."""
        if self._failed <= max_rate * self._full_window_episodes:
            return None
        common = Counter(error for _, errors in self._groups for error in errors).most_common(3)
        causes = "; ".join(f"{count} with {error:.300}" for error, count in common)
        counts = f"{self._failed} of the last {self._episodes}"
        return f"{counts} episodes got no score (trainer.max_failure_rate={max_rate:g}): {causes}."


def diagnose(rejected: list[Sample]) -> str:
    """Return a message with each cause that is found among groups that were rejected in a row."""
    lines = [f"{len(rejected)} groups in a row were rejected (algorithm.max_rejected_groups)."]
    episodes = [episode for sample in rejected for episode in sample.episodes]

    errors = [episode.verdict.error for episode in episodes if episode.verdict.score is None]
    if errors:
        lines.append(f"{len(errors)} of their {len(episodes)} episodes got no score, last with {errors[-1]}.")

    failures = [episode.verdict for episode in episodes if episode.verdict.is_failed_attempt]
    if failures:
        lines.append(f"{len(failures)} of their episodes broke the reward. {_last_failure(failures[-1])}")

    ungraded = [sample.grading.error for sample in rejected if sample.grading.error]
    if ungraded:
        lines.append(f"{len(ungraded)} of them got no verdict from the graders, last because {ungraded[-1]}.")

    masked = sum(episode.turns > 0 and not episode.trained_length for episode in episodes)
    if masked:
        lines.append(f"algorithm.penalties masked every turn of {masked} episodes.")

    with_tools = [episode.activity.counts for episode in episodes if episode.activity]
    with_tools = [counts for counts in with_tools if "offered_tools" in counts]
    if with_tools:
        callers = sum("tool_calls" in counts for counts in with_tools)
        crashed = sum("tool_errors" in counts for counts in with_tools)
        lines.append(f"{callers} of {len(with_tools)} episodes called a tool, and in {crashed} a tool failed.")

    groups_by_reward = Counter(sample.rewards[0] for sample in rejected if _has_equal_graded_rewards(sample))
    if groups_by_reward:
        common = ", ".join(f"{reward:g} in {count} groups" for reward, count in groups_by_reward.most_common(3))
        truncated = sum(episode.is_cut_off for episode in episodes) / len(episodes)
        lines.append(
            f"All rewards of a group were equal: {common}. {truncated:.0%} of the episodes reached "
            "data.max_response_length or a turn's limit. Check the reward with `verl-lite score`, "
            "use easier or harder tasks, raise rollout.n, "
            "or set algorithm.filter_groups.enable=false, which also logs these episodes. "
            "If earlier steps had passes, an update may have wrecked the policy: lower actor.optim.lr."
        )
    return " ".join(lines)


def _has_equal_graded_rewards(sample: Sample) -> bool:
    """Return whether the grading of a group worked, and gave all of its episodes the same reward."""
    if sample.grading.error or not any(episode.verdict.is_graded for episode in sample.episodes):
        return False
    return len(sample.scored) > 1 and sample.has_equal_rewards
