"""A transcript gives the tokens that a rollout of the same conversation gives."""

import asyncio
import json

import pyarrow
import pytest
from pyarrow import parquet

from tests.support import environments
from tests.support.agents import Script, Stage, agent_config, call, stage, trained_ids, xml_call
from tests.support.templates import TEMPLATES
from verl_lite.agent.reciting import reciting_model
from verl_lite.agent.spec import AgentSpecs
from verl_lite.chat.spelling import longest_context, spell
from verl_lite.chat.template import ChatTemplate
from verl_lite.core.errors import UsageError
from verl_lite.metrics.turn_log import model_turns
from verl_lite.preflight.workload import load_workload

TOOLS = {"agent.tools": [f"{environments.__file__}:add"]}
SFT = {"actor.policy_loss.loss_mode": "sft", "reward.fn": None}
ADD = {"id": "a", "type": "function", "function": {"name": "add", "arguments": '{"a": 12, "b": 3}'}}
MESSAGES = [
    {"role": "user", "content": "What is 12 + 3?"},
    {"role": "assistant", "content": None, "tool_calls": [ADD]},
    {"role": "tool", "tool_call_id": "a", "content": "15"},
    {"role": "assistant", "content": "It is 15<|im_end|>"},
]


def loaded(model, tmp_path, rows, overrides):
    (file := tmp_path / "rows.jsonl").write_text("\n".join(json.dumps(row) for row in rows))
    config = agent_config(model, overrides | {"data.train_files": str(file), "data.max_prompt_length": 2000})
    return config, load_workload(AgentSpecs(config), ChatTemplate(config.model, {}), training=True).dataset.train


async def recited(config, task):
    running = Stage(config)
    model = reciting_model(running.chat, task, 3)
    return (await running.runner.run_group(task, running.agent_spec.training_harnesses[0], [model], training=True))[0][
        0
    ]


def layout(sequence):
    return [[(s.token_ids.tolist(), s.is_trained) for s in context.segments] for context in sequence.contexts]


@pytest.mark.parametrize(
    ("template", "replies", "contexts"),
    [
        ("chatml", [call("add", a=12, b=3), "It is 15"], 1),
        ("no_tools", ["<think>Hm.</think>" + call("add", a=12, b=3), "It is 15"], 1),
        ("no_newline", ["<think>Hm.</think>" + xml_call("add", a=12, b=3), "It is 15"], 1),
        ("drops_reasoning", ["Hm.</think>" + xml_call("add", a=12, b=3), "So.</think>It is 15"], 2),
    ],
)
def test_what_eval_keeps_of_an_episode_is_trained_as_that_episode(template, replies, contexts, agent_model, tmp_path):
    async def play():
        async with stage(agent_model(template), TOOLS) as running:
            return (await running.play(*replies))[0]

    [conversation] = (rollout := asyncio.run(play())).conversations
    rows = [{"messages": conversation.messages, "tools": conversation.tools}, {"messages": conversation.messages}]
    config, tasks = loaded(agent_model(template), tmp_path, rows, SFT | TOOLS)
    for task in tasks:
        sequence = asyncio.run(recited(config, task))
        assert [turn["message"] for turn in model_turns(sequence)] == [1, 3]
        assert layout(sequence) == layout(rollout) and len(sequence.contexts) == contexts


def test_only_the_models_turns_are_trained_and_a_control_token_in_one_stays_text(agent_model, tmp_path):
    config, [task] = loaded(agent_model(), tmp_path, [{"messages": json.dumps(MESSAGES)}], SFT | TOOLS)
    chat, turns = ChatTemplate(config.model, {}), trained_ids(asyncio.run(recited(config, task)))
    assert [chat.decode(ids) for ids in turns] == [call("add", a=12, b=3), "It is 15<|im_end|>"]
    assert [[token in chat.stop_ids for token in ids].index(True) for ids in turns] == [len(ids) - 1 for ids in turns]


@pytest.mark.slow
def test_the_environment_is_set_up_only_for_a_transcript_that_borrows_its_tools(agent_model, tmp_path):
    source = "class Game:\n    def setup(self, task):\n        self.level = task.extra_info['level']\n"
    (tmp_path / "game.py").write_text(source)
    overrides = SFT | TOOLS | {"agent.env": f"{tmp_path}/game.py:Game"}
    _, [task] = loaded(agent_model(), tmp_path, [{"messages": MESSAGES, "tools": []}], overrides)
    assert task.tools == []
    _, [task] = loaded(agent_model(), tmp_path, [{"messages": MESSAGES, "level": 1}], overrides)
    assert [tool["function"]["name"] for tool in task.tools] == ["add"]
    with pytest.raises(UsageError, match=r"a transcript without the field tools gets the agent's tools.*'level'"):
        loaded(agent_model(), tmp_path, [{"messages": MESSAGES}], overrides)


def test_each_model_turn_gives_a_prefix_on_which_the_student_writes_one_turn(agent_model, tmp_path):
    overrides = TOOLS | {"distill.prefixes": True, "distill.teacher": "other", "reward.fn": None}
    config, tasks = loaded(agent_model(), tmp_path, [{"messages": MESSAGES}], overrides)
    assert [[message["role"] for message in task.prompt] for task in tasks] == [["user"], ["user", "assistant", "tool"]]
    running = Stage(config)
    script = Script(running.chat, [call("add", a=1, b=1)])
    playing = running.runner.run_group(
        tasks[1], running.agent_spec.training_harnesses[0], [running.model(script.generate)], training=True
    )
    [(sequence, verdict)] = asyncio.run(playing)
    assert (sequence.turns, len(trained_ids(sequence)), verdict.score) == (1, 1, 0)
    assert script.requests[0].token_ids.tolist() == running.chat.render(tasks[1].prompt, tasks[1].tools)
    assert tasks[1].tools[0]["function"]["name"] == "add"


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"conversation": MESSAGES}, "field messages is missing.*has conversation; set data.messages_key"),
        ({"messages": "Hello"}, "must be a list of messages"),
        ({"messages": MESSAGES[:1]}, "needs a message of the assistant"),
        ({"messages": [MESSAGES[0], {"role": "gpt", "content": "15"}]}, "message 2 has the role 'gpt'"),
        (
            {"messages": [MESSAGES[0], MESSAGES[1] | {"tool_calls": [{"name": "add", "arguments": "{"}]}]},
            "of message 2",
        ),
        ({"messages": MESSAGES, "tools": ["add"]}, "field tools must be a list of tool schemas"),
        ({"messages": [MESSAGES[0], {"role": "assistant", "content": "x" * 9000}]}, "1 of 1 transcripts are longer"),
    ],
)
def test_a_bad_row_is_refused_with_its_place(row, cause, agent_model, tmp_path):
    with pytest.raises(UsageError, match=cause) as error:
        loaded(agent_model(), tmp_path, [row], SFT)
    assert "rows.jsonl" in str(error.value)


def test_reasoning_that_the_template_hides_is_trained_and_counted(agent_model, tmp_path):
    hiding = TEMPLATES["drops_reasoning"].replace("m.content | trim", "m.content.split('</think>')[-1]")
    overrides = SFT | {"data.apply_chat_template_kwargs": {"chat_template": hiding}}
    chat = ChatTemplate(agent_config(agent_model(), overrides).model, {"chat_template": hiding})
    thinking = {"role": "assistant", "content": f"<think>{'x' * 300}</think>It is 15"}
    assert chat.decode(spell(chat, [MESSAGES[0], thinking], [])) == f"{'x' * 300}</think>It is 15"
    dialogue = [MESSAGES[0], thinking, MESSAGES[0], MESSAGES[3]]
    assert len(longest_context(chat, dialogue, [])) > 300
    assert len(chat.render(dialogue)) < 100


def test_a_parquet_file_adds_no_null_arguments(agent_model, tmp_path):
    calls = [{"name": "add", "arguments": {"a": 1}}, {"name": "echo", "arguments": {"text": "hi"}}]
    rows = [{"messages": [MESSAGES[0], {"role": "assistant", "tool_calls": [{"function": call}]}]} for call in calls]
    parquet.write_table(pyarrow.Table.from_pylist(rows), file := tmp_path / "rows.parquet")
    config = agent_config(agent_model(), SFT | {"data.train_files": str(file)})
    tasks = load_workload(AgentSpecs(config), ChatTemplate(config.model, {}), training=True).dataset.train
    assert [task.prompt[1]["tool_calls"][0]["function"] for task in tasks] == calls
