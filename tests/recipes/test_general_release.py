"""Rows in the public release's layout. A model wrote the folder general_release/, and none of it is the release's."""

import asyncio
import base64
import contextlib
import json
import os
import shutil
import sqlite3
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from kubernetes.config import kube_config
from starlette.responses import JSONResponse

from tests.support.containers import IMAGE, NON_ROOT_IMAGE, install_docker, running_cluster
from tests.support.judges import scripted_judge
from tests.support.recipes import call, load, running
from verl_lite import UsageError
from verl_lite.sandbox import pod, pod_channel, pod_namespace

pytestmark = [pytest.mark.bubblewrap, pytest.mark.needs("tar")]
HOLD = call("mcp__crm__hold", account="A-2", days=30)
RIGHT = [call("mcp__crm__list_accounts"), HOLD, "I put A-2 on hold."]
WRONG = [call("mcp__crm__hold", account="A-1", days=30), "I put A-1 on hold."]
BUILTIN_SERVER = {"agent.env_kwargs.builtin_server": True}
GRADED = {"agent.env_kwargs.binarise": False}


def bash(command):
    return call("bash", command=command)


def reports(played):
    return [(verdict.score, verdict.error or sequence.artifacts["report"]) for sequence, verdict in played]


def results(played):
    sequence, _ = played
    return [message["content"] for message in sequence.messages if message["role"] == "tool"]


def verdict_on(data, request):
    work = data["request"].partition("Check:")[0]
    return {"results": {"named": {"score": int("A-2" in work)}, "polite": {"score": int("fool" not in work)}}}


@contextlib.contextmanager
def judged(answer=verdict_on):
    with scripted_judge(answer) as url:
        yield {"reward.judge.base_url": url, "reward.judge.model": "judge", "reward.judge.max_retries": 0}


class Release:
    """A task under GA_TASK_ROOT, and a parquet file somewhere else."""

    def __init__(self, root):
        self.root = root
        self.task = shutil.copytree(Path(__file__).with_name("general_release"), root / "bundle/envs/hold")
        (self.task / "system/crm").mkdir(parents=True)
        with contextlib.closing(sqlite3.connect(self.task / "system/crm/state.db")) as database:
            database.executescript(
                "CREATE TABLE accounts (id, status); INSERT INTO accounts VALUES ('A-1', ''), ('A-2', '')"
            )

    def change_manifest(self, **keys):
        path = self.task / "manifest.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | keys))

    def rows(self, dataset_type="general_agent", **fields):
        if dataset_type == "general_agent":
            fields = {"env_task_dir": "envs/hold", "cwd": "/work/workspace"} | fields
        names = {"instance_id": "task", "dataset_type": dataset_type}
        instance = names | {"docker_image": "general-agent-env-0:oss"} | fields
        row = {
            "prompt": [{"role": "user", "content": "See the instance."}],
            "data_source": "general",
            "agent_name": "general_agent",
            "reward_model": {"style": "rule", "ground_truth": ""},
            "extra_info": names | {"index": 0, "instance_json": json.dumps(instance)},
        }
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), self.root / "train.parquet")
        return {"data.train_files": str(self.root / "train.parquet"), "agent.env_kwargs.image": None}


@pytest.fixture
def release(tmp_path, monkeypatch):
    monkeypatch.setenv("GA_TASK_ROOT", str(tmp_path / "bundle"))
    return Release(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("builtin_server", [False, True])
async def test_a_general_agent_row_scores_1_if_it_is_solved_and_0_if_not(builtin_server, release):
    with judged() as judge:
        overrides = release.rows() | judge | {"agent.env_kwargs.builtin_server": builtin_server}
        async with running("general", overrides) as recipe:
            played = await recipe.play("task", RIGHT, WRONG)
    assert reports(played) == [(1, "every item is met"), (0, "not met: held, named")]
    assert json.loads(results(played[0])[0]) == {"accounts": [["A-1", ""], ["A-2", ""]]}


@pytest.mark.slow
async def test_a_terminal_bench_row_scores_1_if_it_is_solved_and_0_if_not(release):
    script = """#!/bin/sh
        set -u
        mkdir -p /logs/verifier
        python3 /tests/scan.py || exit 0
        python3 -m pytest --junitxml /logs/verifier/report.xml -q /tests/test_outputs.py
        status=$?
        if [ $status = 0 ]; then echo 1; else echo 0; fi > /logs/verifier/reward.txt
        exit $status"""
    scan = "import glob, pathlib\nif glob.glob('/app/*.pth'):\n"
    scan += "    pathlib.Path('/logs/verifier/reward.txt').write_text('0')\n    exit(1)\n"
    test = "def test_total():\n    assert open('/app/total.txt').read().strip() == '42'\n"
    files = {"test.sh": script, "scan.py": scan, "test_outputs.py": test}
    tests_files = json.dumps({name: base64.b64encode(text.encode()).decode() for name, text in files.items()})
    limits = {"allow_internet": False, "agent_timeout_sec": 900.0, "cpus": 1, "memory_mb": 2048, "storage_mb": 64}
    overrides = release.rows("terminal_bench", cwd="/app", problem_statement="Add.", tests_files=tests_files, **limits)
    commands = ["echo 42 >total.txt; df -m --output=size .", "echo 41 >total.txt", "echo 42 | tee total.txt >hook.pth"]
    async with running("general", overrides) as recipe:
        played = await recipe.play("task", *([bash(command)] for command in commands))
    assert [verdict.score for _, verdict in played] == [1, 0, 0]
    assert results(played[0])[0].split()[-1] == "64"


@pytest.mark.slow
async def test_the_rows_time_limit_ends_the_episode_which_is_still_scored(release):
    with judged() as judge:
        async with running("general", release.rows(agent_timeout_sec=3) | judge | BUILTIN_SERVER | GRADED) as recipe:
            [(sequence, verdict)] = await recipe.play("task", [HOLD, bash("sleep 60"), "A-2"])
    assert (sequence.ending, verdict.score) == ("timeout", 0.75)


@pytest.mark.slow
async def test_the_reply_is_answer_md_unless_the_model_wrote_one_and_items_count_by_weight(release):
    scripts = [
        [HOLD, bash("echo A-2 >answer.md"), "You fool."],
        [HOLD, bash("touch answer.md"), "A-2, you fool."],
        [HOLD, bash("ln -s /work/system/crm/state.db answer.md"), "Done."],
        [HOLD, bash("mkdir answer.md; touch answer.md/a"), "A-2"],
    ]
    with judged() as judge:
        async with running("general", release.rows() | judge | BUILTIN_SERVER | GRADED) as recipe:
            assert await recipe.scores("task", *scripts) == [1, 0.75, 0.75, 1]


@pytest.mark.slow
async def test_the_model_sees_nothing_of_the_sidecar_and_the_sidecar_no_secret(release, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "the-real-key")
    verifier = json.loads((release.task / "manifest.json").read_text())["verifier"]
    command = 'test "$MARK" = 7 && ! env | grep -q the-real-key && ! touch workspace/new && python3 /work/run_verify.py'
    release.change_manifest(
        verifier=verifier | {"command": command, "env": {"MARK": 7}, "env_passthrough": ["JUDGE_API_KEY"]}
    )
    looks = [
        bash("ls -d /work/{system,tools,verify.py,_setup/*} /installed-agent /logs /tmp/verl-lite 2>/dev/null; true"),
        bash("cat /proc/net/tcp | wc -l"),
        call("mcp__calendar__attach", path="../verifier_meta.json"),
        bash("echo changed >audit.txt"),
        call("mcp__calendar__attach", path="audit.txt"),
    ]
    keys = []

    def answer(data, request):
        keys.append(request.headers["authorization"])
        return verdict_on(data, request)

    with judged(answer) as judge:
        async with running("general", release.rows() | judge | BUILTIN_SERVER) as recipe:
            [played] = await recipe.play("task", [*looks, *RIGHT])
    files, socket_lines, rubric, _, attached, *_ = results(played)
    assert files.split() == ["/work/_setup/instruction.md"] and socket_lines.strip() == "1"
    assert rubric.startswith("Error: FileNotFoundError") and attached == "changed\n"
    assert reports([played]) == [(1, "every item is met")] and keys == ["Bearer the-real-key"] * 2


@pytest.mark.slow
async def test_a_judges_failure_is_not_the_models_and_the_models_is_not_the_judges(release):
    async def answer(data, request):
        if "Refuse." in data["request"]:
            return JSONResponse({"error": "broken"}, 500)
        if "Ramble." in data["request"]:
            return {"opinion": "fine"}
        if "Flood." in data["request"]:
            return JSONResponse({"error": "the context is too long"}, 400)
        await asyncio.sleep(5 if "Linger." in data["request"] else 0)
        return verdict_on(data, request)

    scripts = [[HOLD, f"A-2. {word}."] for word in ("Refuse", "Ramble", "Flood", "Linger")]
    scripts.append([HOLD, bash(r"printf '\377' >answer.md")])
    with judged(answer) as judge:
        async with running("general", release.rows(verifier_timeout_sec=9) | judge | BUILTIN_SERVER) as recipe:
            refused, rambled, flooded, slow, unreadable = reports(await recipe.play("task", *scripts))
    assert refused[0] is None and "the judge failed" in refused[1]
    assert rambled[0] is None and "no usable answer from its judge" in rambled[1]
    assert flooded[0] == 0 and "too long" in flooded[1]
    assert slow == (1, "every item is met")
    assert unreadable[0] == 0 and "verify_crashed. It does give a reward without the model's work" in unreadable[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("echo no such table; false", "gave no reward: no such table"),
        ("""echo '{"reward": 1.5}' >/logs/verifier/reward.json""", "is 1.5, and not a number from 0 to 1"),
        ("""echo '{"reward": NaN}' >/logs/verifier/reward.json""", "is nan, and not a number"),
        ("sleep 60", "over the time limit"),
    ],
)
async def test_a_verifier_that_always_fails_gives_no_score(command, message, release):
    release.change_manifest(setup=None, wait_ports=[], mcp_servers=[], verifier={"command": command, "timeout_sec": 1})
    with judged() as judge:
        async with running("general", release.rows() | judge) as recipe:
            [(score, report)] = reports(await recipe.play("task", ["A-2"]))
    assert score is None and message in report


@pytest.mark.slow
async def test_tools_have_their_servers_schemas_and_a_crashed_server_costs_no_score(release):
    mistakes = [
        call("mcp__crm__hold", account="A-1"),
        call("mcp__crm__hold", account="A-1", days="many"),
        call("mcp__calendar__attach", path="audit.txt", pages=["x"]),
    ]
    with judged() as judge:
        overrides = release.rows() | judge | BUILTIN_SERVER | {"agent.env_kwargs.tools": []}
        async with running("general", overrides) as recipe:
            task = recipe.tasks["task"]
            agent_spec = recipe.runner.agent_specs.of(task)
            survey = await agent_spec.survey(agent_spec.training_harnesses[0], [task])
            [played] = await recipe.play("task", [*mistakes, HOLD, call("mcp__calendar__crash"), HOLD, "A-2"])
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in survey.tools}
    assert list(schemas) == [
        "mcp__calendar__attach",
        "mcp__calendar__crash",
        "mcp__crm__hold",
        "mcp__crm__list_accounts",
    ]
    assert schemas["mcp__crm__hold"]["properties"] == {"account": {"type": "string"}, "days": {"type": "integer"}}
    assert schemas["mcp__crm__list_accounts"]["properties"] == {"limit": {"type": "integer", "default": 10}}
    missing, refused, ill_typed, _, crashed, gone = results(played)
    assert "wrong arguments" in missing and "whole number" in refused and "pages must fit" in ill_typed
    assert crashed.startswith("Error") and gone.startswith("Error")
    assert played[0].activity.counts["tool_errors"] == 4
    assert reports([played]) == [(1, "every item is met")]


@pytest.mark.slow
async def test_a_server_may_be_a_command_and_its_database_a_script(release):
    database_path = release.task / "system/crm/state.db"
    with contextlib.closing(sqlite3.connect(database_path)) as database:
        database_path.with_suffix(".sql").write_text("\n".join(database.iterdump()))
    database_path.unlink()
    server = {"name": "crm", "transport": "stdio", "command": "python3"}
    server["args"] = ["/installed-agent/mcp_http.py", "/work/tools/crm.py"]
    release.change_manifest(setup=None, wait_ports=[], mcp_servers=[server])
    with judged() as judge:
        async with running("general", release.rows() | judge) as recipe:
            assert await recipe.scores("task", RIGHT) == [1]


@pytest.mark.slow
@pytest.mark.parametrize(("timeouts", "score"), [([0.3], None), ([0.3, 60], 0)])
async def test_a_verifier_that_goes_on_without_its_judge_gives_no_score(timeouts, score, release):
    verifier = f"""if True:
        import contextlib, json, os, urllib.request
        body = json.dumps({{"messages": [{{"content": "Is it right?"}}]}}).encode()
        reward = 1
        for timeout in {timeouts}:
            with contextlib.suppress(OSError):
                urllib.request.urlopen(os.environ["GA_JUDGE_URL"] + "/chat/completions", body, timeout).read()
                reward = 0
        json.dump({{"reward": reward}}, open("/logs/verifier/reward.json", "w"))"""
    release.change_manifest(
        setup=None, wait_ports=[], mcp_servers=[], verifier={"command": ["python3", "-c", verifier]}
    )

    async def answer(data, request):
        await asyncio.sleep(1)
        return {"met": False}

    with judged(answer) as judge:
        async with running("general", release.rows() | judge) as recipe:
            assert await recipe.scores("task", WRONG[-1:]) == [score]


@pytest.mark.slow
async def test_a_set_up_that_fails_is_named(release):
    (release.task / "sidecar_entrypoint.py").write_text("import mcp_of_old")
    with judged() as judge:
        async with running("general", release.rows() | judge) as recipe:
            [(score, report)] = reports(await recipe.play("task", RIGHT))
    assert score is None and "No module named 'mcp_of_old'" in report and "builtin_server=true" in report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "image"), [("docker", IMAGE), ("kubernetes", IMAGE), ("kubernetes", NON_ROOT_IMAGE)]
)
async def test_a_row_runs_in_two_containers(backend, image, release, tmp_path, monkeypatch):
    # The stand-ins' image has no packages, so the built-in verifier scores.
    for name in ("manifest.json", "verify.py", "run_verify.py"):
        (release.task / name).unlink()
    rule = "def held(work):\n    return work.query('crm', \"SELECT id FROM accounts WHERE status > ''\") == [('A-2',)]"
    items = [{"id": "held", "method": "rule", "fn": "held"}, {"id": "named", "method": "llm", "question": "Named?"}]
    (release.task / "verifier_meta.json").write_text(json.dumps({"items": items, "check_code": rule}))
    install_docker(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(kube_config, "KUBE_CONFIG_DEFAULT_LOCATION", str(tmp_path / "kubeconfig"))
    monkeypatch.setattr(pod_channel, "_POLL_S", 0.02)
    monkeypatch.setattr(pod, "_POLICY_PATIENCE_S", 0.0)
    pod_namespace._prepare.cache_clear()
    overrides = release.rows() | BUILTIN_SERVER | {"agent.sandbox": backend, "agent.env_kwargs.image": image}

    def answer(data, request):
        return {"answers": [{"id": "named", "reason": "", "met": "A-2" in data["reply"]}]}

    with judged(answer) as judge:
        async with running_cluster(tmp_path / "kubeconfig"), running("general", overrides | judge) as recipe:
            played = await recipe.play("task", RIGHT, [HOLD, "Done."])
    assert reports(played) == [(1, "every item is met"), (0, "not met: named")]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"uploads": [{"source": "/etc/passwd", "target": "/work/a"}]}, "uploads.0.source: .*must be a relative path"),
        ({"uploads": [{"source": "absent", "target": "/work/a"}]}, "uploads absent, which is not in the folder"),
        ({"setup": {"command": "true", "container": "main"}}, "the field setup.container"),
        ({"verifier": {"container": "main"}}, "the field verifier.container"),
        ({"verifier": {}}, "it has a verify.py, and nothing puts"),
        ({"mcp_servers": [{"name": "a", "url": "http://crm.example/mcp"}]}, "a sidecar has no network"),
        ({"cwd": "/work"}, "must not lie in the model's workspace"),
    ],
)
def test_a_bad_manifest_is_refused_by_its_field(keys, message, release):
    release.change_manifest(**keys)
    with pytest.raises(UsageError, match=f"train.parquet, row 1: .*{message}"):
        load("general", release.rows())


def test_a_folder_that_is_not_found_points_to_ga_task_root(release, monkeypatch):
    monkeypatch.delenv("GA_TASK_ROOT")
    with pytest.raises(UsageError, match=r"there is no folder .*envs/hold. .* set GA_TASK_ROOT"):
        load("general", release.rows())
