"""The check of the GPU kernels that the trainer uses for the linear attention of models such as Qwen3.5."""

import torch
from torch import Tensor

from verl_lite.doctor.bench import Bench
from verl_lite.doctor.outcome import Outcome, failed, not_applicable, passed
from verl_lite.models.delta_rule import DeltaInputs, convolve, delta_rule, delta_rule_kernel

_ROW_STARTS = [0, 100, 101, 300]  # Rows begin inside the kernel's chunks.
_HEADS = 4
_HEAD_SIZE = 128
_ERROR_LIMIT = 0.05  # This is a relative error. bf16 explains about 0.01, and rows that meet far more.


def check_linear_attention(bench: Bench) -> Outcome:
    """Check that the kernels give packed rows the outputs and the gradients that plain torch gives them on the CPU."""
    if not bench.gpus:
        return not_applicable("On a CPU, linear attention runs in plain torch.")
    if not delta_rule_kernel(torch.device("cuda")):
        return not_applicable("flash-linear-attention is not installed, so Qwen3.5 would train slowly.")
    error = largest_error(torch.device("cuda"))
    if not error <= _ERROR_LIMIT:
        return failed(
            f"The kernels of linear attention are off by {error:.0%}.",
            "Install the versions of flash-linear-attention and causal-conv1d that docs/install.md names.",
        )
    return passed(f"The kernels of linear attention are within {error:.1%} of plain torch, on packed rows.")


def largest_error(device: torch.device) -> float:
    """Return the largest relative error of the output or of a gradient, in bf16 on the device."""
    expected = _output_and_gradients(torch.device("cpu"), torch.float32)
    found = _output_and_gradients(device, torch.bfloat16)
    errors = [(ours - exact).norm() / exact.norm() for ours, exact in zip(found, expected, strict=True)]
    return float(torch.stack(errors).max())


def _output_and_gradients(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Run the convolution and then the delta rule on seeded inputs, as a layer does."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).bfloat16().to(device, dtype).requires_grad_()

    length = _ROW_STARTS[-1]
    channels = 3 * _HEADS * _HEAD_SIZE
    tokens, filters, gates = random(length, channels), random(channels, 4), random(2, length, _HEADS)
    query, key, value = convolve(tokens, filters, None).unflatten(1, (3, _HEADS, _HEAD_SIZE)).unbind(1)
    inputs = DeltaInputs(query, key, value, log_decay=-0.02 * gates[0].float().sigmoid(), strength=gates[1].sigmoid())
    output = delta_rule(inputs, torch.tensor(_ROW_STARTS, dtype=torch.int32, device=device))
    gradients = torch.autograd.grad(output, [tokens, filters, gates], random(*output.shape))
    return [tensor.detach().float().cpu() for tensor in (output, *gradients)]
