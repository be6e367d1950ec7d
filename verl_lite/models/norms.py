"""Gives a model's RMS norms torch's fused kernel.

transformers writes a norm as eight operations in fp32, and saves two of their results for the backward pass. On a GPU
those take about as long as all the matrix products of a small model.
"""

import functools
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import rms_norm

from verl_lite.models.attention import is_packable
from verl_lite.models.families import family_of


def fuse_norms(model: Any) -> None:
    """Change a transformers model in place. Only the packable families are changed, since their norms are known."""
    if not is_packable(model.config):
        return
    forward = _scale_by_one_plus_weight if family_of(model.config).norms_add_one else _scale_by_weight
    modules: list[nn.Module] = list(model.modules())
    for module in modules:
        if type(module).__name__.endswith("RMSNorm"):
            module.forward = functools.partial(forward, module)


def _scale_by_weight(norm: Any, hidden: Tensor) -> Tensor:
    return rms_norm(hidden, norm.weight.shape, norm.weight, norm.variance_epsilon)


def _scale_by_one_plus_weight(norm: Any, hidden: Tensor) -> Tensor:
    # In bf16 the sum would round a small weight away, and the kernel wants one dtype for both of its inputs.
    return rms_norm(hidden.float(), norm.weight.shape, 1 + norm.weight.float(), norm.eps).to(hidden.dtype)
