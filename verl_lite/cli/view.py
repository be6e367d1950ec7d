"""`verl-lite view`: curves and episodes in the browser."""

import argparse
import ipaddress
import logging

from verl_lite.core.errors import UsageError
from verl_lite.offline.viewer.access import new_token
from verl_lite.offline.viewer.runs import open_runs
from verl_lite.offline.viewer.server import LOOPBACK, host_in_url, listen, make_server

log = logging.getLogger(__name__)


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="verl-lite view", description="Serves a page with the runs' alarms, curves and episodes, as they grow."
    )
    parser.add_argument("run_dirs", metavar="RUN_DIR", nargs="+", help="a run's path or URL; several are compared")
    parser.add_argument("--host", default=LOOPBACK, help="the default is %(default)s, and 0.0.0.0 takes every address")
    parser.add_argument("--port", type=int, default=8642, help="the default is %(default)s, and 0 takes any free one")
    options = parser.parse_args(arguments)
    if not 0 <= options.port < 2**16:
        raise UsageError(f"--port must be from 0 to 65535, not {options.port}")
    if not options.host:  # A socket would take this for every address, and an unset variable gives it.
        raise UsageError("--host is empty. Name an address, or 0.0.0.0 for all")
    token = new_token()  # It is never an argument, since other users can read a command line.
    runs = open_runs(options.run_dirs)
    with listen(options.host, options.port) as listener:
        address = ipaddress.ip_address(listener.getsockname()[0])
        port = listener.getsockname()[1]
        server = make_server(runs, token, address)
        if not address.is_loopback:
            log.warning("Other machines can connect. The token and the runs travel unencrypted, so trust the network.")
        print(f"Open http://{host_in_url(address)}:{port}/?token={token} (Ctrl-C stops)", flush=True)
        server.run([listener])
