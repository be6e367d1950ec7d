"""The viewer's search, its exports and its diagnosis, without a browser."""

import io
import json
import random
import uuid
from dataclasses import replace

import PIL.Image
import pytest

from tests.metrics.test_alarms import HEALTHY, warnings_of
from tests.support.config import make_config
from tests.support.logged_runs import TASKS, group, log_step, new_run, played, turn
from verl_lite.algo.estimator import BUILT_IN_ESTIMATORS
from verl_lite.core.images import Image
from verl_lite.core.redaction.known import SECRETS
from verl_lite.core.task import task_key
from verl_lite.core.trajectory import Context, Conversation
from verl_lite.metrics.episode_log import images_in_line
from verl_lite.offline.viewer import search
from verl_lite.offline.viewer.exporting import write_sft_rows, write_task_list
from verl_lite.offline.viewer.groups import read_png
from verl_lite.offline.viewer.runs import open_runs
from verl_lite.offline.viewer.search import Filter
from verl_lite.storage.image_archive import ImageArchive, digest_in

CONFIG = make_config({})


@pytest.fixture
def in_memory():
    folder = new_run(f"memory://{uuid.uuid4()}", CONFIG)
    yield folder, open_runs([folder.url])[0]
    folder.remove("")


def count(run, **wanted):
    return sum(len(lines) for _, lines in run.search.matches(Filter(**wanted)))


def exported(write, run, **wanted):
    file = io.BytesIO()
    counts = write(file, run.logs, run.search, Filter(**wanted))
    return [json.loads(line) for line in file.getvalue().splitlines()], counts


@pytest.mark.parametrize("escapes", [True, False])
def test_a_search_finds_what_a_plain_comparison_does(escapes, in_memory):
    folder, run = in_memory
    rng = random.Random(0)
    texts = ["".join(rng.choices('aAéÉжЖ中😀"\\\n /.*', k=12)) for _ in range(24)]
    for step in range(6):
        lines = log_step(folder, CONFIG, step, group(0, *(played(0, text=t, question="") for t in texts[step::6])))
        folder.write(f"episodes/step_{step}.jsonl", "".join(json.dumps(x, ensure_ascii=escapes) + "\n" for x in lines))
    for text in texts:
        wanted = text[3:6].swapcase()
        assert count(run, text=wanted) == sum(wanted.lower() in other.lower() for other in texts), wanted
    assert count(run, text="sample_id") == 0  # That is in every line, and in no text.


def test_a_search_reads_calls_and_their_results(in_memory):
    folder, run = in_memory
    log_step(folder, CONFIG, 1, group(0, played(1, turn(0), turn(0)), played(0)))
    assert (count(run, text="12345678901234567891"), count(run, text="what is 12")) == (1, 2)


def test_a_search_of_a_long_run_goes_on_where_it_stopped(in_memory, monkeypatch):
    monkeypatch.setattr(search, "SLICE_S", 0)
    folder, run = in_memory
    for step in (1, 2, 3):
        log_step(folder, CONFIG, step, group(step, played(0), played(1, hack=None if step == 2 else "!")))
    slices = [run.search.slice(Filter(marks=frozenset({"hack"}), last_step=step), "latest", 9) for step in (3, 2, 1)]
    assert [(found["episode_count"], found["next_step"]) for found in slices] == [(1, 2), (0, 1), (1, None)]


def test_rejected_groups_are_found_as_having_equal_rewards(in_memory):
    folder, run = in_memory
    rejected = [group(1, played(0), played(0)), group(2, played(1), played(1))]
    log_step(folder, CONFIG, 1, group(0, played(0), played(1)), rejected=rejected)
    assert count(run, marks=frozenset({"equal", "filtered"})) == count(run, marks=frozenset({"equal"})) == 4


def test_an_earlier_releases_line_with_a_cut_turn_is_truncated(in_memory):
    folder, run = in_memory
    lines = log_step(folder, CONFIG, 1, group(0, played(0, turn(0, flags=["overlong"]), turn(0)), played(1)))
    folder.write_episodes(1, [line | {"truncated": False} for line in lines])
    assert count(run, marks=frozenset({"truncated"})) == 1


def test_an_export_trains_no_turn_that_was_cut_off_or_penalised(in_memory):
    folder, run = in_memory
    cut, masked = turn(0, flags=["overlong"]), turn(0, flags=["unknown_tool"], penalty="mask")
    log_step(
        folder, CONFIG, 1, group(0, played(1, masked, turn(0), cut), played(0, cut, turn(0, penalty="shape")), task=3)
    )
    [row], counts = exported(write_sft_rows, run)
    assert [(message["role"], message.get("weight")) for message in row["messages"]] == [
        *[("user", None), ("assistant", 0)],
        *[("tool", None), ("assistant", None)],
    ]
    assert counts == {"rows": 1, "they have no whole reply to train on": 1}
    assert [row["task"] for row in exported(write_task_list, run)[0]] == [task_key(TASKS[3])]


def test_images_are_kept_within_their_budget_and_exported(in_memory):
    def with_image(side):
        image = Image.of(PIL.Image.frombytes("L", (side, side), random.Random(0).randbytes(side**2)))
        episode = played(1)
        messages = ({"role": "user", "content": f"See {image}", "images": (image,)}, episode.payload.messages[1])
        branch = replace(episode.payload.conversations[0], messages=messages)
        return image, replace(episode, payload=replace(episode.payload, messages=messages, conversations=(branch,)))

    folder, run = in_memory
    (small, first), (large, second) = with_image(8), with_image(300)
    log_step(folder, CONFIG, 1, group(0, first, second))
    archive = ImageArchive(megabytes=0.01)
    archive.add([*images_in_line(second.payload), *images_in_line(first.payload)])
    archive.write(folder, "episodes/step_1.jsonl")
    assert Image(read_png(run.logs, "training", 1, digest_in(small))).pixels().tobytes() == small.pixels().tobytes()
    assert read_png(run.logs, "training", 1, digest_in(large)) is None
    [row], counts = exported(write_sft_rows, run)
    assert row["messages"][0]["content"][1]["image_url"]["url"] == small.data_url()
    assert counts["their images were not kept"] == 1
    folder.rewind(0)
    assert folder.names("episodes") == []


@pytest.mark.parametrize(("cut_share", "last_step"), [(0.9, 12), (0.1, 6)])
def test_an_alarm_stands_while_its_cause_does(cut_share, last_step, in_memory):
    """Later steps have no correlation: either all replies end at the limit, or the reward has been mended."""
    folder, run = in_memory
    for step in range(1, 13):
        signs = {"dynsam/truncated/seq_rate": 0.9} if step <= 5 else {"response_length/clip_ratio": cut_share}
        if 4 <= step <= 6:
            signs["critic/rewards/length_correlation"] = 0.95
        folder.append_metrics(step, HEALTHY | signs | {"critic/vf_loss": float("nan")})
    spells = [(alarm["kind"], alarm["first_step"], alarm["last_step"], alarm["is_over"]) for alarm in run.alarms()]
    assert spells == [("truncated", 3, 5, True), ("length", 6, last_step, last_step < 12)]


@pytest.mark.parametrize("estimator", BUILT_IN_ESTIMATORS)
def test_the_viewer_finds_the_alarms_that_the_run_printed(estimator, in_memory):
    folder, run = in_memory
    overrides = {"algorithm.adv_estimator": estimator}
    if estimator == "gdpo":
        overrides["algorithm.adv_kwargs"] = {"reward_keys": ["acc"]}
    folder.write_config(make_config(overrides))
    skipped = {"actor/grad_norm": float("nan"), "actor/skipped_steps": 1, "dynsam/equal_groups": 1}
    steps = [HEALTHY] * 3 + [HEALTHY | skipped] * 3
    for step, metrics in enumerate(steps, 1):
        folder.append_metrics(step, metrics)
    printed = warnings_of(steps, overrides)[-1]
    assert printed and [alarm["text"] for alarm in run.alarms()] == printed


def test_an_export_gives_each_conversation_its_own_tools_and_leaves_secrets_out(in_memory):
    folder, run = in_memory
    episode = played(1)
    [main] = episode.payload.conversations
    aside = Conversation(
        ({"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}), ({"a": 1},), ((1, 1),)
    )
    contexts = (*episode.payload.contexts, Context((replace(turn(0), request=1),)))
    branched = replace(episode.payload, conversations=(replace(main, tools=({"b": 2},)), aside), contexts=contexts)
    SECRETS.add("hunter2-hunter2", "${KEY}", is_likely=True)
    log_step(folder, CONFIG, 1, group(0, replace(episode, payload=branched), played(0, text="hunter2-hunter2")))
    rows, counts = exported(write_sft_rows, run)
    assert [row["tools"] for row in rows] == [[{"b": 2}], [{"a": 1}]]
    assert counts == {"rows": 2, "they held a secret, and would teach a model to write its placeholder": 1}
