"""Builds each database of the sidecar that is given only as SQL."""

import contextlib
import sqlite3
from pathlib import Path


def build_databases() -> None:
    for script in Path("/work/system").glob("*/state.sql"):
        path = script.with_suffix(".db")
        if not path.exists():
            with contextlib.closing(sqlite3.connect(path)) as database:
                database.executescript("PRAGMA synchronous = OFF;" + script.read_text("utf-8-sig"))


if __name__ == "__main__":
    build_databases()
