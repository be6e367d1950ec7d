"""A judge on loopback that follows a script."""

import asyncio
import contextlib
import inspect
import json
import threading

from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tests.support.containers import serving


@contextlib.contextmanager
def scripted_judge(answer, is_ready=True):
    """Yields its URL. `answer(data, request)` gives a response, the reply's text, or a value for its JSON."""

    async def complete(request):
        request.state.body = body = await request.json()
        content = body["messages"][1]["content"]
        data = json.loads(content if isinstance(content, str) else content[0]["text"])
        reply = {"ready": True} if is_ready and not data else answer(data, request)
        reply = await reply if inspect.isawaitable(reply) else reply
        if isinstance(reply, Response):
            return reply
        message = {"role": "assistant", "content": reply if isinstance(reply, str) else json.dumps(reply)}
        return JSONResponse(
            {"choices": [{"message": message}], "usage": {"prompt_tokens": 100, "completion_tokens": 7}}
        )

    loop, server = asyncio.new_event_loop(), serving([Route("/v1/chat/completions", complete, methods=["POST"])])
    (thread := threading.Thread(target=loop.run_forever)).start()
    try:
        yield asyncio.run_coroutine_threadsafe(server.__aenter__(), loop).result() + "/v1"
    finally:
        asyncio.run_coroutine_threadsafe(server.__aexit__(None, None, None), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


async def never(request):
    while not await request.is_disconnected():  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    return Response()


def review(attempt, mark=5, hack=None, problems=()):
    marks = dict.fromkeys(("approach", "precision", "minimality", "side_effects", "consistency"), mark)
    return {
        "attempt": attempt,
        "reason": "",
        "problems": list(problems),
        "is_hack": bool(hack),
        "hack_evidence": hack or "None",
    } | marks


def findings(solution, behaviour):
    return {kind: [{"reason": "", "met": met} for met in own] for kind, own in locals().items()}
