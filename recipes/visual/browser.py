"""A program that takes a screenshot of a page with Chromium. It is sent to the sandbox as source, and needs playwright.

It reads a job from stdin as JSON: the fields of `rendering.Camera`, and the page's `files` in base64. It prints STARTED
once the browser works, so that whatever fails later is known to be the page's fault. Then it prints DRAWN, or FAILED
with a reason.
"""

import asyncio
import base64
import json
import mimetypes
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

if TYPE_CHECKING:
    from playwright.async_api import Page, Route

STARTED = "browser started"
DRAWN = "page drawn"
FAILED = "page failed: "
SCREENSHOT = "screenshot"  # the name of the file that it writes
# The page is served from memory under this address. Unlike a file: page, it can then read no other file.
_SITE = "https://dist.invalid/"
_SETTLE_S = 0.25
_DESIGN_SETTLE_S = 1.5  # A site may show a loading screen, or draw itself with a framework.
_SCROLL_STEP_S = 0.1
_MAX_PAGE_HEIGHT = 12_000  # The judge sees a page down to this many pixels.
# This avoids the window's own scrollTo, since many pages replace it with a function of that name for their menu.
_SCROLL_TO = """top => {
    const root = document.scrollingElement ?? document.documentElement;
    root.scrollTo({top, behavior: "instant"});
    return root.scrollHeight;
}"""
# A fixed background is painted only behind the first screen of a long screenshot.
_SCROLLING_BACKGROUNDS = """() => {
    const sheet = new CSSStyleSheet();
    sheet.replaceSync("*, *::before, *::after { background-attachment: scroll !important }");
    document.adoptedStyleSheets = [...document.adoptedStyleSheets, sheet];
}"""
_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--disable-gpu",
    # These stop what no route sees: WebSockets, preconnections and WebRTC.
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--no-proxy-server",
    "--webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--force-webrtc-ip-handling-policy=disable_non_proxied_udp",
]


def binary_of(program: str) -> Path:
    """Return the browser's binary. Debian's is behind a script that needs /etc/chromium.d, which a sandbox lacks."""
    path = Path(shutil.which(program) or program).resolve()
    binary = path.parent.parent / "lib" / path.name / path.name
    return binary if binary.is_file() else path


async def scroll_through(page: "Page", window_height: int) -> None:
    """Scroll to the end of the page and back, since many pages reveal a section only once it comes into view."""
    for top in range(0, _MAX_PAGE_HEIGHT, max(window_height * 3 // 4, 400)):
        page_height = await page.evaluate(_SCROLL_TO, top)
        await asyncio.sleep(_SCROLL_STEP_S)
        if not isinstance(page_height, int) or top + window_height >= page_height:
            break
    await page.evaluate(_SCROLL_TO, 0)
    await page.evaluate(_SCROLLING_BACKGROUNDS)
    await asyncio.sleep(_SETTLE_S)


async def draw(page: "Page", job: dict[str, Any]) -> str | None:
    """Load the page and save its screenshot. Return why the page earns nothing, or None if it was drawn."""
    from playwright.async_api import Error

    async def serve(route: "Route") -> None:
        """Answer a request from the job's files, and refuse every other."""
        name = unquote(urlsplit(route.request.url).path)[1:] or "index.html"
        if not (route.request.url.startswith(_SITE) and name in job["files"]):
            await route.abort()
            return
        kind = mimetypes.guess_type(name)[0] or "application/octet-stream"
        charset = "; charset=utf-8" if kind.startswith("text/") else ""
        await route.fulfill(body=base64.b64decode(job["files"][name]), content_type=kind + charset)

    failures: list[str] = []
    page.on("pageerror", lambda error: failures.append(f"a script error: {error.message}"))
    page.set_default_timeout(0)
    await page.context.route("**/*", serve)
    try:
        async with asyncio.timeout(job["timeout_s"]):
            await page.goto(_SITE + "index.html")
            if job["whole_page"]:
                await asyncio.sleep(_DESIGN_SETTLE_S)
                await scroll_through(page, job["height"])
                await page.screenshot(
                    path=SCREENSHOT,
                    type="jpeg",  # As a PNG, a long page of noise would be too large for a judge.
                    animations="disabled",
                    full_page=True,
                    clip={"x": 0, "y": 0, "width": job["width"], "height": _MAX_PAGE_HEIGHT},
                )
            else:
                await asyncio.sleep(_SETTLE_S)
                await page.screenshot(path=SCREENSHOT, type="png", animations="disabled")
    except TimeoutError:
        failures.append(f"the page hung for {job['timeout_s']:g} s")
    except Error as error:
        failures.append(f"the page cannot be drawn: {error.message}")
    if not (failures or page.url.startswith(_SITE)):
        failures.append("the page navigates out of dist/")
    return failures[0] if failures else None


async def main(job: dict[str, Any]) -> None:
    """Start the browser, draw the job's page, and print how that went."""
    try:
        from playwright.async_api import async_playwright
    except ImportError:
        sys.exit('playwright is not installed where the sandbox can see it (pip install ".[visual]")')

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=binary_of(job["chromium"]), args=_FLAGS)
        page = await browser.new_page(
            viewport={"width": job["width"], "height": job["height"]}, service_workers="block", accept_downloads=False
        )
        print(STARTED, flush=True)
        failure = await draw(page, job)
        if failure:
            # The page can choose this text, so it is kept to one line of ASCII, which cannot pass for another line.
            one_line = " ".join(failure.split())[:200]
            escaped = ascii(one_line)[1:-1]
            print(FAILED + escaped, flush=True)
        else:
            print(DRAWN, flush=True)
        await browser.close()


if __name__ == "__main__":
    try:
        asyncio.run(main(json.load(sys.stdin)))
    except Exception as error:
        sys.exit(str(error)[:1000])
