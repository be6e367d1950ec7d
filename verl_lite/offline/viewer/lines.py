"""What the viewer takes from one line of an episode log, whichever release wrote it."""

import functools
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from verl_lite.offline.viewer.records import Json, Redact

_TITLE_CHARS = 160


@dataclass(slots=True)
class Entry:
    """What a filter needs to know of an episode. A long run has a million of these in memory."""

    group: int
    task: str | None  # An earlier release's evaluation has no key for it.
    source: str
    title: str
    marks: frozenset[str]  # its statuses, and each of its flags and its ending as flag:NAME and ending:NAME
    score: float | None  # Under validation, it is the accuracy that the curve averages.
    reward: float | None  # An episode that is not trained on has its score here.
    length: int


def entry_of(line: Json, redact: Redact, *, is_filtered: bool) -> Entry:
    question = next((str(message["content"]) for message in line["prompt"] if message["role"] == "user"), "")
    score = line.get("accuracy", line["score"])
    reward = line["score"] if line.get("reward") is None else line["reward"]
    return Entry(
        group=group_of(line),
        task=sys.intern(line["task"]) if "task" in line else None,
        source=sys.intern(str(line["source"])),
        title=sys.intern(redact(question)[:_TITLE_CHARS]),  # Half of a secret would not be recognised.
        marks=shared_marks(frozenset(_marks_of(line, is_filtered))),
        score=None if score is None else float(score),
        reward=None if reward is None else float(reward),
        length=int(line["response_length"]),
    )


@functools.lru_cache(4096)
def shared_marks(marks: frozenset[str]) -> frozenset[str]:
    """Return one object for equal sets, to save memory."""
    return marks


def group_of(line: Json) -> int:
    """Return the number of an episode's group. An evaluation has one group for each task."""
    return int(line["sample_id" if "sample_id" in line else "task_index"])


def is_truncated(line: Json) -> bool:
    """An earlier release set `truncated` only if the whole episode ended at its limit."""
    return bool(line.get("truncated")) or "overlong" in line.get("flags", ())


def ending_of(line: Json) -> str:
    return str(line.get("ending") or ("length" if line.get("truncated") else "finished"))


def conversations_of(line: Json) -> list[list[Json]]:
    """Return the episode's main conversation, which ends with its last reply, and then its other ones."""
    has_replied = line["response"] != "" or line["response_length"] > 0
    reply = line.get("reply") or {"role": "assistant", "content": line["response"]}
    return [[*line["prompt"], *([reply] if has_replied else [])], *line.get("other_conversations", ())]


def searchable_text(line: Json, redact: Redact) -> str:
    """Return all of an episode's text that the page shows."""
    texts = [line["response"], line.get("hack"), line.get("judgement")]
    for messages in (line["prompt"], *line.get("other_conversations", ())):
        for message in messages:
            texts += [message.get("reasoning_content"), message["content"]]
            for call in message.get("tool_calls") or ():
                texts.append(call["function"]["name"])
                texts += [text for pair in as_texts(call["function"]["arguments"]) for text in pair]
    texts += line.get("artifacts", {}).values()
    fields = {"response": "\n".join(str(text) for text in texts if text)}
    fields |= {name: str(line[name]) for name in ("error", "agent_output") if line.get(name)}
    return "\n".join(redact(fields).values())


def as_texts(arguments: object) -> list[tuple[str, str]]:
    """Return a call's arguments as pairs of texts. A browser would round a long integer, and put numeric keys first."""
    items = arguments.items() if isinstance(arguments, dict) else [("arguments", arguments)]
    return [(name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)) for name, value in items]


def _marks_of(line: Json, is_filtered: bool) -> Iterator[str]:
    yield line["status"]
    yield f"ending:{ending_of(line)}"
    for flag in line.get("flags", ()):
        yield from ("flagged", f"flag:{flag}")
    if line["status"] != "ok":
        yield "unscored" if line["score"] is None else "failed"
    if line.get("hack"):
        yield "hack"
    if is_truncated(line):
        yield "truncated"
    if is_filtered:
        yield "filtered"
    if line.get("has_tokens"):
        yield "tokens"
    if any(turn.get("penalty") == "mask" for turn in line.get("model_turns", ())):
        yield "masked"
