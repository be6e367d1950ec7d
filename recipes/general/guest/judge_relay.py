"""Stands in for the judge on the sidecar's loopback. The host fetches each question, and brings the judge's answer."""

from __future__ import annotations

import contextlib
import json
import queue
import select
import socketserver
import threading
from http.server import BaseHTTPRequestHandler
from typing import Any

Json = dict[str, Any]


class JudgeRelay(socketserver.TCPServer):
    """An HTTP server that takes one request at a time, so that answers come in the order of the questions."""

    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}/v1"
        self.questions: queue.Queue[Json] = queue.Queue()
        self.answers: queue.Queue[Json] = queue.Queue()
        self.unanswered: set[bytes] = set()  # the requests whose answers the verifier has not been sent
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def next_question(self, last_answer: Json | None) -> Json:
        """Hand over the answer to the last question, and return the `path` and the `body` of the next request."""
        if last_answer is not None:
            self.answers.put(last_answer)
        return self.questions.get()


class Handler(BaseHTTPRequestHandler):
    server: JudgeRelay

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.unanswered.add(body)
        self.server.questions.put({"path": self.path, "body": json.loads(body)})
        answer = json.dumps(self.server.answers.get()).encode()
        has_hung_up, _, _ = select.select([self.connection], [], [], 0)  # Only its end is left to read.
        if has_hung_up:  # A verifier may give up during an outage of the judge, and ask again.
            return
        self.server.unanswered.remove(body)
        with contextlib.suppress(OSError):
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

    def log_message(self, format: str, *arguments: Any) -> None:
        """Log nothing."""
