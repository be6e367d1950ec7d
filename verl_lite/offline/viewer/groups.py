"""Reads one group in full, as the page shows it."""

import io

from verl_lite.offline.viewer.lines import as_texts, ending_of, is_truncated
from verl_lite.offline.viewer.logs import TRAINING, Log, Logs
from verl_lite.offline.viewer.records import Json, parse_line, parse_lines
from verl_lite.storage.image_archive import read_images
from verl_lite.storage.run_folder import ALL_PASSED, TOKENS, log_name


def read_group(logs: Logs, of_set: str, step: int, group: int) -> list[Json]:
    """Return the episodes of a group, or none if it is gone, as after a resume."""
    for log in _logs_at(logs, of_set, step):
        pairs = zip(logs.entries(log), logs.lines(log), strict=False)
        episodes = [parse_line(line, _for_the_page) for entry, line in pairs if entry and entry.group == group]
        facts = {"filtered": log.is_filtered, "all_passed": log.name.startswith(ALL_PASSED)}
        if episodes:
            return [episode | facts for episode in episodes if episode]
    return []


def read_tokens(logs: Logs, of_set: str, step: int, group: int) -> dict[int, list[Json]]:
    """Return the logged turns of each episode of a group, by the episode's `member`."""
    data = logs.folder.read_bytes(log_name(TOKENS, step)) if of_set == TRAINING else None
    lines, _ = parse_lines(data or b"", lambda line: (line["sample_id"], line["member"], line["turns"]))
    return {member: turns for sample_id, member, turns in lines if sample_id == group}


def read_png(logs: Logs, of_set: str, step: int, digest: str) -> bytes | None:
    """Return a logged image as the model saw it, or None if it was not kept. Only its pixels reach the browser."""
    for log in _logs_at(logs, of_set, step):
        for image in read_images(logs.folder, log.name, [digest]).values():
            file = io.BytesIO()
            with logs.folder.reading(f"an image of {log.name}"):
                image.pixels().save(file, "PNG", compress_level=1)
            return file.getvalue()
    return None


def _logs_at(logs: Logs, of_set: str, step: int) -> list[Log]:
    return [log for log in logs.of_set(of_set) if log.step == step]


def _for_the_page(line: Json) -> Json:
    for messages in (line["prompt"], *line.get("other_conversations", ())):
        for message in messages:
            for call in message.get("tool_calls") or ():
                call["function"]["arguments"] = as_texts(call["function"]["arguments"])
    untrained = {"reward": None, "advantage": None}  # An evaluation has neither.
    return untrained | line | {"truncated": is_truncated(line), "ending": ending_of(line)}
