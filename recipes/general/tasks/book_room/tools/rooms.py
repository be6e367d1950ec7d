"""A planner of today's meeting rooms."""

import contextlib
import sqlite3
from pathlib import Path

from mcp.server import MCPServer

server = MCPServer("rooms", log_level="ERROR")


def run(sql, *values):
    with contextlib.closing(sqlite3.connect(Path(__file__).parents[1] / "system/rooms/state.db")) as database, database:
        return database.execute(sql, values).fetchall()


@server.tool()
def list_rooms() -> str:
    """Lists the rooms, and the hours at which each is taken."""
    lines = []
    for name, seats, has_screen in run("SELECT * FROM rooms"):
        taken = run(
            "SELECT hour FROM meetings WHERE room = ? UNION SELECT hour FROM bookings WHERE room = ?", name, name
        )
        lines.append(f"{name}: {seats} seats, {'a' if has_screen else 'no'} screen, taken at {[h for (h,) in taken]}")
    return "\n".join(lines)


@server.tool()
def book(room: str, hour: int) -> str:
    """Books a room for one hour."""
    run("INSERT INTO bookings VALUES (?, ?)", room, hour)
    return "Booked."


@server.tool()
def cancel(room: str, hour: int) -> str:
    """Frees a room at an hour, whoever has it."""
    for table in ("meetings", "bookings"):
        run(f"DELETE FROM {table} WHERE room = ? AND hour = ?", room, hour)
    return "It is free."


if __name__ == "__main__":
    server.run()
