"""How far a mean over tasks can be trusted."""

import math
from statistics import stdev


def standard_error(values: list[float]) -> float:
    """Return the standard error of the mean of two or more independent values."""
    return stdev(values) / math.sqrt(len(values))
