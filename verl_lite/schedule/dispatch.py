"""Which replica generates a group."""

from dataclasses import dataclass

from verl_lite.trajectory import Draw


@dataclass(frozen=True)
class Order:
    """A group to generate. `wave` is the number of requests that its replica gets at once."""

    draw: Draw
    replica: int
    seed: int
    wave: int = 1
    validation: bool = False


class Dispatcher:
    """Sends a whole group to the replica with the fewest, so that its prompt is prefilled once. Hosts likewise."""

    def __init__(self, n_replicas: int) -> None:
        self._groups = [0] * n_replicas

    def acquire(self) -> int:
        replica = self._groups.index(min(self._groups))
        self._groups[replica] += 1
        return replica

    def release(self, replica: int) -> None:
        self._groups[replica] -= 1
