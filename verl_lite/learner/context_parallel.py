"""Context parallelism, which splits the line of one packed micro-batch over a group of ranks.

Each rank holds an equal slice of the tokens. Only where tokens meet do the ranks deal the work out anew, in
split_layout.py.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from verl_lite.config import planned
from verl_lite.core.errors import UsageError
from verl_lite.core.trajectory import Candidates
from verl_lite.learner.microbatch import MicroBatch
from verl_lite.learner.split_layout import SplitLayout
from verl_lite.learner.voting import vote_to_go_on
from verl_lite.models.attention import is_packable
from verl_lite.models.families import PACKABLE_FAMILIES
from verl_lite.models.line import Places, Run


def require_splittable(architecture: Any, size: int) -> None:
    """Raise UsageError unless the sequences of a model with this transformers config can be split over `size` ranks."""
    if size > 1 and not is_packable(architecture):
        raise UsageError(
            f"{planned.CONTEXT_PARALLEL}: a sequence of {architecture.model_type} cannot be split; one of "
            f"{', '.join(PACKABLE_FAMILIES)} can. Use model.enable_activation_offload and model.mlp_tile_tokens instead"
        )


class MicroBatchSlice(MicroBatch):
    """This rank's tokens of a packed micro-batch, and the targets that they predict."""

    def __init__(self, whole: MicroBatch, group: dist.ProcessGroup) -> None:
        self.device = whole.device
        self._whole = whole
        self._group = group
        length = whole.inputs["input_ids"].shape[1]
        width = math.ceil(length / group.size())
        start = width * group.rank()
        self._tokens = torch.arange(start, start + width, device=self.device).clamp(max=length - 1)
        self.inputs = {name: whole.inputs[name][:, self._tokens] for name in ("input_ids", "position_ids")}
        self.images = [replace(row, places=row.places - start) for row in whole.images]

        # The last token is repeated to fill the slices. The copies are a row of their own, which predicts nothing.
        runs = list(whole.inputs["layout"].runs)
        copies = np.arange(length, width * group.size())
        if len(copies):
            runs.append(Run(copies, len(copies)))
        self.inputs["layout"] = SplitLayout(runs, group, self.device)

        local_targets = np.flatnonzero((start <= whole.sources) & (whole.sources < start + width))
        self._local_targets = torch.from_numpy(local_targets).to(self.device)
        if len(local_targets):
            scored = local_targets
            self.has_weight = whole.has_weight[scored]
        else:
            # A rank without a target scores one for nothing, or it would not take part in the backward pass.
            scored = np.array([0])
            self.has_weight = np.array([False])
        self.sources = (whole.sources[scored] - start).clip(0, width - 1)
        self.targets = whole.targets[scored]
        self.candidates = _select_candidates(whole.candidates, scored)

    def routes(self) -> Tensor | None:
        routes = self._whole.routes()
        return None if routes is None else routes[self._tokens]

    def join(self, values: Tensor) -> Tensor:
        """Turn a value for each of this rank's targets into one for each target of the whole micro-batch.

        Only this rank's values have a gradient. So every rank computes the whole loss, and each token counts once.
        """
        local_values = values[: len(self._local_targets)]
        spread = values.new_zeros(len(self._whole.targets)).index_copy(0, self._local_targets, local_values)
        return _sum_over(self._group, spread.detach()) + (spread - spread.detach())


def _select_candidates(candidates: Candidates | None, targets: Places) -> Candidates | None:
    """Return the candidates of the targets with these indices, which must be in rising order."""
    if candidates is None:
        return None
    is_selected = np.isin(np.arange(len(candidates.counts)), targets)
    return Candidates(candidates.ids[np.repeat(is_selected, candidates.counts)], candidates.counts[targets])


def _sum_over(group: dist.ProcessGroup, values: Tensor) -> Tensor:
    total = values.clone()
    vote_to_go_on()
    dist.all_reduce(total, group=group)
    return total
