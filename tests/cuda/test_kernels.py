"""Our Triton kernels against their definitions. Without a GPU, tests/test_kernels_interpreted.py runs this file."""

import os

import pytest
import torch

from tests.support.attention import dense_attention
from verl_lite.models.attention import AttentionLayer
from verl_lite.rollout.torch_engine.kv_cache import SlotCache

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
pytestmark = pytest.mark.skipif(not (IS_INTERPRETED or torch.cuda.is_available()), reason="needs a GPU")
DEVICE = "cpu" if IS_INTERPRETED else "cuda"
DTYPE = torch.float32 if IS_INTERPRETED else torch.bfloat16
ROUNDING = 1e-4 if IS_INTERPRETED else 1e-2


@pytest.mark.parametrize("vocabulary", [384, 4096, 9001])
@pytest.mark.parametrize("scale", [1.0, 0.4])
def test_logprobs_entropy_and_their_gradient(vocabulary, scale):
    from verl_lite.learner.logprob_kernel import logprobs_and_entropy

    torch.manual_seed(0)
    logits = 4 * torch.randn(5, vocabulary)
    targets = torch.tensor([0, vocabulary - 1, 7, 200, 300])
    logits[2, 7] = logits[2].max() + 7  # This token is nearly sure.
    logits[3] -= 300  # exp of these is 0, and exp of the next is infinite.
    logits[4] += 300
    ours = logits.to(DEVICE, DTYPE).requires_grad_()
    plain = logits.to(DTYPE).double().requires_grad_()
    distribution = (scale * plain).log_softmax(-1)
    expected = (distribution[torch.arange(5), targets], -(distribution.exp() * distribution).sum(-1))

    actual = logprobs_and_entropy(ours, targets.to(DEVICE), scale)
    for result, truth in zip(actual, expected, strict=True):
        torch.testing.assert_close(result.cpu().double(), truth, rtol=0, atol=1e-4)
        direction = torch.randn(5)
        [gradient] = torch.autograd.grad(result, ours, direction.to(DEVICE), retain_graph=True)
        [true_gradient] = torch.autograd.grad(truth, plain, direction.double(), retain_graph=True)
        errors = (gradient.cpu() - true_gradient).norm(dim=1) / true_gradient.norm(dim=1)
        assert errors.max() < max(ROUNDING, 5e-3)


def test_a_logit_that_is_not_a_number_spoils_its_row_alone():
    from verl_lite.learner.logprob_kernel import logprobs_and_entropy

    logits = torch.ones(2, 5000, dtype=DTYPE, device=DEVICE)
    logits[0, 4500] = torch.nan
    logprobs, _ = logprobs_and_entropy(logits, torch.tensor([1, 1], device=DEVICE), 1.0)
    assert logprobs.isnan().tolist() == [True, False]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "key_dim", "value_dim", "window", "has_sinks"),
    [(4, 2, 128, 128, None, False), (7, 1, 48, 32, 70, True), (2, 2, 256, 256, 1, False), (40, 2, 8, 8, None, True)],
)
def test_decode_attention(heads, kv_heads, key_dim, value_dim, window, has_sinks):
    from verl_lite.rollout.torch_engine.decode_kernel import KernelDecodeLayout

    def random(*shape):
        return torch.randn(shape).to(DEVICE, DTYPE)

    torch.manual_seed(0)
    positions = [0, 64, 191, 5, -1, -1]  # The cache has no slots for the two rows of padding.
    query = random(6, heads, 1, key_dim)
    key = random(6, kv_heads, 1, key_dim)
    value = random(6, kv_heads, 1, value_dim)
    sinks = random(heads) if has_sinks else None
    cache = SlotCache()
    cache.reserve(slots=4, length=192)
    expected_cache = []
    for cached, new in zip(cache.layer(0, key, value), (key, value), strict=True):
        cached.normal_()
        for slot, position in enumerate(positions[:4]):
            cached[slot, :, position:] = torch.nan  # Nothing after a sequence's end may be read.
        expected_cache.append(cached.clone())
        expected_cache[-1][range(4), :, positions[:4]] = new[:4, :, 0]

    layout = KernelDecodeLayout(cache, torch.tensor(positions, device=DEVICE))
    output = layout.attend(AttentionLayer(0, 0.2, window, sinks), query, key, value)

    torch.testing.assert_close(cache.layer(0), expected_cache, rtol=0, atol=0, equal_nan=True)
    assert output.isfinite().all()
    for slot, position in enumerate(positions[:4]):
        tensors = [query[slot], *(cached[slot, :, : position + 1] for cached in expected_cache)]
        on_host = [tensor.transpose(0, 1).float().cpu() for tensor in tensors]
        expected = dense_attention(*on_host, 0.2, window, sinks.float().cpu() if has_sinks else None)
        torch.testing.assert_close(output[slot].float().cpu(), expected, rtol=ROUNDING, atol=ROUNDING)
