"""A plain reward function that waits for a real server gets more processes, and the load changes no score."""

import asyncio
import contextlib
import http.server
import math
import threading
import time

import pytest

from tests.support.scoring import scoring
from verl_lite.reward.slots import WaitWatch

WINDOW_S = 4
REWARD = """
import signal, urllib.request

def score(solution_str, url):
    signal.signal(signal.SIGALRM, signal.SIG_IGN)  # This works only on the main thread.
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read()
    return float(solution_str)
"""


@contextlib.contextmanager
def service(capacity, quota=math.inf):
    """Yield its URL, and a list of how many requests were open at the arrival of each.

    It serves `capacity` requests at once, and `quota` within WINDOW_S.
    """
    loads, open_requests, served_at = [], set(), []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            open_requests.add(self)
            loads.append(load := len(open_requests))
            recent = sum(moment > time.monotonic() - WINDOW_S for moment in served_at)
            is_served = load <= capacity and recent < quota
            served_at.extend([time.monotonic()] * is_served)
            time.sleep(0.5 * is_served)
            open_requests.remove(self)
            self.send_response(200 if is_served else 429)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", loads
        finally:
            server.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workers", "limits", "calls", "peaks"),
    [(2, [100], 200, [8]), (2, [3], 80, range(4, 9)), (2, [100, 22], 100, range(3, 9)), (1, [100], 16, [1])],
    ids=["unlimited", "few at once", "a quota", "a lone process"],
)
async def test_it_grows_to_the_cap_and_only_a_bad_reply_fails(workers, limits, calls, peaks, tmp_path, monkeypatch):
    monkeypatch.setattr("verl_lite.reward.pool._QUOTA_WINDOW_S", WINDOW_S)
    (tmp_path / "reward.py").write_text(REWARD)
    replies = [*["0.5"] * calls, "no number"]
    with service(*limits) as (url, loads):
        settings = {"num_workers": workers, "max_concurrent": 8, "kwargs": {"url": url}}
        async with scoring(f"{tmp_path}/reward.py:score", **settings) as score:
            *good, bad = await asyncio.gather(*map(score, replies))
    assert max(loads) in peaks
    assert {(verdict.status, verdict.score) for verdict in good} == {("ok", 0.5)}
    assert bad.is_failed_attempt and "ValueError" in bad.error


@pytest.mark.parametrize(
    ("later_seconds", "cpu_seconds", "calls", "has_room"),
    [(1.0, 0.002, 256, True), (1.0, 0.9, 3, False), (1.0, 0.05, 41, False), (2.0, 0.002, 3, False)],
    ids=["waits", "computes", "would fill the cores", "the service has slowed down"],
)
def test_more_calls_run_only_if_that_gets_more_done(later_seconds, cpu_seconds, calls, has_room):
    watch = WaitWatch(cores=2)
    for seconds in [1.0] * 8 + [later_seconds] * 32:
        watch.add(seconds, cpu_seconds)
    assert watch.has_room_for(calls) == has_room


@pytest.mark.slow
async def test_no_process_is_added_once_the_file_is_edited(tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    with service(100) as (url, loads):
        async with scoring(f"{tmp_path}/reward.py:score", num_workers=2, kwargs={"url": url}) as score:
            (tmp_path / "reward.py").write_text(REWARD.replace("float(solution_str)", "1"))
            verdicts = await asyncio.gather(*map(score, ["0.5"] * 24))
    assert {verdict.score for verdict in verdicts} == {0.5} and max(loads) == 2
