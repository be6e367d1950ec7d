"""Tensors to and from torch.distributed.checkpoint, with errors in the user's terms."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException

from verl_lite.errors import RunError


def load_weights(url: str, required: dict[str, Tensor], optional: dict[str, Any]) -> None:
    """What the checkpoint lacks of `optional`, which is nested as the checkpoint is, keeps its values."""
    with failing_to(f"load the checkpoint {url}"):
        dcp.load({"model": required}, checkpoint_id=url)
        dcp.load(optional, checkpoint_id=url, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))


@contextlib.contextmanager
def failing_to(action: str) -> Iterator[None]:
    try:
        yield
    except (CheckpointException, Exception) as error:  # each store has its own exceptions
        cause = next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
        raise RunError(f"cannot {action}: {type(cause).__name__}: {cause}") from None
