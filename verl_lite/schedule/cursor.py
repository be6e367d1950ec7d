"""The order in which a source's tasks are drawn."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from verl_lite.core.seeds import derive_seed


class TaskCursor:
    """Goes through a source's tasks in endless epochs. The seed and the position alone decide the next task."""

    def __init__(
        self,
        tasks: Sequence[int],
        shuffle: bool,
        seed: int,
        position: int = 0,
        queued: Iterable[int] = (),
        used: Iterable[int] = (),
    ) -> None:
        self.tasks = tasks  # indices into the training tasks
        self.position = position  # how many turns have passed, over all epochs
        self.queued = deque(queued)  # The groups of these tasks were dropped, so they are drawn again first.
        self.used = set(used)  # These tasks were trained on out of turn, so they skip their next turn.
        self._shuffle = shuffle
        self._seed = seed
        self._epoch = -1
        self._order = np.arange(len(tasks))

    def next(self, skips_turn: Callable[[int], bool] = lambda task: False) -> int:
        """Return the next task. `skips_turn` is asked once at each turn, and must let some task through in the end."""
        if self.queued:
            return self.queued.popleft()
        task = self._advance()
        while skips_turn(task) or task in self.used:
            self.used.discard(task)
            task = self._advance()
        return task

    def _advance(self) -> int:
        epoch, offset = divmod(self.position, len(self.tasks))
        if self._shuffle and epoch != self._epoch:
            generator = np.random.default_rng(derive_seed(self._seed, "epoch", epoch))
            self._order = generator.permutation(len(self.tasks))
            self._epoch = epoch
        self.position += 1
        return self.tasks[int(self._order[offset])]
