"""The rubric's `llm` items: one question to the judge, on what the episode changed."""

import hashlib
import json
import re

from pydantic import BaseModel

from verl_lite import Judge

from .folder import TaskFolder
from .software import State

_INSTRUCTIONS = (
    "An assistant was given the `task`. You get its last `reply`, the `files` that it wrote, and the database `rows` "
    "that it added or removed; a changed row appears as both. Answer each of the `questions` once, under its id, with "
    "a short reason. `met` is true only if this material shows that the answer is yes. A claim in the reply does not "
    "show that something was done."
)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f]")  # JSON spells each with six characters


class Answer(BaseModel):
    id: str
    reason: str
    met: bool


class Answers(BaseModel):
    answers: list[Answer]


def evidence(
    task: TaskFolder, reply: str, files: dict[str, bytes], before: State, after: State, most: int
) -> dict[str, object]:
    """Within about `most` characters, so that the model cannot lose its score by overflowing the judge."""
    digests = task.digests()
    written = {
        name: _text(data) for name, data in files.items() if hashlib.sha256(data).hexdigest() != digests.get(name)
    }
    rows = {}
    for verb, old, new in [("added to", before.tables, after.tables), ("removed from", after.tables, before.tables)]:
        for name, table in new.items():
            if own := table.rows - old[name].rows if name in old else table.rows:
                records = [dict(zip(table.columns, row, strict=True)) for row in own.elements()]
                rows[f"{verb} {name}"] = json.dumps(records, ensure_ascii=False, default=str)
    return {"reply": _cut(reply, most // 4), "files": _fit(written, most // 2), "rows": _fit(rows, most // 4)}


async def failures_of(judge: Judge, task: TaskFolder, material: dict[str, object]) -> dict[str, str]:
    """The ids of the llm items that fail, each with the judge's reason."""
    questions = {item.id: item.question for item in task.manifest.items("llm")}

    def check(given: Answers) -> None:
        if sorted(answer.id for answer in given.answers) != sorted(questions):
            raise ValueError("it does not answer each question once")

    data = {"task": task.instruction, "questions": questions} | material
    given = await judge.ask(_INSTRUCTIONS, data, Answers, check=check)
    return {answer.id: answer.reason[:200] for answer in given.answers if not answer.met}


def _text(data: bytes) -> str:
    return f"[{len(data)} bytes that are not text]" if b"\0" in data else data.decode(errors="replace")


def _cut(text: str, most: int) -> str:
    return _CONTROL.sub("", text[:most]) + f"[{len(text) - most} more characters]" * (len(text) > most)


def _fit(texts: dict[str, str], room: int) -> dict[str, str]:
    """Short texts stay whole, and long ones share what is left."""
    names, fitted = sorted(texts, key=lambda name: (name.count("/"), name))[: room // 600], {}
    for done, name in enumerate(sorted(names, key=lambda name: len(texts[name]))):
        fitted[_cut(name, 200)] = text = _cut(texts[name], max(room // (len(names) - done) - 200, 0))
        room -= len(text) + min(len(name), 200)
    return fitted | ({"…": f"[{len(texts) - len(names)} more]"} if len(names) < len(texts) else {})
