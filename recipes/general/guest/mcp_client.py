"""A client of the Model Context Protocol (MCP) that lists and calls tools, over streamable HTTP or stdio.

The official SDK is not used, since a task's image need not have it, and importing it takes longer than a whole set-up.
"""

from __future__ import annotations

import contextlib
import http.client
import itertools
import json
import os
import subprocess
import threading
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import urlsplit

Message = dict[str, Any]
PROTOCOL_VERSION = "2025-06-18"
MAX_RESULT_CHARS = 200_000
MAX_TOOL_PAGES = 100


class McpError(Exception):
    """The server answered a request with an error."""


class McpClient:
    """A session with one server. `server` is an entry of the manifest's `mcp_servers`."""

    def __init__(self, server: dict[str, Any]) -> None:
        self._transport: StdioTransport | HttpTransport
        self._transport = StdioTransport(server) if server["command"] else HttpTransport(server)
        self._ids = itertools.count(1)
        client = {"name": "verl-lite", "version": "1"}
        self._request("initialize", {"protocolVersion": PROTOCOL_VERSION, "capabilities": {}, "clientInfo": client})
        self._transport.send({"jsonrpc": "2.0", "method": "notifications/initialized"})

    def list_tools(self) -> list[Message]:
        tools = []
        parameters: Message = {}
        for _ in range(MAX_TOOL_PAGES):
            page = self._request("tools/list", parameters)
            tools += page["tools"]
            if not page.get("nextCursor"):
                return tools
            parameters = {"cursor": page["nextCursor"]}
        raise McpError(f"its list has more than {MAX_TOOL_PAGES} pages")

    def call_tool(self, name: str, arguments: Message) -> str:
        """Return the text of a call's result. Raise McpError with that text if the tool has failed."""
        result = self._request("tools/call", {"name": name, "arguments": arguments})
        pieces = [text_of(block) for block in result.get("content", [])]
        if not pieces and result.get("structuredContent") is not None:
            pieces = [json.dumps(result["structuredContent"], ensure_ascii=False)]
        text = "\n".join(pieces)
        if len(text) > MAX_RESULT_CHARS:
            text = f"{text[:MAX_RESULT_CHARS]}[{len(text) - MAX_RESULT_CHARS} more characters]"
        if result.get("isError"):
            raise McpError(text)
        return text

    def _request(self, method: str, parameters: Message) -> Message:
        answer = self._transport.send({"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": parameters})
        if "error" in answer:
            raise McpError(answer["error"].get("message"))
        return dict(answer["result"])


class HttpTransport:
    """Streamable HTTP: each message is a POST, and its answer is JSON or a stream of server-sent events."""

    def __init__(self, server: dict[str, Any]) -> None:
        url = urlsplit(server["url"])
        self._port = url.port
        self._path = url._replace(scheme="", netloc="").geturl() or "/"
        self._headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
        self._headers.update(server["headers"])

    def send(self, message: Message) -> Message:
        """Return the answer to a request, or nothing for a notification."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("POST", self._path, json.dumps(message), self._headers)
            response = connection.getresponse()
            if response.status >= 300:
                raise McpError(f"HTTP {response.status}: {response.read(300).decode(errors='replace')}")
            if "id" not in message:
                return {}
            is_stream = "text/event-stream" in response.getheader("Content-Type", "")
            answer = answer_among(events_of(response) if is_stream else [response.read()], message)
        session = response.getheader("Mcp-Session-Id")
        if session:
            self._headers["Mcp-Session-Id"] = session
        if message["method"] == "initialize" and "result" in answer:
            self._headers["MCP-Protocol-Version"] = answer["result"]["protocolVersion"]
        return answer


class StdioTransport:
    """A server that is a child process, with one message on each line of its stdin and stdout."""

    def __init__(self, server: dict[str, Any]) -> None:
        self._process = subprocess.Popen(
            [server["command"], *server["args"]],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **server["env"]},
        )
        self._lock = threading.Lock()  # A call that the host has given up on may still be reading.

    def send(self, message: Message) -> Message:
        """Return the answer to a request, or nothing for a notification."""
        assert self._process.stdin and self._process.stdout
        with self._lock:
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()
            return answer_among(self._process.stdout, message) if "id" in message else {}


def answer_among(texts: Iterable[bytes], request: Message) -> Message:
    """Return the answer to a request, and pass over what the server sends before it, such as notes of progress."""
    for text in texts:
        with contextlib.suppress(ValueError):
            message = json.loads(text)
            if isinstance(message, dict) and message.get("id") == request["id"] and "method" not in message:
                return message
    raise McpError("the server ended without an answer")


def events_of(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the data of each server-sent event."""
    data = b""
    for line in lines:
        if line.startswith(b"data:"):
            data += line[len(b"data:") :]
        elif not line.strip():
            yield data
            data = b""


def text_of(block: Message) -> str:
    """Return the text in one block of a result, or a note that says what was left out."""
    holder = block.get("resource", block)
    return str(holder["text"]) if "text" in holder else f"[{block.get('type')} left out]"
