"""The Sandbox protocol on any backend. A sandbox starts when it is first used."""

import asyncio
import contextlib
import importlib.util
import io
import os
import tarfile
from base64 import b64decode, b64encode
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from weakref import WeakValueDictionary

from verl_lite.config.schema import SandboxConfig, SandboxName
from verl_lite.core.errors import InfraError, ResourceLost
from verl_lite.sandbox.bubblewrap import open_bubblewrap
from verl_lite.sandbox.channel import BOOTSTRAP, Channel, ProcessChannel
from verl_lite.sandbox.container import INSTALLING_CAPABILITIES, SWITCHING_CAPABILITIES, open_container
from verl_lite.sandbox.interpreter import python_command
from verl_lite.sandbox.link import GuestLink
from verl_lite.sandbox.network import has_network
from verl_lite.sandbox.protocol import CommandResult

_MAX_FILE_BYTES = 64 * 2**20
_KILL_TIMEOUT_S = 30.0
_AGENT_OUTPUT_BYTES = 4096
# For each event loop, the slots of the sandboxes that `fresh` opens on the host.
_host_slots: WeakValueDictionary[object, asyncio.Semaphore] = WeakValueDictionary()


class SandboxClient:
    """The sandbox of one episode. protocol.Sandbox describes the methods that environments and tools may use."""

    def __init__(
        self,
        backend: SandboxName,
        config: SandboxConfig,
        timeout_s: float,
        hidden_paths: tuple[str, ...] = (),
        start_timeout_s: float | None = None,
    ) -> None:
        """`hidden_paths` are the run's own files, which stay hidden even if they lie among the host's programs.

        `start_timeout_s` limits the start of this sandbox, and of each that `fresh` opens.
        """
        self.workdir = "/workspace"
        # An environment sets this, so that its deadline stands still while it waits for the sandbox.
        self.while_running: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        self._backend = backend
        self._configured = config
        self._config = config  # with what the task has asked for in `start`
        self._capabilities: tuple[str, ...] = ()
        self._user: str | None = None
        self._timeout_s = timeout_s
        self._hidden_paths = hidden_paths
        self._start_timeout_s = start_timeout_s
        self._image = config.image
        self._folders: list[str] = []
        self._link: GuestLink | None = None
        self._starting = asyncio.Lock()
        self._closed = False
        self._fresh_sandboxes: list[SandboxClient] = []

    @property
    def backend(self) -> str:
        return self._backend

    @property
    def python(self) -> list[str]:
        return python_command(self._backend)

    async def start(
        self,
        *,
        image: str | None = None,
        workdir: str | None = None,
        folders: Sequence[str] = (),
        variables: Mapping[str, str] | None = None,
        network: bool | None = None,
        installs_packages: bool = False,
        user: str | None = None,
        memory_mb: float | None = None,
        disk_mb: float | None = None,
        cpus: float | None = None,
    ) -> None:
        if self._link:
            raise RuntimeError("Sandbox.start must come before any other use of the sandbox")
        if folders and self._backend == "none":
            raise InfraError(f"agent.sandbox=none cannot give a task its own {folders[0]}")
        self._image = image or self._image
        if user and not self._image:
            raise InfraError(f"only a sandbox with an image can run commands as its user {user}")
        self.workdir = workdir or self.workdir
        self._folders = list(folders)
        self._user = user
        installing = INSTALLING_CAPABILITIES if installs_packages else ()
        switching = SWITCHING_CAPABILITIES if user else ()
        self._capabilities = tuple(sorted({*installing, *switching}))
        config = self._configured
        self._config = replace(
            config,
            variables={**(variables or {}), **config.variables},
            network=has_network(self._backend, allowed=config.network, wanted=network),
            memory_mb=memory_mb or config.memory_mb,
            disk_mb=disk_mb or config.disk_mb,
            cpus=cpus or config.cpus,
        )
        with self.waiting():
            await self.connect()

    def waiting(self) -> contextlib.AbstractContextManager[None]:
        return self.while_running()

    @contextlib.asynccontextmanager
    async def fresh(self, *, on_host: bool = False, started: bool = True) -> AsyncIterator["SandboxClient"]:
        if on_host:
            sandbox = self._new_on_host()
        elif started:
            sandbox = self._new_like_this()
        else:
            sandbox = self._new()
        sandbox.while_running = self.while_running
        self._fresh_sandboxes.append(sandbox)  # A cancellation may cut its closing short, so `close` closes it too.
        async with contextlib.AsyncExitStack() as stack:
            try:
                with self.while_running():
                    if on_host:
                        await stack.enter_async_context(_slots_on_host())
                    if started:
                        await sandbox.connect()
                yield sandbox
            finally:
                with self.while_running():
                    await sandbox.close()
                self._fresh_sandboxes.remove(sandbox)

    async def require(self, program: str, install: str) -> None:
        result = await self.run(["sh", "-c", 'command -v -- "$1"', "sh", program])
        if result.exit_code:
            place = f"in the image {self._image}" if self._image else "where the sandbox can see it"
            raise InfraError(f"{program} is not installed {place} ({install})")

    async def run(
        self,
        command: str | Sequence[str],
        *,
        stdin: str | bytes = b"",
        variables: Mapping[str, str] | None = None,
        timeout_s: float | None = None,
        user: str | None = None,
    ) -> CommandResult:
        if user and not self._user:
            raise InfraError(f"a command can run as {user} only in a sandbox that was started with a user")
        if timeout_s is None:
            timeout_s = self._timeout_s
        max_output = int(self._config.max_output_mb * 2**20)
        with self.while_running():
            return await self._run(command, stdin, variables, timeout_s=timeout_s, max_output=max_output, user=user)

    async def read_file(self, path: str) -> bytes:
        result = await self._run(["cat", "--", path], timeout_s=self._timeout_s, max_output=_MAX_FILE_BYTES)
        _require_success(result, path)
        return result.data

    async def write_file(self, path: str, content: str | bytes) -> None:
        script = 'mkdir -p -- "$(dirname -- "$1")" && cat >"$1"'
        _require_success(await self.run(["sh", "-c", script, "sh", path], stdin=content), path)

    async def copy_in(self, folder: str | Path, path: str = ".") -> None:
        archive = await asyncio.to_thread(_archive, Path(folder))
        script = 'mkdir -p -- "$1" && tar -xof - -C "$1"'
        _require_success(await self.run(["sh", "-c", script, "sh", path], stdin=archive), path)

    async def check(self) -> None:
        """Raise InfraError unless the sandbox starts in time and can run a command."""
        try:
            result = await asyncio.wait_for(self.run("true"), self._timeout_s)
        except TimeoutError:
            raise InfraError(f"it did not start in {self._timeout_s:g} s") from None
        if result.exit_code:
            raise InfraError(f"`sh -c true` fails in it: {result.output}")

    async def run_agent(self, command: str, stdin: str, variables: Mapping[str, str]) -> CommandResult:
        """Run a program for as long as the caller waits, and keep only the end of what it prints."""
        return await self._run(
            command, stdin, variables, timeout_s=None, max_output=_AGENT_OUTPUT_BYTES, keep_tail=True
        )

    async def connect(self) -> GuestLink:
        """Return the link to the guest, and start the sandbox first if this is its first use."""
        async with self._starting:
            if self._closed:
                raise InfraError("the sandbox is used after its episode has ended")
            if not self._link:
                try:
                    async with asyncio.timeout(self._start_timeout_s) as deadline:
                        self._link = GuestLink(await self._open_channel())
                        greeting = await self._link.start_guest(self._guest_settings())
                except TimeoutError:
                    if not deadline.expired():
                        raise
                    raise InfraError("the sandbox did not start within agent.setup_timeout_s") from None
                except ResourceLost as error:  # Nothing has run in it yet, so the model is not to blame.
                    raise InfraError(str(error)) from None
                self.workdir = greeting["workdir"]
            return self._link

    async def close(self) -> None:
        self._closed = True
        async with self._starting:
            if self._link:
                await self._link.close()
        await asyncio.gather(*(sandbox.close() for sandbox in self._fresh_sandboxes))

    async def _run(
        self,
        command: str | Sequence[str],
        stdin: str | bytes = b"",
        variables: Mapping[str, str] | None = None,
        *,
        timeout_s: float | None,
        max_output: int,
        keep_tail: bool = False,
        user: str | None = None,
    ) -> CommandResult:
        """Run a command. One that prints more than `max_output` bytes is killed, unless `keep_tail` is set."""
        link = await self.connect()
        if isinstance(stdin, str):
            stdin = stdin.encode(errors="replace")
        request = {
            "operation": "run",
            "argv": ["sh", "-c", command] if isinstance(command, str) else list(map(str, command)),
            "stdin": b64encode(stdin).decode(),
            "variables": {name: str(value) for name, value in (variables or {}).items()},
            "max_output": max_output,
            "keep_tail": keep_tail,
            "user": user or self._user,
        }
        request_id = await link.send_request(request)
        try:
            answer = await asyncio.wait_for(link.answer(request_id), timeout_s)
        except asyncio.CancelledError:
            link.kill(request_id)
            raise
        except TimeoutError:
            link.kill(request_id)
            try:
                answer = await asyncio.wait_for(link.answer(request_id), _KILL_TIMEOUT_S) | {"limit": "time"}
            except TimeoutError:
                raise ResourceLost("the sandbox does not answer") from None
        return CommandResult(answer["exit_code"], b64decode(answer["output"]), answer["limit"])

    def _guest_settings(self) -> dict[str, object]:
        return {
            "isolated": self._backend != "none",
            "workdir": self.workdir,
            "folders": self._folders,
            "user": self._user,
            "variables": {name: str(value) for name, value in self._config.variables.items()},
            "max_memory": int(self._config.memory_mb * 2**20),
            "max_processes": self._config.max_processes,
        }

    def _new_on_host(self) -> "SandboxClient":
        backend: SandboxName = "none" if self._backend == "none" else "bubblewrap"
        config = replace(self._configured, image=None, network=False)
        return SandboxClient(backend, config, self._timeout_s, self._hidden_paths, self._start_timeout_s)

    def _new(self) -> "SandboxClient":
        return SandboxClient(
            self._backend, self._configured, self._timeout_s, self._hidden_paths, self._start_timeout_s
        )

    def _new_like_this(self) -> "SandboxClient":
        sandbox = self._new()
        sandbox._config = self._config
        sandbox._capabilities = self._capabilities
        sandbox._user = self._user
        sandbox._image = self._image
        sandbox.workdir = self.workdir
        sandbox._folders = self._folders
        return sandbox

    async def _open_channel(self) -> Channel:
        """Start a Python interpreter under the backend, and return its pipes."""
        backend = self._backend
        config = self._config
        image = self._image
        writable = [self.workdir, *self._folders]
        if backend in ("none", "bubblewrap"):
            if image:
                raise InfraError(
                    f"agent.sandbox={backend} cannot run the image {image}; use docker, podman or kubernetes"
                )
            if backend == "none":
                return await ProcessChannel.spawn([*self.python, *BOOTSTRAP], None)
            return await open_bubblewrap(config, writable, self._hidden_paths)
        if not image:
            raise InfraError(f"agent.sandbox={backend} needs sandbox.image")
        if backend != "kubernetes":
            return await open_container(backend, config, image, self._capabilities, as_root=bool(self._user))
        if not importlib.util.find_spec("kubernetes"):
            raise InfraError("the Kubernetes client is not installed (it comes with the kubernetes extra)")
        from verl_lite.sandbox.pod import open_pod

        return await open_pod(config, image, writable, self._capabilities, as_root=bool(self._user))


def _slots_on_host() -> asyncio.Semaphore:
    """Return a slot for each core. On a more loaded machine, sound work would miss its deadline and score 0."""
    return _host_slots.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(os.cpu_count() or 1))


def _archive(folder: Path) -> bytes:
    buffer = io.BytesIO()
    # The default format gives each file a second header for the fraction of its time, which doubles the work.
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for entry in folder.iterdir():
            archive.add(entry, entry.name)
    return buffer.getvalue()


def _require_success(result: CommandResult, path: str) -> None:
    """Raise OSError if the command that read or wrote `path` failed."""
    if result.limit:
        raise OSError(f"{path}: the {result.limit} limit was reached")
    if result.exit_code:
        raise OSError(result.output.strip())
