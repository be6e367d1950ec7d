"""The routes that the page asks. They are its own, and no interface for other programs."""

import json
import math
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, get_args

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from verl_lite.core.errors import UsageError
from verl_lite.core.trajectory import Ending, Flag
from verl_lite.offline.viewer.exporting import write_sft_rows, write_task_list
from verl_lite.offline.viewer.groups import read_group, read_png, read_tokens
from verl_lite.offline.viewer.logs import TRAINING
from verl_lite.offline.viewer.results import read_results
from verl_lite.offline.viewer.runs import ViewedRun
from verl_lite.offline.viewer.search import Filter

Reader = Callable[[ViewedRun, Request], object]
_BOUNDS = ("first_step", "last_step", "min_reward", "max_reward")
_CHUNK_BYTES = 2**20


def api_routes(runs: list[ViewedRun]) -> list[Route]:
    run_of = {run.id: run for run in runs}

    def endpoint_for(read: Reader) -> Callable[[Request], Response]:
        def answer(request: Request) -> Response:
            if request.path_params["run"] not in run_of:
                raise HTTPException(404, "there is no such run")
            result = read(run_of[request.path_params["run"]], request)
            return result if isinstance(result, Response) else _json(result)

        return answer

    readers: dict[str, Reader] = {
        "settings": lambda run, _: run.settings(),
        "curves": lambda run, request: run.curves.lines(request.query_params.getlist("chart")),
        "alarms": lambda run, _: run.alarms(),
        "results": _of_logs(lambda run, _: run.redacted(read_results(run.logs))),
        "groups": _of_logs(_search),
        "groups/{step:int}/{id:int}": _of_logs(_group),
        "images/{step:int}/{digest}": _image,
        "tasks": _of_logs(_changes),
        "tasks/{task}": _of_logs(
            lambda run, request: run.history(_set_of(request)).of_task(request.path_params["task"])
        ),
        "export/{kind}": _of_logs(_export),
    }
    return [
        Route("/api/runs", lambda _: _json([run.summary() for run in runs])),
        Route("/api/words", lambda _: _json({"flag": get_args(Flag), "ending": get_args(Ending)})),
        *(Route(f"/api/runs/{{run}}/{path}", endpoint_for(read)) for path, read in readers.items()),
    ]


def _of_logs(read: Reader) -> Reader:
    """Return the reader, for text that may quote a secret."""

    def read_knowing_secrets(run: ViewedRun, request: Request) -> object:
        run.learn_secrets()
        return read(run, request)

    return read_knowing_secrets


def _search(run: ViewedRun, request: Request) -> object:
    query = request.query_params
    limit = int(_number(query.get("limit", "40")))
    return run.search.slice(_filter_of(request), query.get("order", "latest"), limit, stops_when_full="brief" in query)


def _group(run: ViewedRun, request: Request) -> object:
    place = run.logs, _set_of(request), request.path_params["step"], request.path_params["id"]
    episodes = read_group(*place)
    tokens = read_tokens(*place) if any(episode.get("has_tokens") for episode in episodes) else {}
    return {"episodes": run.redacted(episodes), "tokens": tokens}


def _image(run: ViewedRun, request: Request) -> Response:
    png = read_png(run.logs, _set_of(request), request.path_params["step"], request.path_params["digest"])
    return Response(png, media_type="image/png") if png else Response(status_code=204)


def _changes(run: ViewedRun, request: Request) -> object:
    return run.history(_set_of(request)).changes(request.query_params.get("source"))


def _export(run: ViewedRun, request: Request) -> Response:
    """The file is written before it is sent, so that a header can say what it holds and what was left out."""
    wanted = _filter_of(request)
    file = tempfile.TemporaryFile()  # noqa: SIM115 (`_chunks_of` closes it.)
    if request.path_params["kind"] == "sft":
        counts = write_sft_rows(file, run.logs, run.search, wanted)
    else:
        counts = write_task_list(file, run.logs, run.search, wanted)
    return StreamingResponse(_chunks_of(file), media_type="application/jsonl", headers={"X-Counts": json.dumps(counts)})


def _chunks_of(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        yield from iter(lambda: file.read(_CHUNK_BYTES), b"")


def _set_of(request: Request) -> str:
    return request.query_params.get("set") or TRAINING


def _filter_of(request: Request) -> Filter:
    query = {name: value for name, value in request.query_params.items() if value}
    marks = {f"{kind}:{query[kind]}" for kind in ("flag", "ending") if kind in query}
    if "status" in query:
        marks.add(query["status"])
    bounds = {name: _number(query[name]) for name in _BOUNDS if name in query}
    return Filter(
        _set_of(request), text=query.get("text"), source=query.get("source"), marks=frozenset(marks), **bounds
    )


def _number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise UsageError(f"a step, a reward or a limit must be a number, not {text!r}")
    return number


def _json(value: object) -> Response:
    """Return JSON in ASCII, since a model's text may hold a lone surrogate, which UTF-8 cannot encode."""
    return Response(json.dumps(value, separators=(",", ":")), media_type="application/json")
