"""Makes tasks of the rows that an environment reads itself, with its `read_task` method."""

import json
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from verl_lite.config.schema import TaskDataConfig
from verl_lite.core.errors import UsageError
from verl_lite.core.limits import is_deeper
from verl_lite.core.plugins import describe_error
from verl_lite.core.task import Task
from verl_lite.data.columns import Columns
from verl_lite.data.files import folder_of
from verl_lite.data.messages import as_messages
from verl_lite.data.task import Row, is_blank, parse_task
from verl_lite.data.values import MAX_DEPTH, TOO_DEEP

Adapt = Callable[[Task, Path], Task]  # an environment's read_task


def adapted_task(row: Row, place: str, config: TaskDataConfig, adapt: Adapt, *, needs_prompt: bool = True) -> Task:
    """Return the task that `adapt` makes of a row.

    MiMo's public rows keep their fields as JSON in extra_info.instance_json, so those are unpacked for it first.
    """
    task = parse_task(row, place, config, needs_answer=False, needs_prompt=False)
    try:
        packed = task.extra_info.pop("instance_json", None) or {}
        task.extra_info.update(json.loads(packed) if isinstance(packed, str) else packed)
    except (ValueError, TypeError) as error:
        raise UsageError(f"{place}: the field instance_json is not a JSON object: {error}") from None
    except RecursionError:
        raise UsageError(f"{place}: {TOO_DEEP}") from None
    if is_deeper(task.extra_info, MAX_DEPTH):
        raise UsageError(f"{place}: {TOO_DEEP}")
    # Parquet gives each row the fields of all the others, as nulls.
    extra_info = {name: value for name, value in task.extra_info.items() if value is not None}
    try:
        task = adapt(replace(task, extra_info=extra_info), folder_of(place))
    except Exception as error:
        raise UsageError(f"{place}: {_describe(error)}") from error
    if not isinstance(task, Task):
        raise UsageError(f"agent.env: read_task must return a Task, not {type(task).__name__}")
    if not (task.prompt or needs_prompt):
        return replace(task, prompt=[])
    return replace(task, prompt=as_messages(task.prompt, f"{place}: the field {config.prompt_key}"))


def with_row_fields(adapt: Adapt, names: Collection[str]) -> Adapt:
    """Return `adapt` with a step before it, which gives these fields our spelling and drops their empty cells."""
    columns = Columns(others=names)

    def respelling(task: Task, folder: Path) -> Task:
        fields = columns.tidied(task.extra_info)
        filled = {name: value for name, value in fields.items() if not (name in names and is_blank(value))}
        return adapt(replace(task, extra_info=filled), folder)

    return respelling


def _describe(error: Exception) -> str:
    if isinstance(error, ValidationError):
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"]))
        message = fault["msg"].removeprefix("Value error, ")
        return f"the field {field}: {message}" if field else message
    return str(error) if isinstance(error, ValueError | OSError) else f"read_task failed with {describe_error(error)}"
