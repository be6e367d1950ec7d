"""Typed calls on a group of workers, with a deadline and with errors in the user's terms."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVarTuple, overload

from ray.exceptions import ObjectLostError, RayActorError, RayError, RayTaskError, TaskCancelledError

from verl_lite.cluster.handle import PING, AsyncMethod, Params, RemoteCall, Result, SyncMethod, Worker, WorkerHandle
from verl_lite.core.errors import RunError, UsageError, WorkerLost
from verl_lite.core.timeline import Span

Arguments = TypeVarTuple("Arguments")
_PING_TIMEOUT_S = 5.0


class WorkerDied(WorkerLost):
    """The worker that was called is gone, as opposed to one that it called in turn."""


class Pool(Generic[Worker]):
    """The workers of one role. A call names the worker's method itself: `await pool.call(TrainerRank.offload)`.

    Each way of calling has two signatures for mypy, one for async methods and one for plain methods.
    """

    def __init__(self, names: list[str], spawn: Callable[[int], WorkerHandle[Worker]], timeout_s: float) -> None:
        """`spawn(i)` starts the worker that messages call `names[i]`."""
        self.names = names
        self.handles = [spawn(index) for index in range(len(names))]
        self.has_started = False  # Once it has, a worker that hangs counts as lost.
        self.spans: list[Span] | None = None  # While this is a list, each call with a deadline is added to it.
        self._spawn = spawn
        self._timeout_s = timeout_s

    def __len__(self) -> int:
        return len(self.handles)

    @overload
    async def call(
        self, method: AsyncMethod[Worker, Params, Result], /, *args: Params.args, **kwargs: Params.kwargs
    ) -> list[Result]: ...

    @overload
    async def call(
        self, method: SyncMethod[Worker, Params, Result], /, *args: Params.args, **kwargs: Params.kwargs
    ) -> list[Result]: ...

    async def call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        """Make the same call on every worker, and return their results in order."""
        return await self.call_among(range(len(self)), method, *args, **kwargs)

    @overload
    async def call_one(
        self, index: int, method: AsyncMethod[Worker, Params, Result], /, *args: Params.args, **kwargs: Params.kwargs
    ) -> Result: ...

    @overload
    async def call_one(
        self, index: int, method: SyncMethod[Worker, Params, Result], /, *args: Params.args, **kwargs: Params.kwargs
    ) -> Result: ...

    async def call_one(self, index: int, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call one worker, and return its result."""
        [result] = await self.call_among([index], method, *args, **kwargs)
        return result

    @overload
    async def scatter(
        self,
        method: Callable[[Worker, *Arguments], Coroutine[Any, Any, Result]],
        arguments: Sequence[tuple[*Arguments]],
        among: Iterable[int] | None = None,
    ) -> list[Result]: ...

    @overload
    async def scatter(
        self,
        method: Callable[[Worker, *Arguments], Result],
        arguments: Sequence[tuple[*Arguments]],
        among: Iterable[int] | None = None,
    ) -> list[Result]: ...

    async def scatter(
        self, method: Callable[..., Any], arguments: Sequence[Any], among: Iterable[int] | None = None
    ) -> list[Any]:
        """Call each worker, or each of those in `among`, with a tuple of arguments of its own."""
        indices = range(len(self)) if among is None else among
        calls = {index: RemoteCall(method.__name__, args) for index, args in zip(indices, arguments, strict=True)}
        return await self._gather(calls)

    async def call_among(
        self,
        indices: Iterable[int],
        method: AsyncMethod[Worker, Params, Result],
        /,
        *args: Params.args,
        **kwargs: Params.kwargs,
    ) -> list[Result]:
        """Make the same call on some of the workers."""
        return await self._gather(dict.fromkeys(indices, RemoteCall(method.__name__, args, kwargs)))

    async def call_without_deadline(
        self, index: int, method: AsyncMethod[Worker, Params, Result], /, *args: Params.args, **kwargs: Params.kwargs
    ) -> Result:
        """Make a call that may last many steps, so the caller sets the deadline. Cancelling it reaches the worker."""
        result: Result = await self._invoke(index, RemoteCall(method.__name__, args, kwargs), forwards_cancel=True)
        return result

    async def try_on_each(self, method: AsyncMethod[Worker, [], None]) -> None:
        """Call every worker and ignore the errors, so that a dead one does not keep the call from the others."""
        await asyncio.gather(*(self.call_one(index, method) for index in range(len(self))), return_exceptions=True)

    async def answering(self) -> list[int]:
        """Return the indices of the workers that are alive and not too busy to say so."""
        answers = await self._ping()
        return sorted(index for index, death in answers.items() if death is None)

    async def watch(self, index: int, every_s: float) -> None:
        """Ping a worker for ever, so that its death is noticed even while it has nothing to do."""
        while True:
            await self._invoke(index, PING)
            await asyncio.sleep(every_s)

    async def _gather(self, calls: Mapping[int, RemoteCall]) -> list[Any]:
        """Make the calls at the same time, and return their results within the deadline."""
        tasks = {index: asyncio.ensure_future(self._invoke_and_record(index, call)) for index, call in calls.items()}
        try:
            async with asyncio.timeout(self._timeout_s):
                return await asyncio.gather(*tasks.values())
        except TimeoutError:
            late_names = ", ".join(self.names[index] for index, task in tasks.items() if task.cancelled())
            method_name = next(iter(calls.values())).method_name
            message = f"{late_names} did not finish `{method_name}` in {self._timeout_s:g} s (trainer.stall_timeout_s)"
            error_class = WorkerLost if self.has_started else RunError
            raise error_class(message) from None
        except WorkerLost:
            raise
        except RunError:
            # The peers of a dead rank fail too, and their errors may arrive first. The death is the real cause.
            answers = await self._ping()
            for death in answers.values():
                if death is not None:
                    raise death from None
            raise
        finally:
            for task in tasks.values():
                task.cancel()

    async def _invoke_and_record(self, index: int, call: RemoteCall) -> Any:
        start_s = time.time()
        result = await self._invoke(index, call)
        if self.spans is not None:
            self.spans.append(Span("workers", self.names[index], call.method_name, start_s, time.time()))
        return result

    async def _invoke(self, index: int, call: RemoteCall, *, forwards_cancel: bool = False) -> Any:
        """Make one call. A ReplacingPool overrides this to make it again on a dead worker's replacement."""
        return await self._invoke_once(index, call, forwards_cancel=forwards_cancel)

    async def _invoke_once(self, index: int, call: RemoteCall, *, forwards_cancel: bool = False) -> Any:
        result = self.handles[index].send(call)
        try:
            with _explaining_errors(self.names[index], call.method_name):
                return await result
        except asyncio.CancelledError:
            if forwards_cancel:
                result.cancel()
            raise

    async def _ping(self) -> dict[int, BaseException | None]:
        """Return None for each living worker and the error for each dead one. Busy workers are left out."""
        pings = [asyncio.ensure_future(self._invoke_once(index, PING)) for index in range(len(self))]
        if not pings:
            return {}
        try:
            await asyncio.wait(pings, timeout=_PING_TIMEOUT_S)
            return {index: ping.exception() for index, ping in enumerate(pings) if ping.done()}
        finally:
            for ping in pings:
                ping.cancel()


@contextlib.contextmanager
def _explaining_errors(worker_name: str, method_name: str) -> Iterator[None]:
    """Turn Ray's errors into ours, which say who failed and whether the run can recover."""
    try:
        yield
    except RayError as error:
        cause: BaseException = error
        while isinstance(cause, RayTaskError):
            cause = cause.cause
        if isinstance(cause, UsageError | RunError):
            raise cause from None
        if cause is error and not isinstance(error, ObjectLostError | TaskCancelledError):
            raise WorkerDied(f"{worker_name} died: {_cause_of_death(error)}") from None
        if isinstance(cause, RayActorError | ObjectLostError):
            message = f"{worker_name} lost a worker that `{method_name}` needs: {_cause_of_death(cause)}"
            raise WorkerLost(message) from None
        raise RunError(f"{worker_name} failed in `{method_name}`: {error}") from None


def _cause_of_death(error: BaseException) -> str:
    """Return the useful end of Ray's message, which begins with ids."""
    if "Worker unexpectedly exits" in str(error):
        return "its process has crashed or was killed, as by the kernel when memory runs out."
    last_line = str(error).strip().splitlines()[-1].strip()
    return f"{last_line:.400}"
