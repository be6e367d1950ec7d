"""Runs in a sandbox, on the standard library of Python 3.7. It reads a JSON request from stdin.

`collect` packs the workspace that the model left. `check` applies a task's rules to it, in a sandbox of their own.
"""

from __future__ import annotations

import base64
import contextlib
import csv
import hashlib
import io
import json
import os
import sqlite3
import stat
import sys
import tempfile
import types
from typing import Any


class Work:
    """What a rule gets. Only regular files exist for it, and a rule that raises has failed."""

    def __init__(self, reply: str, files: dict[str, str], databases: dict[str, str]) -> None:
        self.reply, self.paths = reply, sorted(files)
        self._files, self._databases = files, databases

    def data(self, path: str) -> bytes:
        if path not in self._files:
            raise FileNotFoundError(f"{path} is missing, too large or not a regular file")
        return base64.b64decode(self._files[path])

    def text(self, path: str) -> str:
        return self.data(path).decode("utf-8-sig")

    def csv(self, path: str) -> list[list[str]]:
        """The lines that are not empty, with no space around their cells."""
        return [[cell.strip() for cell in line] for line in csv.reader(io.StringIO(self.text(path))) if line]

    def query(self, name: str, sql: str, *values: object) -> list[tuple[Any, ...]]:
        """On system/NAME/state.db as the episode left it."""
        with tempfile.NamedTemporaryFile() as file:
            file.write(base64.b64decode(self._databases[name]))
            file.flush()
            with contextlib.closing(sqlite3.connect(file.name)) as database:
                return database.execute(sql, values).fetchall()


def collect(workdir: str, protected: list[str], room: int, out: str) -> None:
    sizes, files, digests = {}, {}, {}
    os.chdir(workdir)
    for folder, _, names in os.walk("."):
        for path in (os.path.join(folder, name)[2:] for name in names):
            with contextlib.suppress(OSError):
                status = os.lstat(path)
                if stat.S_ISREG(status.st_mode):
                    sizes[path] = status.st_size
    for path in sorted(sizes, key=sizes.__getitem__):
        room -= sizes[path] + len(json.dumps(path))
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if room >= 0:
                files[os.fsencode(path).decode(errors="replace")] = base64.b64encode(file.read(sizes[path])).decode()
    for path in sizes.keys() & protected:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            digest = hashlib.sha256()
            for chunk in iter(lambda: file.read(2**20), b""):
                digest.update(chunk)
            digests[path] = digest.hexdigest()
    with open(out, "x") as report:
        json.dump({"files": files, "digests": digests}, report)


def check(source: str, names: dict[str, str], work: dict[str, Any] | None, out: str) -> None:
    """Writes why each rule fails, by its item's id. Without `work` it only loads them."""
    module = sys.modules["verifier"] = types.ModuleType("verifier")
    exec(compile(source, "verifier.py", "exec"), vars(module))
    rules, failures = {item: getattr(module, name) for item, name in names.items()}, {}
    if work is None:
        return
    for item, rule in rules.items():
        try:
            if not rule(Work(**work)):
                failures[item] = ""
        except (Exception, SystemExit) as error:
            failures[item] = f"{type(error).__name__}: {error}"[:200].encode(errors="replace").decode()
    with open(out, "x") as report:
        json.dump(failures, report)


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.load(sys.stdin))
