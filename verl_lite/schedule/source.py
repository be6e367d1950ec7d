"""What the sampler keeps for each source of a mix."""

from collections import deque
from dataclasses import dataclass, field

from verl_lite.core.partial import PartialGroup
from verl_lite.core.trajectory import Draw, Sample
from verl_lite.schedule.buffer import StalenessBuffer
from verl_lite.schedule.cursor import TaskCursor
from verl_lite.schedule.diagnosis import BrokenRewardWatch, FailureWindow, diagnose


@dataclass
class SourceQueue:
    """The draws of one source on their way to a batch: first `unstarted`, then running and then ready in `buffer`."""

    cursor: TaskCursor
    # With k sources, each takes every k-th id. An id seeds its group, so it must not depend on the others' timing.
    next_draw: int
    unstarted: deque[Draw]
    buffer: StalenessBuffer = field(default_factory=StalenessBuffer)
    partial_groups: dict[Draw, PartialGroup] = field(default_factory=dict)  # what a checkpoint has of unstarted draws
    rejected_in_a_row: list[Sample] = field(default_factory=list)
    rejected_count: float = 0  # of those groups, where a trial counts as its share of a whole group
    failures: FailureWindow = field(default_factory=FailureWindow)
    broken_reward: BrokenRewardWatch = field(default_factory=BrokenRewardWatch)
    replayed: int = 0  # finished groups that came from storage
    continued: int = 0  # partial groups that went on from storage

    def add_stored(self, sample: Sample) -> None:
        """Make a finished group from storage ready, so that it need not be generated again."""
        self.buffer.ready.append(sample)
        self.replayed += 1

    def pending(self) -> list[Draw]:
        """Return the draws that have no outcome yet, in the order of drawing."""
        return sorted([*self.buffer.pending(), *self.unstarted], key=lambda draw: draw.id)

    def diagnose(self, max_rejected_groups: float, max_failure_rate: float) -> str | None:
        """Return why the source should be given up, or None if it is still worth drawing from."""
        broken_reward = self.broken_reward.diagnose()
        if broken_reward:
            return broken_reward
        if self.rejected_count >= max_rejected_groups:
            return diagnose(self.rejected_in_a_row)
        return self.failures.diagnose(max_failure_rate)
