import logging
import re
import shlex
import sys
from types import SimpleNamespace

import pytest
import yaml

from tests.support.config import ROOT
from verl_lite.cli.main import main
from verl_lite.compat.verl.keys import Moved, known_keys
from verl_lite.config.defaults import default_values
from verl_lite.config.keys import VERL_PREFIX, is_our_key, leaves
from verl_lite.core.errors import UsageError
from verl_lite.preflight.settings.checks import training_config
from verl_lite.preflight.settings.compose import compose

PAGE = (ROOT / "docs/guides/from-verl.md").read_text()
BASE = "@model.path=m data.train_files=t.jsonl"
GRPO = f"{BASE} algorithm.adv_estimator=grpo @rollout.n=4"


def words(line):
    return shlex.split(line.replace("@", VERL_PREFIX))


def values_of(line):
    training_config(values := compose(words(line)))
    return dict(leaves(values))


@pytest.fixture
def said(caplog, monkeypatch):
    logger = logging.getLogger("verl_lite")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, "verl_lite")
    return caplog


def test_a_grpo_line_gets_verls_maths_and_says_so(said, capsys):
    values = values_of(
        f"""{GRPO} data.train_files="['a.parquet', 'b.parquet']" trainer.logger='["console","wandb"]'
        data.truncation='error' ++@actor.optim.lr=3e-6 +@actor.use_kl_loss=True +trainer.val_before_train=False
        @rollout.name=vllm @ref.fsdp_config.param_offload=True critic.optim.lr=1e-4 @model.lora_alpha=64"""
    )
    expected = {
        "model.path": "m",
        "data.train_files": ["a.parquet", "b.parquet"],
        "rollout.max_staleness": 0,
        "rollout.name": "auto",
        "actor.loss_agg_mode": "token-mean",
        "actor.policy_loss.loss_mode": "vanilla",
        "actor.optim.lr": 3e-6,
        "actor.optim.weight_decay": 0.01,
        "actor.kl_loss_coef": 0.001,
        "actor.ppo_mini_batch_size": 256,
        "algorithm.norm_adv_by_std_in_grpo": True,
        "algorithm.filter_groups.enable": False,
        "reward.fn": "verl",
        "trainer.logger": ["console", "wandb"],
        "trainer.val_before_train": False,
    }
    assert {key: values[key] for key in expected} == expected
    announcement, idle = said.messages
    assert "preset=verl, which actor_rollout_ref.model.path implies: synchronous, token-mean, PPO clip" in announcement
    listed = set(idle.rstrip(".").partition(": ")[2].split(", "))
    assert listed == set(words("data.truncation @ref.fsdp_config.param_offload critic.optim.lr model.lora_alpha"))
    assert capsys.readouterr().out == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            f"{BASE} critic.optim.lr=2e-5 critic.optim.lr_warmup_steps=-1 critic.ppo_mini_batch_size=256",
            {"algorithm.adv_estimator": "gae", "rollout.n": 1, "critic.optim.lr": 2e-5},
        ),
        (
            f"{GRPO} algorithm.adv_estimator=rloo_vectorized @actor.kl_loss_coef=0.1 data.train_batch_size=8",
            {"algorithm.adv_estimator": "rloo", "actor.kl_loss_coef": 0, "actor.ppo_mini_batch_size": None},
        ),
        (
            f"{GRPO} @model.lora_rank=8 @actor.use_kl_loss=True @actor.kl_loss_coef=0.1 @actor.kl_loss_type=k2",
            {"model.lora_rank": 8, "actor.kl_loss_coef": 0.1, "actor.kl_loss_type": "mse"},
        ),
        (
            f"{GRPO} @actor.clip_ratio=0.3 @actor.clip_ratio_high=null @actor.optim.clip_grad=0.5",
            {"actor.clip_ratio_low": 0.2, "actor.clip_ratio_high": 0.3, "actor.grad_clip": 0.5},
        ),
        (
            f"{GRPO} @actor.optim.lr_warmup_steps=-1 @actor.optim.lr_warmup_steps_ratio=0.1 "
            "trainer.total_training_steps=55 @rollout.val_kwargs.temperature=0.7 @rollout.val_kwargs.do_sample=False",
            {"actor.optim.lr_warmup_steps_ratio": 0.1, "rollout.val_kwargs.temperature": 0},
        ),
        (
            f"{GRPO} custom_reward_function.path={__file__} custom_reward_function.name=words "
            "+custom_reward_function.reward_kwargs.bonus=2 +@rollout.engine_kwargs.vllm.kv_cache_dtype=fp8",
            {"reward.fn": f"{__file__}:words", "reward.kwargs.bonus": 2, "rollout.engine_kwargs.kv_cache_dtype": "fp8"},
        ),
        (
            f"actor.optim.lr=1 {GRPO} @actor.optim.lr=2 rollout.n=6 reward.fn=math '@rollout.top_k=${{@rollout.n}}'",
            {"actor.optim.lr": 2, "rollout.n": 6, "reward.fn": "math", "rollout.top_k": 4},
        ),
        (
            f"model.path=m data.train_files=t reward.custom_reward_function.path={__file__}",
            {"reward.fn": f"{__file__}:compute_score", "rollout.max_staleness": 4},
        ),
    ],
)
def test_verls_keys_keep_their_meaning(line, expected):
    values = values_of(line)
    assert {key: values[key] for key in expected} == expected


def test_all_that_cannot_be_honoured_is_refused_at_once(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    for folder in (tmp_path, tmp_path / "checkpoints"):
        (folder / "latest_checkpointed_iteration.txt").write_text("3")
    refused = words(
        f"""@actor.strategy=other @actor.megatron.dtype=float16 @rollout.name=other @actor.shuffle=True
        data.truncation=middle critic.ppo_mini_batch_size=8 critic.enable=False
        @rollout.max_model_len=600 @ref.model.path=other trainer.resume_mode=disable
        trainer.default_local_dir={tmp_path} ray_kwargs.ray_init.runtime_env.env_vars.TOKEN=hunter2"""
    )
    with pytest.raises(UsageError) as error:
        compose([*words(f"{BASE} critic.strategy=fsdp2 critic.model.tokenizer_path=m"), *refused])
    named = re.findall(r"^  ([\w.]+)", message := str(error.value), re.MULTILINE)
    assert sorted(named) == sorted(override.partition("=")[0] for override in refused)
    assert "hunter2" not in message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("rollout.temprature=1", "rollout.temperature"),
        ("+actr.optim.lr=1", "actor.optim.lr"),
        ("trainer.train_batch_size=1", "data.train_batch_size"),
        ("++actor.lr=1", "actor.optim.lr"),
        ("+rollout.engine_kwarg.dtype=half", "rollout.engine_kwargs.dtype"),
        ("recipe=mix data.sources.cod.weight=2", "data.sources.code"),
        (f"{GRPO} @actor.fsdp_config.param_ofload=True", "@actor.fsdp_config.param_offload"),
        ("+actor_rolout_ref.model.path=m", "@model.path"),
        ("recipie=gsm8k", "recipe"),
        ("recipe=arithmetc", "arithmetic"),
        ("preset=vrel", "verl"),
    ],
)
def test_a_misspelling_gets_a_suggestion(line, meant, capsys, said):
    with pytest.raises(SystemExit, match=r"^2$"):
        main(["train", *words(line)])
    message = capsys.readouterr().err
    assert f"did you mean {words(meant)[0]}?" in message and "+" not in message


def test_a_new_entry_of_a_mapping_is_told_to_add_a_plus():
    with pytest.raises(UsageError, match=re.escape("max_number? To add one, write +agent.env_kwargs.min_number=")):
        compose(["recipe=textarena", "agent.env_kwargs.min_number=10"])
    with pytest.raises(UsageError, match=re.escape("write +rollout.engine_kwargs.dtype=")):
        compose(["rollout.engine_kwargs.dtype=half"])


def test_a_mapping_a_config_file_and_cfg_job_agree_with_the_line(tmp_path, capsys, said):
    expected = compose(
        words(f"{GRPO} @actor.optim.lr=1e-5 trainer.logger=[console] trainer.experiment_name='\"it, é\"'")
    )
    nested = {
        "actor_rollout_ref": {"model": {"path": "m"}, "rollout": {"n": 4}, "actor": {"optim": {"lr": 1e-5}}},
        "trainer": {"logger": ["console"], "experiment_name": "it, é"},
        "data": {"train_files": "t.jsonl"},
    }
    assert compose(nested | {"algorithm.adv_estimator": "grpo"}) == expected
    overridden = {"defaults": ["ppo_trainer", "_self_"], "algorithm": {"adv_estimator": "rloo"}}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(nested | overridden))
    main(["train", f"--config-path={tmp_path}", "--config-name", "mine", "algorithm.adv_estimator=grpo", "-c", "job"])
    assert yaml.safe_load(capsys.readouterr().out) == expected
    assert compose(["--config-path=config", "--config-name=ppo_megatron_trainer.yaml", *words(GRPO)]) == compose(
        words(GRPO)
    )


@pytest.mark.slow
def test_a_multirun_sweeps_verls_keys(tmp_path, monkeypatch, said):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "verl_lite.train.launch", SimpleNamespace(launch=(configs := []).append))
    main(["train", "--multirun", *words(f"{GRPO} @actor.use_kl_loss=False,True")])
    assert [(job.actor.kl_loss_coef, job.rollout.max_staleness) for job in configs] == [(0, 0), (0.001, 0)]


def test_the_table_leads_from_verls_keys_to_ours():
    assert [key for key in known_keys() if is_our_key(key)] == []
    moved = {row.to or key.removeprefix(VERL_PREFIX) for key, row in known_keys().items() if isinstance(row, Moved)}
    assert [key for key in moved if not is_our_key(key)] == []


def rows_under(heading):
    return re.findall(r"^\|.*", PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0], re.MULTILINE)[2:]


def test_the_page_shows_the_preset_and_its_example_works():
    defaults, preset = dict(leaves(default_values())), yaml.safe_load((ROOT / "conf/preset/verl.yaml").read_text())
    shown = [map(yaml.safe_load, re.findall(r"`(.*?)`", row)) for row in rows_under("The preset")]
    assert list(map(tuple, shown)) == [(key, value, defaults[key]) for key, value in leaves(preset)]
    example = re.search(r"```bash\nverl-lite train (.*?)```", PAGE, re.DOTALL)[1]
    assert values_of(example.replace("\\\n", ""))["actor.kl_loss_coef"] == 0.002


def test_a_plugin_estimator_gets_the_division_by_the_deviation_only_if_the_user_asks(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def plain(rewards): return rewards - rewards.mean()\n"
        "def scaled(rewards, norm_adv_by_std_in_grpo): return rewards - rewards.mean()\n"
    )
    key = "algorithm.norm_adv_by_std_in_grpo"
    line = f"{BASE} @rollout.n=4 algorithm.adv_estimator={tmp_path}/mine.py"
    assert values_of(f"{line}:plain")[key] is False
    assert values_of(f"{line}:scaled {key}=True")[key] is True
    with pytest.raises(UsageError, match="norm_adv_by_std_in_grpo needs"):
        values_of(f"{line}:plain {key}=True")
