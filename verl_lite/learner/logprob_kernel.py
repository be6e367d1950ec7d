"""Triton kernels that turn logits into log-probs and entropies on a GPU. Importing this file needs Triton.

In plain torch, the two results and their gradient take about ten passes over an fp32 copy of the logits. Here each
direction reads the bf16 logits once, and computes in fp32. With z the scaled logits and p their softmax:

    log-prob = z[target] − logsumexp(z)         its gradient in z is onehot(target) − p
    entropy  = logsumexp(z) − Σ p·z             its gradient in z is −p·(log p + entropy)
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096  # token ids
_WARPS = 8


def logprobs_and_entropy(logits: Tensor, targets: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Return both as [rows] in fp32, for the softmax of `scale` times the logits, which are [rows, vocabulary]."""
    logprobs, entropy = _LogprobsAndEntropy.apply(logits.contiguous(), targets, scale)  # type: ignore[no-untyped-call]
    return logprobs, entropy


class _LogprobsAndEntropy(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        rows, vocabulary = logits.shape
        logprobs, entropy, log_totals = (logits.new_empty(rows, dtype=torch.float32) for _ in range(3))
        _forward[(rows,)](logits, targets, logprobs, entropy, log_totals, scale, vocabulary, _BLOCK, num_warps=_WARPS)
        context.save_for_backward(logits, targets, entropy, log_totals)
        context.scale = scale
        return logprobs, entropy

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        logits, targets, entropy, log_totals = context.saved_tensors
        logprob_gradients, entropy_gradients = (gradient.contiguous() for gradient in gradients)
        rows, vocabulary = logits.shape
        logit_gradients = torch.empty_like(logits)
        _backward[(rows, triton.cdiv(vocabulary, _BLOCK))](
            logits,
            targets,
            entropy,
            log_totals,
            logprob_gradients,
            entropy_gradients,
            logit_gradients,
            context.scale,
            vocabulary,
            _BLOCK,
            num_warps=_WARPS,
        )
        return logit_gradients, None, None


@triton.jit
def _forward(
    logits: tl.tensor,
    targets: tl.tensor,
    logprobs: tl.tensor,
    entropies: tl.tensor,
    log_totals: tl.tensor,
    scale: float,
    vocabulary: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Reduce one row. The two sums are kept relative to the largest logit so far, so that nothing overflows."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * vocabulary
    largest = tl.full((), -float("inf"), tl.float32)
    total = tl.zeros((), tl.float32)  # Σ exp(z − largest)
    weighted_total = tl.zeros((), tl.float32)  # Σ exp(z − largest)·z
    for start in range(0, vocabulary, block):
        ids = start + tl.arange(0, block)
        exists = ids < vocabulary
        z = scale * tl.load(logits + ids, exists, 0.0).to(tl.float32)
        new_largest = tl.maximum(largest, tl.max(tl.where(exists, z, -float("inf"))))
        weights = tl.exp(tl.where(exists, z - new_largest, -float("inf")))
        shrinking = tl.exp(largest - new_largest)
        total = total * shrinking + tl.sum(weights)
        weighted_total = weighted_total * shrinking + tl.sum(weights * z)
        largest = new_largest

    log_total = largest + tl.log(total)
    target_z = scale * tl.load(logits + tl.load(targets + row)).to(tl.float32)
    tl.store(logprobs + row, target_z - log_total)
    tl.store(entropies + row, log_total - weighted_total / total)
    tl.store(log_totals + row, log_total)


@triton.jit
def _backward(
    logits: tl.tensor,
    targets: tl.tensor,
    entropies: tl.tensor,
    log_totals: tl.tensor,
    logprob_gradients: tl.tensor,
    entropy_gradients: tl.tensor,
    logit_gradients: tl.tensor,
    scale: float,
    vocabulary: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Write one block of one row. 1 − p is taken in fp32, since bf16 would lose it for a token that is nearly sure."""
    row = tl.program_id(0).to(tl.int64)
    ids = tl.program_id(1) * block + tl.arange(0, block)
    exists = ids < vocabulary
    places = row * vocabulary + ids
    log_p = scale * tl.load(logits + places, exists, 0.0).to(tl.float32) - tl.load(log_totals + row)
    p = tl.exp(tl.where(exists, log_p, -float("inf")))
    is_target = (ids == tl.load(targets + row)).to(tl.float32)
    through_logprob = tl.load(logprob_gradients + row) * (is_target - p)
    through_entropy = tl.load(entropy_gradients + row) * -p * (log_p + tl.load(entropies + row))
    tl.store(logit_gradients + places, scale * (through_logprob + through_entropy), exists)
