"""The HTTP server of the page. It only reads."""

import errno
import importlib.util
import socket
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from verl_lite.core.errors import RunError, UsageError
from verl_lite.core.redaction.known import SECRETS
from verl_lite.offline.viewer.access import PAGE, RequireToken
from verl_lite.offline.viewer.routes import api_routes
from verl_lite.offline.viewer.runs import ViewedRun

LOOPBACK = "127.0.0.1"
# Plotly writes its own style sheet. With Trusted Types, the browser itself refuses to parse any string as HTML.
_CONTENT_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; connect-src 'self'; img-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = [
    ("Content-Security-Policy", _CONTENT_POLICY),
    ("Cross-Origin-Resource-Policy", "same-origin"),
    ("X-Content-Type-Options", "nosniff"),
    ("Referrer-Policy", "no-referrer"),  # The address has the token.
    ("Cache-Control", "no-cache"),
]


def listen(host: str, port: int) -> socket.socket:
    """Return a socket that listens on the address. Port 0 takes any free port."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno not in (errno.EADDRINUSE, errno.EACCES):
            raise UsageError(f"--host: cannot listen on {host}: it is not an address of this machine") from error
        cause = "it is in use" if error.errno == errno.EADDRINUSE else "that needs root"
        raise UsageError(f"--port: cannot listen on port {port}: {cause}. Name another, or 0 for any") from error


def make_server(runs: list[ViewedRun], token: str, address: IPv4Address | IPv6Address) -> uvicorn.Server:
    """Return a server for the page and its API, which tells of a run only if a request carries `token`."""
    plotly = _plotly_bundle()
    # On loopback, no other site may point its own name at us. Beyond it, a machine has names that we cannot know.
    names = [host_in_url(address), "localhost"] if address.is_loopback else ["*"]
    app = Starlette(
        routes=[
            *api_routes(runs),
            Route("/plotly.js", lambda _: FileResponse(plotly)),
            Mount("/", StaticFiles(directory=PAGE, html=True)),
        ],
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=names), Middleware(RequireToken, token=token)],
        exception_handlers={RunError: _failed, UsageError: _failed},
    )
    settings = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,  # It would have the token.
        lifespan="off",
        ws="none",
        headers=_HEADERS,
        timeout_graceful_shutdown=2,
    )
    return uvicorn.Server(settings)


def host_in_url(address: IPv4Address | IPv6Address) -> str:
    if address.is_unspecified:
        return socket.gethostname()
    return f"[{address}]" if address.version == 6 else str(address)


def _failed(_: Request, error: Exception) -> Response:
    return PlainTextResponse(SECRETS.redact_message(str(error)), 400 if isinstance(error, UsageError) else 502)


def _plotly_bundle() -> Path:
    """Return the script that the Python package plotly ships. The package itself is never imported."""
    spec = importlib.util.find_spec("plotly")
    if spec and spec.origin:
        bundle = Path(spec.origin).parent / "package_data" / "plotly.min.js"
        if bundle.is_file():
            return bundle
    raise UsageError("the page's charts need plotly's plotly.min.js, which is missing: pip install plotly")
