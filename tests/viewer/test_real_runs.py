"""Real runs on Ray and FSDP2, read in Chromium."""

import contextlib
import json
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support import dialogues, environments
from tests.support.agents import call
from tests.support.config import ROOT
from tests.support.forcing import forced_replica
from tests.support.judges import review, scripted_judge
from tests.support.plugins import plugin
from tests.support.runs import as_arguments, episodes_of, in_process, metrics_of, read_lines, reward, settings
from tests.support.seeing import picture, save_seeing_model
from tests.support.viewer import browsing, numbers_of, serving, show
from verl_lite import train
from verl_lite.cluster import pools
from verl_lite.core.images import Image

pytestmark = [pytest.mark.slow, pytest.mark.needs("chromium"), pytest.mark.usefixtures("shared_ray")]
ONE_STEP = {"trainer.total_training_steps": 1, "rollout.max_staleness": 0}
# A loss that writes down what the trainer hands it. It is the witness for the numbers on the page.
WITNESS = """\
import json

def witness(logprobs, sampler_logprobs, advantages, entropy, lengths):
    ratio = (logprobs.detach() - sampler_logprobs).exp()
    clipped = (ratio - 1).abs() > 0.05
    columns = [logprobs, sampler_logprobs, advantages, entropy, clipped]
    with open(DUMP, "a") as file:
        for episode in zip(*(column.split(lengths) for column in columns)):
            print(json.dumps([column.tolist() for column in episode]), file=file)
    return -ratio * ~clipped * advantages * logprobs, {"pg_clipfrac": clipped}
"""


@contextlib.contextmanager
def viewing(run, **state):
    with serving(run) as viewer, browsing(viewer) as (page, faults):
        page.goto(viewer.address(**state))
        yield page
    assert not faults


def open_group(page, step, episodes, **state):
    """Open the group of these episodes of a log, and wait until the page has all of them."""
    group = episodes[0]["sample_id"]
    show(page, tab="episodes", group=f"{step}/{group}", **state)
    expect(page.locator(".group h2").first).to_contain_text(f"{group}step {step}")
    expect(page.locator(".episode")).to_have_count(len(episodes))
    return page.locator(".episode").all()


def groups_of(episodes):
    return [[e for e in episodes if e["sample_id"] == group] for group in {e["sample_id"]: 0 for e in episodes}]


def numbers_along(page, episode):
    return [numbers_of(page, token) for token in episode.locator(".tokens pre span").all()]


def column(tokens, name):
    """The page has as many digits as give the trainer's fp32 number back."""
    return np.array([token[name] for token in tokens], np.float32).tolist()


def test_each_token_shows_the_numbers_that_the_loss_was_given(model_path, tmp_path):
    dump = tmp_path / "dump.jsonl"
    overrides = ONE_STEP | {"actor.policy_loss.loss_mode": plugin(tmp_path, WITNESS.replace("DUMP", repr(str(dump))))}
    overrides |= {"actor.n_devices": 2, "actor.ppo_epochs": 2, "actor.ppo_mini_batch_size": 1}
    overrides |= {"actor.ppo_max_token_len_per_gpu": 64, "data.max_response_length": 8, "rollout.temperature": 0.8}
    run = train(settings(tmp_path, model_path("dense"), overrides))
    last_pass = {tuple(columns[1]): columns for columns in read_lines(dump)}  # by the sampler's log-probs

    fates = []
    with viewing(run) as page:
        for group in groups_of(episodes_of(run, 1)):
            for logged, episode in zip(group, open_group(page, 1, group, colour="gap"), strict=True):
                tokens = numbers_along(page, episode)
                logprobs, _, advantages, entropy, clipped = last_pass[tuple(column(tokens, "sampler's log-prob"))]
                assert len(tokens) == logged["response_length"]
                assert column(tokens, "trainer's log-prob") == logprobs
                assert column(tokens, "advantage") == advantages and advantages[0] == pytest.approx(logged["advantage"])
                assert column(tokens, "entropy") == entropy
                assert [token["fate"] == "clipped" for token in tokens] == clipped
                # Each optimizer step has one group, whose tokens share a weight of 1.
                weight = 1 / sum(member["response_length"] for member in group)
                assert column(tokens, "weight in the loss") == pytest.approx([weight] * len(tokens))
                fates += [token["fate"] for token in tokens]
    assert set(fates) == {"trained", "clipped"}
    print(f"{len(fates)} tokens agree.")


@pytest.mark.parametrize(("rate", "alarms"), [(1e-6, []), (0.3, ["The learning rate is probably too high"])])
def test_a_first_update_that_wrecks_the_policy_is_named_without_a_second_step(rate, alarms, model_path, tmp_path):
    run = train(settings(tmp_path, model_path("dense"), ONE_STEP | {"actor.optim.lr": rate}))
    with viewing(run) as page:
        expect(page.locator(".verdict h2 .tag")).to_have_text("finished")
        expect(page.locator(".alarm h3")).to_contain_text(alarms)
        expect(page.locator(".calm")).to_have_count(0 if alarms else 1)


def test_two_sources_with_failed_episodes_through_a_resume(model_path, tmp_path):
    values = settings(tmp_path, model_path("dense"), {"reward.fn": reward("flaky"), "rollout.n": 8})
    others = [{"prompt": f"Name colour {number}.", "answer": "red"} for number in range(5)]
    (tmp_path / "colours.jsonl").write_text("\n".join(map(json.dumps, others)))
    for source, file in {"sums": "tasks.jsonl", "colours": "colours.jsonl"}.items():
        values |= {f"data.sources.{source}.{key}": str(tmp_path / file) for key in ("files", "val_files")}
    values |= {"data.train_files": None, "trainer.save_freq": 1, "trainer.test_freq": 1, "rollout.max_staleness": 0}
    run = train(values | {"trainer.total_training_steps": 2})

    with viewing(run, tab="episodes", first_step=2) as page:
        expect(page.locator(".groups h3")).to_have_text(["Step 2"])
        (tmp_path / "run/checkpoints/latest_checkpointed_iteration.txt").write_text("1")
        train(values | {"trainer.total_training_steps": 3})
        expect(page.locator(".groups h3")).to_have_text(["Step 3", "Step 2"])

        episodes = [episode for step in (1, 2, 3) for episode in episodes_of(run, step)]
        filters = [
            ({"source": "colours"}, lambda episode: episode["source"] == "colours"),
            ({"text": "name COLOUR"}, lambda episode: episode["source"] == "colours"),
            ({"status": "unscored"}, lambda episode: episode["score"] is None),
            ({"text": "[bold]flaky"}, lambda episode: episode["status"] != "ok" and episode["score"] == 0),
        ]
        for state, is_wanted in filters:
            count = sum(map(is_wanted, episodes))
            assert 1 < count < len(episodes)
            expect(show(page, tab="episodes", **state).locator(".count")).to_contain_text(f"{count} episodes in")
        expect(page.locator(".episode .problem mark").first).to_have_text("[bold]flaky")

        show(page, tab="episodes", set="validation", source="colours")
        expect(page.locator(".groups h3")).to_have_text([f"Step {step}" for step in (3, 2, 1, 0)])
        page.get_by_role("link", name="across the run").click()
        expect(page.locator(".task .pair h2 a")).to_have_text(["step 0", "step 3"])
        expect(show(page).locator(".verdict h2 .tag")).to_have_text("finished")


@pytest.mark.parametrize("by", ["critic", "teacher"])
def test_a_critic_or_a_teacher_gives_each_token_its_own_advantage(by, model_path, tmp_path):
    overrides = {"preset": "ppo"} if by == "critic" else {"distill.teacher": model_path("tied"), "reward.fn": None}
    run = train(settings(tmp_path, model_path("dense"), overrides | ONE_STEP | {"trainer.total_training_steps": 2}))
    group = groups_of(episodes_of(run, 2))[0]
    with viewing(run) as page:
        tokens = numbers_along(page, open_group(page, 2, group, colour="advantage")[0])
        expect(page.locator(".credit")).to_contain_text(f"the {by}")
    advantages = column(tokens, "advantage")
    assert len(set(advantages)) > 1
    mean = group[0]["advantage"] if by == "critic" else -group[0]["credit"]["teacher_kl"]
    assert np.mean(advantages) == pytest.approx(mean, abs=1e-3)


def test_a_masked_turn_is_not_trained_and_the_exports_train_and_block(agent_model, tmp_path, monkeypatch):
    replies = call("absent"), call("add", a=1, b=2), "It is SEED"

    def policy(prompt, seed):
        return replies[prompt.count("<tool_response>")].replace("SEED", str(seed % 10**6))

    overrides = {"agent.tools": f"{environments.__file__}:add", "algorithm.penalties.rules.unknown_tool": "mask"}
    overrides |= {"data.max_prompt_length": 8000, "data.max_response_length": 1500, "rollout.n": 2}
    values = settings(tmp_path, agent_model(), ONE_STEP | overrides)
    with monkeypatch.context() as patch:
        patch.setattr(pools, "Replica", forced_replica(policy))
        run = train(values)
    episodes = episodes_of(run, 1)

    with viewing(run) as page:
        turns = open_group(page, 1, groups_of(episodes)[0], colour="trained", status="masked")[0].locator(".tokens pre")
        expect(turns.nth(1)).to_have_text(f"{replies[1]}<|im_end|>")
        fates = [numbers_of(page, turn.locator("span").last)["fate"] for turn in turns.all()]
        assert fates == ["not trained", "trained", "trained"]
        for button, file in (("Export for SFT", "sft.jsonl"), ("Export as a block list", "blocked.jsonl")):
            with page.expect_download() as download:
                page.get_by_role("button", name=button).click()
            download.value.save_as(tmp_path / file)

    sft = {"actor.policy_loss.loss_mode": "sft", "data.train_files": str(tmp_path / "sft.jsonl")}
    sft |= {"trainer.run_dir": str(tmp_path / "sft"), "data.train_batch_size": 4, "data.max_prompt_length": 8000}
    sft |= {"data.max_response_length": 1500}
    taught = episodes_of(train(settings(tmp_path, agent_model(), ONE_STEP | sft)), 1)
    assert sorted(episode["response"] for episode in taught) == sorted(episode["response"] for episode in episodes)
    assert {len(episode["model_turns"]) for episode in taught} == {2}

    rest = {"data.blocked": str(tmp_path / "blocked.jsonl"), "trainer.run_dir": str(tmp_path / "rest")}
    rest |= {"data.train_batch_size": 3, "algorithm.filter_groups.enable": False, "data.max_response_length": 4}
    later = episodes_of(train(values | rest), 1)
    assert len({episode["task"] for episode in later + episodes}) == 5


def test_each_seat_of_a_game_is_an_episode(agent_model, tmp_path):
    overrides = {"agent.env": f"{dialogues.__file__}:Pennies", "agent.max_turn_tokens": 6, "rollout.n": 2}
    overrides |= {"data.max_response_length": 2000, "reward.fn": None, "data.train_files": None}
    run = train(settings(tmp_path, agent_model(), ONE_STEP | overrides))
    group = groups_of(episodes_of(run, 1))[0]
    with viewing(run) as page:
        seats = open_group(page, 1, group, colour="advantage")
        expect(page.locator(".episode h3")).to_contain_text([f"Game {g}, player {p}" for g in (1, 2) for p in (0, 1)])
        shown = [float(numbers_of(page, seat.locator(".tokens pre span").first)["advantage"]) for seat in seats]
    assert shown == pytest.approx([episode["advantage"] for episode in group])


def test_an_episode_shows_the_picture_that_the_model_saw_and_its_judges_words(tmp_path):
    row = {"prompt": "<image>What is it?", "images": [Image.of(picture(0)).data_url()]}
    (tmp_path / "pictures.jsonl").write_text(json.dumps(row))

    def answer(data, request):
        passes = [attempt["attempt"] for attempt in data["attempts"] if attempt["passed"]]
        return {"reviews": [review(attempt) | {"reason": "It is <b>neat</b>."} for attempt in passes]}

    with scripted_judge(answer) as url:
        overrides = {"data.train_files": str(tmp_path / "pictures.jsonl"), "data.train_batch_size": 1, "rollout.n": 16}
        overrides |= {"reward.gar.enable": True, "reward.judge.base_url": url, "reward.judge.model": "m"}
        run = train(settings(tmp_path, save_seeing_model("idefics3", tmp_path / "model"), ONE_STEP | overrides))
    with viewing(run, tab="episodes") as page:
        expect(page.locator(".judgement").first).to_contain_text("It is <b>neat</b>.")
        expect(page.locator(".prompt img")).to_have_js_property("naturalWidth", 32)
        pixels = page.locator(".prompt img").evaluate(
            """image => {
              const canvas = new OffscreenCanvas(32, 16).getContext("2d");
              canvas.drawImage(image, 0, 0);
              return [...canvas.getImageData(0, 0, 32, 16).data];
            }"""
        )
    assert pixels == np.array(picture(0).convert("RGBA")).ravel().tolist()


def test_the_results_of_an_evaluation_and_of_an_audit_are_shown(model_path, tmp_path):
    values = settings(tmp_path, model_path("dense"), {"data.val_files": str(tmp_path / "tasks.jsonl")})
    assert not in_process("eval", *as_arguments(values))
    audit = {"reward.fn": "math", "data.train_files": values["data.train_files"]}
    assert not in_process("audit", *as_arguments(audit), f"audit.out={tmp_path}/run/sound.jsonl")
    with viewing(tmp_path / "run", tab="results") as page:
        expect(page.locator(".results h2")).to_contain_text(["Evaluation 1", "Audit: sound"])
        expect(page.locator(".results .card").last).to_contain_text("Tasks: 5 admitted.")
        page.get_by_role("link", name="See the episodes").click()
        expect(page.locator(".count")).to_contain_text("in 5 groups")
        expect(page.locator(".prompt")).to_contain_text("+ 7?")


def test_a_run_of_format_1_opens_whole_on_every_tab(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/format_1/run", tmp_path / "old")
    with viewing(run) as page:
        expect(page.locator(".verdict h2 .tag")).to_have_text("ended")
        expect(page.locator(".plot .trace").first).to_be_attached()
        for step in (1, 2, 3):
            for group in groups_of(episodes_of(run, step)):
                for logged, episode in zip(group, open_group(page, step, group), strict=True):
                    assert logged["response"] in episode.text_content()
        for tab, text in {"time": "update", "compare": "old", "tasks": "attempt", "curves": "entropy"}.items():
            expect(show(page, tab=tab).locator("main")).to_contain_text(text, ignore_case=True)
        show(page, tab="curves", metric="actor/grad_norm")
        expect(page.locator(".plot")).to_have_count(1)
        norms = [line["actor/grad_norm"] for line in metrics_of(run) if line["step"]]
        page.wait_for_function("norms => String(document.querySelector('.plot').data?.[0].y) == norms", arg=norms)
