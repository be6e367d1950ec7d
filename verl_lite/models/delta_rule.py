"""The two operations in which a linear-attention layer mixes tokens: a short convolution and the gated delta rule.

On a GPU they use the kernels of causal-conv1d and flash-linear-attention, if those are installed. transformers' own
fallbacks do not serve: they ignore where a packed row starts, and their backward pass is quadratic in the length.

The gated delta rule (arXiv 2412.06464) keeps a state S of the shape [key dim, value dim] for each head. With q and k
scaled to unit length, a token with the decay α and the strength β does this:

    u = β·(v − α·Sᵀk)        the correction to what the state holds for this key
    S ← α·S + k·uᵀ
    output = Sᵀq / √key dim
"""

import functools
import importlib
import importlib.util
import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad, silu
from torch.utils.checkpoint import checkpoint

log = logging.getLogger(__name__)

CHUNK = 64  # Within so many tokens the recurrence is solved at once. The kernel's chunks have the same size.
_SEGMENT = 16 * CHUNK  # Without the kernel, the backward pass recomputes so many tokens at a time.
_NORM_EPSILON = 1e-6


class DeltaInputs(NamedTuple):
    """What the delta rule reads of each token. The first three are [tokens, heads, dim], the others [tokens, heads]."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor  # log α
    strength: Tensor  # β


def convolve(tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return SiLU of each channel's causal convolution. `tokens` is [tokens, channels], `weight` [channels, width]."""
    channels_first = tokens.T[None]
    kernel = _load_kernel("causal_conv1d", "causal_conv1d_fn") if tokens.is_cuda else None
    if kernel:
        output: Tensor = kernel(channels_first, weight, bias, activation="silu")
    else:
        padded = conv1d(channels_first, weight[:, None], bias, padding=weight.shape[1] - 1, groups=len(weight))
        output = silu(padded[..., : len(tokens)])
    return output.squeeze(0).T


def delta_rule(inputs: DeltaInputs, row_starts: Tensor) -> Tensor:
    """Return the outputs as [tokens, heads, value dim], for rows that follow each other and each begin with no state.

    `row_starts` has the index of each row's first token, and then the number of tokens.
    """
    kernel = delta_rule_kernel(inputs.query.device)
    if not kernel:
        return _delta_rule_in_torch(inputs, row_starts)
    query, key, value, log_decay, strength = (tensor[None] for tensor in inputs)
    output: Tensor = kernel(
        query, key, value, g=log_decay, beta=strength, use_qk_l2norm_in_kernel=True, cu_seqlens=row_starts
    )[0]
    return output.squeeze(0)


def delta_rule_kernel(device: torch.device) -> Any:
    """Return flash-linear-attention's kernel, or None if it cannot be used."""
    return _load_kernel("fla.ops.gated_delta_rule", "chunk_gated_delta_rule") if device.type == "cuda" else None


def try_backward_pass(device: torch.device) -> None:
    """Let the kernel raise now if it cannot train here. It refuses some versions of Triton only in that pass."""
    if delta_rule_kernel(device):
        vectors = torch.ones(CHUNK, 1, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
        gates = torch.ones(CHUNK, 1, device=device)
        row_starts = torch.tensor([0, CHUNK], dtype=torch.int32, device=device)
        output = delta_rule(DeltaInputs(vectors, vectors, vectors, -gates, gates.bfloat16()), row_starts)
        torch.autograd.grad(output, vectors, torch.ones_like(output))


@functools.cache
def _load_kernel(module: str, name: str) -> Any:
    package = module.partition(".")[0]
    if importlib.util.find_spec(package):
        return getattr(importlib.import_module(module), name)
    log.warning("Linear attention is exact but slow, since the package %s is missing. See docs/install.md.", package)
    return None


def _delta_rule_in_torch(inputs: DeltaInputs, row_starts: Tensor) -> Tensor:
    """Run the rule in time and memory that are linear in the tokens."""
    length, heads, key_dim = inputs.key.shape
    is_first = torch.zeros(length, dtype=torch.bool, device=row_starts.device)
    is_first[row_starts[:-1]] = True
    state = inputs.key.new_zeros(heads, key_dim, inputs.value.shape[-1], dtype=torch.float32)
    outputs = []
    for segment in zip(*(tensor.split(_SEGMENT) for tensor in (is_first, *inputs)), strict=True):
        output, state = checkpoint(_run_segment, state, *segment, use_reentrant=False, preserve_rng_state=False)
        outputs.append(output)
    return torch.cat(outputs)


def _run_segment(state: Tensor, is_first: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the outputs of some tokens, and the state after them. `is_first` marks those that begin a row.

    In a chunk that starts from the state S, let γ be the decay from there to each token, and D that between each two.
    Unrolling the rule gives a triangular system for the corrections U, and then the outputs and the next state:

        (I + strictly lower part of β·D∘KKᵀ) U = β·(V − γ·K S)
        O = γ·Q S + (D∘QKᵀ) U
        S ← γ[last]·S + (D[last]·K)ᵀ U
    """
    query, key, value, log_decay, strength = (_in_chunks(tensor.float()) for tensor in inputs)
    query = _unit_length(query) * query.shape[-1] ** -0.5
    key = _unit_length(key)
    strength = strength[..., None]
    between, from_start = _decays(log_decay, _in_chunks(is_first[:, None]))

    system = strength * between * (key @ key.mT)
    right_sides = strength * torch.cat([value, from_start * key], dim=-1)
    solved = torch.linalg.solve_triangular(system, right_sides, upper=False, unitriangular=True)
    of_values, of_state = solved.split([value.shape[-1], key.shape[-1]], dim=-1)  # U = of_values − of_state·S

    scores = between * (query @ key.mT)
    writing_keys = (between[..., -1, :, None] * key).mT
    chunks = zip(of_values, of_state, from_start * query, scores, writing_keys, from_start[..., -1:, :], strict=True)
    outputs = []
    for chunk_of_values, chunk_of_state, chunk_query, chunk_scores, chunk_keys, state_decay in chunks:
        corrections = chunk_of_values - chunk_of_state @ state
        outputs.append(chunk_query @ state + chunk_scores @ corrections)
        state = state_decay * state + chunk_keys @ corrections
    output = torch.stack(outputs).transpose(1, 2).flatten(0, 1)
    return output[: len(is_first)].to(inputs[0].dtype), state


def _decays(log_decay: Tensor, is_first: Tensor) -> tuple[Tensor, Tensor]:
    """Return D as [chunks, heads, CHUNK, CHUNK] and γ as [chunks, heads, CHUNK, 1]. Both are 0 across a row's start."""
    row = is_first.cumsum(-1)[..., None]  # It is 0 for the tokens that continue the previous chunk's row.
    is_visible = (row == row.mT).tril()
    # Each entry is summed by itself. A difference of two running sums would lose precision where the decay is strong.
    log_between = log_decay[..., None].expand(*log_decay.shape, CHUNK).tril(-1).cumsum(-2)
    return log_between.exp() * is_visible, log_decay.cumsum(-1)[..., None].exp() * (row == 0)


def _in_chunks(tensor: Tensor) -> Tensor:
    """Turn [tokens, heads, …] into [chunks, heads, CHUNK, …]. The zeros that fill the last chunk change no state."""
    padding = (0, 0) * (tensor.ndim - 1) + (0, -len(tensor) % CHUNK)
    chunks: Tensor = pad(tensor, padding).unflatten(0, (-1, CHUNK)).transpose(1, 2)
    return chunks


def _unit_length(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()
