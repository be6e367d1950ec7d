"""The scoring process. It calls the function on its main thread, where signals work.

Over the socket it receives the reward config, answers (is_async, argument names) or the text of a
usage error, then answers each (id, arguments) with (id, status, score, error, extra).
"""

import asyncio
import ctypes
import inspect
import pickle
import signal
import socket
import sys
from typing import Any

from verl_lite.errors import UsageError
from verl_lite.plugins import describe_error
from verl_lite.reward.function import RewardFunction, read_result
from verl_lite.trajectory import Status

_HEADER_BYTES = 8
_PR_SET_PDEATHSIG = 1
Outcome = tuple[Status, float | None, str | None, dict[str, float]]


def encode(message: object) -> bytes:
    body = pickle.dumps(message)
    return len(body).to_bytes(_HEADER_BYTES) + body


async def receive(reader: asyncio.StreamReader) -> Any:
    size = int.from_bytes(await reader.readexactly(_HEADER_BYTES))
    return pickle.loads(await reader.readexactly(size))


def _receive_blocking(connection: socket.socket) -> Any:
    header = connection.recv(_HEADER_BYTES, socket.MSG_WAITALL)
    if not header:
        raise EOFError
    size, body = int.from_bytes(header), bytearray()
    while len(body) < size:
        if not (part := connection.recv(size - len(body))):
            raise EOFError
        body += part
    return pickle.loads(body)


def outcome_of(result: object) -> Outcome:
    try:
        score, extra = read_result(result)
    except ValueError as error:
        return "error", None, str(error), {}
    return "ok", score, None, extra


def _serve_sync(function: RewardFunction, connection: socket.socket) -> None:
    runner = asyncio.Runner()
    while True:
        call_id, arguments = _receive_blocking(connection)
        try:
            result = function(arguments)
            # A plain decorator hides that the function under it is async.
            outcome = outcome_of(runner.run(result) if inspect.iscoroutine(result) else result)
        except BaseException as error:
            outcome = "error", None, describe_error(error), {}
        connection.sendall(encode((call_id, *outcome)))


async def _serve_async(function: RewardFunction, connection: socket.socket, timeout_s: float) -> None:
    reader, writer = await asyncio.open_connection(sock=connection)

    async def answer(call_id: int, arguments: dict[str, Any]) -> None:
        deadline = asyncio.timeout(timeout_s)
        try:
            async with deadline:
                outcome = outcome_of(await function(arguments))
        except BaseException as error:
            outcome = "timeout" if deadline.expired() else "error", None, describe_error(error), {}
        writer.write(encode((call_id, *outcome)))

    async with asyncio.TaskGroup() as calls:
        while True:
            calls.create_task(answer(*await receive(reader)))


def _main() -> None:
    if sys.platform == "linux":  # a spinning function would never notice that the socket has closed
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.setblocking(True)
    config = _receive_blocking(connection)
    try:
        function = RewardFunction(config)
    except UsageError as error:
        connection.sendall(encode(str(error)))
        return
    connection.sendall(encode((function.is_async, function.arguments)))
    if function.is_async:
        asyncio.run(_serve_async(function, connection, config.timeout_s))
    else:
        _serve_sync(function, connection)


if __name__ == "__main__":
    try:
        _main()
    except* (EOFError, ConnectionError):
        pass  # the pool has gone
