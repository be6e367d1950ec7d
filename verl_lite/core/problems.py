"""Gathers the mistakes in a command, so that one launch reports them all."""

import contextlib
from collections.abc import Iterable, Iterator

from verl_lite.core.errors import UsageError


class SeveralProblems(UsageError):
    """More than one mistake. Its message has a line for each."""

    def __init__(self, messages: list[str]) -> None:
        super().__init__(messages)
        self.messages = messages

    def __str__(self) -> str:
        return "\n  ".join([f"{len(self.messages)} settings cannot be honoured:", *self.messages])


class Problems:
    """The messages of checks that do not depend on each other."""

    def __init__(self, messages: Iterable[str] = ()) -> None:
        self.messages = list(messages)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Keep the message of a UsageError that ends the block, and go on after it."""
        try:
            yield
        except SeveralProblems as error:
            self.messages += error.messages
        except UsageError as error:
            self.messages.append(str(error))

    def raise_any(self) -> None:
        messages = list(dict.fromkeys(self.messages))
        if len(messages) > 1:
            raise SeveralProblems(messages)
        if messages:
            raise UsageError(messages[0])
