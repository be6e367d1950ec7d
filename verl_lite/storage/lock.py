"""Keeps two live runs out of one folder.

An object store has no locks, so the holder rewrites run.lock every few seconds, as a heartbeat. A lock file that stands
still for a whole lease is free. The holder also locks a local file with flock, which the kernel releases when the
process dies. A restart on the same machine so knows at once that the holder is gone, and need not wait for the lease.
"""

import contextlib
import fcntl
import json
import logging
import os
import secrets
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import IO, Any

from verl_lite.core.errors import RunError, UsageError
from verl_lite.core.seeds import derive_seed
from verl_lite.storage.run_folder import RunFolder

log = logging.getLogger(__name__)
_NAME = "run.lock"
_BEAT_S = 3.0
_LEASE_S = 20.0


class FolderLock:
    """The right to write to a run folder, which a run has inside `with lock.held()`."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._token = secrets.token_hex(16)
        self._record: dict[str, Any] = {"host": socket.gethostname(), "pid": os.getpid(), "token": self._token}
        self._released = threading.Event()
        self._file_access = threading.Lock()  # so that `check` does not read run.lock while a heartbeat writes it

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Take the lock, and keep it alive. Raises UsageError if a live run has it."""
        with self._local_lock() as local_file:
            local_file.seek(0)
            holder = self._holder()
            # If the holder's token is in the local file, it ran on this machine. We have its flock, so it is dead.
            if holder and holder.get("token") != local_file.read():
                self._wait_for_lease(holder)
            local_file.truncate(0)
            local_file.write(self._token)
            local_file.flush()
            self._folder.write(_NAME, json.dumps(self._record | {"beat": time.time()}))
            heartbeat = threading.Thread(target=self._beat, daemon=True)
            heartbeat.start()
            try:
                yield
            finally:
                self._released.set()
                heartbeat.join(_LEASE_S)
                with contextlib.suppress(RunError):  # A lock that another run has taken over is not ours to remove.
                    self.check()
                    self._folder.remove(_NAME)
                    os.unlink(self._local_path())

    def check(self) -> None:
        """Raise RunError if another run has taken over, as it may if this one was frozen for a whole lease.

        Call it before a write that matters.
        """
        with self._file_access:
            holder = self._holder()
        if holder and holder.get("token") != self._token:
            raise RunError(f"{_describe(holder)} has taken over {self._folder.url}, so this run stops")

    @contextlib.contextmanager
    def _local_lock(self) -> Iterator[IO[str]]:
        """Lock and yield the local file, which holds the token of this machine's last run in the folder."""
        descriptor = os.open(self._local_path(), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        with open(descriptor, "a+") as local_file:
            for _ in range(20):  # A process that was just killed takes a moment to let go.
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(local_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.1)
            else:
                raise self._refusal(self._holder())
            yield local_file

    def _local_path(self) -> str:
        name = os.path.realpath(self._folder.path("")) if self._folder.is_local else self._folder.url
        return os.path.join(tempfile.gettempdir(), f"verl-lite-{os.getuid()}-{derive_seed(name):x}.lock")

    def _wait_for_lease(self, holder: dict[str, Any]) -> None:
        """Return once run.lock is gone or has stood still for a lease. Raises UsageError if it changes."""
        log.info(
            "Waiting up to %g s for a sign of life from %s, which had this run folder.", _LEASE_S, _describe(holder)
        )
        deadline = time.monotonic() + _LEASE_S
        while time.monotonic() < deadline:
            time.sleep(_BEAT_S / 3)
            current = self._holder()
            if not current:
                return
            if current != holder:
                raise self._refusal(current)

    def _beat(self) -> None:
        while not self._released.wait(_BEAT_S):
            with contextlib.suppress(RunError):  # If the store fails, the run's own writes report that.
                self.check()
                with self._file_access:
                    self._folder.write(_NAME, json.dumps(self._record | {"beat": time.time()}))

    def _holder(self) -> dict[str, Any]:
        """Return the record in run.lock, which is empty if the file is missing or unreadable."""
        with contextlib.suppress(ValueError, TypeError):
            return dict(json.loads(self._folder.read(_NAME) or "{}"))
        return {}

    def _refusal(self, holder: dict[str, Any]) -> UsageError:
        return UsageError(
            f"{self._folder.url} is in use by {_describe(holder)}. Stop it, or use another {self._folder.key}"
        )


def last_heartbeat(folder: RunFolder) -> float | None:
    """Return when the folder's holder last gave a sign of life, by its own clock, or None if there is no holder."""
    text = folder.read(_NAME)
    if text is None:
        return None
    with contextlib.suppress(ValueError, TypeError, KeyError):
        return float(json.loads(text)["beat"])
    return 0.0


def _describe(holder: dict[str, Any]) -> str:
    return f"process {holder.get('pid')} on {holder.get('host')}" if holder else "another run"
