"""One episode's copy of a task's mock software: MCP servers and their databases, on the host."""

import contextlib
import shlex
import shutil
import sqlite3
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from .folder import TaskFolder

# Its folder comes last on the path, or a tools/calendar.py would replace the standard library's.
_SERVE = (
    "import os, runpy, sys; sys.argv.pop(0); folder = os.path.dirname(sys.argv[0]); sys.path.append(folder); "
    'os.chdir(os.path.dirname(folder)); runpy.run_path(sys.argv[0], run_name="__main__")'
)


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: Counter[tuple[object, ...]]


@dataclass(frozen=True)
class State:
    databases: dict[str, bytes]
    tables: dict[str, Table]  # by NAME.TABLE


def install(task: TaskFolder, root: Path) -> None:
    for source, name in [(task.apps, "tools"), (task.path / "tools", "tools"), (task.path / "system", "system")]:
        for file in source.rglob("*") if source else ():
            if source and file.is_file():  # without its mode, since a data set may be read-only
                (copy := root / name / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
    for script in root.glob("system/*/state.sql"):
        if not (path := script.with_suffix(".db")).exists():
            with contextlib.closing(sqlite3.connect(path)) as database:
                database.executescript("PRAGMA synchronous = OFF;" + script.read_text("utf-8-sig"))


def commands(task: TaskFolder, root: Path) -> list[str]:
    python = [sys.executable, "-P", "-c", _SERVE]
    return ["mcp:" + shlex.join([*python, f"{root}/tools/{name}.py"]) for name in task.servers]


def state_of(root: Path) -> State:
    """Reads copies, since a tool call that timed out may still hold a lock. A wrecked database is left out."""
    state = State({}, {})
    for path in root.glob("system/*/state.db"):
        with tempfile.TemporaryDirectory(dir=root) as scratch, contextlib.suppress(sqlite3.DatabaseError):
            for file in path.parent.glob("state.db*"):
                with contextlib.suppress(FileNotFoundError):  # a journal comes and goes
                    shutil.copy(file, scratch)
            with contextlib.closing(sqlite3.connect(copy := Path(scratch, path.name))) as database:
                state.tables.update({f"{path.parent.name}.{name}": table for name, table in _tables(database).items()})
            state.databases[path.parent.name] = copy.read_bytes()
    return state


def _tables(database: sqlite3.Connection) -> dict[str, Table]:
    database.text_factory = lambda data: data.decode(errors="surrogateescape")
    tables = {}
    for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
        cursor = database.execute('SELECT * FROM "{}"'.format(name.replace('"', '""')))
        tables[name] = Table([column[0] for column in cursor.description], Counter(cursor))
    return tables
