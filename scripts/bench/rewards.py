"""The benchmarks' reward functions."""

import asyncio
import zlib
from collections import Counter

_started: Counter[int] = Counter()


def varied(solution_str: str) -> float:
    """Differs within a group, so that no episode can be skipped."""
    return zlib.crc32(solution_str.encode()) / 2**32


async def delayed(solution_str: str, extra_info: dict) -> float:
    """A task lists the delay of each of its episodes. Needs one scoring process, and each task drawn once."""
    task = extra_info["task"]
    _started[task] += 1
    await asyncio.sleep(extra_info["delays"][_started[task] - 1])
    return varied(solution_str)
