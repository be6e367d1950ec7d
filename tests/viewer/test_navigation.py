"""In Chromium: a click leads to what was clicked, and the reader's place outlasts updates, reloads and restarts."""

import json
import re
import time
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.support.config import make_config
from tests.support.logged_runs import group, log_step, log_validation, new_run, played, turn
from tests.support.runs import read_lines
from tests.support.viewer import browsing, click_point, serving, show
from verl_lite.storage.lock import FolderLock
from verl_lite.storage.outcome import Outcome, write_outcome
from verl_lite.storage.run_folder import RunFolder

pytestmark = [pytest.mark.needs("chromium"), pytest.mark.slow]
CONFIG = make_config({})
RUNS = ("first", "second", "live", "killed", "starting", "failed")


def write_run(folder, name, rate):
    for step in range(1, 5):
        reply = "filler\n" * 80 + "the Needle" if step == 2 else f"{name} at {step}"
        cut = played(0, turn(0, flags=["overlong"]), turn(0), text=name)
        log_step(folder, CONFIG, step, group(step, cut, played(step / 4, text=reply)), group(9, played(0), played(0.1)))
        scores = [0, 1, 1] if step == 1 else [1, 0, 1]
        tasks = [
            group(task, played(score, text=f"held out {step}", question=f"Question {task}"), task=task)
            for task, score in enumerate(scores)
        ]
        times = {"timing_s/step": 100, "timing_s/gen": 90, "timing_s/update_actor": 10}
        folder.append_metrics(step, {"dynsam/avg@n": rate * step} | times | log_validation(folder, step, *tasks))
    write_outcome(folder, Outcome("finished", last_save_s=7))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    write_run(new_run(root / "first", CONFIG), "first", 0.01)
    write_run(new_run(root / "second", make_config({"actor.optim.lr": 1.2345e-5})), "second", 0.2)
    new_run(root / "killed", CONFIG).write("run.lock", json.dumps({"beat": time.time() - 100}))
    write_outcome(new_run(root / "failed", CONFIG), Outcome("failed", "the <b>reward</b> broke"))
    live = new_run(root / "live", CONFIG)
    live.append_metrics(0, {"a": 1})
    with FolderLock(live).held(), FolderLock(RunFolder(str(root / "starting"))).held():
        yield root


@pytest.fixture(scope="module")
def loaded(root):
    with serving(*(root / name for name in RUNS)) as viewer, browsing(viewer) as (page, faults):
        page.goto(viewer.address(tab="compare"))
        yield viewer, page, faults


@pytest.fixture
def visit(loaded):
    viewer, page, faults = loaded
    ids = viewer.ids()

    def go(*runs, **state):
        return show(page, hide=",".join(ids[name] for name in RUNS if name not in runs), run=ids[runs[0]], **state)

    yield go
    found, faults[:] = faults[:], []
    assert not found


def point(page, line, index, lines):
    expect(page.locator(".scatterlayer .trace")).to_have_count(lines)
    return page.locator(".scatterlayer .trace").nth(line).locator(".point").nth(index)


def test_a_click_opens_the_run_and_the_step_of_its_line_under_no_old_filter(visit):
    page = visit("first", "second", tab="curves", metric="avg@n", status="hack", text="absent", set="validation")
    click_point(page, point(page, 1, 2, lines=2))
    expect(page.locator(".episode").last).to_contain_text("second at 3")
    expect(page.locator(".run[aria-pressed=true]")).to_contain_text("second")
    expect(page.get_by_label("Status")).to_have_value("")


def test_a_metric_is_found_by_its_whole_name_and_its_validation_opens(visit):
    page = visit("first", tab="curves")
    page.get_by_label("Metric").fill("val-core/sums/acc/mean@1")
    expect(page.locator(".legend")).to_have_text(["sums0.667± 0.653"])
    expect(page.locator(".xtitle, .ytitle")).to_have_text(["step", "accuracy"])
    click_point(page, point(page, 1, 1, lines=2))  # The first trace is the interval.
    expect(page.locator(".group h2")).to_contain_text("Validation task 0")
    expect(page.locator(".episode")).to_contain_text("held out 2")


def test_a_bookmark_outlasts_a_restart_with_other_folders_in_another_order(root, loaded):
    page = loaded[1].context.browser.new_page()
    with serving(root / "first", root / "second") as viewer:
        page.goto(viewer.address(tab="episodes"))
        expect(page.locator(".episode").last).to_contain_text("first at 4")
        bookmark = page.url
    with serving(root / "second", root / "live", root / "first", f"--port={urlsplit(bookmark).port}") as viewer:
        page.goto(viewer.address(tab="compare"))
        expect(page.locator("#connection")).to_have_text("connected")
        page.goto(bookmark)
        expect(page.locator(".episode").last).to_contain_text("first at 4")
        show(page, tab="episodes", run="gone-123")
        expect(page.locator("main")).to_contain_text("The run gone-123 is not among these")
    page.close()


def test_a_validation_episode_stays_open_when_a_starting_run_logs_its_first_step(tmp_path, loaded):
    folder = new_run(tmp_path / "run", CONFIG)
    log_validation(folder, 0, group(0, played(1, text="held out")))
    page = loaded[1].context.browser.new_page()
    with serving(tmp_path / "run") as viewer:
        page.goto(viewer.address(tab="episodes"))
        expect(page.locator(".episode")).to_contain_text("held out")
        expect(page.get_by_role("button", name="block list")).to_be_hidden()
        log_step(folder, CONFIG, 1, group(5, played(0), played(1)))
        page.reload()
        expect(page.locator(".episode")).to_contain_text("held out")
    page.close()


def test_the_place_and_the_focus_outlast_the_end_of_a_live_step(visit, root):
    folder = RunFolder(str(root / "live"))
    episodes = [played(number / 8, text="line\n" * 90) for number in range(8)]
    log_step(folder, CONFIG, 1, group(0, *episodes), group(1, *episodes[:2]), group(2, *episodes[:2]))
    page = visit("live", tab="episodes", group="1/0")
    expect(page.locator(".group")).to_contain_text("step not finished")
    eighth = page.locator(".episode").nth(7)
    eighth.locator("summary").click()
    eighth.locator(".message pre").evaluate("pre => { pre.scrollTop = 300 }")
    place = eighth.bounding_box()["x"]

    folder.append_metrics(1, {"a": 1})
    log_step(folder, CONFIG, 2, group(3, *episodes[:2]))
    expect(page.locator(".groups h3")).to_have_text(["Step 2", "Step 1"])
    expect(page.locator(".group")).not_to_contain_text("step not finished")
    expect(eighth.locator("details[open] summary")).to_be_focused()
    assert (eighth.bounding_box()["x"], eighth.locator(".message pre").evaluate("pre => pre.scrollTop")) == (place, 300)

    page.locator(".groups a", has_text="#1").press("Enter")
    expect(page.locator(".group h2")).to_contain_text("Group 1")
    log_step(folder, CONFIG, 3, group(4, *episodes[:2]))
    expect(page.locator(".groups h3")).to_have_count(3)
    page.keyboard.press("Tab")
    expect(page.locator(".groups a", has_text="#2")).to_be_focused()
    page.get_by_role("link", name="Time").press("Enter")
    expect(page.locator("#tabs [aria-current]")).to_have_text("Time")
    expect(page.get_by_role("link", name="Time")).to_be_focused()


def test_a_zoom_and_a_hidden_run_outlast_a_reload_and_back_undoes_each(visit):
    def wait_for_first_step(condition):
        script = "() => document.querySelector('.plot')?.layout?.xaxis.range[0]"
        deadline = time.monotonic() + 30
        while not ((start := page.evaluate(script)) is not None and condition(start)):
            assert time.monotonic() < deadline, start
            page.wait_for_timeout(50)

    page = visit("first", "second", tab="curves", metric="avg@n")
    expect(page.locator(".legend .name")).to_have_text(["first", "second"])  # Until then, an earlier chart may stand.
    expect(page.locator(".scatterlayer .trace")).to_have_count(2)
    box = page.locator(".nsewdrag").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 40)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] - 20, box["y"] + 40, steps=4)
    page.mouse.up()
    expect(page).to_have_url(re.compile("zoom="))
    page.get_by_role("button", name="second").click()
    page.reload()
    expect(page.locator(".legend > span")).to_have_count(1)
    wait_for_first_step(lambda start: start > 2)
    page.go_back()
    expect(page.locator(".legend > span")).to_have_count(2)
    page.go_back()
    wait_for_first_step(lambda start: start < 1)


def test_a_search_counts_sorts_and_has_its_match_in_view(visit):
    page = visit("first", tab="episodes")
    page.get_by_label("Search").press_sequentially("needle")
    expect(page.locator(".count")).to_have_text("1 episode in 1 group")
    expect(page.locator(".groups mark")).to_have_text(["Needle"])
    expect(page.locator(".message mark")).to_have_text(["Needle"])  # The open group arrives after the list.
    assert page.locator(".message pre:has(mark)").evaluate("pre => pre.scrollTop") > 0
    page.go_back()  # All that was typed is one step back.
    expect(page.get_by_label("Search")).to_have_value("")

    page.get_by_label("Order").select_option("lowest")
    page.locator("[name=min_reward]").fill("0.2")
    expect(page.locator(".groups h3")).to_have_text([f"Step {step}" for step in (1, 2, 3, 4)])
    page.get_by_role("button", name="Clear").click()
    page.get_by_label("Status").select_option("truncated")  # These episodes went on after a turn that was cut off.
    expect(page.locator(".count")).to_have_text("4 episodes in 4 groups")
    page.locator("[name=flag]").select_option("garbled")
    expect(page.locator(".count")).to_have_text("0 episodes in 0 groups")


def test_the_exports_are_of_the_episodes_that_the_filters_find(visit):
    page = visit("first", tab="episodes", min_reward=0.7)
    expect(page.locator(".count")).to_have_text("2 episodes in 2 groups")
    with page.expect_download() as download:
        page.get_by_role("button", name="Export for SFT").click()
    assert [row["messages"][-1]["content"] for row in read_lines(download.value.path())] == ["first at 4", "first at 3"]
    with page.expect_download() as download:
        page.get_by_role("button", name="Export as a block list").click()
    assert len(read_lines(download.value.path())) == 1
    expect(page.locator(".exported")).to_contain_text("Saved 1 task")


def test_the_tasks_that_changed_lead_to_their_first_and_latest_attempt(visit):
    page = visit("first", tab="tasks")
    expect(page.locator(".summary")).to_contain_text("1 better, 1 worse, 1 the same")
    expect(page.locator(".pair tbody tr")).to_have_text(["Question 0sums0 → 1+1", "Question 1sums1 → 0-1"])
    page.get_by_role("link", name="Question 1").click()
    expect(page.locator(".pair .episode .message")).to_contain_text(["held out 1", "held out 4"])
    first, latest = (page.locator(".pair .episode").nth(index).bounding_box() for index in (0, 1))
    assert first["y"] == latest["y"] and first["x"] < latest["x"]


def test_runs_show_their_state_and_times_have_one_unit(visit):
    page = visit(*RUNS, tab="overview")
    expect(page.locator(".run .tag")).to_have_text(["finished", "finished", "live", "killed", "starting", "failed"])
    expect(page.locator(".verdict .problem")).to_have_text("the <b>reward</b> broke")
    visit("first", tab="time")
    times = ["360 s", "40 s", "0 s", "0 s", "0 s", "0 s", "400 s", "7 s"]
    expect(page.locator(".stacks .totals td:last-child")).to_have_text(times)


def test_compare_waits_for_a_starting_run_and_breaks_no_number_on_a_phone(visit):
    page = visit("first", "second", "starting", tab="compare")
    expect(page.locator("tr:has(th.code) > *")).to_have_text(["actor.optim.lr", "1e-06", "1.2345e-05", "not yet known"])
    page.set_viewport_size({"width": 360, "height": 700})
    lines_of = """cells => cells.map(cell => {
        const range = new Range();
        range.selectNodeContents(cell);
        return Math.round(range.getBoundingClientRect().height / 17);
    })"""
    try:
        assert set(page.locator("td:not(.muted)").evaluate_all(lines_of)) == {1}
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
    finally:
        page.set_viewport_size({"width": 1100, "height": 600})
