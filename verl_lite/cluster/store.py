"""The owner of a node's payloads."""

from typing import Any

import ray


class PayloadStore:
    """A Ray object dies with the process that put it, so this long-lived actor puts them all.

    An object is freed when the last handle to it is dropped.
    """

    def put(self, values: list[Any]) -> list[Any]:
        return [ray.put(value) for value in values]
