"""Who did what and when, in the trace format that Perfetto and chrome://tracing open."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple


class Span(NamedTuple):
    """One stretch of work. The times are those of `time.time`, so that the spans of different processes line up."""

    process: str  # the heading that its track is under
    track: str
    name: str
    start_s: float
    end_s: float


def trace_of(spans: Iterable[Span], start_s: float) -> str:
    """Return the text of a trace that begins at `start_s`. What began before that is cut off."""
    process_ids: dict[str, int] = {}
    track_ids: dict[tuple[str, str], int] = {}
    events: list[dict[str, Any]] = []
    for span in spans:
        process_id = process_ids.setdefault(span.process, len(process_ids) + 1)
        track_id = track_ids.setdefault((span.process, span.track), len(track_ids) + 1)
        start_us, end_us = (round(1e6 * max(0.0, seconds - start_s)) for seconds in (span.start_s, span.end_s))
        events.append(
            {"ph": "X", "pid": process_id, "tid": track_id, "name": span.name, "ts": start_us, "dur": end_us - start_us}
        )
    for process, process_id in process_ids.items():
        events.append({"ph": "M", "pid": process_id, "name": "process_name", "args": {"name": process}})
    for (process, track), track_id in track_ids.items():
        ids = {"pid": process_ids[process], "tid": track_id}
        events.append({"ph": "M", **ids, "name": "thread_name", "args": {"name": track}})
    return json.dumps({"traceEvents": events})
