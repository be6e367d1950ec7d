"""Rows that hold a whole conversation: one task each for SFT, or one for each model turn as a prefix."""

from dataclasses import dataclass, replace
from typing import Any

from verl_lite.agent.harness import Harness
from verl_lite.agent.markup import Call, check_arguments
from verl_lite.config.schema import DataConfig
from verl_lite.data.content import with_column
from verl_lite.data.task import ROLES, Row, Task, as_messages, parse_task, unpacked
from verl_lite.errors import UsageError
from verl_lite.trajectory import Message, ToolSchema


@dataclass(frozen=True)
class Transcripts:
    """A row without tools of its own gets `offer`, the harness and the tools of the run's agent."""

    config: DataConfig
    as_prefixes: bool
    offer: tuple[Harness, list[ToolSchema]] | None = None

    def tasks(self, row: Row, place: str) -> list[Task]:
        key, tools_key = self.config.messages_key, self.config.tools_key
        if ".parquet, row " in place:
            row = _without_nulls(row)
        if row.get(key) is None:
            raise UsageError(
                f"{place}: the field {key} is missing or null. The row has {', '.join(row)}; set data.messages_key"
            )
        what, tools_what = f"{place}: the field {key}", f"{place}: the field {tools_key}"
        messages = unpacked(row[key], what)
        if row.get("images"):
            row = row | {"images": unpacked(row["images"], f"{place}: the field images")}
        if row.get("images"):
            messages, row = with_column(messages, row["images"], what), row | {"images": None}
        messages = _messages(messages, what)
        tools = _tools(unpacked(row.get(tools_key), tools_what), tools_what)
        if tools is None and self.offer:
            messages, tools = self.offer[0].opening(messages), self.offer[1]
        rest = {name: value for name, value in row.items() if name not in (key, tools_key, self.config.prompt_key)}
        task = replace(parse_task(rest, place, self.config, needs_answer=False, needs_prompt=False), tools=tools or [])
        turns = model_turns(messages)
        return [replace(task, prompt=messages[:end]) for end in (turns if self.as_prefixes else [turns[-1] + 1])]


def model_turns(messages: list[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message["role"] == "assistant"]


def _without_nulls(value: Any) -> Any:
    """Parquet gives the arguments of each call, and each schema, all keys that any other has."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _messages(value: Any, what: str) -> list[Message]:
    if not isinstance(value, list):
        raise UsageError(f"{what} must be a list of messages, not {type(value).__name__}")
    filled = [own | {"content": ""} if isinstance(own, dict) and own.get("content") is None else own for own in value]
    messages = as_messages(filled, what)
    for number, message in enumerate(messages, 1):
        if message["role"] not in ROLES:
            raise UsageError(
                f"{what}: message {number} has the role {message['role']!r}, not one of {', '.join(ROLES)}"
            )
        try:
            if entries := message.pop("tool_calls", None):
                message["tool_calls"] = [_call(entry, f"call_{number}_{i}") for i, entry in enumerate(entries)]
        except (ValueError, TypeError, RecursionError) as error:
            raise UsageError(f"{what}: a tool call of message {number} cannot be read: {error}") from None
    if not (turns := model_turns(messages)) or turns[0] == 0:
        raise UsageError(f"{what} needs a message of the assistant, and another message before the first of those")
    return messages


def _call(entry: Any, default_id: str) -> dict[str, Any]:
    function = entry.get("function") or entry if isinstance(entry, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError("it needs a function with a name")
    return Call(
        entry.get("id") or default_id, function["name"], check_arguments(function.get("arguments") or {})
    ).as_entry()


def _tools(value: Any, what: str) -> list[ToolSchema] | None:
    if value is None or value == "":
        return None
    functions = (
        [own.get("function") or own for own in value if isinstance(own, dict)] if isinstance(value, list) else None
    )
    if (
        functions is None
        or len(functions) < len(value)
        or not all(isinstance(f, dict) and "name" in f for f in functions)
    ):
        raise UsageError(f"{what} must be a list of tool schemas, each a function with a name")
    return [{"type": "function", "function": function} for function in functions]
