"""The viewer on a run in a real S3 server, and on another address than its default."""

import socket
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from playwright.sync_api import expect

from tests.support.config import ROOT
from tests.support.runs import quick_ray, settings
from tests.support.s3 import BUCKET, loopback_s3
from tests.support.viewer import browsing, numbers_of, serving, show
from verl_lite import train


@pytest.mark.slow
@pytest.mark.needs("minio")
@pytest.mark.needs("chromium")
def test_a_run_in_s3_is_followed_while_it_trains(model_path, tmp_path, monkeypatch):
    overrides = {"trainer.run_dir": f"{BUCKET}/run", "data.val_files": str(tmp_path / "tasks.jsonl")}
    values = settings(tmp_path, model_path("dense"), overrides)
    (tmp_path / "s3").mkdir()
    with loopback_s3(tmp_path / "s3", monkeypatch), quick_ray():
        run = train(values | {"trainer.total_training_steps": 1})
        with serving(run) as viewer, browsing(viewer) as (page, faults):
            page.goto(viewer.address(tab="episodes", text="+ 7?", colour="entropy"))
            expect(page.locator(".count")).to_have_text("8 episodes in 2 groups")
            assert float(numbers_of(page, page.locator(".tokens pre span").first)["entropy"]) > 0
            train(values | {"trainer.total_training_steps": 2})
            expect(page.locator(".count")).to_have_text("16 episodes in 4 groups")
            expect(show(page, tab="tasks").locator(".summary")).to_contain_text("From their first logged attempt")
            expect(show(page).locator(".verdict h2 .tag")).to_have_text("finished")
    assert not faults


def test_another_host_is_served_behind_the_same_token():
    opener = build_opener(ProxyHandler({}))
    with serving("--host=127.0.0.2", ROOT / "tests/fixtures/format_1/run") as viewer:
        assert viewer.url.startswith("http://127.0.0.2:") and list(viewer.ids()) == ["run"]
        with pytest.raises(HTTPError, match="403"):
            opener.open(f"{viewer.url}api/runs")
        with pytest.raises(HTTPError, match="400"):
            opener.open(Request(viewer.url, headers={"Host": "other.example"}))
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", int(viewer.url.rstrip("/").rpartition(":")[2])))
