import inspect

import pytest
import torch

from tests.support.attention import assert_attends_like_the_definition, dense_attention
from tests.support.ranks import CPU
from verl_lite.models import runs
from verl_lite.models.attention import AttentionLayer


@pytest.mark.parametrize(("queries", "keys"), [([19], [19]), ([2], [19]), ([5, 1, 13, 4], [5, 6, 22, 4])])
@pytest.mark.parametrize("window", [None, 2, 3, 6])
@pytest.mark.parametrize("sinks", [False, True])
def test_prefixes_windows_and_sinks_hold_across_blocks(queries, keys, window, sinks, monkeypatch):
    monkeypatch.setattr(runs, "_BLOCK", 4)
    assert_attends_like_the_definition(queries, keys, window, sinks, CPU, torch.float32, 1e-5)


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("sinks", [False, True])
def test_the_gpu_path_with_a_stand_in_for_its_kernel(window, sinks, monkeypatch):
    signature, calls = inspect.signature(runs.varlen_attn), []

    def stand_in(*arguments, **keywords):
        calls.append(signature.bind(*arguments, **keywords))
        query, key, value, query_starts, key_starts, most_queries, most_keys = arguments
        queries, keys = query_starts.diff().tolist(), key_starts.diff().tolist()
        left, right = keywords["window_size"]
        assert (most_queries, most_keys, right) == (max(queries), max(keys), 0)
        parts = zip(query.split(queries), key.split(keys), value.split(keys), strict=True)
        return torch.cat([dense_attention(*part, keywords["scale"], left + 1 or None) for part in parts])

    def as_on_a_gpu(layout):
        layout._groups_heads, layout._has_varlen = False, True

    monkeypatch.setattr(runs, "varlen_attn", stand_in)
    assert_attends_like_the_definition([5, 1, 13], [5, 6, 22], window, sinks, CPU, torch.float32, 1e-5, as_on_a_gpu)
    assert len(calls) == (not sinks)


@pytest.mark.parametrize("window", [None, 128])
def test_what_the_backward_pass_holds_is_linear_in_tokens(window):
    def held(length):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        query, key = (torch.randn(n * length, 1, 8, requires_grad=True) for n in (2, 3))
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            runs.Runs([length, length], [length, 2 * length], CPU).attend(
                AttentionLayer(0, 1.0, window), query, key, key
            )
        return sum(storage.nbytes() for storage in storages.values())

    assert held(6144) < 3.2 * held(2048)
