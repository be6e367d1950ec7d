"""Starts `verl-lite view`, and a Chromium in which to read its page."""

import contextlib
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from recipes.visual.browser import binary_of

_FLAGS = [
    "--disable-gpu",
    "--disable-software-rasterizer",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def viewing(run: Path) -> Iterator[str]:
    """Serve a run, and yield the address of its page."""
    command = [sys.executable, "-m", "verl_lite", "view", "--port=0", str(run)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            [address] = re.findall(r"http://\S+", server.stdout.readline())
            yield address
        finally:
            server.terminate()


@contextlib.contextmanager
def browsing(width: int = 1280, height: int = 800) -> Iterator[Page]:
    """Yield a page of a new browser, which reaches no host but loopback."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=binary_of("chromium"), args=_FLAGS)
        with contextlib.closing(browser):
            yield browser.new_page(viewport={"width": width, "height": height})
