"""The first process of a sandbox. It is sent as source, so it keeps to the standard library of Python 3.7.

It reads a JSON request a line from stdin and answers on stdout, with bytes in base64. When stdin ends it exits,
and the kernel ends the rest of the sandbox with it, so nothing outlives a host that crashed. As process 1 it
cannot be killed from inside.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import json
import os
import queue
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from base64 import b64decode, b64encode
from typing import IO, Any, Callable

POLL_S = 0.025
CHUNK = 65536
PAGE = os.sysconf("SC_PAGE_SIZE")
PR_SET_DUMPABLE, PR_SET_CHILD_SUBREAPER = 4, 36
IS_INIT = os.getpid() == 1

sending = threading.Lock()


def send(**message: object) -> None:
    with sending, contextlib.suppress(OSError):
        sys.stdout.buffer.write(json.dumps(message).encode() + b"\n")
        sys.stdout.buffer.flush()


def in_background(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


class Commands:
    def __init__(self, workdir: str, variables: dict[str, str]) -> None:
        self.running: dict[int, subprocess.Popen[bytes]] = {}
        self.exceeded: dict[int, str] = {}
        self.lock, self.started = threading.Lock(), threading.Event()
        self._workdir, self._variables = workdir, {**os.environ, **variables}
        self._groups: set[int] = set()

    def run(self, request: dict[str, Any]) -> None:
        try:
            with self.lock:
                process = self.running[request["id"]] = subprocess.Popen(
                    request["argv"],
                    cwd=self._workdir if os.access(self._workdir, os.X_OK) else "/",
                    env={**self._variables, **request["variables"]},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    bufsize=0,
                    start_new_session=True,
                )
        except (OSError, ValueError) as error:
            send(id=request["id"], exit_code=127, output=b64encode(ascii(error).encode()).decode(), limit=None)
            return
        self._groups.add(process.pid)
        self.started.set()
        in_background(self._feed, process.stdin, b64decode(request["stdin"]))
        in_background(self._collect, request, process)

    def kill(self, command: int) -> None:
        process = self.running.get(command)
        if process:
            kill_family(process.pid)
            self._kill_group(process.pid)

    def kill_all(self) -> None:
        kill_family(os.getpid())
        for group in list(self._groups):
            self._kill_group(group)

    def _kill_group(self, group: int, number: int = signal.SIGKILL) -> None:
        try:
            os.killpg(group, number)
        except OSError:
            self._groups.discard(group)  # its id may be used again

    def _feed(self, pipe: IO[bytes], data: bytes) -> None:
        rest = memoryview(data)
        with contextlib.suppress(OSError), pipe:
            while rest:
                rest = rest[pipe.write(rest) :]

    def _collect(self, request: dict[str, Any], process: subprocess.Popen[bytes]) -> None:
        """A command is over when its first process is, even if one that it left behind holds the pipe."""
        assert process.stdout
        output, most, ended = bytearray(), request["max_output"], False
        while not ended:
            ended = process.poll() is not None
            if select.select([process.stdout], [], [], 0 if ended else POLL_S)[0]:
                chunk = process.stdout.read(16 * CHUNK)  # all that a pipe can hold
                output += chunk
                if not chunk:
                    break
            if len(output) > most and request["keep_tail"]:
                del output[:-most]
            elif len(output) > most:
                del output[most:]
                self.exceeded.setdefault(request["id"], "output")
                self.kill(request["id"])
                break
        code = process.wait()
        with self.lock:
            del self.running[request["id"]]
            limit = self.exceeded.pop(request["id"], None)
        send(id=request["id"], exit_code=code, output=b64encode(output).decode(), limit=limit)
        with process.stdout:
            while limit != "output" and process.stdout.read(CHUNK):  # or a server that logs would block
                pass
        self._kill_group(process.pid, 0)


def kill_family(head: int) -> None:
    """Kills its session and all their descendants, since `timeout` and others leave the process group. Needs /proc."""
    relatives = {}
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        with contextlib.suppress(OSError, IndexError):
            fields = status_of(int(name))
            relatives[int(name)] = {int(fields[1]), int(fields[3])}  # its parent, and its session's leader
    family, added = set(), {head}
    while added:
        family |= added
        added = {pid for pid, others in relatives.items() if others & added} - family
    for pid in family - {os.getpid()}:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)


def status_of(pid: int) -> list[bytes]:
    with open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()


def watch(commands: Commands, max_memory: int, max_processes: int) -> None:
    """Measures, because rlimits count one process, do not bind root, and break programs that reserve much."""
    while True:
        commands.started.wait()
        time.sleep(POLL_S)
        with commands.lock:
            tasks, resident = census({process.pid for process in commands.running.values()})
            if tasks > max_processes:
                commands.exceeded.update(dict.fromkeys(commands.running, "processes"))
                with contextlib.suppress(OSError):
                    os.kill(-1, signal.SIGKILL)  # every other process of the sandbox
            elif sum(resident.values()) > max_memory and sum(map(own_share, resident.items())) > max_memory:
                commands.exceeded.update(dict.fromkeys(commands.running, "memory"))
                with contextlib.suppress(OSError):
                    os.kill(max(resident, key=resident.__getitem__), signal.SIGKILL)
            elif not resident and not commands.running:
                commands.started.clear()


def census(waited_for: set[int]) -> tuple[int, dict[int, int]]:
    """The number of threads in the sandbox, and the resident bytes of each process. Reaps orphans on the way."""
    tasks, resident = 0, {}
    for pid in {int(name) for name in os.listdir("/proc") if name.isdigit()} - {1}:
        with contextlib.suppress(OSError, IndexError):
            fields = status_of(pid)
            if fields[:2] == [b"Z", b"1"] and pid not in waited_for and os.waitpid(pid, os.WNOHANG)[0]:
                continue
            tasks += int(fields[17])
            resident[pid] = int(fields[21]) * PAGE
    return tasks, resident


def own_share(process: tuple[int, int]) -> int:
    """Resident bytes with each shared page divided among its users, which is slower to read."""
    pid, resident = process
    with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/smaps_rollup") as file:
        return int(file.read().split("Pss:")[1].split()[0]) * 1024
    return resident


class Tunnel:
    """Carries connections to a port on the sandbox's loopback out to the host. No data means the end of one."""

    def __init__(self) -> None:
        self._inboxes: dict[int, queue.Queue[bytes]] = {}
        self._ids = itertools.count()

    def listen(self, request: dict[str, Any]) -> None:
        listener = socket.socket()
        listener.bind(("127.0.0.1", 0))
        listener.listen(128)
        in_background(self._accept, listener, request["id"])
        send(id=request["id"], port=listener.getsockname()[1])

    def deliver(self, request: dict[str, Any]) -> None:
        inbox = self._inboxes.get(request["connection"])
        if inbox:
            inbox.put(b64decode(request["data"]))

    def _accept(self, listener: socket.socket, tunnel: int) -> None:
        while True:
            connection, number = listener.accept()[0], next(self._ids)
            self._inboxes[number] = queue.Queue()
            in_background(self._inwards, connection, self._inboxes[number])
            in_background(self._outwards, connection, tunnel, number)

    def _inwards(self, connection: socket.socket, inbox: queue.Queue[bytes]) -> None:
        with contextlib.suppress(OSError), connection:
            for data in iter(inbox.get, b""):
                connection.sendall(data)
            connection.shutdown(socket.SHUT_RDWR)

    def _outwards(self, connection: socket.socket, tunnel: int, number: int) -> None:
        with contextlib.suppress(OSError):
            for data in iter(lambda: connection.recv(CHUNK), b""):
                send(tunnel=tunnel, connection=number, data=b64encode(data).decode())
        send(tunnel=tunnel, connection=number, data="")
        self._inboxes.pop(number).put(b"")


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # process 1 gets only the signals that it has a handler for
    settings = json.loads(sys.stdin.buffer.readline())
    if settings["isolated"]:
        if not IS_INIT:
            sys.exit("the sandbox has no process namespace of its own")
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0)  # or a command could reach these pipes and forge a result
        workdir = settings["workdir"]
        for folder in [workdir, *settings["folders"]]:
            os.makedirs(folder, exist_ok=True)
    else:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # so that a daemon stays a descendant
        workdir = tempfile.mkdtemp(prefix="verl-lite-")
    commands, tunnel = Commands(workdir, settings["variables"]), Tunnel()
    if settings["isolated"]:
        in_background(watch, commands, settings["max_memory"], settings["max_processes"])
    operations: dict[str, Callable[[dict[str, Any]], None]] = {
        "run": commands.run,
        "kill": lambda request: commands.kill(request["command"]),
        "listen": tunnel.listen,
        "data": tunnel.deliver,
    }
    try:
        send(id=settings["id"], workdir=workdir)
        for request in map(json.loads, sys.stdin.buffer):
            operations[request["operation"]](request)
    finally:
        if not settings["isolated"]:
            commands.kill_all()
            shutil.rmtree(workdir, ignore_errors=True)
    os._exit(0)  # a thread may hold stdout, which a normal exit would wait for


if __name__ == "__main__":
    main()
