import json
import math

import pytest

from tests.support.config import make_config
from verl_lite.checkpoint.catalog import Checkpoints
from verl_lite.errors import RunError, UsageError
from verl_lite.observe.run_folder import RunFolder
from verl_lite.schedule.curriculum import TaskRecord
from verl_lite.schedule.mixer import Pace
from verl_lite.schedule.state import SamplerState, SourceState


@pytest.fixture(params=["local", "memory"])
def folder(request, tmp_path):
    folder = RunFolder(str(tmp_path) if request.param == "local" else f"memory://{tmp_path}")
    folder.create()
    return folder


def state_of(step):
    source = SourceState(step, position=step, carry=0.25, pace=Pace(step, 0.5))
    return SamplerState(step, {"all": source}, {"default": {"drawn": step}}, [TaskRecord(3, "default", step)])


def save(folder, step, overrides=None):
    checkpoints = Checkpoints(folder, make_config(overrides), "tasks")
    checkpoints.begin(step)
    folder.write(f"checkpoints/global_step_{step}/actor/shard", "weights")
    checkpoints.commit(step, state_of(step))


def restore(folder, overrides=None, tasks="tasks"):
    return Checkpoints(folder, make_config(overrides), tasks).restore()


@pytest.mark.parametrize("operation", ["makedirs", "pipe_file", "mv"])
@pytest.mark.parametrize("failing_call", range(4))
def test_a_save_that_fails_anywhere_leaves_the_one_before(folder, operation, failing_call, monkeypatch):
    keep_one = {"trainer.max_actor_ckpt_to_keep": 1}
    save(folder, 1, keep_one)
    real, calls = getattr(folder.fs, operation), iter(range(100))

    def fail(*arguments, **options):
        if next(calls) == failing_call:
            raise OSError("No space left on device")
        return real(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        patch.setattr(folder.fs, operation, fail)
        save(folder, 2, keep_one)
    assert restore(folder)[0] == 1 and folder.read("checkpoints/global_step_1/actor/shard")
    save(folder, 2, keep_one)
    assert restore(folder) == (2, state_of(2))
    assert not folder.fs.exists(folder.path("checkpoints/global_step_1"))


@pytest.mark.parametrize("text", ["", '{"task_index": 3, "sou'])
def test_pass_rates_that_were_cut_short_are_refused(folder, text):
    save(folder, 1)
    folder.write("checkpoints/global_step_1/pass_rates.jsonl", text)
    with pytest.raises(UsageError, match=r"pass_rates\.jsonl is missing or damaged"):
        restore(folder)


def test_another_model_or_other_tasks_are_refused_unless_allowed(folder):
    save(folder, 3)
    with pytest.raises(UsageError, match=r"other model\.path"):
        restore(folder, {"model.path": "other"})
    with pytest.raises(UsageError, match=r"other tasks"):
        restore(folder, tasks="other")
    assert restore(folder, {"trainer.resume_allow_changes": True}, "other") == (3, SamplerState(next_draw=3))


@pytest.mark.parametrize(("text", "message"), [('{"format_ver', "damaged"), ('{"format_version": 2}', "has format 2")])
def test_a_state_that_cannot_be_read_is_refused(folder, text, message):
    save(folder, 1)
    folder.write("checkpoints/global_step_1/state.json", text)
    with pytest.raises(UsageError, match=message):
        restore(folder)


def test_rewinding_doubles_no_step_and_deletes_nothing(folder):
    for step in range(4):
        folder.append_metrics(step, {"loss": math.nan})
        folder.write_episodes(step, [{"step": step}])
    folder.write("metrics.jsonl", folder.read("metrics.jsonl") + '{"step": 4, "lo')
    assert folder.rewind(2) == "superseded/1"
    assert [json.loads(line) for line in folder.read("metrics.jsonl").splitlines()] == [
        {"step": step, "loss": None} for step in range(3)
    ]
    assert folder.read("episodes/step_3.jsonl") is None and folder.read("superseded/1/step_3.jsonl")
    assert folder.read("superseded/1/metrics.jsonl").startswith('{"step": 3')
    assert folder.rewind(2) is None


def test_secrets_stay_out_of_the_saved_config(folder):
    overrides = {
        "reward.kwargs": {"api_key": "s3cret", "url": "https://me:s3cret@judge/v1?sig=s3cret", "max_tokens": 5},
        "rollout.engine_kwargs": {"hf_token": "s3cret"},
    }
    folder.write_config(make_config(overrides))
    text = folder.read("config.yaml")
    assert "s3cret" not in text and "max_tokens: 5" in text and "prompt_key: prompt" in text
