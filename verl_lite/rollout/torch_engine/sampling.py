"""Samples one token for each row of logits."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from verl_lite.models.transfers import to_device
from verl_lite.rollout.protocol import Sampling

_BLOCK = 128  # token ids


@dataclass(frozen=True)
class Choice:
    """One sampled token, with its log-prob under the distribution that it was drawn from."""

    token: int
    logprob: float
    candidates: list[int] | None  # the tokens that top-k and top-p left, if the request records them


def sample(logits: Tensor, samplings: list[Sampling], uniforms: list[float]) -> list[Choice]:
    """Return a token for each row of `logits`, which are [rows, vocabulary]. Each row has its own settings.

    Each row also has its own random number in [0, 1), at which its cumulative distribution is inverted. So no row's
    token depends on what else is in the batch. The results come back in one transfer, the only wait for the device.
    """
    rows_by_sampling: dict[Sampling, list[int]] = {}
    for row, sampling in enumerate(samplings):
        rows_by_sampling.setdefault(sampling, []).append(row)
    tables = []
    for sampling, rows in rows_by_sampling.items():
        is_whole_batch = len(rows) == len(logits)  # Indexing would copy the logits.
        selected = logits if is_whole_batch else logits[to_device(rows, torch.long, logits.device)]
        tables.append(_draw(selected, sampling, [uniforms[row] for row in rows]))
    on_host = torch.cat([table.flatten() for table in tables]).cpu().split([table.numel() for table in tables])

    choices: dict[int, Choice] = {}
    for rows, table in zip(rows_by_sampling.values(), on_host, strict=True):
        choices.update(zip(rows, map(_read_choice, table.view(len(rows), -1).tolist()), strict=True))
    return [choices[row] for row in range(len(logits))]


def _draw(logits: Tensor, sampling: Sampling, uniforms: list[float]) -> Tensor:
    """Return a row for each token: its id, its log-prob, and any candidates, padded with −1. All are exact in fp64."""
    is_greedy = sampling.temperature == 0
    logits = logits.float()
    if sampling.temperature not in (0, 1):
        logits = logits / sampling.temperature
    ids = None  # After truncation, this has the token id of each column of the logits.
    if not is_greedy and (sampling.top_k or sampling.top_p < 1):
        logits, ids = _truncate(logits, sampling)
    logprobs = logits.log_softmax(-1)

    if is_greedy:
        columns = logits.argmax(-1, keepdim=True)
    else:
        points = to_device(uniforms, torch.float64, logits.device)[:, None]
        columns = _invert_distribution(logprobs.exp(), points).clamp(max=logits.shape[1] - 1)

    parts = [columns if ids is None else ids.gather(-1, columns), logprobs.gather(-1, columns)]
    if ids is not None and sampling.record_candidates:
        parts.append(ids.masked_fill(logits.isinf(), -1))
    return torch.cat([part.double() for part in parts], dim=1)


def _read_choice(row: list[float]) -> Choice:
    token, logprob, *candidates = row
    if math.isnan(logprob):  # One NaN among a row's logits makes all its log-probs NaN.
        raise FloatingPointError("the model's logits are not finite")
    return Choice(int(token), logprob, [int(candidate) for candidate in candidates if candidate >= 0] or None)


def _invert_distribution(probabilities: Tensor, points: Tensor) -> Tensor:
    """Return the column at which each row's running sum passes its point. `points` and the result are [rows, 1].

    A running sum over a whole vocabulary is slow. So this finds a block of columns first, and then the column in it.
    """
    padding = -probabilities.shape[1] % _BLOCK
    if padding:
        probabilities = pad(probabilities, (0, padding))
    blocks = probabilities.view(len(probabilities), -1, _BLOCK)
    block_index, points_in_block = _locate(blocks.sum(-1), points)
    chosen_blocks = blocks.take_along_dim(block_index[:, :, None], dim=1)[:, 0]
    offset, _ = _locate(chosen_blocks, points_in_block)
    return block_index * _BLOCK + offset


def _locate(weights: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Lay each row's weights end to end, and return which one lies at the share `points` of their total.

    The second result says how far into that weight the point is, from 0 to 1. A weight of 0 is never found.
    """
    ends = weights.cumsum(-1, dtype=torch.float64)
    points = points.clamp(0, 1 - 2**-50) * ends[:, -1:]
    found = torch.searchsorted(ends, points, right=True).clamp(max=ends.shape[1] - 1)  # NaN sorts past the end.
    return found, 1 - (ends.gather(-1, found) - points) / weights.gather(-1, found)


def _truncate(logits: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Return the top-k logits in falling order, with −∞ for those beyond top-p, and their token ids."""
    vocabulary = logits.shape[-1]
    logits, ids = logits.topk(min(sampling.top_k or vocabulary, vocabulary))
    if sampling.top_p < 1:
        probabilities = logits.softmax(-1)
        mass_before = probabilities.cumsum(-1) - probabilities
        logits = logits.masked_fill(mass_before >= sampling.top_p, -torch.inf)
    return logits, ids
