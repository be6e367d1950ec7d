import json
import os

import pytest
import yaml

from tests.support.runs import as_arguments, command, metrics_of, reward, settings
from verl_lite.cli.main import COMMANDS

# Put on every Python process of a run: it refuses and records each attempt to reach beyond loopback.
GUARD = """
import sys

def guard(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        target = arguments[1] if event in ("socket.connect", "socket.sendto") else arguments[:1]
        local = isinstance(target, (str, bytes)) or target[0] in ("127.0.0.1", "::1", "localhost", None)
        with open(JOURNAL, "a") as file:
            print("local" if local else f"outside {target}", file=file)
        if not local:
            raise OSError("refused by the test")

sys.addaudithook(guard)
"""


@pytest.mark.slow
def test_a_multirun_starts_its_own_ray_contacts_nothing_and_leaves_home_alone(model_path, tmp_path):
    for name in ("home", "guard", "mine/extra"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "guard/sitecustomize.py").write_text(f"JOURNAL = {str(tmp_path / 'journal')!r}\n{GUARD}")
    (tmp_path / "mine/extra/short.yaml").write_text("# @package _global_\nrollout:\n  max_staleness: 0\n")
    environment = os.environ | {"HOME": str(tmp_path / "home"), "PYTHONPATH": str(tmp_path / "guard")}
    arguments = [*as_arguments(settings(tmp_path, model_path("dense"))), "trainer.seed=0,1", "+extra=short"]
    result = command(
        "train", "--multirun", "--config-dir", tmp_path / "mine", *arguments, cwd=tmp_path, env=environment
    )
    assert result.returncode == 0, result.stderr

    first, second = (metrics_of(tmp_path / f"run/job_{job}") for job in (0, 1))
    assert [line["partial/max_staleness"] for line in first + second] == [0] * 6
    assert first[0]["critic/score/mean"] != second[0]["critic/score/mean"]
    assert set((tmp_path / "journal").read_text().splitlines()) == {"local"}
    assert list((tmp_path / "home").iterdir()) == []


@pytest.mark.slow
def test_cfg_job_prints_the_config(tmp_path):
    result = command("train", "recipe=arithmetic", "rollout.n=3", "--cfg", "job", cwd=tmp_path)
    config = yaml.safe_load(result.stdout)
    assert (config["rollout"]["n"], config["data"]["max_response_length"]) == (3, 16)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_help_imports_neither_torch_nor_ray():
    result = command("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "check" in result.stdout and "verl_lite.cli.main" in imported
    assert not imported & {"torch", "ray", "transformers", "hydra"}


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_of_a_command_imports_neither_torch_nor_ray(name):
    result = command(name, "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.stdout.startswith("usage: verl-lite") and "verl_lite.cli.main" in imported
    assert not imported & {"torch", "ray", "transformers"}


@pytest.mark.slow
def test_score_prints_a_line_for_each_row_in_order_and_nothing_else(tmp_path):
    responses = ["__import__('time').sleep(0.3) or 0.25", "1 / 0", "spin", "{'score': 1, 'acc': 1}"]
    rows = [{"response": response, "pid_file": str(tmp_path / "pids")} for response in responses]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = command("score", tmp_path / "rows.jsonl", f"reward.fn='{reward('scripted')}'", "reward.timeout_s=2")
    assert result.returncode == 0, result.stderr
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(line["score"], line["status"]) for line in lines] == [
        *((0.25, "ok"), (0, "error"), (0, "timeout"), (1, "ok"))
    ]


@pytest.mark.slow
def test_score_names_a_row_without_a_response(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"response": "1", "answer": "1"}\n{"answer": "1"}')
    result = command("score", tmp_path / "rows.jsonl", "reward.fn=math")
    assert (result.returncode, result.stdout) == (2, "") and "row 2: the field response" in result.stderr
