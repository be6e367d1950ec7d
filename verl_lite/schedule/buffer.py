"""The staleness buffer: how many groups may start, and which make the next batch.

Version v is the weights after v updates. A group's staleness is the version being trained minus the
version of its oldest token. Admission is bounded so that every group has a batch within `max_staleness`,
the oldest groups are trained first, and a step waits for a group that is due.
"""

from verl_lite.trajectory import Draw, Sample


class StalenessBuffer:
    def __init__(
        self,
        batch_size: int,
        max_staleness: int,
        total_steps: int,
        *,
        drop_late: bool = False,
        version: int = 0,
        surplus: int = 0,
    ) -> None:
        self.engine_version = version  # no token sampled from now on is older
        self.train_version = version  # the version that the next batch trains
        self.surplus = surplus  # groups that earlier batches took beyond their quota
        self.running: dict[Draw, int] = {}  # each with the engine version at its start
        self.ready: list[Sample] = []
        self._batch_size, self._max_staleness, self._total_steps = batch_size, max_staleness, total_steps
        self._drop_late = drop_late

    def room(self) -> int:
        """How many more groups may start now."""
        last_version = min(self.engine_version + self._max_staleness, self._total_steps - 1)
        return max(0, self._quota(last_version - self.train_version + 1) - len(self.running) - len(self.ready))

    def start(self, draw: Draw) -> None:
        self.running[draw] = self.engine_version

    def accept(self, sample: Sample) -> None:
        del self.running[sample.draw]
        self.ready.append(sample)

    def reject(self, draw: Draw) -> None:
        del self.running[draw]

    def take(self) -> list[Sample] | None:
        """The next batch in the order of drawing, or None while it has to wait."""
        count = self._quota(1)
        if len(self.ready) < count:
            return None
        if not self._drop_late:
            due = self.train_version - self._max_staleness
            # Insertion order is the order of versions, so the first running group is the oldest.
            if self.running and next(iter(self.running.values())) <= due:
                return None
            count = max(count, sum(sample.oldest_version <= due for sample in self.ready))
        self.ready.sort(key=lambda sample: (sample.oldest_version, sample.draw.id))
        batch, self.ready = self.ready[:count], self.ready[count:]
        self.surplus += count - self._batch_size
        self.train_version += 1
        return sorted(batch, key=lambda sample: sample.draw.id)

    def expire(self) -> list[Draw]:
        """Removes the groups that are too old for the next batch. There are none unless `drop_late` is set."""
        oldest = self.train_version - self._max_staleness
        late = [draw for draw, version in self.running.items() if version < oldest]
        for draw in late:
            del self.running[draw]
        late += [sample.draw for sample in self.ready if sample.oldest_version < oldest]
        self.ready = [sample for sample in self.ready if sample.oldest_version >= oldest]
        return late

    def pending(self) -> list[Draw]:
        return sorted([*self.running, *(sample.draw for sample in self.ready)], key=lambda draw: draw.id)

    def _quota(self, batches: int) -> int:
        """Groups in the next `batches` batches. A surplus shrinks each by half at most: tiny batches are noisy."""
        return batches * self._batch_size - min(self.surplus, batches * (self._batch_size // 2))
