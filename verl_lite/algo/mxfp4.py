"""Rounding to MXFP4."""

import torch
from torch import Tensor

_BLOCK = 32
_AT_ONCE = 2**25  # elements, since rounding takes several fp32 copies of them


def round_to_mxfp4(weights: Tensor, dimension: int = -1) -> Tensor:
    """Blocks of 32 along `dimension` share the scale 2^(⌊log₂ amax⌋ − 2).

    Elements become ±{0, .5, 1, 1.5, 2, 3, 4, 6} times that: the nearest, a tie going to the even code.
    """
    if weights.ndim == 3 and len(weights) > 1 and weights.numel() > _AT_ONCE:
        return torch.cat([round_to_mxfp4(half, dimension) for half in weights.chunk(2)])
    rows = weights.detach().movedim(dimension, -1).float()
    blocks = torch.nn.functional.pad(rows, (0, -rows.shape[-1] % _BLOCK)).unflatten(-1, (-1, _BLOCK))
    exponent = torch.frexp(blocks.abs().amax(-1, keepdim=True)).exponent - 1
    scale = torch.exp2((exponent - 2).clamp(min=-126).float())
    scaled = blocks / scale
    size = scaled.abs()
    spacing = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
    rounded: Tensor = (scaled / spacing).round_().mul_(spacing).clamp_(-6, 6).mul_(scale)
    return rounded.flatten(-2)[..., : rows.shape[-1]].movedim(-1, dimension).to(weights.dtype).contiguous()
