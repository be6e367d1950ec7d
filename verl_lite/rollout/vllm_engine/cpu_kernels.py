"""Replaces a faulty kernel of vLLM 0.32's CPU build, through vLLM's registry for a platform's kernels.

In speculative decoding, the kernel gives each drafted token its request's temperature, top-k and top-p. On a CPU it
writes them into a copy of its output, so tokens would be sampled with whatever was in that memory.
"""

from torch import Tensor
from vllm.triton_utils.dispatcher import register_kernels
from vllm.v1.worker.cpu_worker import CPUWorker


class SpeculatingCpuWorker(CPUWorker):
    """vLLM's worker for a CPU, with the kernel replaced."""

    def init_device(self) -> None:
        # vLLM has registered its own kernels by now. Later, the registry would fail on n-gram drafting's numba.
        register_kernels({"vllm.v1.sample.rejection_sampler.expand_kernel": _expand})
        super().init_device()  # type: ignore[no-untyped-call]


def _expand(
    output: Tensor, values: Tensor, ends: Tensor, replace_from: int, replace_to: int, *_: object, **__: object
) -> None:
    """Repeat each request's value for its tokens. `ends` has the index after each request's last token."""
    counts = ends.diff(prepend=ends.new_zeros(1))
    output.copy_(values.masked_fill(values == replace_from, replace_to).repeat_interleave(counts))
