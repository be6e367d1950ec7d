"""Samples one token for each row of logits."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from verl_lite.rollout.protocol import Sampling

_BLOCK = 128


@dataclass(frozen=True)
class Choice:
    token: int
    logprob: float
    candidates: list[int] | None


def sample(logits: Tensor, sampling: Sampling, uniforms: list[float]) -> list[Choice]:
    """Inverts each row's distribution at its number in [0, 1), so that no row's choice depends on another."""
    logits = logits.float()
    if sampling.temperature not in (0, 1):
        logits = logits / sampling.temperature
    ids = None
    if sampling.temperature and (sampling.top_k or sampling.top_p < 1):
        logits, ids = _truncate(logits, sampling)
    logprobs = logits.log_softmax(-1)
    if logprobs[:, 0].isnan().any():
        raise FloatingPointError("the model's logits are not finite")

    if sampling.temperature:
        picks = _invert(logprobs.exp(), torch.tensor(uniforms, dtype=torch.float64, device=logits.device)[:, None])
    else:
        picks = logits.argmax(-1, keepdim=True)

    candidates: list[list[int] | None] = [None] * len(logits)
    if ids is not None and sampling.record_candidates:
        counts = logits.isfinite().sum(-1).tolist()
        candidates = [row[:count] for row, count in zip(ids.tolist(), counts, strict=True)]
    tokens = picks if ids is None else ids.gather(-1, picks)
    columns = tokens[:, 0].tolist(), logprobs.gather(-1, picks)[:, 0].tolist(), candidates
    return [Choice(*fields) for fields in zip(*columns, strict=True)]


def _invert(weights: Tensor, points: Tensor) -> Tensor:
    """Finds the block of ids first, since a running sum over a whole vocabulary is slow. `points` is [rows, 1]."""
    if missing := -weights.shape[1] % _BLOCK:
        weights = pad(weights, (0, missing))
    blocks = weights.view(len(weights), -1, _BLOCK)
    block, points = _locate(blocks.sum(-1), points)
    offset, _ = _locate(blocks.take_along_dim(block[:, :, None], dim=1)[:, 0], points)
    return block * _BLOCK + offset


def _locate(weights: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Which weight lies at each share of the total, and where in that weight. A weight of 0 is never found."""
    ends = weights.cumsum(-1, dtype=torch.float64)
    points = points.clamp(0, 1 - 2**-50) * ends[:, -1:]
    found = torch.searchsorted(ends, points, right=True)
    return found, 1 - (ends.gather(-1, found) - points) / weights.gather(-1, found)


def _truncate(logits: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """The top-k logits in falling order with their ids, and −∞ for those beyond top-p."""
    vocabulary = logits.shape[-1]
    logits, ids = logits.topk(min(sampling.top_k or vocabulary, vocabulary))
    if sampling.top_p < 1:
        probabilities = logits.softmax(-1)
        logits = logits.masked_fill(probabilities.cumsum(-1) - probabilities >= sampling.top_p, -torch.inf)
    return logits, ids
