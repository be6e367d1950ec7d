"""The token that every request for a run needs.

It travels in the address and in a header, and never in a cookie: a browser would send that to every other port of
the machine, and so to other users' servers.
"""

import secrets
from pathlib import Path

from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

PAGE = Path(__file__).with_name("page")
_REFUSAL = "Open the address that `verl-lite view` printed, with its token. Each start makes a new one."


def new_token() -> str:
    return secrets.token_hex(24)


class RequireToken:
    """Refuses a request without the token, unless it is for the page's own files, which hold nothing of a run."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.encode()
        self._public = {"/", "/plotly.js", *(f"/{file.name}" for file in PAGE.iterdir())}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        given = request.query_params.get("token") or request.headers.get("Authorization", "").removeprefix("token ")
        if scope["path"] in self._public or secrets.compare_digest(given.encode(), self._token):
            await self._app(scope, receive, send)
        else:
            await PlainTextResponse(_REFUSAL, 403)(scope, receive, send)
