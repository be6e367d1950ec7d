"""What a user implements to give tasks tools, state and a verifier."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

from verl_lite.data.task import Task
from verl_lite.trajectory import Sequence, Verdict


class Environment(Protocol):
    """One instance serves one episode. Each method is optional, and may be async; nothing needs to be inherited.

    A method with a parameter named `sandbox` gets the episode's Sandbox, and one named `task` its Task.
    """

    def setup(self, task: Task) -> None: ...

    def tools(self) -> Iterable[Callable[..., Any] | str]:
        """Typed functions, and entries as in agent.tools. Without this method, those marked with `tool`."""

    def verify(self, episode: Sequence) -> float | dict[str, float] | Verdict: ...

    def close(self) -> None:
        """Called once, however the episode ended, and also if `setup` raised."""

    def score_group(self, episodes: list[Sequence]) -> list[float | None]:
        """New scores for a training group's scored episodes. It is called on a new instance, with no `setup`."""
