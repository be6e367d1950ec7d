"""The row that a task was read from. A repair changes the row, and the task is then read again."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from verl_lite.core.task import Task
from verl_lite.data.columns import folded
from verl_lite.data.dataset import TaskReader
from verl_lite.data.task import unpacked

Row = dict[str, Any]
_NESTING = ("extra_info", "instance_json")  # A row's fields may lie inside these, and the innermost value counts.


@dataclass(frozen=True)
class TaskRow:
    """A row, with the file that its paths are relative to, and the reader of its source."""

    fields: Row
    file: str
    reader: TaskReader

    def read(self) -> Task:
        """Return the task as training would load it. Raise UsageError if the row is refused."""
        task = self.reader.parse(self.fields, f"{self.file}, row 1")
        source = self.reader.source
        if source and source != task.source:
            return replace(task, source=source, data_source=task.source)
        return task

    def with_fields(self, changes: Row) -> Self:
        """Return the row with new values, each in the place and under the spelling that the row has for it."""
        fields = self.fields
        for name, value in changes.items():
            fields = _with_value(fields, name, value, _NESTING) or fields | {name: value}
        return replace(self, fields=fields)

    def value_of(self, name: str) -> object:
        """Return a field as the row has it, or None."""
        fields = self.fields
        value = fields.get(_spelling(fields, name))
        for container in _NESTING:
            fields = _nested(fields, container)
            value = fields.get(_spelling(fields, name), value)
        return value


FindRow = Callable[[Task], TaskRow | None]  # It returns None for a task that cannot be repaired.


def _with_value(fields: Row, name: str, value: object, containers: tuple[str, ...]) -> Row | None:
    """Return the fields with the innermost `name` replaced, or None if they have none."""
    for index, container in enumerate(containers):
        inner = _with_value(_nested(fields, container), name, value, containers[index + 1 :])
        if inner:
            return fields | {container: json.dumps(inner) if isinstance(fields[container], str) else inner}
    spelled = _spelling(fields, name)
    return fields | {spelled: value} if spelled in fields else None


def _spelling(fields: Row, name: str) -> str:
    """Return the key under which the fields have `name`, such as `FAIL_TO_PASS` for `fail_to_pass`."""
    if name in fields:
        return name
    return next((key for key in fields if folded(str(key)) == folded(name)), name)


def _nested(fields: Row, container: str) -> Row:
    inner = unpacked(fields.get(container), f"the field {container}")
    return inner if isinstance(inner, dict) else {}
