"""A task, and how a row becomes one."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from verl_lite.config.schema import DataConfig
from verl_lite.data.content import flattened, with_column
from verl_lite.errors import UsageError
from verl_lite.trajectory import Message, ToolSchema

Row = dict[str, Any]
_ABSENT = object()
_DEFAULT_ANSWER_KEYS = ("reward_model.ground_truth", "answer")


@dataclass(frozen=True, slots=True)
class Task:
    prompt: list[Message]
    answer: Any  # as the file had it: "007" stays text, and 0 stays 0
    source: str  # its name in data.sources, or else the row's data_source
    extra_info: dict[str, Any]
    data_source: str | None = None  # the row's, where a mix gives `source` another name
    tools: list[ToolSchema] | None = None  # of a transcript; they are offered to the model, and never run
    key: str | None = None  # of the task as it was read, where its paths now lead to a node's copies


def task_key(task: Task) -> str:
    if task.key:
        return task.key
    fields = json.dumps([task.prompt, task.answer, task.extra_info, *(task.tools or ())], sort_keys=True, default=str)
    return hashlib.sha256(fields.encode()).hexdigest()[:24]


def parse_task(row: Row, place: str, config: DataConfig, *, needs_answer: bool, needs_prompt: bool = True) -> Task:
    prompt = _field(row, config.prompt_key)
    if prompt is _ABSENT and needs_prompt:
        raise _missing(place, config.prompt_key, "data.prompt_key", row)

    answer_keys = (config.answer_key,) if config.answer_key else _DEFAULT_ANSWER_KEYS
    found = [(key, value) for key in answer_keys if (value := _field(row, key)) is not _ABSENT]
    if not found and (needs_answer or config.answer_key):
        raise _missing(place, " or ".join(answer_keys), "data.answer_key", row)
    answer_key, answer = found[0] if found else (None, None)

    extra_info = row.get("extra_info") or {}
    if not isinstance(extra_info, dict):
        raise UsageError(f"{place}: the field extra_info must be an object, not {type(extra_info).__name__}")
    used = {config.prompt_key, answer_key, "data_source", "reward_model", "extra_info"}
    what = f"{place}: the field {config.prompt_key}"
    # An environment that reads its own rows may mean something else by the column.
    if row.get("images") and prompt is not _ABSENT and (needs_prompt or "<image>" in str(prompt)):
        prompt, used = with_column(prompt, row["images"], what), used | {"images"}
    return Task(
        prompt=[] if prompt is _ABSENT else as_messages(prompt, what),
        answer=answer,
        source=str(row.get("data_source") or config.default_source),
        extra_info={name: value for name, value in row.items() if name not in used} | extra_info,
    )


def _field(row: Row, key: str) -> Any:
    """The column `key`, or else the nested field that its dots name. Null counts as absent."""
    value: Any = row
    for name in [key] if key in row else key.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return _ABSENT if value is None else value


def _missing(place: str, field: str, key: str, row: Row) -> UsageError:
    present = ", ".join(str(name) for name, value in row.items() if value is not None) or "no fields"
    return UsageError(f"{place}: the field {field} is missing or null. The row has {present}; set {key}")


def as_messages(prompt: object, what: str) -> list[Message]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(messages, list):
        raise UsageError(f"{what} must be text or a list of messages, not {type(prompt).__name__}")
    for number, message in enumerate(messages, 1):
        fields = message if isinstance(message, dict) else {}
        if not (isinstance(fields.get("role"), str) and isinstance(fields.get("content"), str | list)):
            raise UsageError(f"{what}: message {number} needs a role and a content, which is text or a list of parts")
    messages = [flattened(message, f"{what}: message {number}") for number, message in enumerate(messages, 1)]
    if not any(message["content"].strip() for message in messages):
        raise UsageError(f"{what} is empty")
    # Parquet gives every message each key that any message has, filled with nulls.
    return [{name: value for name, value in message.items() if value is not None} for message in messages]
