"""The pool's handle on one scoring process."""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
import sys

import psutil

from verl_lite.config.schema import RewardConfig
from verl_lite.core.debugging import breakpoint_hook
from verl_lite.core.errors import UsageError
from verl_lite.core.redaction.known import SECRETS
from verl_lite.core.trajectory import Verdict
from verl_lite.reward import worker
from verl_lite.reward.calls import Outcome, Request
from verl_lite.reward.function import Signature

_START_TIMEOUT_S = 600.0
# An async function times out inside its process, which is killed only if it fails to say so.
_ASYNC_GRACE_S = 2.0


class ScoringProcess:
    """Starts one reward/worker.py, sends it calls, and kills it when a call takes too long."""

    def __init__(self, config: RewardConfig, *, is_last_try: bool = False) -> None:
        """With `is_last_try`, a call during which the process dies is a failed attempt, and is not repeated."""
        self._is_last_try = is_last_try
        self.is_alive = False
        self._config = config
        self._calls: dict[int, asyncio.Future[Outcome]] = {}
        self._call_ids = itertools.count()
        self._overlapping_calls: set[int] = set()  # Another call may be to blame if one of these times out.
        self._listener: asyncio.Task[None] | None = None

    async def start(self, *, tries: int = 2) -> None:
        """Start the process and wait until it has loaded the function. Raise UsageError if it cannot."""
        pool_end, worker_end = socket.socketpair()
        with worker_end:
            # -P keeps the working directory off the import path. What the function prints goes to stderr.
            command = [sys.executable, "-P", "-m", worker.__name__, str(worker_end.fileno())]
            self._process = await asyncio.create_subprocess_exec(
                *command,
                pass_fds=[worker_end.fileno()],
                stdin=asyncio.subprocess.DEVNULL,
                stdout=2,
                env=os.environ | breakpoint_hook(),
                start_new_session=True,
            )
        reader, self._writer = await asyncio.open_connection(sock=pool_end)
        self.is_alive = True
        self._writer.write(worker.encode((self._config, SECRETS.export())))
        try:
            greeting = await asyncio.wait_for(worker.receive(reader), _START_TIMEOUT_S)
        except (EOFError, OSError) as error:
            if tries > 1 and not isinstance(error, TimeoutError):  # it may have been killed from outside
                await self.close()
                return await self.start(tries=tries - 1)
            greeting = f"reward.fn: importing {self._config.fn} ended its process or took {_START_TIMEOUT_S:.0f} s"
        if isinstance(greeting, str):
            await self.close()
            raise UsageError(greeting)
        self.signature: Signature = greeting
        self._listener = asyncio.create_task(self._listen(reader))
        return None

    async def call(self, request: Request, timeout_s: float) -> Outcome | None:
        """Return the outcome, or None if the process was lost and this call may not have been the cause."""
        call_id = next(self._call_ids)
        if self._calls:
            self._overlapping_calls.update(self._calls, [call_id])
        future = asyncio.Future[Outcome]()
        self._calls[call_id] = future
        self._writer.write(worker.encode((call_id, request, timeout_s)))
        grace_s = _ASYNC_GRACE_S if self.signature.is_async else 0
        try:
            return await asyncio.wait_for(future, timeout_s + grace_s)
        except TimeoutError:
            await self.close()
            return None if call_id in self._overlapping_calls else Verdict(None, "timeout")
        except EOFError:
            await self.close()
            error = f"the scoring process died with exit code {self._process.returncode}"
            return Verdict.failed_attempt(error) if self._is_last_try else None
        finally:
            del self._calls[call_id]
            self._overlapping_calls.discard(call_id)

    def cpu_seconds(self) -> float:
        """Return the CPU time so far of the process, and of the programs that it has run to their end."""
        try:
            times = psutil.Process(self._process.pid).cpu_times()
        except psutil.NoSuchProcess:
            return 0.0
        return float(times.user + times.system + times.children_user + times.children_system)

    def resident_bytes(self) -> int:
        """Return the memory of the process and of the programs that it keeps running."""
        total = 0
        with contextlib.suppress(psutil.NoSuchProcess):
            root = psutil.Process(self._process.pid)
            for process in [root, *root.children(recursive=True)]:
                total += process.memory_info().rss
        return total

    async def close(self) -> None:
        """Kill the process and those that it started."""
        if not hasattr(self, "_writer"):  # It was never started.
            return
        self.is_alive = False
        if not self._writer.is_closing():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._writer.close()
        await self._process.wait()

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        """Hand each outcome to its call. When the process ends, fail the calls that still wait."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                call_id, outcome = await worker.receive(reader)
                future = self._calls.get(call_id)
                if future and not future.done():
                    future.set_result(outcome)
        self.is_alive = False
        for future in self._calls.values():
            if not future.done():
                future.set_exception(EOFError())
