"""Loads a published data set without the rows that the recipe would refuse, for `recipe=competitive_gradable`."""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

import datasets

from .published import read_problem
from .rows import Ungradable

log = logging.getLogger(__name__)


def tasks(path: str | None, **arguments: Any) -> Iterator[dict[str, Any]]:
    """Yield the rows that can be graded, and then say how many were left out for each reason."""
    if not path:
        raise ValueError("set data.task_kwargs.path to a data set, as datasets.load_dataset takes it")
    rows = datasets.load_dataset(path, **arguments)
    left_out: Counter[str] = Counter()
    for row in rows:
        ground_truth = (row.get("reward_model") or {}).get("ground_truth")
        try:
            read_problem(row, row.get("prompt"), ground_truth)
        except Ungradable as reason:
            left_out[str(reason)] += 1
        else:
            yield row
    for reason_text, count in left_out.most_common():
        log.warning("%d of %d rows are left out, since %s.", count, len(rows), reason_text)
