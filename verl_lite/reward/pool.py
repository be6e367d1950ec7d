"""Scores episodes in separate processes. It replaces those that hang or die, and adds some if the function waits."""

import asyncio
import logging
import time
from pathlib import Path

import psutil

from verl_lite.config.schema import RewardConfig
from verl_lite.core.background import tracked
from verl_lite.core.errors import UsageError
from verl_lite.core.plugins import find_module_file, is_import_path
from verl_lite.core.task import Task
from verl_lite.core.trajectory import Sequence, Verdict
from verl_lite.reward.calls import Outcome, Request
from verl_lite.reward.function import BUILT_INS, arguments_for, is_users_function
from verl_lite.reward.process import ScoringProcess
from verl_lite.reward.slots import Slots, WaitWatch

log = logging.getLogger(__name__)
_MEMORY_SHARE = 0.25  # of the node's free memory, which one function's processes may take
_QUOTA_WINDOW_S = 60.0  # Most services count requests by the minute.


class RewardPool:
    """The scoring processes of one reward function.

    A process runs reward.max_concurrent calls of an async function at once, and one call of a plain function. So a
    plain function that mostly waits gets more processes. Threads would be cheaper, but in them signals do not work, a
    call cannot be killed, and a function that is not thread-safe gives wrong scores.
    """

    def __init__(self, config: RewardConfig) -> None:
        self._config = config
        self._processes = [ScoringProcess(config) for _ in range(config.num_workers)]
        self._restart_locks = [asyncio.Lock() for _ in self._processes]
        self._lone_call_slots = asyncio.Semaphore(config.num_workers)
        self._calls: set[asyncio.Task[Outcome]] = set()
        self._waits = WaitWatch(cores=config.num_workers)
        self._backed_off_at = 0.0
        self._additions: set[asyncio.Task[None]] = set()  # Each starts processes, one after another.

    async def start(self) -> None:
        """Start every process. Raise UsageError if the function cannot be loaded or called."""
        errors = await asyncio.gather(*(process.start() for process in self._processes), return_exceptions=True)
        for error in errors:
            if error is not None:
                raise error
        config = self._config
        self.signature = self._processes[0].signature
        slots_per_process = config.max_concurrent if self.signature.is_async else 1
        self._slots = Slots(list(range(config.num_workers)) * slots_per_process)
        # A function that is given a lone process may count on seeing every call.
        self._may_grow = is_users_function(config) and not self.signature.is_async and config.num_workers > 1
        self._edited_at = _edited_at(str(config.fn))

    async def score(self, task: Task, sequence: Sequence) -> Verdict:
        """Score an episode with a function that takes one reply."""
        verdict = await self.call(self.signature.taken(arguments_for(task, sequence)), self._config.timeout_s)
        assert isinstance(verdict, Verdict)
        return verdict

    async def call(self, request: Request, timeout_s: float) -> Outcome:
        """Call the function. The deadline runs from when a process takes the call, not while it is queued."""
        index = await self._slots.acquire()
        # A cancelled caller leaves the process busy, so the call keeps its slot and deadline until it ends.
        outcome = await asyncio.shield(tracked(self._call_and_confirm(index, request, timeout_s), self._calls))
        if isinstance(outcome, list) or outcome.status != "timeout":
            return outcome
        score = self._config.timeout_score
        if score is None and self._config.fn in BUILT_INS:
            score = 0.0  # A built-in waits for no service, so only the response can have made it slow.
        return Verdict(score, "timeout", f"no score within reward.timeout_s={self._config.timeout_s:g}")

    async def close(self) -> None:
        tasks = [*self._calls, *self._additions]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(process.close() for process in self._processes))

    async def _call_and_confirm(self, index: int, request: Request, timeout_s: float) -> Outcome:
        """Make a call in a slot. A failure counts only once it is clear that the added processes did not cause it."""
        slots = self._slots
        started_at = time.monotonic()
        try:
            outcome = await self._call(index, request, timeout_s)
        finally:
            slots.release(index)
        if not _has_failed(outcome):
            self._grow()
            return outcome
        if started_at > slots.crowded_at + _QUOTA_WINDOW_S:
            return outcome

        if started_at > self._backed_off_at:  # The calls that ran beside this one have had the same load.
            self._backed_off_at = time.monotonic()
            slots.set_limit(slots.limit // 2)
            slots.ceiling = slots.limit
        outcome = await self._call_uncrowded(request, timeout_s)
        if not _has_failed(outcome):
            return outcome

        # Either the reply is to blame, or a quota is used up. To find that out for each such reply would take too long.
        assert isinstance(outcome, Verdict)
        self._stop_growing(f"a call failed twice, last with {outcome.error or outcome.status}")
        slots.set_limit(slots.base)
        await asyncio.sleep(slots.crowded_at + _QUOTA_WINDOW_S - time.monotonic())
        return await self._call_uncrowded(request, timeout_s)

    async def _call_uncrowded(self, request: Request, timeout_s: float) -> Outcome:
        index = await self._slots.acquire(uncrowded=True)
        try:
            return await self._call(index, request, timeout_s)
        finally:
            self._slots.release(index, uncrowded=True)

    async def _call(self, index: int, request: Request, timeout_s: float) -> Outcome:
        """Call the function in a process, which is replaced first if it has died."""
        async with self._restart_locks[index]:
            if not self._processes[index].is_alive:
                await self._processes[index].close()
                self._processes[index] = ScoringProcess(self._config)
                await self._processes[index].start()
        process = self._processes[index]
        started_at = time.monotonic()
        cpu_seconds = process.cpu_seconds() if self._may_grow else 0.0
        outcome = await process.call(request, timeout_s)
        if outcome is None:
            return await self._call_alone(request, timeout_s)
        if self._may_grow and not _has_failed(outcome):
            self._waits.add(time.monotonic() - started_at, process.cpu_seconds() - cpu_seconds)
        return outcome

    def _grow(self) -> None:
        """Allow one more call at once if that would help, and start processes if none is idle."""
        self._slots.ceiling += 1 / self._slots.limit  # That makes one more for each round of calls.
        if not self._wants_more(self._slots.limit + 1):
            return
        if self._slots.limit < self._slots.count:
            self._slots.set_limit(self._slots.limit + 1)
        elif len(self._additions) < self._config.num_workers:
            tracked(self._add_processes(), self._additions)

    def _wants_more(self, calls: int) -> bool:
        is_allowed = self._may_grow and calls <= min(self._config.max_concurrent, self._slots.ceiling)
        return is_allowed and self._slots.waiting > 0 and self._waits.has_room_for(calls)

    async def _add_processes(self) -> None:
        while self._slots.limit == self._slots.count and self._wants_more(len(self._processes) + 1):
            measured = next((process for process in self._processes if process.is_alive), None)
            room_bytes = _MEMORY_SHARE * psutil.virtual_memory().available
            if measured is None or (len(self._processes) + 1) * measured.resident_bytes() > room_bytes:
                return
            if _edited_at(str(self._config.fn)) != self._edited_at:
                self._stop_growing("its file was edited, so they would score with other code")
                return
            index = len(self._processes)
            self._processes.append(ScoringProcess(self._config))
            self._restart_locks.append(asyncio.Lock())
            try:
                await self._processes[index].start()
            except (UsageError, OSError) as error:
                self._stop_growing(str(error))
                return
            self._slots.add(index)
            if self._wants_more(self._slots.limit + 1):
                self._slots.set_limit(self._slots.limit + 1)

    def _stop_growing(self, reason: str) -> None:
        if self._may_grow:
            advice = "As an async def, it would run many calls at once in each process"
            log.warning("reward.fn mostly waits, but gets no more processes: %s. %s.", reason, advice)
        self._may_grow = False

    async def _call_alone(self, request: Request, timeout_s: float) -> Outcome:
        """Repeat a call in a new process, so that neither a bad neighbour nor a kill from outside fails it."""
        process = ScoringProcess(self._config, is_last_try=True)
        async with self._lone_call_slots:
            try:
                await process.start()
                outcome = await process.call(request, timeout_s)
            finally:
                await process.close()
        assert outcome is not None
        return outcome


def _has_failed(outcome: Outcome) -> bool:
    return isinstance(outcome, Verdict) and outcome.status != "ok"


def _edited_at(spec: str) -> float | None:
    """Return when the file of a function was last written, or None if it has no file."""
    file = find_module_file(spec) if is_import_path(spec) else Path(spec.rpartition(":")[0])
    return file.stat().st_mtime if file and file.is_file() else None
