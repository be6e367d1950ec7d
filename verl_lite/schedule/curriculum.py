"""Records how the model has done on each task, and rests or retires the tasks that have nothing to teach."""

import math
from collections import Counter
from typing import NamedTuple

from verl_lite.core.trajectory import Sample

BINS = 9


def pass_rate_bin(rate: float) -> int:
    """Return a pass rate's histogram bin. Bin 0 is exactly 0, bin 8 is exactly 1, and seven equal bins lie between."""
    return BINS - 1 if rate == 1 else math.ceil((BINS - 2) * rate)


class TaskRecord(NamedTuple):
    """The results of one task over the whole run."""

    task_index: int
    source: str
    groups: int = 0
    episodes: int = 0
    passes: int = 0
    latest_pass_rate: float = 0.0
    streak: int = 0  # the latest groups in a row that all passed with equal rewards, and so had nothing to teach
    equal_streak: int = 0  # the latest groups in a row with equal rewards, whether they passed or failed
    rest: int = 0  # the turns that it has yet to sit out


class Curriculum:
    """Keeps a record of each task that has been played. One whose streak reaches `retire_after` is drawn no more.

    Under adaptive rollout, a task sits out 2^k − 1 turns after k groups in a row with equal rewards. It then comes
    back, since the model may have grown into it, or forgotten it.
    """

    def __init__(self, retire_after: int | None, records: list[TaskRecord]) -> None:
        self._retire_after = retire_after
        self.records = {record.task_index: record for record in records}
        self.retired = {record.task_index for record in records if self._is_solved(record)}
        self.resting = {record.task_index for record in records if record.rest}
        self.histogram = Counter(pass_rate_bin(record.latest_pass_rate) for record in records)  # tasks in each bin

    def skips_turn(self, task_index: int) -> bool:
        """Return whether a task is passed over, now that its turn has come. That counts towards its rest."""
        if task_index in self.resting:
            record = self.records[task_index]
            self._store(record._replace(rest=record.rest - 1))
            return True
        return task_index in self.retired

    def record(self, sample: Sample, max_rest: int = 0) -> None:
        """Add the results of a finished group to the record of its task, which may rest for `max_rest` turns."""
        episodes = sample.scored
        if len(episodes) < 2 or sample.grading.error:  # Passes that no grader has reviewed must not retire a task.
            return
        task_index = sample.draw.task_index
        old = self.records.get(task_index) or TaskRecord(task_index, sample.draw.source)
        passes = sum(episode.passed for episode in episodes)
        taught_nothing = passes == len(episodes) and sample.has_equal_rewards
        equal_streak = old.equal_streak + 1 if sample.has_equal_rewards else 0
        new = TaskRecord(
            task_index=task_index,
            source=old.source,
            groups=old.groups + 1,
            episodes=old.episodes + len(episodes),
            passes=old.passes + passes,
            latest_pass_rate=passes / len(episodes),
            streak=old.streak + 1 if taught_nothing else 0,
            equal_streak=equal_streak,
            rest=min(2**equal_streak - 1, max_rest),
        )
        self._store(new)

        if old.groups:
            self.histogram[pass_rate_bin(old.latest_pass_rate)] -= 1
        self.histogram[pass_rate_bin(new.latest_pass_rate)] += 1
        if self._is_solved(new):
            self.retired.add(task_index)
        else:  # A group that was still running when its task retired may show that it is not solved after all.
            self.retired.discard(task_index)

    def _store(self, record: TaskRecord) -> None:
        self.records[record.task_index] = record
        if record.rest:
            self.resting.add(record.task_index)
        else:
            self.resting.discard(record.task_index)

    def _is_solved(self, record: TaskRecord) -> bool:
        if not self._retire_after:
            return False
        return record.streak >= self._retire_after
