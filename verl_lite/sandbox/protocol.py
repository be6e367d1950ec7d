"""The sandbox of one episode, as environments and tools see it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol


@dataclass(frozen=True)
class CommandResult:
    """`data` is stdout and stderr as they interleaved. `limit` names the one that the command ran into."""

    exit_code: int
    data: bytes
    limit: Literal["time", "memory", "processes", "output"] | None

    @property
    def output(self) -> str:
        return self.data.decode(errors="replace")


class Sandbox(Protocol):
    """Files and background processes last until the episode ends. A method raises InfraError if the sandbox fails."""

    workdir: str

    async def start(self, *, image: str | None = None, workdir: str | None = None) -> None:
        """Needed only to give a task its own image or working folder, and then before any other call."""

    async def run(
        self,
        command: str | Sequence[str],
        *,
        stdin: str | bytes = b"",
        variables: Mapping[str, str] | None = None,
        timeout_s: float | None = None,
    ) -> CommandResult:
        """Runs a line of `sh`, or a program with its arguments, in `workdir`, by default for agent.tool_timeout_s."""

    async def read_file(self, path: str) -> bytes:
        """Raises OSError if there is no such file, or it is above 64 MiB."""

    async def write_file(self, path: str, content: str | bytes) -> None:
        """Makes the folders on the way. Raises OSError if it cannot be written."""
