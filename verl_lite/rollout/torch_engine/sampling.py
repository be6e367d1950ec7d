"""Samples one token for each row of logits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from verl_lite.rollout.protocol import Sampling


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
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
        points = torch.tensor(uniforms, dtype=torch.float64, device=logits.device)[:, None] * cumulative[:, -1:]
        picks = torch.searchsorted(cumulative, points, right=True)
    else:
        picks = logits.argmax(-1, keepdim=True)

    candidates: list[list[int] | None] = [None] * len(logits)
    if ids is not None and sampling.record_candidates:
        counts = logits.isfinite().sum(-1).tolist()
        candidates = [row[:count] for row, count in zip(ids.tolist(), counts, strict=True)]
    tokens = picks if ids is None else ids.gather(-1, picks)
    columns = tokens[:, 0].tolist(), logprobs.gather(-1, picks)[:, 0].tolist(), candidates
    return [Choice(*fields) for fields in zip(*columns, strict=True)]


def _truncate(logits: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """The top-k logits in falling order with their ids, and −∞ for those beyond top-p."""
    vocabulary = logits.shape[-1]
    logits, ids = logits.topk(min(sampling.top_k or vocabulary, vocabulary))
    if sampling.top_p < 1:
        probabilities = logits.softmax(-1)
        logits = logits.masked_fill(probabilities.cumsum(-1) - probabilities >= sampling.top_p, -torch.inf)
    return logits, ids
