"""The built-in tool server. It serves the public functions of each /work/tools/NAME.py over MCP's streamable HTTP.

The files get the ports 39101, 39102 and so on, in the order of their names. One thread of one process runs every call,
so a file may keep an SQLite connection in a global.
"""

from __future__ import annotations

import importlib.util
import inspect
import json
import os
import select
import socketserver
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any

from .databases import build_databases
from .function_tools import FunctionTool

WORK = Path("/work")
FIRST_PORT = 39101
METHOD_NOT_FOUND = -32601
SDK_SERVERS = ("MCPServer", "FastMCP")
Json = dict[str, Any]


class ToolServer(socketserver.TCPServer):
    """The MCP server of one file."""

    def __init__(self, file: Path, port: int) -> None:
        self.name = file.stem
        self.tools = load_tools(file)
        super().__init__(("127.0.0.1", port), Handler)

    def answer(self, method: str, parameters: Json) -> Json:
        """Return the `result` or the `error` of a JSON-RPC request."""
        if method == "initialize":
            server = {"name": self.name, "version": "1"}
            return {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": server}}
        if method == "tools/list":
            return {"result": {"tools": [tool.listing() for tool in self.tools.values()]}}
        if method == "tools/call":
            return {"result": self._call(parameters["name"], parameters.get("arguments") or {})}
        return {"error": {"code": METHOD_NOT_FOUND, "message": f"there is no method {method}"}}

    def _call(self, name: str, arguments: Json) -> Json:
        try:
            text = self.tools[name].call(arguments)
        except (Exception, SystemExit) as error:
            return {"content": [{"type": "text", "text": f"{type(error).__name__}: {error}"}], "isError": True}
        return {"content": [{"type": "text", "text": text}], "isError": False}


class Handler(BaseHTTPRequestHandler):
    server: ToolServer

    def do_POST(self) -> None:
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_request = "id" in message
        body = b""
        if is_request:
            outcome = self.server.answer(message["method"], message.get("params") or {})
            body = json.dumps({"jsonrpc": "2.0", "id": message["id"], **outcome}).encode()
        self.send_response(200 if is_request else 202)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self) -> None:
        """Say that there is no stream of messages from the server."""
        self.send_error(405)

    def log_message(self, format: str, *arguments: Any) -> None:
        """Log nothing."""


def load_tools(file: Path) -> dict[str, FunctionTool]:
    """Return the functions that a file defines and whose names do not start with an underscore, sorted by name."""
    spec = importlib.util.spec_from_file_location(f"tools_{file.stem}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    # The helpers of such a file would become tools too, and one of them may run any SQL.
    if any(type(value).__name__ in SDK_SERVERS for value in vars(module).values()):
        raise ValueError(
            f"{file} makes an MCP server, and must hold plain functions. Drop the server and its decorators, and start "
            "each helper's name with an underscore. Or give the file's command in the mcp_servers of manifest.json"
        )
    tools = {
        name: FunctionTool(name, function)
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if function.__module__ == spec.name and not name.startswith("_")
    }
    if not tools:
        raise ValueError(f"{file} defines no public function")
    return tools


def main(names: list[str]) -> None:
    """Start the servers in the background, and exit once they listen or have failed to start."""
    reader, writer = os.pipe()
    if os.fork():
        os.close(writer)
        os._exit(0 if os.read(reader, 1) else 1)
    build_databases()
    sys.path.append(str(WORK / "tools"))  # It comes last, or a tools/calendar.py would replace Python's own module.
    servers = [ToolServer(WORK / "tools" / f"{name}.py", port) for port, name in enumerate(names, FIRST_PORT)]
    os.write(writer, b"1")
    while True:
        ready, _, _ = select.select(servers, [], [])
        for server in ready:
            server.handle_request()


if __name__ == "__main__":
    main(sys.argv[1:])
