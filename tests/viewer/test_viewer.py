"""`verl-lite view`: one server and one Chromium, on run folders that the product's writers made."""

import contextlib
import dataclasses
import json
import re
import shutil
import socket
import threading
import uuid
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import psutil
import pytest
import yaml
from playwright.sync_api import expect

from tests.support.config import ROOT, make_config
from tests.support.logged_runs import group, log_step, new_run, played, turn
from tests.support.planted import ARGUMENTS, COMMAND_VARIABLE, SECRETS, leaks, planted_settings
from tests.support.viewer import browsing, click_point, serving, show
from verl_lite.cli.main import main
from verl_lite.core.errors import RunError
from verl_lite.offline.viewer.curves import chart_of
from verl_lite.offline.viewer.groups import read_group
from verl_lite.offline.viewer.runs import open_runs
from verl_lite.offline.viewer.search import Filter

in_chromium = pytest.mark.needs("chromium")
MARKUP = "<img src=x onerror=alert(1)><a href='x'>y"
CONFIG = make_config({"algorithm.length_penalty.enable": True, "reward.gar.enable": True})
TIMES = {"timing_s/step": 10, "timing_s/gen": 5, "timing_s/update_actor": 3, "timing_s/group/rollout": 40}
RUNS = ("mix", "other", MARKUP, "live", "modes", "old")


def write_mix(folder):
    for step in (1, 2):
        rates = {"dynsam/avg@n": 0.25 * step, "source/sums/dynsam/avg@n": 0.1, "source/openai/gsm8k/dynsam/avg@n": 0.9}
        folder.append_metrics(step, rates | TIMES | {"timing_s/testing": 2} if step == 2 else rates | TIMES)
    turns = turn(0, 0, flags=["unknown_tool"], penalty="mask"), turn(0, 1, 1, flags=["repetition"], penalty="shape")
    first = group(1, played(1, *turns, turn(1), quality=0.5), played(1), played(1, hack="peeked"), played(None))
    log_step(folder, CONFIG, 1, group(0, played(0.2), played(0.4)))
    others = group(2, played(0), played(0.7), source="openai/gsm8k")
    log_step(folder, CONFIG, 2, first, others, rejected=[group(3, played(1), played(1))])


def write_modes(folder):
    def criticise(item):
        item.advantage, item.teacher_kl = 0.125, 0.75

    modes = {"algorithm.adv_estimator": "gae"}, {"distill.teacher": "t"}, {"actor.policy_loss.loss_mode": "sft"}
    for step, overrides in enumerate([*modes, modes[0]], 1):
        log_step(folder, make_config(overrides), step, group(0, played(1)), after_planning=criticise)
    folder.append_metrics(3, {"actor/sft_loss": 2.5})


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    folders = {name: new_run(root / name, CONFIG) for name in RUNS[:-1]}
    shutil.copytree(ROOT / "tests/fixtures/format_1/run", root / "old", ignore=shutil.ignore_patterns("checkpoints"))
    write_mix(folders["mix"])
    write_modes(folders["modes"])
    folders["other"].write_config(make_config({"algorithm.length_penalty.enable": True, "trainer.run_dir": MARKUP}))
    folders["other"].append_metrics(1, {"dynsam/avg@n": 0.75})
    folders[MARKUP].append_metrics(1, {MARKUP: 1, f"val-core/{MARKUP}/acc/mean@1": 0.5} | TIMES)
    written = {"text": f"{MARKUP}\ud800", "question": MARKUP}
    episodes = played(1, turn(0), turn(0), hack=MARKUP, **written), played(0.5, **written), played(None, **written)
    log_step(folders[MARKUP], CONFIG, 1, group(0, *episodes, source=MARKUP))

    with serving(*(root / name for name in RUNS), python=("-X", "importtime")) as viewer:
        viewer.folders = folders
        yield viewer


@pytest.fixture(scope="module")
def loaded(served):
    with browsing(served) as (page, faults):
        page.goto(served.address(tab="compare"))
        yield page, faults


@pytest.fixture
def visit(loaded, served):
    page, faults = loaded
    ids = served.ids()

    def go(*runs, **state):
        hidden = ",".join(ids[name] for name in RUNS if name not in runs)
        return show(page, **{"tab": "curves", "hide": hidden, "run": ids[runs[0]]} | state)

    yield go
    found, faults[:] = faults[:], []
    assert not found


def plotted(page):
    return page.evaluate("[...document.querySelectorAll('.plot')].map(plot => plot.data?.map(trace => trace.y))")


def expect_row(page, index, *cells):
    expect(page.locator(".credit tbody tr").nth(index).locator("td")).to_have_text(list(cells))


@in_chromium
def test_curves_are_by_source_in_one_run_and_by_run_in_several(visit):
    page = visit("mix", metric="dynsam")
    expect(page.locator(".legend > span")).to_have_text(["whole run0.5", "sums0.1", "openai/gsm8k0.9"])
    expect(page.locator(".scatterlayer .trace")).to_have_count(3)
    assert plotted(page) == [[[0.25, 0.5], [0.1, 0.1], [0.9, 0.9]]]
    page.get_by_role("button", name="other").click()
    expect(page.locator(".legend > span")).to_have_text(["mix0.5", "other0.75"])
    page.get_by_label("Source").select_option("openai/gsm8k")
    expect(page.locator(".legend > span")).to_have_text(["mix · openai/gsm8k0.9", "other0.75"])

    page.get_by_role("link", name="Compare").click()
    expect(page.locator("tr", has_text="Pass rate").locator("td")).to_have_text(["0.25 → 0.5", "0.75 → 0.75"])
    expect(page.locator("th.code")).to_have_text(["reward.gar.enable", "trainer.run_dir"])


@in_chromium
def test_a_click_on_a_curve_opens_that_steps_episodes(visit):
    page = visit("mix", metric="dynsam")
    expect(page.locator(".scatterlayer .trace")).to_have_count(3)
    click_point(page, page.locator(".scatterlayer .point").first)
    expect(page.locator(".groups h3")).to_have_text(["Step 1"])


@in_chromium
def test_the_parts_of_the_time_add_up_and_leave_out_the_overlapping_groups(visit):
    page = visit("mix", tab="time")
    shares = ["50.0%", "30.0%", "0.0%", "10.0%", "0.0%", "10.0%"]
    expect(page.locator(".totals td", has_text="%")).to_have_text(shares)
    expect(page.locator(".totals tr").last).to_have_text("2 steps, at 360 an hour20 s")


@in_chromium
def test_a_group_shows_its_turns_and_how_each_score_became_its_advantage(visit):
    page = visit("mix", tab="episodes", group="2/1")
    stages = ["Graded", "− Length penalty", "Reward", "− Baseline", "Relative", "Quality f", "After GAR", "Advantage"]
    expect(page.locator(".credit thead th")).to_have_text(
        ["", "Tokens", "Score", *stages, "× Clean turns", "× Shaped turns"]
    )
    expect_row(page, 0, "6", "1", "1", "0.079", "0.921", "0.64", "+0.281", "0.5", "+0.18", "+0.18", "1.21", "0")
    expect_row(page, 3, "3", "error: no score, so it is left out")
    first, second = page.locator(".episode").nth(0), page.locator(".episode").nth(1)
    headings = [
        "Turn 12 tokens maskedunknown_toolv0",
        "result of Done",
        "Turn 23 tokens shapedrepetition1 by v0, 2 by v1",
    ]
    expect(first.locator(".role")).to_have_text([*headings, "result of Done", "Turn 31 token trainedv1"])
    expect(first.locator(".call").first).to_contain_text("n: 12345678901234567891")
    assert first.bounding_box()["y"] == second.bounding_box()["y"]


@in_chromium
def test_a_critic_a_teacher_sft_and_an_older_log_are_each_told_as_they_are(visit):
    for step, cells in enumerate([("1", "1", "+0.125"), ("1", "-0.75"), (), ("1", "1", "pending")], 1):
        expect_row(visit("modes", tab="episodes", group=f"{step}/0"), 0, "3", *cells)
    expect_row(page := visit("old", tab="episodes", group="1/2"), 0, "10", "0.088", "0.088", "-0.182")
    expect(page.locator(".episode .role")).to_have_text(["assistant"] * 2)


@in_chromium
def test_filters_find_groups(visit):
    page = visit("mix", tab="episodes")
    found = page.locator(".groups .about span:last-child")
    expect(found).to_have_text(["#1", "#2", "filtered · #3", "#0"])
    page.locator("[name=max_reward]").fill("0.3")
    expect(found).to_have_text(["#1", "#2", "#0"])
    page.locator("[name=first_step]").fill("2")
    expect(found).to_have_text(["#1", "#2"])
    page.get_by_label("Source").select_option("openai/gsm8k")
    expect(found).to_have_text(["#2"])
    expect(page.locator(".episode.dimmed h3")).to_have_text([re.compile("Episode 2")])
    page.get_by_label("Status").select_option("error")
    expect(page.locator(".group")).to_have_text("No episode matches the filters.")


@in_chromium
def test_markup_in_outputs_and_names_stays_text(visit):
    for state, selector in [
        ({"tab": "episodes"}, ".call b"),
        ({"tab": "compare"}, "td.code"),
        ({"tab": "time"}, "figcaption"),
        ({"tab": "overview"}, ".verdict h2"),
        ({"tab": "episodes", "text": MARKUP}, ".groups mark"),
        ({"tab": "curves", "metric": "<img"}, "figcaption"),
        ({"tab": "curves", "metric": "val-"}, ".legend"),
    ]:
        page = visit(MARKUP, "other", **state)
        expect(page.locator(selector, has_text=MARKUP).first).to_be_visible()
        assert page.locator("img, a[href=x], svg a").count() == 0
    assert "img" not in page.evaluate(
        "JSON.stringify([...document.querySelectorAll('.plot')].map(p => [p.data, p.layout]))"
    )


@pytest.mark.slow
@in_chromium
def test_the_page_follows_a_run_from_before_its_first_step_through_a_resume(visit, served):
    folder, page = served.folders["live"], visit("live", tab="episodes")
    expect(page.locator(".group")).to_have_text("This run has logged no episodes yet.")
    for step in (1, 2):
        log_step(folder, CONFIG, step, group(step, played(0), played(1)))
        folder.append_metrics(step, {"actor/entropy": step})
    expect(page.locator(".groups h3")).to_have_text(["Step 2", "Step 1"])
    expect(visit("live").locator(".legend")).to_have_text(["whole run2"])
    folder.rewind(1)
    folder.append_metrics(2, {"actor/entropy": 7})
    expect(page.locator(".legend")).to_have_text(["whole run7"])
    expect(visit("live", tab="episodes", group="2/2").locator(".group")).to_contain_text("Step 2 has no group 2")


def test_the_server_answers_only_to_its_own_names_and_imports_neither_torch_nor_ray(served):
    def get(path, host="localhost:9000"):
        with contextlib.closing(HTTPConnection(urlsplit(served.url).netloc)) as connection:
            connection.request("GET", path, headers={"Host": host, "Authorization": f"token {served.token}"})
            return connection.getresponse()

    assert "default-src 'none'; script-src 'self';" in get("/").headers["content-security-policy"]
    hosts = {"localhost:9000": 200, "runs.example": 400, "127.0.0.1.example": 400}
    assert {host: get("/api/runs", host).status for host in hosts} == hosts
    assert get("/api/runs/99/groups").status == 404
    for query in ("min_reward=high", "limit=nan", "order=best", "set=other"):
        assert get(f"/api/runs/{served.ids()['mix']}/groups?{query}").status == 400
    assert served.url.startswith("http://127.0.0.1:")
    imported = set(re.findall(r"\| +(\w+)$", served.errors(), re.MULTILINE))
    assert "uvicorn" in imported and imported.isdisjoint({"torch", "ray", "transformers", "plotly"})


def test_nothing_of_a_run_is_served_without_the_token_and_no_other_user_can_find_it(served):
    def get(path, **headers):
        with contextlib.closing(HTTPConnection(urlsplit(served.url).netloc)) as connection:
            connection.request("GET", path, headers=headers)
            return connection.getresponse()

    routes = "settings", "curves", "groups", "groups/1/0", "alarms", "results", "tasks", "tasks/a", "export/sft"
    assert get("/api/runs/any/images/1/a").status == 403
    for path in ("/api/runs", *(f"/api/runs/{served.ids()['mix']}/{route}" for route in routes)):
        wrong = "", "?token=", f"?token={served.token[:-1]}", "?token=%C3%A9"
        assert [get(path + query).status for query in wrong] == [403] * 4
        assert get(path, Cookie=f"token={served.token}").status == get(path, Authorization="token ").status == 403
        allowed = get(f"{path}?token={served.token}")
        assert allowed.status == 200 and "set-cookie" not in allowed.headers
    assert len(served.token) >= 32 and served.token not in " ".join(psutil.Process(served.pid).cmdline())
    assert served.token not in served.errors()


@pytest.mark.slow
@in_chromium
def test_the_browser_keeps_the_token_from_other_ports_and_is_told_when_it_lacks_it(served, loaded):
    heard = []

    class Neighbour(BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(str(self.headers))
            self.send_response(200)
            self.end_headers()

    with contextlib.closing(loaded[0].context.browser.new_page()) as page:
        page.route("**/plotly.js", lambda route: route.fulfill(body="", content_type="text/javascript"))
        page.goto(served.url)
        expect(page.locator("#problems")).to_contain_text("with its token")
        page.goto(f"{served.url}?token={served.token}#tab=compare")
        page.get_by_role("link", name="Episodes").click()
        page.reload()
        expect(page.locator("#connection")).to_have_text("connected")
        with ThreadingHTTPServer(("127.0.0.1", 0), Neighbour) as neighbour:
            threading.Thread(target=neighbour.serve_forever, daemon=True).start()
            address = f"http://127.0.0.1:{neighbour.server_port}/"
            page.evaluate("address => { location.href = address }", address)
            page.wait_for_url(address)
            neighbour.shutdown()
        assert heard and served.token not in "".join(heard) and page.context.cookies() == []


def test_secrets_that_an_earlier_release_stored_are_not_shown(in_memory):
    folder, run = in_memory
    command = f"{COMMAND_VARIABLE} agent {ARGUMENTS}"
    settings = {key: value for key, value in planted_settings().items() if key != "reward.judge.model"}
    config = dataclasses.asdict(
        make_config(settings | {"agent.tools": f"mcp:server {ARGUMENTS}", "agent.command": command})
    )
    folder.write("config.yaml", yaml.safe_dump(config | {"unset": None, "gone": {"key": SECRETS["odd_name"]}}))
    [line] = log_step(folder, CONFIG, 1, group(0, played(1), played(0)))[:1]
    folder.write("episodes/step_1.jsonl", json.dumps(line | {"error": f"{command} {config['reward']}"}) + "\n")
    assert len(leaks(folder.read("config.yaml"))) > 25 and len(leaks(folder.read("episodes/step_1.jsonl"))) > 15

    run.learn_secrets()
    settings, [episode] = run.settings(), run.redacted(read_group(run.logs, "training", 1, 0))
    assert leaks(json.dumps(run.search.slice(Filter(text="--api-key"), "latest", 9))) == []
    assert not any(run.search.slice(Filter(text=SECRETS[name]), "latest", 9)["groups"] for name in leaks(command))
    assert leaks(json.dumps([settings, episode])) == [] and "agent --api-key <agent." in episode["error"]
    assert (settings["agent.tools"], settings["rollout.n"]) == ('["mcp:server <hidden>"]', "8")
    folder.write("config.yaml", f"a: b: {SECRETS['odd_name']}")
    with pytest.raises(RunError, match=r"it is not YAML at line 1$"):
        run.settings()


@pytest.fixture
def in_memory():
    folder = new_run(f"memory://{uuid.uuid4()}", CONFIG)
    yield folder, open_runs([folder.url])[0]
    folder.remove("")


def test_a_half_written_line_waits_and_a_broken_one_is_counted(in_memory):
    folder, run = in_memory
    text = '{"step": 1, "a": null}\n[1]\n{"step": 2, "a": 0.25}\n'
    for end, values in ((-4, [None]), (None, [None, 0.25])):
        folder.write("metrics.jsonl", text[:end])
        assert run.curves.lines(["a"])["a"][0]["values"] == values and run.summary()["curves"]["unreadable"] == 1
    folder.write("metrics.jsonl", '{"step": 1, "a": 3}\n')
    assert run.curves.lines(["a"])["a"][0]["values"] == [3] and run.summary()["curves"]["unreadable"] == 0

    log_step(folder, CONFIG, 1, group(0, played(0), played(1)))
    assert len(read_group(run.logs, "training", 1, 0)) == 2
    folder.write(name := "episodes/step_1.jsonl", "{}\n" + folder.read(name).partition("\n")[2])
    assert len(read_group(run.logs, "training", 1, 0)) == 1
    assert run.search.slice(Filter(), "latest", 9)["unreadable"] == {name: 1}


def test_a_file_that_cannot_be_read_is_reported_under_the_runs_name(tmp_path):
    for name in ("a/run", "b/run"):
        new_run(tmp_path / name, CONFIG)
    (tmp_path / "a/run/metrics.jsonl").mkdir()
    broken, sound = (run.summary() for run in open_runs([f"{tmp_path}/a/run", f"{tmp_path}/b/run/"]))
    assert broken["error"].startswith("cannot read a/run/metrics.jsonl") and sound["curves"]["step"] is None


@pytest.mark.parametrize(
    ("metric", "chart", "source"),
    [
        ("source/a/b/dynsam/passrate/hist9_ratio/3", "dynsam/passrate/hist9_ratio/3", "a/b"),
        ("val-aux/a/b/harness/bash/response_length/mean", "val-aux/harness/bash/response_length/mean", "a/b"),
        ("val-aux/a/b/acc/stderr", "val-aux/acc/stderr", "a/b"),
        ("val-aux/a/b/failed_attempt/seq_rate", "val-aux/failed_attempt/seq_rate", "a/b"),
        ("distill/a/b/kl", "distill/kl", "a/b"),
        ("mixer/all/quota", "mixer/quota", None),
        ("mixer/skipped_sources", "mixer/skipped_sources", None),
    ],
)
def test_a_source_is_found_in_a_metrics_name(metric, chart, source):
    assert chart_of(metric) == (chart, source)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("{root}/run {root}/absent", "RUN_DIR: {root}/absent does not exist"),
        ("{root}", "is not a run folder: it has no config.yaml or metrics.jsonl. Did you mean {root}/run?"),
        ("{root}/run/config.yaml", "{root}/run/config.yaml is not a run folder"),
        ("nowhere://run", "RUN_DIR: cannot use nowhere://run"),
        ("{root}/run --port={port}", "cannot listen on port {port}: it is in use"),
        ("{root}/run --host=", "--host is empty"),
        ("{root}/run --host=192.0.2.1", "--host: cannot listen on 192.0.2.1"),
        ("{root}/run --port=70000", "--port must be from 0 to 65535"),
    ],
)
def test_a_mistake_exits_with_2_and_its_cause(arguments, cause, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("verl_lite.metrics.console.show_messages", lambda: None)  # it would outlast the test
    new_run(tmp_path / "run", CONFIG)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit, match="2"):
        values = {"root": tmp_path, "port": taken.getsockname()[1]}
        main(["view", *arguments.format(**values).split()])
    assert cause.format(**values) in capsys.readouterr().err
