"""Moves small arrays to a device without making the host wait for the kernels that are queued there."""

from collections.abc import Sequence

import torch
from torch import Tensor


def to_device(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the numbers as a tensor. `torch.tensor(values, device=…)` and indexing with a list would both wait."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)
