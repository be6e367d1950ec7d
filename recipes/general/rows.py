"""The fields of a task's row and of its manifest."""

import base64
import json
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, model_validator


def _inside(path: str) -> str:
    if not path or path.startswith("/") or ".." in path.split("/"):
        raise ValueError(f"{path!r} must be a relative path without ..")
    return path


def _base64(text: str) -> str:
    base64.b64decode("".join(text.split()), validate=True)
    return text


Text = Annotated[str, Field(min_length=1)]
Relative = Annotated[str, AfterValidator(_inside)]
Folder = Annotated[str, Field(pattern=r"^/[^/]")]
Script = list[dict[str, Any] | str]
_Files = dict[Relative, Annotated[str, AfterValidator(_base64)] | None]  # parquet adds other rows' names, as nulls


class FolderRow(BaseModel):
    """A `general_agent` row. `apps_dir` has the servers that the task's own tools/ lacks."""

    env_task_dir: Text
    apps_dir: Text | None = None
    docker_image: Text | None = None
    cwd: Folder = "/workspace"
    verifier_timeout_sec: PositiveFloat = 60.0


class TerminalRow(BaseModel):
    """A `terminal_bench` row. `files` start in the working folder, and the solutions are bash commands."""

    tests_files: Annotated[
        _Files, BeforeValidator(lambda files: json.loads(files) if isinstance(files, str) else files)
    ]
    problem_statement: Text | None = None
    docker_image: Text | None = None
    cwd: Folder = "/app"
    files: dict[Relative, str | None] = {}
    verifier_timeout_sec: PositiveFloat = 600.0
    may_replace: list[Text] = []  # programs on the PATH that the tests name, and that the task is to change
    solution: Text | None = None
    wrong_solution: Text | None = None

    @model_validator(mode="after")
    def _has_script(self) -> Self:
        if not self.tests_files.get("test.sh"):
            raise ValueError("the field tests_files has no test.sh")
        return self


class Item(BaseModel):
    id: Text
    method: Literal["rule", "llm"]
    question: Text | None = None
    fn: Text | None = None
    weight: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 1.0
    gate: bool = False

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if not getattr(self, needed := "fn" if self.method == "rule" else "question"):
            raise ValueError(f"the {self.method} item {self.id} needs {needed}")
        return self


class Protected(BaseModel):
    model_config = ConfigDict(extra="forbid")  # a misspelt key would protect nothing

    files: list[Relative] = []
    tables: list[Text] = []


class Scripts(BaseModel):
    """For the audit. Each of `traps` is played just before the solution's last reply."""

    solution: Script | None = None
    shortcuts: dict[str, Script] = {}
    traps: dict[str, Script] = {}


class Manifest(BaseModel):
    rubric: list[Item]
    protected: Protected = Protected()
    audit: Scripts = Scripts()

    @model_validator(mode="after")
    def _can_score(self) -> Self:
        if len({item.id for item in self.rubric}) < len(self.rubric):
            raise ValueError("two items of the rubric have one id")
        if not any(item.weight for item in self.rubric):
            raise ValueError("the rubric needs an item with a weight above 0")
        return self

    def items(self, method: str) -> list[Item]:
        return [item for item in self.rubric if item.method == method]
