"""A worker in the driver's process that is called like a Ray actor, for trainer.debug."""

import asyncio
import functools
from types import SimpleNamespace
from typing import Any


class InProcess:
    def __init__(self, worker: object) -> None:
        self._worker = worker

    def __getattr__(self, method: str) -> SimpleNamespace:
        return SimpleNamespace(remote=functools.partial(self._call, method))

    def _call(self, method: str, *arguments: object) -> asyncio.Future[Any]:
        work = asyncio.sleep(0) if method == "__ray_ready__" else getattr(self._worker, method)(*arguments)
        return asyncio.ensure_future(work)
