import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.support.config import make_config
from tests.support.episodes import random_ids, sequence_of, turn
from tests.support.models import plain_model
from verl_lite.core.trajectory import Segment
from verl_lite.learner.flops import FlopCounter
from verl_lite.learner.microbatch import MicroBatch
from verl_lite.learner.rows import rows_of


def flops_of(path, *pairs):
    rows = [row for prompt, reply in pairs for row in rows_of(sequence_of(Segment(prompt), turn(reply)))]
    return FlopCounter(make_config({"model.path": path}).model).of(MicroBatch(rows, torch.device("cpu"), packed=True))


def test_the_count_is_torchs_own_without_the_masked_half_of_attention(model_path):
    ids = random_ids(np.random.default_rng(0), 201)
    model = plain_model(path := model_path("dense"))
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counted:
        model(torch.tensor(ids[None, :-1]).long(), use_cache=False).logits.sum().backward()
    by_operator = counted.get_flop_counts()["Global"]
    expected = counted.get_total_flops() - by_operator[torch.ops.aten.bmm] / 2
    assert flops_of(path, (ids[:1], ids[1:])) == pytest.approx(expected, rel=0.02)


def test_a_shared_prompt_counts_once(model_path):
    rng, path = np.random.default_rng(0), model_path("dense")
    prompt, first, second = random_ids(rng, 100), random_ids(rng, 10), random_ids(rng, 10)
    one_reply = flops_of(path, (prompt, first)) - flops_of(path, (prompt, first[:1]))
    assert flops_of(path, (prompt, first), (prompt, second)) == flops_of(path, (prompt, first)) + one_reply
