"""The host's agent in the sidecar. It talks to the task's MCP servers, and takes the verifier's questions to the judge.

The sidecar has no network, so the host reaches this process by running a command. That command writes a request to
NAME.json, puts NAME into the pipe `queue`, and reads the answer from the pipe NAME. The process lasts as long as the
sidecar, so a server keeps its session between calls, and a call does not have to start Python.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
import threading
import time
from typing import Any

from .mcp_client import McpClient

POLL_S = 0.05


class Bridge:
    """Each public method is an operation that the host may request."""

    def __init__(self) -> None:
        self._clients: dict[str, McpClient] = {}

    def connect(self, ports: list[int], servers: list[dict[str, Any]], timeout_s: float) -> dict[str, Any]:
        """Wait for the ports, connect to the manifest's servers, and return the tools of each by its name."""
        deadline = time.monotonic() + timeout_s
        for port in ports:
            wait_for_port(port, deadline)
        tools = {}
        for server in servers:
            try:
                client = self._clients[server["name"]] = McpClient(server)
                tools[server["name"]] = client.list_tools()
            except Exception as error:
                raise RuntimeError(f"the MCP server {server['name']} does not list its tools: {error}") from error
        return tools

    def call(self, server: str, name: str, arguments: dict[str, Any]) -> str:
        """Return the text of a tool's result."""
        return self._clients[server].call_tool(name, arguments)

    def open_relay(self) -> str:
        """Start the judge's stand-in, and return its base URL."""
        from .judge_relay import JudgeRelay  # It is slow to import, and a rubric of rules has no use for it.

        self._relay = JudgeRelay()
        return self._relay.url

    def next_question(self, last_answer: dict[str, Any] | None) -> dict[str, Any]:
        """Hand over the judge's answer to the last question, and wait for the verifier's next one."""
        return self._relay.next_question(last_answer)

    def count_unanswered(self) -> int:
        """Return how many of the verifier's questions it has had no answer to."""
        return len(self._relay.unanswered)


def wait_for_port(port: int, deadline: float) -> None:
    while True:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        if time.monotonic() > deadline:
            raise TimeoutError(f"nothing listens on the port {port}")
        time.sleep(POLL_S)


def answer(bridge: Bridge, pipe: str) -> None:
    """Answer one request. The pipe is opened first, so that the host sees its end if this process is killed."""
    with contextlib.suppress(BrokenPipeError), open(pipe, "w") as reply:
        with open(f"{pipe}.json") as file:
            request = json.load(file)
        os.remove(f"{pipe}.json")
        os.remove(pipe)
        try:
            outcome = {"result": getattr(bridge, request["operation"])(**request["arguments"])}
        except Exception as error:
            outcome = {"error": str(error) or type(error).__name__}
        json.dump(outcome, reply)


def main(folder: str) -> None:
    """Go into the background, print the id of that process, and serve the requests that are put into `folder`."""
    os.mkfifo(f"{folder}/queue")
    queue = os.open(f"{folder}/queue", os.O_RDWR)  # As one of its writers, this process never reads an end.
    child = os.fork()
    if child:
        print(child, flush=True)
        os._exit(0)
    bridge = Bridge()
    with open(queue) as lines:
        for line in lines:
            threading.Thread(target=answer, args=(bridge, line.strip()), daemon=True).start()


if __name__ == "__main__":
    main(sys.argv[1])
