"""Users' estimators, filters and losses: what they are given, and which mistakes are refused before weights load."""

import dataclasses

import numpy as np
import pytest

from tests.support.config import make_config
from tests.support.episodes import episode, sample
from tests.support.plugins import CISPO, RANK, plugin
from tests.support.runs import as_arguments, in_process, settings
from verl_lite import UsageError
from verl_lite.algo.estimator import BUILT_IN_ESTIMATORS
from verl_lite.algo.method import Method
from verl_lite.algo.policy_loss import BUILT_IN_LOSSES
from verl_lite.preflight.method_checks import refuse_loss_mismatches, refuse_mismatches
from verl_lite.preflight.plugin_trials import try_plugins
from verl_lite.schedule.credit import group_advantages, rejection
from verl_lite.schedule.layout import plan_layout

LOSS, ESTIMATOR, FILTER = "actor.policy_loss.loss_mode", "algorithm.adv_estimator", "algorithm.filter_groups.fn"
REINFORCE = "return -advantages * logprobs"
BY_FORMAT = """\
import numpy as np
def mine(episodes):
    scores = np.array([e.verdict.extra["format"] if e.verdict.is_graded else 0 for e in episodes])
    return scores - scores.mean()
"""
AS_A_MODULE = """\
import torch
class Reinforce(torch.nn.Module):
    def forward(self, logprobs, advantages, scale=None):
        return -advantages * logprobs, {"count": torch.ones_like(logprobs, dtype=torch.int64)}
mine = Reinforce().forward
"""


def method_with(folder, key, source, overrides=None):
    return Method(make_config({key: plugin(folder, source)} | (overrides or {})))


def preflight(method):
    refuse_mismatches(method)
    refuse_loss_mismatches(method)
    return "\n".join(try_plugins(method))


def function(parameters, body):
    return f"import numpy as np, torch, verl_lite\ndef mine({parameters}):\n    {body}\n"


def test_a_rank_estimator_sees_only_the_scored_episodes(tmp_path):
    method = method_with(tmp_path, ESTIMATOR, RANK)
    assert group_advantages(sample((0.1, None, 9.0, 0.1, 0.2)), method).advantages == [-0.5, 0.75, -0.5, 0.25]
    assert rejection(sample((0.3, None)), method) == "failed"


def test_an_estimator_gets_lengths_episodes_and_its_settings(tmp_path):
    source = function(
        "rewards, lengths, episodes, cost", "rewards -= cost * lengths; return rewards + episodes[0].turns"
    )
    method = method_with(tmp_path, ESTIMATOR, source, {"algorithm.adv_kwargs": {"cost": 0.125}})
    group = dataclasses.replace(sample(()), episodes=(episode(1.0, length=2), episode(0.5, length=8)))
    result = group_advantages(group, method)
    assert (result.advantages, result.rewards) == ([1.75, 0.5], [1.0, 0.5])


def test_an_estimator_with_no_baseline_trains_on_lone_episodes(tmp_path):
    lone = {"rollout.n": 1, "algorithm.filter_groups.enable": False}
    method = method_with(tmp_path, ESTIMATOR, function("rewards", "return rewards - 0.5"), lone)
    preflight(method)
    assert rejection(sample((1.0,)), method) is None
    with pytest.raises(UsageError, match=r"rollout\.n must be at least 2: rank compares"):
        preflight(method_with(tmp_path, ESTIMATOR, RANK, lone))


def test_the_parameters_decide_which_pools_a_run_has(tmp_path):
    plain = plan_layout(make_config(), [0])
    assert (plain.critic, plain.reference) == ([], [])
    with_values = method_with(tmp_path, ESTIMATOR, function("values, reward", "return reward - values"))
    assert plan_layout(with_values.config, [0]).critic
    assert with_values.estimator.of_tokens(np.array([0.0, 1.0]), np.array([0.25, 0.5], np.float32)).tolist() == [
        0.75,
        0.5,
    ]
    with_reference = method_with(tmp_path, LOSS, "def near(logprobs, ref_logprobs): return logprobs - ref_logprobs")
    assert plan_layout(with_reference.config, [0]).reference


def test_a_filter_decides_alone_which_scored_groups_are_trained_on(tmp_path):
    source = function("rewards, most", "return rewards.mean() <= most")
    method = method_with(tmp_path, FILTER, source, {"algorithm.filter_groups.kwargs": {"most": 0.5}})
    groups = [(0.0, 0.0), (0.0, 1.0), (0.5, 1.0), (0.0, None)]
    assert [rejection(sample(scores), method) for scores in groups] == [None, None, "filtered", "failed"]


@pytest.mark.parametrize(
    ("key", "spec"),
    [*((LOSS, spec) for spec in BUILT_IN_LOSSES.values()), *((ESTIMATOR, s) for s in BUILT_IN_ESTIMATORS.values())],
)
def test_each_built_in_passes_the_trial_of_a_plugin_under_its_import_path(key, spec):
    settings = {"algorithm.adv_kwargs": {"reward_keys": ["acc"]}} if "gdpo" in spec else {}
    assert spec.rpartition(":")[2] in preflight(Method(make_config({key: spec} | settings)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "parameters", "body", "cause"),
    [
        (LOSS, "logprobs, advantage", "return logprobs", "nothing gives mine its parameter advantage. It can take"),
        (LOSS, "logprobs, advantages, clip_ratio_high=4", "return logprobs", "its default would be ignored"),
        (LOSS, "logprobs, advantages", "return (logprobs * advantages).mean()", r"not a tensor of the shape \[\]"),
        (LOSS, "logprobs, advantages", "pass", "not a NoneType"),
        (LOSS, "logprobs, advantages", "return logprobs.detach() * advantages", "gives no gradient"),
        (LOSS, "logprobs, advantages", "return logprobs * (advantages - advantages.mean())", "how the batch is cut"),
        (LOSS, "logprobs, advantages", "return logprobs * advantages / len(logprobs)", "how the batch is cut"),
        (LOSS, "logprobs, advantages", "return logprobs / advantages", "not finite"),
        (LOSS, "logprobs, advantages", "logprobs *= advantages; return logprobs", "changes logprobs in place"),
        (LOSS, "logprobs, advantages", "return logprobs, {'lr': logprobs}", "cannot name a statistic 'lr'"),
        (LOSS, "logprobs, advantages", "return logprobs.nope", r"AttributeError.*mine_plugin\.py, line 3"),
        (ESTIMATOR, "rewards", "return rewards[1:]", "must return 8 finite numbers"),
        (ESTIMATOR, "rewards", "return rewards.mean()", "must return 8 finite numbers"),
        (ESTIMATOR, "rewards", "return (rewards - rewards.mean()) / rewards.std()", r"For the rewards \[0.0, "),
        (ESTIMATOR, "rewards", "return rewards / rewards.mean() - 1", r"For the rewards \[0.0, "),
        (ESTIMATOR, "rewards", "return rewards - np.sort(rewards)[3]", "so a group may have only 2"),
        (LOSS, "*args, **kwargs", "pass", "give that functools.wraps"),
        (FILTER, "**kwargs", "return kwargs.get('rewards') is None", "names none of rewards"),
        (LOSS, "logprobs, advantages", "return -logprobs, {'mean': 0.5}", "not a float. The trainer takes the mean"),
        (LOSS, "logprobs, old_logprobs", "return ((logprobs - old_logprobs) ** 2).sqrt()", "as in a run's first step"),
        (ESTIMATOR, "rewards", "return rewards + np.random.rand(len(rewards))", "must keep no state"),
        (ESTIMATOR, "rewards, values", "return rewards", "either a group's rewards"),
        (FILTER, "rewards", "return rewards > 0", "must return True to keep a group"),
        (FILTER, "rewards", "return rewards[99] > 0", "IndexError"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_mistake_in_a_plugin_is_named(key, parameters, body, cause, tmp_path):
    with pytest.raises(UsageError, match=rf"{key}: .*{cause}"):
        preflight(method_with(tmp_path, key, function(parameters, body)))


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"actor.policy_loss.kwargs": {"hihg": 1}}, "hihg is set, and cispo has no such parameter"),
        ({"actor.policy_loss.kwargs": {"clip_ratio_low": 1}}, r"set actor\.clip_ratio_low"),
        ({"actor.policy_loss.retune.enable": True}, "a loss that takes its bounds"),
        ({"data.batch_source": "transcripts"}, "which transcripts do not have"),
        ({"ref.n_devices": 1}, "needs a reference pool"),
        ({"algorithm.adv_kwargs": {"scale": 1}}, r"adv_kwargs\.scale is set"),
        ({"algorithm.filter_groups.enable": False, FILTER: "my.filters:keep"}, "enable=true"),
        ({ESTIMATOR: "__main__:rank"}, "each worker has another __main__"),
        ({ESTIMATOR: "grop"}, "must be one of grpo, rloo, turn_grpo, gae, .*, FILE.py:NAME"),
        ({ESTIMATOR: "no_such_package.advantages:rank"}, "No module named 'no_such_package'"),
    ],
)
def test_a_setting_that_a_plugin_would_ignore_is_refused(overrides, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        preflight(method_with(tmp_path, LOSS, CISPO, overrides))


def test_a_false_claim_to_be_zero_without_advantage_is_refused(tmp_path):
    source = "import verl_lite\n@verl_lite.zero_without_advantage\ndef mine(logprobs, advantages, entropy):\n"
    with pytest.raises(UsageError, match="has a gradient where advantages are 0"):
        preflight(method_with(tmp_path, LOSS, source + "    return -advantages * logprobs - entropy\n"))


@pytest.mark.parametrize(
    ("key", "parameters", "body", "overrides", "warning"),
    [
        (ESTIMATOR, "rewards", "return rewards.argsort().argsort()", {}, "Ties are broken by position"),
        (ESTIMATOR, "rewards, lengths", "return rewards - rewards.mean() - lengths / 99", {}, "default filter drops"),
        (ESTIMATOR, "rewards", "return rewards.mean() - rewards", {}, "prefers the worse episodes"),
        (ESTIMATOR, "rewards", "return (rewards - rewards.mean()) / (rewards.mean() + 1e-6)", {}, "rewards [-1, -2"),
        (ESTIMATOR, "rewards", "return rewards - rewards.min()", {"reward.gar.enable": True}, "subtracts their mean"),
        (ESTIMATOR, "episodes", "return [e.verdict.extra['format'] for e in episodes]", {}, "is a failed attempt"),
        (FILTER, "episodes", "return all(e.activity.counts['tool_calls'] for e in episodes)", {}, "failed attempt"),
        (LOSS, "logprobs, advantages", "return advantages * logprobs", {}, "is a minus sign missing?"),
        (LOSS, "logprobs, advantages, sampler_logprobs", REINFORCE, {}, "nothing corrects for stale tokens"),
        (LOSS, "logprobs, advantages, **kwargs", REINFORCE, {}, "**kwargs of mine is always empty"),
        (LOSS, "logprobs, advantages, ref_log_prob=None", REINFORCE, {}, "Did you mean ref_logprobs?"),
        (LOSS, "logprobs, advantages, high=4", REINFORCE, {"actor.clip_ratio_high": 5}, "ratio_high has no effect"),
    ],
)
def test_a_plugin_that_may_not_train_what_it_seems_to_gets_a_warning(
    key, parameters, body, overrides, warning, tmp_path, caplog
):
    preflight(method_with(tmp_path, key, function(parameters, body), overrides))
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("key", "source"),
    [
        (LOSS, CISPO),
        (ESTIMATOR, RANK),
        *((LOSS, f"from verl_lite.algo.losses.{name} import {name}_loss as mine") for name in ("mimo", "ppo", "gspo")),
        (ESTIMATOR, function("rewards", "r = torch.tensor(rewards); return (r - r.mean()) / (r.std() + 1e-6)")),
        (ESTIMATOR, function("rewards", "return [reward - sum(rewards) / len(rewards) for reward in rewards]")),
        (ESTIMATOR, BY_FORMAT),
        (FILTER, function("rewards", "return torch.tensor(rewards).std() > 0")),
        (ESTIMATOR, "import torch\n@torch.no_grad()\ndef mine(rewards): return rewards - rewards.mean()"),
        (LOSS, AS_A_MODULE),
    ],
)
def test_a_right_plugin_passes_without_a_warning_in_any_style(key, source, tmp_path, caplog):
    file = tmp_path / "styles.py"
    file.write_text(source)
    name = {CISPO: "cispo", RANK: "rank"}.get(source, "mine")
    assert f" {name} takes " in preflight(Method(make_config({key: f"{file}:{name}", "actor.ppo_mini_batch_size": 8})))
    assert not caplog.text


def test_a_ratio_to_the_old_policy_that_is_always_one_gets_a_warning(caplog):
    preflight(Method(make_config({LOSS: BUILT_IN_LOSSES["vanilla"]})))
    assert "old_logprobs equal logprobs" in caplog.text


def test_a_setting_that_a_partial_has_bound_keeps_its_value(tmp_path):
    file = tmp_path / "bound.py"
    file.write_text(
        "from functools import partial\n"
        "from verl_lite.algo.estimators.gae import gae_advantages\n"
        "halving = partial(gae_advantages, gamma=0.5)\n"
    )
    method = Method(make_config({ESTIMATOR: f"{file}:halving"}))
    assert "The estimator halving takes" in preflight(method)
    assert method.estimator.of_tokens(np.array([0.0, 0.0, 1.0]), np.zeros(3, np.float32)).tolist() == [0.25, 0.5, 1.0]
    with pytest.raises(UsageError, match=r"algorithm\.gamma needs"):
        preflight(Method(make_config({ESTIMATOR: f"{file}:halving", "algorithm.gamma": 0.9})))


@pytest.mark.slow
def test_check_runs_plugins_from_the_working_directory(model_path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    plugin(tmp_path, CISPO)
    plugin(tmp_path, RANK)
    values = settings(tmp_path, model_path("dense"), {LOSS: "cispo_plugin.py:cispo", ESTIMATOR: "rank_plugin:rank"})
    assert in_process("check", *as_arguments(values), "+actor.policy_loss.kwargs.high=2") == 0
    report = capsys.readouterr().out
    assert "It reports actor/cispo/clipped." in report and "Its settings are high=2." in report
    assert "0.1, 0.5, 1, 2, 10 to the sampler's and the old policy" in report
    assert "advantage +1: -0.1, -0.5, -1, -2, -3" in report
    assert "The rewards [1, 0, 0.5, 0] give the advantages [0.75, -0.5, 0.25, -0.5]." in report
