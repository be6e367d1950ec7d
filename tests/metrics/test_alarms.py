import pytest

from tests.support import environments
from tests.support.agents import call, play
from tests.support.config import make_config
from tests.support.trainers import own_rows, trainer_for
from verl_lite.core.trajectory import Draw, Episode, Sample
from verl_lite.metrics.batch_metrics import sampler_metrics
from verl_lite.metrics.reporter import alarms_for

HEALTHY = {
    "actor/grad_norm": 0.5,
    "actor/lr": 1e-6,
    "actor/weights_changed": 0.02,
    "actor/entropy": 1.2,
    "actor/pg_clipfrac": 0.01,
    "agent/used_tools": 0.1,
    "dynsam/avg@n": 0.3,
    "dynsam/equal_groups": 0.6,
    "dynsam/truncated/seq_rate": 0.2,
    "train_infer_diff/new_infer/kl": 0.01,
}


def warnings_of(steps, overrides=None):
    alarms = alarms_for(make_config(overrides or {}), on_gpu=False)
    return [[alarm.text for alarm in alarms.after(step)] for step in steps]


@pytest.mark.parametrize(
    ("change", "symptom", "advice"),
    [
        ({"dynsam/equal_groups": 0.95}, "95% of the groups have equal rewards", "easier tasks"),
        ({"dynsam/equal_groups": 1, "dynsam/avg@n": 1}, "equal rewards", "harder tasks"),
        ({"dynsam/truncated/seq_rate": 0.8}, "80% of the episodes are cut off", "data.max_response_length"),
        ({"dynsam/avg@n": 0.01}, "fell from 30% to 1%", "actor.optim.lr, which is 1e-06"),
        ({"dynsam/infra_error/seq_rate": 0.3}, "30% of the episodes get no score", "errors"),
        ({"dynsam/failed_attempt/seq_rate": 0.3}, "break their reward", "errors"),
        ({"agent/used_tools": 0}, "called none of its tools", "SFT"),
        ({"actor/weights_changed": 0}, "not moving", "actor.optim.lr"),
        ({"actor/grad_norm": 0}, "not moving", "advantage"),
        ({"actor/entropy": 0.05}, "entropy is collapsing, from 1.2 to 0.05", "actor.entropy_coeff"),
        ({"train_infer_diff/new_infer/kl": 0.08}, "grown from 0.01 to 0.08", "rollout.max_staleness"),
    ],
)
def test_a_fault_is_named_once_it_has_lasted_three_steps(change, symptom, advice):
    sick = HEALTHY | change
    *quiet, [text] = warnings_of([{"val-core/a/acc/mean@1": 0}, *[HEALTHY] * 3, sick, sick, HEALTHY, *[sick] * 3])
    assert not any(quiet) and symptom in text and advice in text


@pytest.mark.parametrize(
    "change",
    [
        {"train_infer_diff/mean_abs": 0.01, "train_infer_diff/max_abs": 1},
        {"train_infer_diff/new_infer/kl": 0.6},
        {"actor/pg_clipfrac": 0.6},
        {"actor/entropy": 5},
        {"actor/first_update_kl": 2},
        {"actor/skipped_steps": 1},
    ],
)
def test_a_wrong_update_is_named_at_once(change):
    assert list(map(len, warnings_of([HEALTHY, HEALTHY | change]))) == [0, 1]


@pytest.mark.parametrize(("first_kl", "staleness", "is_the_rate"), [(0.01, 1, True), (0.01, 16, False), (2, 1, False)])
def test_a_large_kl_is_blamed_on_the_rate_only_if_few_updates_made_it(first_kl, staleness, is_the_rate):
    jumped = HEALTHY | {"train_infer_diff/new_infer/kl": 2, "partial/avg_staleness": staleness}
    texts = warnings_of([HEALTHY | {"train_infer_diff/new_infer/kl": first_kl}, jumped])[-1]
    assert ("wrecking the policy" in texts[0]) == is_the_rate


def test_a_source_cannot_hide_behind_another_and_is_not_judged_on_a_few_groups():
    step = dict(HEALTHY)
    for source, groups in (("a", 4), ("b", 3)):
        own = {"share": 0.1, "agent/used_tools": 0, "dynsam/groups_trained": groups}
        step |= {f"source/{source}/{name}": value for name, value in own.items()}
    [text] = warnings_of([step] * 3)[-1]
    assert text.startswith("in a, the model has called none")


async def test_the_metrics_of_real_episodes_raise_the_warnings(agent_model):
    async def warnings(overrides, *replies):
        episode = Episode.of(*await play(agent_model(), overrides, *replies))
        rejected = [Sample(Draw(0, 0, "default"), (episode, episode))]
        return " ".join(warnings_of([HEALTHY | sampler_metrics([], rejected)] * 3)[-1])

    tools = {"agent.tools": f"{environments.__file__}:add"}
    idle = await warnings(tools | {"data.max_response_length": 4}, "I will not use any tool today.")
    assert "none of its tools" in idle and "equal rewards" in idle and "100% of the episodes are cut off" in idle
    for text in (await warnings(tools, call("add", a=1, b=2), "3"), await warnings({}, "3")):
        assert "tools" not in text and "cut off" not in text


def test_what_is_expected_gets_no_warning():
    mastered = HEALTHY | {"actor/entropy": 0.01, "dynsam/avg@n": 0.95}
    assert not any(warnings_of([HEALTHY] * 3 + [mastered] * 3))
    assert not any(warnings_of([HEALTHY | {"dynsam/equal_groups": 1}] * 3, {"distill.teacher": "t"}))


@pytest.mark.parametrize(("lr", "moves"), [(1e-3, True), (1e-14, False)])
def test_the_trainer_measures_whether_its_weights_moved(lr, moves, model_path, one_rank):
    trainer = trainer_for(model_path("dense"), {"actor.optim.lr": lr})
    metrics = trainer.update([own_rows(trainer)], 0)
    assert metrics["actor/grad_norm"] > 0
    assert metrics["actor/weights_changed"] > 0.5 if moves else metrics["actor/weights_changed"] == 0
