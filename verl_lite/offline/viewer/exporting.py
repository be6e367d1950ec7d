"""Writes the episodes that a filter finds as rows for `verl-lite sft`, or their tasks as a list for data.blocked."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import IO

from verl_lite.core.images import Image, images_of, in_openai_form
from verl_lite.offline.viewer.lines import conversations_of, ending_of, is_truncated
from verl_lite.offline.viewer.logs import Log, Logs
from verl_lite.offline.viewer.records import Json, parse_line
from verl_lite.offline.viewer.search import Filter, Search
from verl_lite.storage.image_archive import digest_in, read_images

# An export counts its rows, and under each of the other names the episodes that it left out for that reason.
ROWS = "rows"
_NO_TURN = "they have no whole reply to train on"
_NO_IMAGE = "their images were not kept"
_SECRET = "they held a secret, and would teach a model to write its placeholder"
_NO_KEY = "their log does not name their task"
_BROKEN = "their line cannot be read"


def write_sft_rows(file: IO[bytes], logs: Logs, search: Search, wanted: Filter) -> Counter[str]:
    """Write a row for each conversation of the found episodes. A cut or penalised turn is not trained."""
    counts = Counter[str]()
    for log, indices in search.matches(wanted):
        lines = logs.lines(log) if indices else []
        for index in indices:
            counts += _write_episode(file, logs, log, lines[index] if index < len(lines) else b"")
    return counts


def write_task_list(file: IO[bytes], logs: Logs, search: Search, wanted: Filter) -> Counter[str]:
    """Write each task of the found episodes once."""
    counts = Counter[str]()
    written = set()
    for log, indices in search.matches(wanted):
        for entry in filter(None, (logs.entries(log)[index] for index in indices)):
            if entry.task is None:
                counts[_NO_KEY] += 1
            elif entry.task not in written:
                written.add(entry.task)
                _write(file, {"task": entry.task, "source": entry.source, "name": entry.title})
                counts[ROWS] += 1
    return counts


def _write_episode(file: IO[bytes], logs: Logs, log: Log, data: bytes) -> Counter[str]:
    """Write one episode's rows. Return their number, or the reason why there are none."""
    parsed = parse_line(data, lambda line: (list(_rows_of(line)), line.get("had_secret")))
    if parsed is None:
        return Counter([_BROKEN])
    rows, had_secret = parsed
    if not rows:
        return Counter([_NO_TURN])
    if had_secret or logs.redact(rows) != rows:  # An earlier release logged secrets as they were.
        return Counter([_SECRET])
    digests = {digest_in(image) for row in rows for image in images_of(row["messages"])}
    images = read_images(logs.folder, log.name, digests) if digests else {}
    if len(images) < len(digests):
        return Counter([_NO_IMAGE])
    for row in rows:
        _write(file, row | {"messages": [_with_images(message, images) for message in row["messages"]]})
    return Counter({ROWS: len(rows)})


def _rows_of(line: Json) -> Iterator[Json]:
    for number, messages in enumerate(conversations_of(line)):
        trained = _trained_messages(line, messages, conversation=number - 1 if number else None)
        if not trained:
            continue
        weighted = [
            message | {"weight": 0} if message["role"] == "assistant" and index not in trained else message
            for index, message in enumerate(messages[: max(trained) + 1])
        ]
        row = {"messages": weighted, "data_source": line["source"]}
        tools = line["other_tools"][number - 1] if number and "other_tools" in line else line.get("tools")
        yield row | {"tools": tools} if tools else row


def _trained_messages(line: Json, messages: list[Json], conversation: int | None) -> set[int]:
    """Return the indices of the replies that the model finished in this conversation, and that no rule penalised."""
    turns = [turn for turn in line.get("model_turns", ()) if "message" in turn]
    if turns:
        return {
            turn["message"]
            for turn in turns
            if turn.get("conversation") == conversation
            and not turn.get("penalty")
            and "overlong" not in turn.get("flags", ())
        }
    # An evaluation and an earlier release log no turns. Replies that the task's prompt had come before the model's.
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    own_replies = replies[max(0, len(replies) - line.get("turns", 1)) :]
    return set() if is_truncated(line) or ending_of(line) == "length" else set(own_replies)


def _with_images(message: Json, images: dict[str, Image]) -> Json:
    if not message.get("images"):
        return message
    return in_openai_form(message | {"images": [images[digest_in(name)] for name in message["images"]]})


def _write(file: IO[bytes], row: Json) -> None:
    file.write(json.dumps(row).encode() + b"\n")
