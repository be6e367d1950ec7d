"""The verifier_meta.json of a task's folder: its rubric, and the attempts that an audit plays."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from .manifest import JsonObject
from .rows import RelativePath, Text

Script = list[dict[str, Any] | str]


class AuditScripts(JsonObject):
    """The attempts that `verl-lite audit` plays. Each of `traps` is played just before the solution's last reply."""

    solution: Script | None = None
    shortcuts: dict[str, Script] = Field(default_factory=dict)
    traps: dict[str, Script] = Field(default_factory=dict)


class VerifierMeta(JsonObject):
    """What is read of the file whichever verifier scores the task. The rest is that verifier's business."""

    items: list[dict[str, Any]] = Field(default_factory=list)
    audit: AuditScripts = AuditScripts()

    def has_llm_items(self) -> bool:
        return any(item.get("method") == "llm" for item in self.items)


class RubricItem(JsonObject):
    """One criterion. A `rule` item names a function, and an `llm` item asks the judge.

    If an item with `gate` is not met, the episode scores 0 whatever the others say.
    """

    id: Text
    method: Literal["rule", "llm"]
    fn: Text | None = None
    arguments: dict[str, Any] = Field(default_factory=dict)  # They go to `fn` by name, so that tasks can share it.
    question: Text | None = None
    pass_anchor: str = ""  # what the judge must find for the answer to be yes
    files: list[str] = Field(default_factory=list)  # The judge reads these of the workspace even if they are unchanged.
    weight: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 1.0
    gate: bool = False

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        needed = "fn" if self.method == "rule" else "question"
        if not getattr(self, needed):
            raise ValueError(f"the {self.method} item {self.id} needs {needed}")
        return self


class Protected(JsonObject):
    """What the model must leave unchanged: files of the workspace, as glob patterns, and tables, as NAME.TABLE."""

    model_config = ConfigDict(extra="forbid")  # A misspelt key would protect nothing.

    files: list[RelativePath] = Field(default_factory=list)
    tables: list[Text] = Field(default_factory=list)


class Rubric(JsonObject):
    """The file as the built-in verifier reads it. Without `check_code`, the rules are those of verifier.py."""

    model_config = ConfigDict(extra="forbid")

    items: list[RubricItem]
    check_code: str = ""
    protected: Protected = Protected()
    audit: AuditScripts = AuditScripts()

    @model_validator(mode="after")
    def _can_score(self) -> Self:
        if len({item.id for item in self.items}) < len(self.items):
            raise ValueError("two items of the rubric have one id")
        if not any(item.weight for item in self.items):
            raise ValueError("the rubric needs an item with a weight above 0")
        return self
