"""The files of a task's folder, as the general recipe reads them. The recipe's own programs serve and verify it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from verl_lite.offline.synth.protocol import Workshop
from verl_lite.offline.synth.writing.repairing import Flaw

FolderFiles = dict[str, str | bytes]  # by their paths in the folder

# Every statement is committed at once. A tool that forgot to commit would show the model a change that no rule sees.
_DATABASE_MODULE = '''"""The connection to the database of the tools beside this file."""

import sqlite3
from pathlib import Path

_PATH = Path(__file__).resolve().parents[1] / "system" / "{name}" / "state.db"
db = sqlite3.connect(_PATH, isolation_level=None, check_same_thread=False)
db.row_factory = lambda cursor, row: dict(zip([column[0] for column in cursor.description], row))
db.execute("PRAGMA foreign_keys = ON")
'''
_BUILD_DATABASE = """
import json, sqlite3, sys
database = sqlite3.connect("state.db")
database.executescript("PRAGMA synchronous = OFF;" + sys.stdin.buffer.read().decode())
database.commit()
for table, _, parent, _ in database.execute("PRAGMA foreign_key_check").fetchall():
    sys.exit(f"A row of {table} refers to a row that {parent} does not have.")
tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT GLOB 'sqlite_*'")
print(json.dumps([name for (name,) in tables]))
database.close()
"""


@dataclass(frozen=True)
class Database:
    """An SQLite file, which the host never opens."""

    data: bytes
    tables: list[str]


async def build_database(workshop: Workshop, *scripts: str) -> Database:
    """Run the writer's SQL in a sandbox, and return the database. Raise Flaw if it fails."""
    stage = "the SQL fails"
    async with workshop.new_sandbox() as sandbox:
        await sandbox.require("python3", "apt install python3")
        result = await sandbox.run(["python3", "-I", "-c", _BUILD_DATABASE], stdin="\n;\n".join(scripts))
        if result.exit_code or result.limit:
            cause = f"it ran over the {result.limit} limit" if result.limit else result.output.strip()
            raise Flaw(stage, "SQLite cannot run the SQL.", cause)
        try:
            database = Database(await sandbox.read_file("state.db"), json.loads(result.output))
        except (OSError, ValueError) as error:
            raise Flaw(stage, "The database cannot be read.", str(error)) from None
    if not database.tables:
        raise Flaw(stage, "The SQL makes no table.")
    return database


def folder_files(
    name: str,
    tools: str,
    database: Database,
    instruction: str,
    verifier_meta: Mapping[str, Any],
    workspace: Mapping[str, str] | None = None,
) -> FolderFiles:
    """Return the files of a task in the software `name`. `tools` is Python, in which `db` is its database."""
    files: FolderFiles = {
        "instruction.md": f"{instruction.strip()}\n",
        "tools/_database.py": _DATABASE_MODULE.format(name=name),
        f"tools/{name}.py": f"from _database import db\n{tools.rstrip()}\n",
        f"system/{name}/state.db": database.data,
        "verifier_meta.json": json.dumps(verifier_meta, indent=2, ensure_ascii=False) + "\n",
    }
    return files | {f"workspace/{path}": text for path, text in (workspace or {}).items()}


def unscored_files(name: str, tools: str, database: Database) -> FolderFiles:
    """Return a folder that serves the tools, and passes any episode."""
    items = [{"id": "anything", "method": "rule", "fn": "anything"}]
    verifier_meta = {"items": items, "check_code": "def anything(work):\n    return True\n"}
    return folder_files(name, tools, database, "Try the tools.", verifier_meta)


def tool_name(name: str, function: str) -> str:
    """Return the name under which the model sees a function of the software `name`."""
    return f"mcp__{name}__{function}"
