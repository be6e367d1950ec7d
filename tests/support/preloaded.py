"""A `python` that has torch and transformers imported already, which is most of what a tiny run costs.

The command hands its arguments, environment and streams to a server, which forks a process for it. Ray and verl_lite
are imported after the fork. What Python, glibc or torch read from the environment at start-up is the server's.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading

_MODULES = (
    "transformers.models.qwen3.modeling_qwen3",
    "transformers.models.auto.processing_auto",
    "transformers.models.auto.modeling_auto",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
)


@functools.cache
def python():
    """Takes a script or `-m MODULE`. The server ends with this process."""
    folder = tempfile.TemporaryDirectory(prefix="preloaded-")
    atexit.register(folder.cleanup)
    line = [sys.executable, "-P", __file__, f"{folder.name}/socket"]
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(line[-1])
        listener.listen()
        server = subprocess.Popen(line, stdin=listener, env=os.environ | {"OMP_NUM_THREADS": "1"})
    atexit.register(server.kill)
    return line


@contextlib.contextmanager
def suspended():
    """Meanwhile the command is an ordinary Python, with its own hash seed and allocator settings."""
    open(marker := f"{python()[-1]}.suspended", "x").close()
    try:
        yield
    finally:
        os.remove(marker)


def _ask(address, arguments):
    if os.path.exists(f"{address}.suspended"):
        os.execv(sys.executable, [sys.executable, *arguments])
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps([arguments, dict(os.environ), os.getcwd()]).encode() + b"\n")
        return int(server.recv(8))


def _serve():
    """Returns only in a forked process, with its connection."""
    owner = os.getppid()
    for name in _MODULES:
        importlib.import_module(name)
    assert "ray" not in sys.modules  # it reads its addresses and its token from the environment when imported
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as listener:
        listener.settimeout(1)
        while os.getppid() == owner:
            with contextlib.suppress(TimeoutError):
                client, _ = listener.accept()
                if not os.fork():
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    return client
                client.close()
    sys.exit()


def _run(client):
    for number, stream in enumerate(socket.recv_fds(client, 1, 3)[1]):
        os.dup2(stream, number)
        os.close(stream)
    with client.makefile() as lines:
        arguments, variables, folder = json.loads(lines.readline())
    if pid := os.fork():
        threading.Thread(target=lambda: client.recv(1) or os.kill(pid, signal.SIGKILL)).start()
        with contextlib.suppress(OSError):
            client.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    client.close()
    os.setpgid(0, 0)  # Ray ends a worker's whole process group
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    sys.modules["torch"].set_num_threads(int(variables.get("OMP_NUM_THREADS", os.cpu_count())))
    sys.modules["torch"].seed()
    importlib.import_module("numpy.random").seed()
    is_module = arguments[0] == "-m"
    sys.argv = arguments[is_module:]
    paths = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:0] = [folder if is_module else os.path.dirname(sys.argv[0]), *paths]
    (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    if sys.argv[2:]:
        sys.exit(_ask(sys.argv[1], sys.argv[2:]))
    _run(_serve())
