"""The all-to-all by which context and expert parallelism move tokens between ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from verl_lite.learner.voting import vote_to_go_on


def exchange(rows: Tensor, sent_counts: list[int], received_counts: list[int], group: dist.ProcessGroup) -> Tensor:
    """Send the first `sent_counts[0]` rows to rank 0 of the group, and so on. Return what arrives, in the ranks' order.

    The gradient goes the opposite way. Unlike torch's own all-to-all, both ways let the ranks stop together if one
    has run out of memory.
    """
    received: Tensor = _Exchange.apply(rows, sent_counts, received_counts, group)  # type: ignore[no-untyped-call]
    return received


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, rows: Tensor, sent_counts: list[int], received_counts: list[int], group: dist.ProcessGroup
    ) -> Tensor:
        context.way_back = (received_counts, sent_counts, group)
        rows = rows.contiguous()
        received = rows.new_empty(sum(received_counts), *rows.shape[1:])
        vote_to_go_on()
        dist.all_to_all_single(received, rows, received_counts, sent_counts, group=group)
        return received

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        return exchange(gradients[0], *context.way_back), None, None, None
