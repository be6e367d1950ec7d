"""The order in which tasks are drawn."""

from collections import deque
from collections.abc import Iterable

import numpy as np

from verl_lite.seeds import derive_seed


class TaskCursor:
    """Endless epochs over the tasks. Tasks that were queued again come first."""

    def __init__(self, n_tasks: int, shuffle: bool, seed: int, position: int = 0, queued: Iterable[int] = ()) -> None:
        self.position = position
        self.queued = deque(queued)
        self._n_tasks, self._shuffle, self._seed = n_tasks, shuffle, seed
        self._epoch = -1
        self._order = np.arange(n_tasks)

    def next(self) -> int:
        if self.queued:
            return self.queued.popleft()
        epoch, offset = divmod(self.position, self._n_tasks)
        if self._shuffle and epoch != self._epoch:
            self._order = np.random.default_rng(derive_seed(self._seed, "epoch", epoch)).permutation(self._n_tasks)
            self._epoch = epoch
        self.position += 1
        return int(self._order[offset])
