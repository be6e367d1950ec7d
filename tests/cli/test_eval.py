import asyncio
import json
import os

import pytest
from starlette.responses import JSONResponse
from starlette.routing import Route

from tests.support import environments
from tests.support.containers import serving
from tests.support.runs import as_arguments, command, in_process, read_lines, settings
from verl_lite.core.trajectory import Verdict
from verl_lite.offline.evaluation.report import Attempt, summarise

KEY = "sk-planted"


async def calculator(request):
    """Adds by calling the tool. It gets task 1 wrong and fails on task 2."""
    if request.headers["authorization"] != f"Bearer {KEY}":
        return JSONResponse({"error": {"message": "wrong key"}}, 401)
    body = await request.json()
    messages, task = body["messages"], int(body["messages"][0]["content"].split()[2])
    assert (body["model"], body["temperature"], body["tools"][0]["function"]["name"]) == ("hosted", 0.5, "add")
    if task == 2:
        return JSONResponse({"error": {"message": "out of order"}}, 422)
    if messages[-1]["role"] == "tool":
        assert messages[-1]["tool_call_id"] == "c" and json.loads(messages[1]["tool_calls"][0]["function"]["arguments"])
        message = {"content": f"It is {messages[-1]['content']}"}
    else:
        function = {"name": "add", "arguments": json.dumps({"a": task, "b": 7 + (task == 1)})}
        message = {"content": None, "tool_calls": [{"id": "c", "type": "function", "function": function}]}
    choice = {"index": 0, "finish_reason": "stop", "message": message | {"role": "assistant"}}
    return JSONResponse({"choices": [choice], "usage": {"prompt_tokens": 20, "completion_tokens": 4}})


@pytest.fixture
async def evaluate(tmp_path):
    async with serving([Route("/v1/chat/completions", calculator, methods=["POST"])]) as url:
        overrides = {"eval.base_url": f"{url}/v1", "eval.sft_file": str(tmp_path / "sft.jsonl"), "reward.fn": "math"}
        overrides |= {"agent.tools": f"{environments.__file__}:add", "rollout.n": 2, "rollout.temperature": 0.5}
        arguments = as_arguments(settings(tmp_path, "hosted", overrides | {"data.max_response_length": 100}))
        yield lambda key: asyncio.to_thread(command, "eval", *arguments, env=os.environ | {"OPENAI_API_KEY": key})


@pytest.mark.slow
async def test_an_endpoint_is_evaluated_with_its_failures_visible_and_passes_saved(evaluate, tmp_path):
    refused = await evaluate("wrong")
    assert refused.returncode == 2 and "eval.api_key_env" in refused.stderr and "Traceback" not in refused.stderr
    result = await evaluate(KEY)
    assert result.returncode == 0, result.stderr
    summary = json.loads(result.stdout)
    expected = {"tasks": 5, "k": 2, "avg@k": 0.6, "pass@k": 0.6, "failed": 2, "turns_per_solved": 2}
    assert summary.items() >= (expected | {"tokens_per_solved": 8, "avg@k_failures_as_0": 0.6}).items()
    assert "out of order" in result.stderr
    folder = tmp_path / "run/eval/2"
    assert read_lines(folder / "summary.jsonl") == [summary] and len(read_lines(folder / "episodes.jsonl")) == 10
    assert not any(KEY in path.read_text() for path in folder.iterdir())

    saved = read_lines(tmp_path / "sft.jsonl")
    assert sorted(line["messages"][-1]["content"] for line in saved) == sorted(["It is 7", "It is 10", "It is 11"] * 2)
    assert [message["role"] for message in saved[0]["messages"]] == ["user", "assistant", "tool", "assistant"]
    again = await evaluate(KEY)
    assert again.returncode == 2 and read_lines(tmp_path / "sft.jsonl") == saved


@pytest.mark.slow
@pytest.mark.bubblewrap
def test_a_local_model_meets_every_task_under_every_harness(agent_model, tmp_path):
    overrides = {"agent.val_harness": ["bash", "editor"], "data.max_prompt_length": 4000, "rollout.temperature": 1}
    result = command("eval", *as_arguments(settings(tmp_path, agent_model(), overrides)), quick=True)
    assert result.returncode == 0, result.stderr
    episodes = read_lines(tmp_path / "run/eval/1/episodes.jsonl")
    for harness, summary in zip(("bash", "editor"), map(json.loads, result.stdout.splitlines()), strict=True):
        own = [episode for episode in episodes if episode["harness"] == harness]
        assert summary["harness"] == harness and len({episode["response"] for episode in own}) == 20
        assert summary["avg@k"] == pytest.approx(sum(episode["score"] for episode in own) / 20)


@pytest.mark.slow
async def test_a_held_out_harness_gets_its_gap_to_the_trained_one(tmp_path):
    async def forgetful(request):
        """Under the held-out harness, it gets only the even tasks right."""
        system, question = (await request.json())["messages"]
        task = int(question["content"].split()[2])
        answer = -1 if system["content"] == "unseen" and task % 2 else task + 7
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": f"It is {answer}"}}
        return JSONResponse({"choices": [choice], "usage": {"prompt_tokens": 20, "completion_tokens": 4}})

    seen, unseen = harnesses = [tmp_path / "seen.yaml", tmp_path / "unseen.yaml"]
    for file in harnesses:
        file.write_text(f"system_prompt: {file.stem}")
    overrides = {"agent.harness": str(seen), "agent.val_harness": [str(seen), str(unseen)], "reward.fn": "math"}
    async with serving([Route("/v1/chat/completions", forgetful, methods=["POST"])]) as url:
        arguments = as_arguments(settings(tmp_path, "hosted", overrides | {"eval.base_url": f"{url}/v1"}))
        result = await asyncio.to_thread(command, "eval", *arguments)
    assert result.returncode == 0, result.stderr
    trained, held_out = map(json.loads, result.stdout.splitlines())
    assert "harness_gap" not in trained and 0 < held_out["avg@k"] < trained["avg@k"] == 1
    accuracy = held_out["avg@k"]
    expected = {"trained": 1, "held_out": accuracy, "mean": 1 - accuracy, "stderr": held_out["stderr"]}
    assert held_out["harness_gap"] == pytest.approx(expected)


def test_every_task_counts_and_an_episode_without_a_score_is_wrong():
    def task(*scores):
        return [Attempt(Verdict(s, error=None if s is not None else "down"), "finished", 3, 10) for s in scores]

    summary = summarise([task(1, None, None), task(0, 0, 1), task(0, 0, 0), task(None, None, None)])
    assert (summary["avg@k"], summary["pass@k"]) == pytest.approx((1 / 6, 1 / 2))
    assert summary["stderr"] == pytest.approx(3**0.5 / 18) and summary["errors"] == {"down": 5}
    assert summarise([task(None)])["avg@k"] == 0


ENGINE = """
from pathlib import Path

from verl_lite.rollout.torch_engine.engine import TorchEngine

class Noting(TorchEngine):
    async def generate(self, *arguments, **options):
        Path(__file__).with_name("generated").touch()
        return await super().generate(*arguments, **options)
"""


def test_a_plugin_engine_plays_the_tasks(model_path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_engine.py").write_text(ENGINE)
    values = settings(tmp_path, model_path("dense"), {"rollout.name": "my_engine.py:Noting", "rollout.n": 1})
    assert in_process("eval", *as_arguments(values)) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["episodes"] > 0 and summary["failed"] == 0
    assert (tmp_path / "generated").exists()
