"""The sandbox of one episode, as environments and tools see it."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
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

    async def start(self, *, image: str | None = None, workdir: str | None = None, folders: Sequence[str] = ()) -> None:
        """Needed only for a task's own image, working folder or other writable `folders`, and then before all else."""

    def fresh(self, *, on_host: bool = False) -> "AbstractAsyncContextManager[Sandbox]":
        """A second sandbox, started like this one, that the model has never touched. Verify in it.

        With `on_host` it has the host's programs under bubblewrap, whatever image the episode runs in. One of
        those runs for each core, so do not nest them. Waiting for one does not count against reward.timeout_s.
        """

    async def require(self, program: str, install: str) -> None:
        """Raises InfraError unless `program` is on the PATH. `install` says how to get it."""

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

    async def copy_in(self, folder: str | Path, path: str = ".") -> None:
        """Copies what a folder of the host holds into the folder `path`. Raises OSError if it cannot."""
