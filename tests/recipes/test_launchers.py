import logging
import os
import subprocess

import pytest

from scripts.dry_run.ladder import LAUNCHERS
from tests.support.config import ROOT
from verl_lite.preflight.settings.checks import training_config
from verl_lite.preflight.settings.compose import compose


@pytest.fixture
def launch(tmp_path):
    """The config that a launcher's arguments give, from a copy of the scripts beside a program that prints them."""
    subprocess.run(["cp", "-r", ROOT / "scripts", tmp_path], check=True)
    program = tmp_path / ".venv/bin/verl-lite"
    program.parent.mkdir(parents=True)
    program.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    program.chmod(0o755)

    def run(name, *arguments, **variables):
        line, environment = [tmp_path / f"scripts/{name}.sh", *arguments], {"PATH": os.defpath} | variables
        train, *overrides = subprocess.run(
            line, env=environment, check=True, capture_output=True, text=True
        ).stdout.splitlines()
        assert train == "train"
        return overrides if "--cfg" in arguments else training_config(compose(overrides))

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("code", (8, 64, 16, 1e-6, 262_144, 500, 2, 1, 0.95, 20)),
        ("cyber", (8, 64, 16, 1e-6, 262_144, 300, 8, 1, 1, -1)),
        ("general", (4, 64, 8, 2e-6, 262_144, 500, 0, 1, 0.95, -1)),
        ("visual", (8, 32, 8, 1e-6, 262_144, 64, 4, 0.6, 0.95, 20)),
        ("music", (8, 32, 8, 1e-6, 116_384, 1, 4, 1, 1, -1)),
    ],
)
def test_a_launcher_has_the_releases_defaults_and_a_local_form(name, expected, launch):
    config = launch(name)
    data, rollout = config.data, config.rollout
    sizes = config.trainer.nnodes, data.train_batch_size, rollout.n, config.actor.optim.lr
    lengths = data.max_prompt_length + data.max_response_length, config.agent.max_turns, rollout.max_staleness
    assert (*sizes, *lengths, rollout.temperature, rollout.top_p, rollout.top_k) == expected
    [rung] = [rung for rung in LAUNCHERS if rung.label == f"{name}.sh"]  # The dry run must have the same sizes.
    assert (*rung.overrides.values(), rung.longest) == (*sizes[:3], lengths[0])
    local = launch(name, LOCAL="1")
    assert local.trainer.nnodes == 1 and local.trainer.n_gpus_per_node <= 1 and "135M" in local.model.path
    assert f"/recipes/{name}/" in local.agent.env


def test_variables_win_over_the_defaults_and_arguments_over_both(launch):
    odd = "/models/it's a, b=c"
    variables = {"MODEL_PATH": odd, "TRAIN_DATA": "[a.parquet,b.parquet]", "VAL_DATA": "v.parquet", "N": "4"}
    variables |= {
        "TRAIN_NNODES": "2",
        "NGPUS_PER_NODE": "4",
        "ROLLOUT_TP": "2",
        "TRAIN_BATCH_SIZE": "6",
        "TOTAL_STEPS": "7",
    }
    config = launch(
        "general", "data.train_batch_size=3", JUDGE_BASE_URL="http://localhost:1/v1", JUDGE_MODEL="m", **variables
    )
    assert (config.model.path, config.data.train_files, config.data.val_files) == (
        odd,
        ["a.parquet", "b.parquet"],
        ["v.parquet"],
    )
    assert (config.rollout.n, config.rollout.tensor_model_parallel_size, config.data.train_batch_size) == (4, 2, 3)
    assert (config.trainer.nnodes, config.trainer.n_gpus_per_node, config.trainer.total_training_steps) == (2, 4, 7)
    assert (config.agent.sandbox, config.reward.judge.base_url) == ("kubernetes", "http://localhost:1/v1")
    assert launch("code", "--cfg", "job", "rollout.n=2")[:3] == ["--cfg", "job", "recipe=code"]


def test_a_source_takes_a_recipes_keys_unless_it_sets_its_own(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("verl_lite"), "propagate", True)
    overrides = ["recipe=mix", "reward.fn=math", "+data.sources.code.max_response_length=7", "agent.max_turn_tokens=5"]
    config = training_config(compose([*overrides, "+data.sources.sums.recipe=arithmetic"]))
    assert sorted(config.weights) == ["code", "cyber", "general", "music", "sums", "visual"]
    code, alone = config.source_spec("code"), training_config(compose(["recipe=code", "agent.max_turn_tokens=5"]))
    assert (code.agent, code.reward, code.data.train_files) == (alone.agent, alone.reward, alone.data.train_files)
    assert code.data.max_response_length == 7 and config.source_spec("sums").reward.fn.endswith("sums.py:compute_score")
    assert "keeps its recipe's" not in caplog.text
    compose(["recipe=mix", "data.max_response_length=9", "+data.sources.code.max_response_length=7"])
    assert "set +data.sources.music.max_response_length" in caplog.text and "source code keeps" not in caplog.text
