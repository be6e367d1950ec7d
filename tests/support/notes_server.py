"""An MCP server with state."""

import os

from mcp.server import MCPServer

server, notes = MCPServer("notes"), []


@server.tool()
def remember(note: str, times: int = 1) -> str:
    """Keeps a note."""
    if not note:
        raise ValueError("empty")
    notes.extend([note] * times)
    return f"{os.getpid()} holds {len(notes)}"


@server.tool()
def crash() -> str:
    os._exit(1)


if __name__ == "__main__":
    server.run()
