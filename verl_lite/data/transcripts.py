"""Makes tasks of rows that hold a whole conversation: one task each for SFT, or one for each model turn as a prefix."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from verl_lite.chat.messages import WEIGHT_FIELDS, trained_turns
from verl_lite.config.schema import TaskDataConfig
from verl_lite.core.errors import UsageError
from verl_lite.core.task import Task
from verl_lite.core.trajectory import Message, ToolSchema
from verl_lite.data.chat_columns import (
    filled_columns,
    offered_tools,
    refuse_row_template_kwargs,
    with_system_column,
    without_nulls,
)
from verl_lite.data.content import with_images_column
from verl_lite.data.messages import ROLES, as_messages, read_calls
from verl_lite.data.task import Row, beside_keys, parse_task, unpacked
from verl_lite.data.transcript_shapes import conversation_of

_TRAINED_FIELDS = ("content", "tool_calls", "reasoning_content")  # A trained turn needs one of these.


@dataclass(frozen=True)
class TranscriptReader:
    """Reads rows that hold a whole conversation.

    A row without tools of its own is given the `opening` and the `agent_tools` of the run's agent, if there is one.
    """

    config: TaskDataConfig
    as_prefixes: bool
    opening: Callable[[list[Message]], list[Message]] | None = None  # adds the harness's system prompt
    agent_tools: Callable[[], list[ToolSchema]] = list  # It may set an environment up, so it is called only at need.

    def tasks(self, row: Row, place: str) -> list[Task]:
        """Return one task with the conversation up to its last trained turn, or the prefix before each such turn."""
        config = self.config
        row = without_nulls(row, place)
        key, messages = conversation_of(row, place, config)
        what = f"{place}: the field {key}"
        image_columns = filled_columns(row, "image")  # LLaVA's rows have a single image.
        if image_columns and not row.get("images") and "<image>" in str(messages):
            row = row | {"images": row[image_columns[0]]}
        if row.get("images"):
            row = row | {"images": unpacked(row["images"], f"{place}: the field images")}
        if row.get("images"):
            messages = with_images_column(messages, row["images"], what)
            row = row | {"images": None}
        refuse_row_template_kwargs(row, place, config.apply_chat_template_kwargs)
        messages = with_system_column(_messages(messages, what), beside_keys(row, config), place)
        turns = trained_turns(messages)
        if not turns or turns[0] == 0:
            raise UsageError(
                f"{what} needs a message of the assistant whose weight is not 0, and another message before it"
            )
        tools = offered_tools(row, place, config.tools_key)
        if tools is None and self.opening:
            messages = self.opening(messages)
            tools = self.agent_tools()
            turns = trained_turns(messages)
        rest = {name: value for name, value in row.items() if name not in (key, config.tools_key, config.prompt_key)}
        task = replace(parse_task(rest, place, config, needs_answer=False, needs_prompt=False), tools=tools or [])
        ends = turns if self.as_prefixes else [turns[-1] + 1]
        return [replace(task, prompt=messages[:end]) for end in ends]


def _messages(given: list[Any], what: str) -> list[Message]:
    """Return a transcript's messages, checked more strictly than a prompt's, since they are trained on."""
    filled = [raw | {"content": ""} if isinstance(raw, dict) and raw.get("content") is None else raw for raw in given]
    messages = as_messages(filled, what)
    for number, (message, raw) in enumerate(zip(messages, given, strict=True), 1):
        if message["role"] not in ROLES:
            raise UsageError(
                f"{what}: message {number} has the role {message['role']!r}, not one of {', '.join(ROLES)}"
            )
        _check_weights(message, f"{what}: message {number}")
        if trained_turns([message]) and raw.get("content") is None and not any(map(message.get, _TRAINED_FIELDS)):
            raise UsageError(f"{what}: message {number} has no content, reasoning or tool call to train on")
        entries = message.pop("tool_calls", None)
        if entries:
            message["tool_calls"] = read_calls(entries, number, f"{what}: a tool call of message {number}")
    return messages


def _check_weights(message: Message, what: str) -> None:
    for name in message.keys() & WEIGHT_FIELDS:
        if message[name] not in (0, 1):
            raise UsageError(f"{what} has {name}={message[name]!r:.40}. A turn is trained or not, so give 1 or 0")
        if message[name] and message["role"] != "assistant":
            raise UsageError(f"{what} has {name}={message[name]!r}, and only the assistant's messages can be trained")
