"""Qwen3.5 on a GPU, with the kernels of linear attention if they are installed."""

import numpy as np
import pytest
import torch

from tests.learner.test_splitting import some_rows
from tests.support.config import make_config
from tests.support.models import VLLM_LINEAR_ATTENTION, plain_logprobs, plain_model, save_model
from verl_lite.learner.trainer import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_packed_rows_have_the_logprobs_of_lone_ones_and_a_finite_gradient(tmp_path, gpu_rank):
    path = save_model("qwen3_5", tmp_path, torch.bfloat16, initializer_range=0.1, **VLLM_LINEAR_ATTENTION)
    trainer = Trainer(make_config({"model.path": path}), torch.device("cuda:0"))
    rows, oracle = some_rows(), plain_model(path)
    expected = [plain_logprobs(oracle, row.token_ids, row.positions).detach().numpy() for row in rows]
    assert np.abs(np.concatenate(trainer.logprobs(rows)) - np.concatenate(expected)).mean() < 0.05
    assert 0 < trainer.update([rows], 0)["actor/grad_norm"] < np.inf
