"""The reward of the tiny job."""

import zlib


def score(solution_str: str) -> float:
    """Return a number from 0 to 1 that differs between replies, so that a random model's groups have a gradient."""
    return zlib.crc32(solution_str.encode(errors="replace")) / 2**32
