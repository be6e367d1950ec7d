"""Makes a model's linear layers faster for decoding on a CPU.

A BLAS rearranges the weights for its kernel in every product, which for a few rows takes longer than the arithmetic.
So each layer keeps a second copy that oneDNN has rearranged once. That saves a third of a decode step's products.
"""

import torch
from torch import Tensor, nn

from verl_lite.models.loading import CausalLM

_TYPICAL_ROWS = 32  # oneDNN chooses a layout for this many, which then serves any number.
# oneDNN compiles and keeps a kernel for each number of rows. So they are rounded up, and many are left to the BLAS.
_ROW_STEP = 4
_MOST_ROWS = 96


class _PackedLinear(nn.Linear):
    """A linear map for inference. Its copy follows the weight, since torch counts every change to that."""

    _packed: Tensor
    _packed_version: int | None = None

    def forward(self, input: Tensor) -> Tensor:
        row_count = input.shape[:-1].numel()
        if row_count > _MOST_ROWS:
            return super().forward(input)
        operators = torch.ops.mkldnn
        if self._packed_version != self.weight._version:
            self._packed = operators._reorder_linear_weight(self.weight.detach(), _TYPICAL_ROWS)
            self._packed_version = self.weight._version
        rows = input.reshape(row_count, self.in_features)
        if row_count % _ROW_STEP:
            rows = nn.functional.pad(rows, (0, 0, 0, -row_count % _ROW_STEP))
        output: Tensor = operators._linear_pointwise(rows, self._packed, self.bias, "none", [], "")
        return output[:row_count].view(*input.shape[:-1], self.out_features)


def tune_for_cpu(model: CausalLM) -> None:
    """Change a loaded model in place, so that it decodes faster on a CPU. It can then no longer be trained."""
    if not torch.backends.mkldnn.is_available():  # Builds for macOS lack oneDNN.
        return
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.dtype == torch.float32:
            module.__class__ = _PackedLinear
