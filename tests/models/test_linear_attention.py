"""The gated delta rule and its convolution keep packed rows apart, in time that is linear in the tokens."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.models.qwen3_5 import modeling_qwen3_5

from tests.support.config import ROOT, make_config
from tests.support.ranks import CPU
from verl_lite.core.errors import UsageError
from verl_lite.models import delta_rule as module
from verl_lite.models.delta_rule import DeltaInputs, delta_rule
from verl_lite.models.loading import build_skeleton
from verl_lite.models.runs import starts_of


def random_inputs(length, strongest_decay=1.0, heads=3, key_dim=8, value_dim=5):
    torch.manual_seed(0)
    query, key, value = (torch.randn(length, heads, dim) for dim in (key_dim, key_dim, value_dim))
    log_decay = -strongest_decay * torch.rand(length, heads) ** 8
    return DeltaInputs(*(t.requires_grad_() for t in (query, key, value, log_decay, torch.rand(length, heads))))


def token_by_token(inputs, lengths):
    """The rule as its paper defines it, in fp64."""
    starts, outputs = np.cumsum([0, *lengths]), []
    for index, (query, key, value, log_decay, strength) in enumerate(zip(*(t.double() for t in inputs), strict=True)):
        if index in starts:
            state = key.new_zeros(*key.shape, value.shape[-1])
        query, key = (vector / (vector.square().sum(-1, keepdim=True) + 1e-6).sqrt() for vector in (query, key))
        state = state * log_decay.exp()[:, None, None]
        correction = strength[:, None] * (value - torch.einsum("hkv,hk->hv", state, key))
        state = state + key[:, :, None] * correction[:, None, :]
        outputs.append(torch.einsum("hkv,hk->hv", state, query) / key.shape[-1] ** 0.5)
    return torch.stack(outputs).float()


@pytest.mark.parametrize("strongest_decay", [0.1, 300.0])
@pytest.mark.parametrize("lengths", [[1], [64, 1, 63, 3], [5, 200, 70]])
def test_rows_in_a_line_get_the_outputs_and_gradients_of_the_definition(lengths, strongest_decay, monkeypatch):
    monkeypatch.setattr(module, "_SEGMENT", 128)
    inputs = random_inputs(sum(lengths), strongest_decay)
    actual, expected = delta_rule(inputs, starts_of(lengths, CPU)), token_by_token(inputs, lengths)
    torch.testing.assert_close(actual, expected, atol=2e-6, rtol=0)
    direction = torch.randn_like(actual)
    gradients = [torch.autograd.grad(output, inputs, direction) for output in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=0)


class WrittenNumbers(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.count += sum(leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        return result


def test_the_work_is_linear_in_the_length(monkeypatch):
    monkeypatch.setattr(module, "_SEGMENT", 128)
    counts = []
    for length in (256, 1024):
        inputs = random_inputs(length, heads=1, key_dim=64, value_dim=64)
        with WrittenNumbers() as written:
            delta_rule(inputs, starts_of([length], CPU)).sum().backward()
        counts.append(written.count)
    assert counts[1] < 4.1 * counts[0]


def test_a_layer_that_goes_past_the_layout_is_refused(model_path, monkeypatch):
    model = make_config({"model.path": model_path("qwen3_5")}).model
    build_skeleton(model, torch.float32)
    monkeypatch.setattr(modeling_qwen3_5, "causal_conv1d_fn", lambda tokens, *_, **__: tokens)
    with pytest.raises(UsageError, match="cannot keep packed rows apart"):
        build_skeleton(model, torch.float32)


@pytest.mark.slow
def test_a_cpu_does_not_get_the_gpu_kernels_that_are_installed(model_path, tmp_path):
    (kernels := tmp_path / "fla/ops").mkdir(parents=True)
    (tmp_path / "fla/__init__.py").touch()
    names = "chunk_gated_delta_rule = fused_recurrent_gated_delta_rule = lambda *_, **__: exit('on a CPU')"
    (kernels / "gated_delta_rule.py").write_text(names)
    program = f"""
import torch
from tests.support.config import make_config
from verl_lite.models.loading import load_model
model = load_model(make_config({{"model.path": "{model_path("qwen3_5")}"}}).model, torch.float32)
model.generate(torch.ones(1, 3, dtype=torch.long), min_new_tokens=2, max_new_tokens=2)
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}"}, check=True)
