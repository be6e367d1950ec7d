"""What a step records for the viewer: single tokens, the length's pay, validation tasks, and turns that were cut."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support import environments
from tests.support.agents import TASK, call, play
from tests.support.config import make_config
from tests.support.episodes import random_ids
from tests.support.logged_runs import TASKS, group, played, turn
from tests.support.models import plain_logprobs, plain_model
from tests.support.trainers import trainer_for
from verl_lite.algo.method import Method
from verl_lite.chat.template import ChatTemplate
from verl_lite.core.redaction.known import SECRETS
from verl_lite.core.trajectory import Context, Episode, Segment, Sequence
from verl_lite.learner.rows import rows_of
from verl_lite.metrics.episode_log import choose_episodes, choose_validation_tasks, episode_fields
from verl_lite.metrics.length_bias import length_bias_metrics
from verl_lite.metrics.token_log import LoggedTokens, choose_tokens, token_line
from verl_lite.schedule.plan import plan_step, with_gradient

METHOD = Method(make_config({}))


def test_each_turn_gets_its_own_numbers_across_contexts_masks_and_micro_batches(model_path, one_rank):
    rng = np.random.default_rng(0)

    def said(length, request, penalty=None):
        return replace(turn(*[0] * length, penalty=penalty), token_ids=random_ids(rng, length), request=request)

    def heard():
        return Segment(random_ids(rng, 6))

    main = Context((heard(), said(3, 0), heard(), said(2, 2, "mask"), heard(), said(4, 3)))
    aside = Context((heard(), said(5, 1)))
    sequence = Sequence((), (main, aside))
    rows = rows_of(sequence, advantage=(0.1, 0.2, 0.3, 0.4), weight=0.5)
    trainer = trainer_for(model_path("dense"), {"actor.ppo_max_token_len_per_gpu": 12})
    trainer.update([[rows[1], *(replace(row, record_key=(7, place)) for place, row in enumerate(rows))]], 0)

    line = token_line(
        LoggedTokens(0, 0, None, 13, None), sequence, trainer.recorded_tokens[7], lambda ids: list(map(str, ids))
    )
    first, second, masked, last = line["turns"]
    oracle = plain_model(model_path("dense"))
    of_main, of_aside = (plain_logprobs(oracle, row.token_ids, row.positions).tolist() for row in rows)
    assert first["logprob"] + last["logprob"] == pytest.approx(of_main[:6], abs=1e-4)  # The budget ends in that turn.
    assert second["logprob"] == pytest.approx(of_aside, abs=1e-4)
    assert [turn["advantage"][0] for turn in (first, second, last)] == [0.1, 0.2, 0.4]
    assert masked.keys() == {"text", "version", "sampler_logprob"}


def test_no_token_has_a_weight_while_the_critic_warms_up(model_path, one_rank):
    trainer = trainer_for(model_path("dense"), {"trainer.critic_warmup": 1})
    [row] = rows_of(played(1).payload, advantage=1.0, weight=0.5)
    for version, is_trained in enumerate([False, True]):
        trainer.update([[replace(row, record_key=(0, 0))]], version)
        assert "logprob" in trainer.recorded_tokens[0] and ("weight" in trainer.recorded_tokens[0]) == is_trained


def test_the_budget_goes_first_to_groups_with_a_gradient():
    samples = [group(0, played(1), played(1)), group(1, played(0), played(1)), group(2, played(1), played(1))]
    plan = plan_step(samples, METHOD)
    logged = choose_episodes(samples, plan, 0, TASKS, METHOD)
    for seed in range(4):
        chosen = choose_tokens(logged, with_gradient(plan[0], METHOD), budget=7, seed=seed)
        assert [(each.sample_id == 1, each.count, bool(each.item)) for each in chosen] == [
            *[(True, 3, True)] * 2,
            (False, 1, False),
        ]


def test_the_tokens_spell_the_text_and_never_a_secret(model_path):
    chat = ChatTemplate(make_config({"model.path": model_path("dense")}).model, {})
    text = "The answer is 中文 😀, hunter2-hunter2<|im_end|>"
    ids = np.array(chat.encode(text), np.int32)
    sequence = Sequence((), (Context((replace(turn(*[0] * len(ids)), token_ids=ids),)),))

    def texts(count):
        return token_line(LoggedTokens(0, 0, None, count, None), sequence, {}, chat.token_texts.of)["turns"][0]["text"]

    assert len(texts(999)) == len(ids) and "".join(texts(999)) == text and "中" in texts(999)
    SECRETS.add("hunter2-hunter2", "${KEY}", is_likely=True)
    assert set(texts(len(ids) - 3)) == {"·"}


@pytest.mark.parametrize(
    ("score_of", "expected"),
    [
        (lambda length, is_right: is_right + length / 100, 1.0),
        (lambda length, is_right: is_right - length / 100, -1.0),
        (lambda length, is_right: is_right, None),
    ],
)
def test_only_a_reward_for_length_itself_correlates_with_it(score_of, expected):
    episodes = [played(score_of(length, length > 5), turn(*[0] * length)) for length in range(1, 11)]
    metrics = length_bias_metrics(plan_step([group(0, *episodes)], METHOD)[0])
    assert metrics.get("critic/rewards/length_correlation") == pytest.approx(expected)


def test_a_small_source_has_all_its_validation_tasks_logged_beside_a_large_one():
    tasks = [replace(TASK, source="large")] * 5000 + [replace(TASK, source="small")] * 30
    chosen = choose_validation_tasks(tasks, attempts=4)
    assert len(chosen) == 256 and chosen >= set(range(5000, 5030))


async def test_an_agents_episode_is_truncated_if_a_reply_stops_in_mid_call(agent_model):
    overrides = {"agent.tools": f"{environments.__file__}:add", "agent.max_turn_tokens": 12}
    sequence, verdict = await play(agent_model(), overrides, call("add", a=1, b=2), "3")
    assert (sequence.ending, sequence.turns) == ("finished", 2)
    assert Episode.of(sequence, verdict).is_cut_off and episode_fields(sequence, verdict)["truncated"]
    assert not sequence.truncated and not Episode.of(sequence, verdict).truncated  # Users' rewards read these.
