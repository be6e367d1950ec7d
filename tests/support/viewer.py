"""A real `verl-lite view`, and a real Chromium on its page."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

from playwright.sync_api import expect

from scripts.bench import pages


@dataclass
class Viewer:
    url: str
    token: str
    pid: int
    stderr: object

    def errors(self):
        self.stderr.seek(0)
        return self.stderr.read()

    def ids(self):
        """Return the id of each run, by its name."""
        with build_opener(ProxyHandler({})).open(f"{self.url}api/runs?token={self.token}") as response:
            return {run["name"]: run["id"] for run in json.load(response)}

    def address(self, **state):
        return f"{self.url}?token={self.token}#{urlencode(state)}"


@contextlib.contextmanager
def serving(*arguments, python=()):
    line = [sys.executable, *python, "-m", "verl_lite", "view", "--port=0", *map(str, arguments)]
    with tempfile.TemporaryFile("a+") as log, subprocess.Popen(line, stdout=subprocess.PIPE, stderr=log) as server:
        try:
            [(url, token)] = re.findall(r"(http://\S+)\?token=(\w+)", server.stdout.readline().decode())
            viewer = Viewer(url, token, server.pid, log)
            yield viewer
        finally:
            server.terminate()
        assert "Traceback" not in viewer.errors(), viewer.errors()


@contextlib.contextmanager
def browsing(viewer, width=1100, height=600):
    """Yield a page, and a list that gets its errors and its requests to any other server."""
    with pages.browsing(width, height) as page:
        faults = []
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        own = viewer.url, f"blob:{viewer.url}"  # An export is saved from a blob.
        page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
        expect.set_options(timeout=30_000)
        yield page, faults


def show(page, **state):
    """Change the view without loading the page again, since Plotly takes a second to compile."""
    page.evaluate("state => { location.hash = new URLSearchParams(state) }", state)
    return page


def click_point(page, point):
    point.hover(force=True)  # Plotly's own layer lies above it
    expect(page.locator(".hovertext").first).to_be_visible()
    point.click(force=True)


def numbers_of(page, token):
    """Point at a token, and return what the page says of it."""
    token.hover()
    readout = token.locator("xpath=../..").locator(".readout")
    expect(token).to_have_class("chosen")
    return dict(zip(readout.locator("dt").all_inner_texts(), readout.locator("dd").all_inner_texts(), strict=True))
