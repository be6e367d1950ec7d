"""Adaptive rollout: how many attempts a draw gets. A group with equal rewards is rejected, so its tokens are wasted.

A group is played in *rounds*, and its task's history decides how far it goes:
- A task whose rewards are likely to be equal starts with a *trial* of a few attempts. Any other gets all at once.
- Once rewards differ, the group is filled up to rollout.n.
- If all have passed, it ends there.
- If all have failed, the attempts double until rewards differ or a limit is reached. For a task that has never passed,
  that limit starts at the trial's size, and doubles with each visit.

curriculum.py also rests a task whose rewards were equal.

These rules look at rewards alone, and never at which episode ended first. So with rewards of 0 and 1, a group's
expected gradient is still a multiple of that of its task's pass rate, and long episodes are not put at a disadvantage.
"""

from collections import Counter
from collections.abc import Collection

from verl_lite.core.trajectory import Draw, Grading, Sample
from verl_lite.schedule.curriculum import TaskRecord
from verl_lite.schedule.sampler import Sampler

# In a source with more accepted groups than this, a trial for each new task would cost more time than it saves tokens.
_HIGH_ACCEPTANCE = 0.5


class AttemptPolicy:
    """Says how many attempts each round of a group has."""

    def __init__(self, sampler: Sampler, scored_together: Collection[str | None]) -> None:
        """`scored_together` names the sources whose scores compare a group's episodes, which need a single round."""
        self._method = sampler.method
        self._config = sampler.method.config
        self._sampler = sampler
        self._scored_together = scored_together
        rollout = self._config.rollout
        self._group_size = rollout.n
        self._trial_size = min(rollout.adaptive.trial_n, rollout.n)
        self._largest_size = rollout.adaptive.max_n or 2 * rollout.n

    def first_round(self, draw: Draw) -> int:
        """Return the attempts that a draw starts with."""
        if not self._has_rounds(draw) or self._sampler.has_partial_group(draw):
            return self._group_size
        record = self._record_of(draw)
        if record.groups:
            is_likely_equal = record.equal_streak > 0
        else:
            is_likely_equal = self._sampler.mixer.acceptance(self._config.mixed_as(draw.source)) < _HIGH_ACCEPTANCE
        return self._trial_size if is_likely_equal else self._group_size

    def next_round(self, group: Sample) -> int:
        """Return the attempts to add to a group of all its rounds so far, or 0 if it is complete."""
        if not self._has_rounds(group.draw):
            return 0
        if self._sampler.rejection(group) != "filtered":  # One that lacks scores may get enough from the rest.
            return max(0, self._group_size - group.attempts)
        if all(episode.passed for episode in group.scored):
            # A task is retired for good, which a trial is too little evidence for.
            return max(0, self._group_size - group.attempts) if self._config.mixer.retire_after else 0
        record = self._record_of(group.draw)
        limit = self._largest_size
        if not record.passes:
            limit = min(limit, self._trial_size * 2**record.equal_streak)
        return max(0, min(group.attempts, self._group_size, limit - group.attempts))

    def _has_rounds(self, draw: Draw) -> bool:
        """A user's estimator may count on the size of a group."""
        source = self._config.source_spec(draw.source)
        is_compared = source.name in self._scored_together or source.reward.has_graders
        estimator = self._method.estimator
        takes_any_size = estimator.is_built_in and not estimator.needs_greedy_episode
        return self._method.adapts_rollout(draw.source) and takes_any_size and not is_compared

    def _record_of(self, draw: Draw) -> TaskRecord:
        return self._sampler.curriculum.records.get(draw.task_index) or TaskRecord(draw.task_index, draw.source)


def joined(earlier: Sample, latest: Sample) -> Sample:
    """Return the group that a round makes with the rounds before it."""
    counts = Counter(earlier.grading.counts) + Counter(latest.grading.counts)  # An environment may ask the judge.
    return Sample(
        draw=latest.draw,
        episodes=(*earlier.episodes, *latest.episodes),
        rollout_s=earlier.rollout_s + latest.rollout_s,
        grading=Grading(dict(counts)),
    )
