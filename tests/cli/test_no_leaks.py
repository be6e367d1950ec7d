"""Real commands with over thirty planted secrets, whose plug-ins print and quote them."""

import contextlib
import sys
from pathlib import Path
from urllib.request import urlopen

import pytest
import ray
import yaml
from omegaconf import OmegaConf

from tests.support import notes_server, planted
from tests.support.planted import ARGUMENTS, COMMAND_VARIABLE, ENVIRONMENT, leaks, leaks_under, planted_settings
from tests.support.runs import episodes_of, in_process, metrics_of, quick_ray, read_lines, settings
from tests.support.viewer import serving
from verl_lite.config.sources import parse_config
from verl_lite.offline.evaluation.files import EvalFiles
from verl_lite.preflight.settings.compose import compose


def pages_of(run):
    """Return all that the viewer tells of a run."""
    group = episodes_of(run, 1)[0]["sample_id"]
    routes = "settings", "curves", "alarms", "results", "groups", f"groups/1/{group}", "export/sft", "export/tasks"
    with serving(run) as viewer:
        [run_id] = viewer.ids().values()
        paths = "", *(f"/{run_id}/{route}" for route in routes)
        addresses = [f"{viewer.url}api/runs{path}?token={viewer.token}" for path in paths]
        return b"".join(urlopen(address, timeout=60).read() for address in addresses)


@pytest.mark.slow
def test_no_secret_reaches_a_file_page_tracker_or_log_and_the_run_resumes(agent_model, tmp_path, monkeypatch, capfd):
    for name in ("mine/job", "out"):
        (tmp_path / name).mkdir(parents=True)
    out, run = tmp_path / "out", tmp_path / "out/run/job_0"
    for name, value in (ENVIRONMENT | {"WANDB_CACHE_DIR": str(out), "WANDB_CONFIG_DIR": str(out)}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(out)
    own = {
        "reward.fn": f"{planted.__file__}:spilling_reward",
        "agent.tools": f"mcp:env {COMMAND_VARIABLE} {sys.executable} {notes_server.__file__} {ARGUMENTS}",
        "agent.max_turns": 1,
        "rollout.max_staleness": 0,
        "data.train_batch_size": 1,
        "trainer.total_training_steps": 1,
        "trainer.run_dir": str(out / "run"),
        "trainer.logger": ["console", "wandb", "tensorboard"],
    }
    job = OmegaConf.create()
    for key, value in settings(tmp_path, agent_model(), planted_settings() | own).items():
        OmegaConf.update(job, key, value)
    (tmp_path / "mine/job/planted.yaml").write_text("# @package _global_\n" + OmegaConf.to_yaml(job))
    typed = f"+reward.kwargs.typed={planted.SECRETS['odd_name']}"
    arguments = ["--config-dir", tmp_path / "mine", "+job=planted", typed]

    assert in_process("check", *arguments) == 0
    with quick_ray():
        assert in_process("train", "--multirun", *arguments) == 0
        assert in_process("train", *arguments, f"trainer.run_dir={run}", "trainer.total_training_steps=2") == 0
        logs = Path(ray._private.worker._global_node.get_logs_dir_path())
    printed = "".join(capfd.readouterr())

    assert [line["step"] for line in metrics_of(run)] == [1, 2]
    assert yaml.safe_load((run / "configs/1_until_step_1.yaml").read_text())["trainer"]["total_training_steps"] == 1
    assert any(run.glob("wandb/offline-*/*.wandb")) and any(run.glob("tensorboard/events.*"))
    assert "calling with {" in printed and "cannot log <agent.env_kwargs.account> out" in printed
    errors = [line["error"] for step in (1, 2) for line in episodes_of(run, step) if line["error"]]
    assert errors and "<reward.kwargs.accessToken>" in errors[0] and "${PLANTED_E}" in errors[0]
    assert (leaks(printed), leaks_under(out), leaks_under(logs), leaks(pages_of(run))) == ([], {}, {}, [])


def test_an_evaluation_redacts_its_episodes_and_leaves_a_conversation_with_a_secret_out(tmp_path, caplog):
    own = {"model.path": "m", "trainer.run_dir": str(tmp_path), "eval.sft_file": str(tmp_path / "sft.jsonl")}
    config = parse_config(compose(own | {"sandbox.variables": {"DB": planted.SECRETS["variable"]}}))
    with contextlib.ExitStack() as stack:
        files = EvalFiles(config, stack)
        for text in ("Done", f"DB={planted.SECRETS['variable']}"):
            files.add_episode({"response": text}, images=[])
            files.add_sft({"messages": [{"role": "assistant", "content": text}]})
    assert [line["response"] for line in read_lines(tmp_path / "eval/1/episodes.jsonl")] == [
        "Done",
        "DB=<sandbox.variables.DB>",
    ]
    assert [line["messages"][0]["content"] for line in read_lines(tmp_path / "sft.jsonl")] == ["Done"]
    assert leaks_under(tmp_path) == {} and "1 conversations hold a secret" in caplog.text
