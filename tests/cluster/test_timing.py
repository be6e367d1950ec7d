"""What a real run says about its time, and adaptive rollout through the real workers."""

import gzip
import json

import pytest

from tests.support.runs import metrics_of, read_lines, reward, settings
from verl_lite import UsageError, train
from verl_lite.metrics.timing import PARTS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared_ray")]

SLOW_WORLD = """
import asyncio, zlib
from verl_lite import Step

class Slow:
    async def step(self, reply):
        await asyncio.sleep(1)
        return Step(done=True)

    async def verify(self, episode):
        await asyncio.sleep(2)
        return zlib.crc32(episode.response.encode()) / 2**32
"""


def test_the_parts_of_a_step_add_up_and_a_profile_shows_them(model_path, tmp_path, capfd):
    (tmp_path / "slow.py").write_text(SLOW_WORLD)
    overrides = {"agent.env": f"{tmp_path}/slow.py:Slow", "reward.fn": None, "agent.sandbox": "none"}
    overrides |= {"rollout.max_staleness": 0, "trainer.profile_steps": [2], "trainer.save_freq": 1}
    overrides |= {"data.max_response_length": 64, "agent.max_turn_tokens": 8, "trainer.total_training_steps": 4}
    run = tmp_path / "run"
    train(settings(tmp_path, model_path("dense"), overrides))

    for line in metrics_of(run):
        assert sum(line.get(part, 0) for part in PARTS) == pytest.approx(line["timing_s/step"], rel=0.02)
        assert line["timing_s/gen/tools"] == pytest.approx(1, abs=0.5)
        assert line["timing_s/gen/grading"] == pytest.approx(2, abs=0.5)
        assert line["timing_s/gen/sampling"] > 0 and 0 < line["perf/mfu/actor"] < 1
    assert "The largest cost was grading" in capfd.readouterr().out

    assert [path.name for path in (run / "profiles").iterdir()] == ["step_2"]
    events = json.loads((run / "profiles/step_2/timeline.json").read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    spans = {(tracks[event["tid"]], event["name"]): event for event in events if event["ph"] == "X"}
    verified = [span for (_, name), span in spans.items() if name == "grading: verify"]
    assert len(verified) == 8 and all(1.9e6 < span["dur"] < 3e6 for span in verified)
    assert max(span["ts"] + span["dur"] for span in verified) <= spans["trainer rank 0", "update"]["ts"]
    assert spans["loop", "update_actor"]["dur"] >= spans["trainer rank 0", "update"]["dur"]
    kernels = json.loads(gzip.decompress((run / "profiles/step_2/torch.json.gz").read_bytes()))["traceEvents"]
    assert any(event["name"].startswith("Optimizer.step") for event in kernels)


def test_a_step_to_profile_that_never_comes_is_refused(model_path, tmp_path):
    with pytest.raises(UsageError, match="profile_steps has a step after the run's last, which is 3"):
        train(settings(tmp_path, model_path("dense"), {"trainer.profile_steps": [4]}))


def test_adaptive_rounds_make_whole_groups_of_distinct_episodes_and_a_resume_changes_nothing(model_path, tmp_path):
    overrides = {"reward.fn": reward("rarely_passes_for_odd_answers"), "rollout.max_staleness": 0}
    overrides |= {"rollout.adaptive.enable": True, "rollout.adaptive.trial_n": 2, "rollout.adaptive.max_n": 12}
    values = settings(tmp_path, model_path("dense"), overrides | {"trainer.total_training_steps": 6})
    train(values)
    resumed = values | {"trainer.run_dir": str(tmp_path / "resumed")}
    train(resumed | {"trainer.total_training_steps": 3})
    train(resumed)

    def groups_of(run):
        groups = {}
        for step in range(1, 7):
            for episode in read_lines(tmp_path / run / f"episodes/step_{step}.jsonl"):
                groups.setdefault(episode["sample_id"], []).append((episode["response"], episode["advantage"]))
        return groups

    groups = groups_of("run")
    assert groups == groups_of("resumed")
    sizes = {len(set(group)) for group in groups.values()}
    assert min(sizes) == 4 < max(sizes) <= 12
    assert all(sum(advantage for _, advantage in group) == pytest.approx(0, abs=1e-6) for group in groups.values())
    assert max(line["curriculum/resting_tasks"] for line in metrics_of(tmp_path / "run")) >= 2
