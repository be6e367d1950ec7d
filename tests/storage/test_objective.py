"""A resume with another objective is refused, and one that only moved, grew or was repaired is not."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.config import ROOT
from tests.support.plugins import CISPO, RANK, plugin
from tests.support.runs import settings
from verl_lite.core.errors import RunError, UsageError
from verl_lite.preflight.run import prepare
from verl_lite.preflight.settings.checks import training_config
from verl_lite.preflight.settings.compose import compose
from verl_lite.schedule.state import SamplerState
from verl_lite.storage.catalog import Checkpoints
from verl_lite.storage.identity import REPLY_FORMAT, fingerprints, origin_of
from verl_lite.storage.resume import find_start, note_failure
from verl_lite.storage.run_folder import RunFolder

DATASET = SimpleNamespace(fingerprint=lambda: "tasks", train=[])
REWARD = "def score(solution_str, **_):\n    return 1\n\ndef other(solution_str):\n    return 0\n"
DOCKER = {"agent.sandbox": "docker"}
BASE = {"model.path": "owner/model", "data.train_files": "tasks.jsonl", "reward.fn": "reward.py:score"}
MIX = {"data.train_files": None, "data.sources.a.files": "a.jsonl", "data.sources.b.files": "b.jsonl"}
JUDGE = {"reward.gar.enable": True, "reward.judge.base_url": "http://localhost:1/v1", "reward.judge.model": "m"}


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    folder = tmp_path / "checkout"
    folder.mkdir()
    for name, text in {"reward.py": REWARD, "agent.py": "print(1)", "rules.json": "[1]", "log.jsonl": ""}.items():
        (folder / name).write_text(text)
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def run(tmp_path):
    return Checkpoints(RunFolder(str(tmp_path / "run")))


def origin(overrides):
    return origin_of(training_config(compose(BASE | overrides)), DATASET, None)


def save(run, overrides, step=1):
    slot = run.begin(step)
    run.folder.write(f"checkpoints/global_step_{step}/actor/.metadata", "weights")
    run.commit(slot, origin(overrides), SamplerState(), None, None)


def resume(run, overrides, allow_changes=False):
    return find_start(run, origin(overrides), allow_changes=allow_changes).step


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "change", "named"),
    [
        ({}, {"reward.fn": "reward.py:other"}, "reward.fn"),
        ({}, {"actor.policy_loss.loss_mode": "gspo"}, "actor.policy_loss.loss_mode (mimo, now gspo)"),
        ({}, {"rollout.n": 4}, "rollout.n (8, now 4)"),
        ({}, {"rollout.temperature": 0.5}, "rollout.temperature (1.0, now 0.5)"),
        ({}, {"algorithm.adv_estimator": "rloo"}, "algorithm.adv_estimator (grpo, now rloo)"),
        ({}, {"actor.kl_loss_coef": 0.1}, "actor.kl_loss_coef (0.0, now 0.1)"),
        ({"reward.kwargs.answer_key": "a"}, {"reward.kwargs.answer_key": "b"}, "reward.kwargs"),
        ({"agent.command": "run --steps 3"}, {"agent.command": "run --steps 4"}, "agent.command"),
        (DOCKER, {"sandbox.network": True}, "sandbox.network (false, now true)"),
        (MIX | DOCKER, {"data.sources.b.sandbox.network": True}, "data.sources.b.sandbox.network (false, now true)"),
        (JUDGE, {"reward.judge.model": "larger"}, "reward.judge.model"),
        ({"distill.teacher": "owner/a"}, {"distill.teacher": "owner/b"}, "distill.teacher"),
        (
            {"distill.teacher_by_source.sums": "owner/a"},
            {"distill.teacher_by_source.sums": "owner/b"},
            "distill.teacher_by_source",
        ),
        (MIX, {"data.sources.b.reward.fn": "reward.py:other"}, "data.sources.b.reward.fn"),
        (MIX, {"data.sources.a.max_response_length": 9}, "data.sources.a.max_response_length (512, now 9)"),
    ],
)
def test_another_objective_is_refused_by_name_unless_allowed(before, change, named, run):
    save(run, before)
    with pytest.raises(UsageError, match=rf"differs from this run in {re.escape(named)}\. .*resume_allow_changes"):
        resume(run, before | change)
    assert resume(run, before | change, allow_changes=True) == 1


@pytest.mark.slow
@pytest.mark.parametrize("has_objective", [True, False])
@pytest.mark.parametrize(
    ("keys", "stored_config", "same", "other"),
    [
        ({}, "sandbox: {image: null}", [None, False], True),
        ({}, "sandbox: {network: true}", [True], None),
        (MIX, "sandbox: {network: true}", [True], False),
    ],
)
@pytest.mark.slow
def test_a_checkpoint_that_lacks_the_network_resumes_as_it_ran(has_objective, keys, stored_config, same, other, run):
    slot = run.begin(1)
    run.folder.write("checkpoints/global_step_1/actor/.metadata", "weights")
    run.folder.write("config.yaml", stored_config)
    earlier = origin(keys | DOCKER)
    for name in list(earlier.objective):
        if name.endswith("sandbox.network") or not has_objective:
            del earlier.objective[name]
    run.commit(slot, earlier, SamplerState(), None, None)
    for network in same:
        assert resume(run, keys | DOCKER | {"sandbox.network": network}) == 1
    with pytest.raises(UsageError, match=r"sandbox\.network \("):
        resume(run, keys | DOCKER | {"sandbox.network": other})


def test_a_run_from_before_its_familys_own_format_does_not_resume_unnoticed(run):
    slot = run.begin(1)
    run.folder.write("checkpoints/global_step_1/actor/.metadata", "weights")
    earlier = origin({})
    del earlier.identity[REPLY_FORMAT]
    run.commit(slot, earlier, SamplerState(), None, None)
    assert resume(run, {}) == 1
    with pytest.raises(UsageError, match="differs from this run in the format of tool calls"):
        find_start(run, origin_of(training_config(compose(BASE)), DATASET, None, "Llama"), allow_changes=False)


def test_moving_growing_and_rotating_keys_change_nothing_and_no_secret_is_stored(run, checkout, monkeypatch):
    def settings(secret, port):
        monkeypatch.setenv("GRADER_KEY", f"{secret}-from-the-environment")
        return JUDGE | {
            "reward.judge.base_url": f"http://localhost:{port}/v1",
            "reward.kwargs": {
                "rules": str(Path("rules.json").absolute()),
                "log": str(Path("log.jsonl").absolute()),
                "headers": {"Authorization": f"Bearer {secret}", "X-Api-Key": secret},
                "url": f"https://me:{secret}@localhost:{port}/grade?token={secret}&strict=1",
                "login": "${oc.env:GRADER_KEY}",
                "unrecognised": "hunter2",
            },
            "agent.command": f"KEY={secret} python agent.py --api-key {secret}",
            "sandbox.variables.PGPASSWORD": secret,
            "data.apply_chat_template_kwargs": {"enable_thinking": False, "licence": "hunter2"},
        }

    save(run, settings("swordfish", 1))
    manifest = run.folder.read("checkpoints/global_step_1/manifest.json")
    assert "swordfish" not in manifest and "hunter2" not in manifest
    assert run.open(1).origin.template_kwargs == {"enable_thinking": False}

    monkeypatch.chdir(checkout.rename(checkout.with_name("moved with spaces")))
    Path("reward.py").write_text(f"# A comment.\n{REWARD}")
    Path("log.jsonl").write_text("what the reward wrote")
    grown = {"trainer.total_training_steps": 99, "actor.n_devices": 2, "reward.num_workers": 9, "actor.optim.lr": 1}
    grown |= {"reward.timeout_s": 99, "reward.judge.outage_timeout_s": 9, "rollout.max_staleness": 0}
    assert resume(run, settings("marlin", 2) | grown | {"actor.kl_loss_coef": 0}) == 1

    Path("rules.json").write_text("[2]")
    with pytest.raises(UsageError, match=r"in the file of reward\.kwargs\."):
        resume(run, settings("marlin", 2))


def test_a_checkpoint_keeps_the_template_arguments_that_the_stored_config_shows(monkeypatch):
    monkeypatch.setenv("PIN", "4711")
    shown = {"reasoning_effort": "high", "thinking_budget": 512, "enable_thinking": True, "chat_template": "{{ a }}"}
    others = {"licence": "hunter2", "pin": "${oc.decode:${oc.env:PIN}}"}
    kept = origin({"data.apply_chat_template_kwargs": shown | others})
    assert (kept.template_kwargs, kept.hidden_template_kwargs) == (shown, ["licence", "pin"])


@pytest.mark.slow
def test_code_may_be_edited_only_after_an_error_has_stopped_the_run(run):
    save(run, {})
    Path("reward.py").write_text(REWARD.replace("return 1", "return 2"))
    with pytest.raises(UsageError, match=r"in the file of reward\.fn\."):
        resume(run, {})
    note_failure(run)
    assert resume(run, {}) == 1
    with pytest.raises(UsageError, match=r"rollout\.n"):
        resume(run, {"rollout.n": 4})

    save(run, {}, step=2)
    Path("reward.py").write_text(REWARD)
    with pytest.raises(UsageError, match=r"in the file of reward\.fn\."):
        resume(run, {})


@pytest.mark.parametrize(
    "key", ["actor.policy_loss.loss_mode", "algorithm.adv_estimator", "algorithm.filter_groups.fn", "reward.fn"]
)
@pytest.mark.parametrize("as_module", [False, True])
@pytest.mark.slow
def test_a_plugin_may_move_but_not_change(key, as_module, run, checkout, monkeypatch):
    package = f"plugins_of_{key.replace('.', '_')}"
    file = Path(package, "mine.py")
    file.parent.mkdir()
    file.write_text("def mine(rewards):\n    return rewards - rewards.mean()\n")
    settings = {key: f"{package}.mine:mine" if as_module else f"{file}:mine"}
    monkeypatch.syspath_prepend(checkout)
    save(run, settings)

    moved = checkout.rename(checkout.with_name("moved"))
    monkeypatch.chdir(moved)
    monkeypatch.syspath_prepend(moved)
    assert resume(run, settings) == 1
    file.write_text("def mine(rewards):\n    return rewards.mean() - rewards\n")
    with pytest.raises(UsageError, match=rf"in the file of {re.escape(key)}\."):
        resume(run, settings)


def test_a_secret_among_a_plugins_settings_is_neither_stored_nor_quoted(run):
    Path("mine.py").write_text("def mine(rewards, licence):\n    return rewards - rewards.mean()\n")
    settings = {"algorithm.adv_estimator": "mine.py:mine", "algorithm.adv_kwargs": {"licence": "hunter2"}}
    save(run, settings)
    assert "hunter2" not in run.folder.read("checkpoints/global_step_1/manifest.json")
    with pytest.raises(UsageError, match=r"in algorithm\.adv_kwargs\. "):
        resume(run, settings | {"algorithm.adv_kwargs": {"licence": "hunter3"}})


@pytest.mark.slow
def test_a_run_of_format_1_keeps_its_groups_and_is_compared_with_its_stored_config(checkout):
    shutil.copytree(ROOT / "tests/fixtures/format_1", checkout, dirs_exist_ok=True)
    values = json.loads(Path("settings.json").read_text())
    old = prepare(training_config(compose(values | {"reward.judge.outage_timeout_s": 9})))
    assert len(old.stored_groups(old.find_start().manifest)) == 6

    # As if that run had set what is now the default.
    config = training_config(compose(values | {"reward.timeout_score": 0}))
    [name] = set(fingerprints(config, old.dataset.train, format_version=1).values())
    [groups] = Path("run/checkpoints/global_step_3/sampler_1/groups").iterdir()
    assert groups.name != name
    groups.rename(groups.with_name(name))
    assert len(old.stored_groups(old.find_start().manifest)) == 6

    for key, value in {"rollout.n": 4, "reward.fn": "math", "actor.policy_loss.loss_mode": "vanilla"}.items():
        with pytest.raises(UsageError, match=f"differs from this run in {key}"):
            prepare(training_config(compose(values | {key: value}))).find_start()


@pytest.mark.parametrize(
    ("key", "source"),
    [
        ("actor.policy_loss.loss_mode", CISPO),
        ("algorithm.adv_estimator", RANK),
        ("reward.fn", "def one():\n    return 1\n"),
    ],
)
def test_a_restart_refuses_a_plugin_that_was_edited_during_the_run(key, source, model_path, tmp_path):
    started = prepare(
        training_config(compose(settings(tmp_path, model_path("dense"), {key: plugin(tmp_path, source)})))
    )
    plugin(tmp_path, f"# A comment changes nothing.\n{source}")
    started.require_unedited_plugins()
    plugin(tmp_path, source.replace("return ", "return 2 * "))
    with pytest.raises(RunError, match=f"the file of {key} was edited"):
        started.require_unedited_plugins()
