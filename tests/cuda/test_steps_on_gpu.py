"""The trainer and the torch engine on a GPU. These need only torch, transformers, pytest and pytest-asyncio."""

import asyncio

import numpy as np
import pytest
import torch

from tests.support.attention import assert_attends_like_the_definition
from tests.support.config import make_config
from tests.support.engines import request, running_engine, sync
from tests.support.episodes import random_ids, row_of
from verl_lite.learner.trainer import Trainer

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.usefixtures("gpu_rank"),
]
GPU = torch.device("cuda:0")


@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("sinks", [False, True])
def test_attention_kernels(window, sinks):
    assert_attends_like_the_definition([700, 3, 40], [700, 90, 41], window, sinks, GPU, torch.bfloat16, 5e-2)


@pytest.mark.parametrize("name", ["tied", "moe", "qwen3", "mimo_v2_flash", "gpt2"])
@pytest.mark.parametrize("offload_policy", [False, True])
async def test_colocated_steps_in_bf16_and_a_resume(name, offload_policy, model_path, tmp_path):
    overrides = {"actor.optim.lr": 3e-3, "actor.fsdp_config.offload_policy": offload_policy}
    overrides |= {"actor.fsdp_config.param_offload": True, "actor.fsdp_config.optimizer_offload": True}
    config = make_config({"model.path": model_path(name), "model.enable_gradient_checkpointing": True} | overrides)
    trainer = Trainer(config, GPU)
    prompt = random_ids(np.random.default_rng(0), 30)
    async with running_engine("torch", model_path(name), on_gpu=True) as engine:
        for version in range(3):
            trainer.offload()
            assert {parameter.to_local().device.type for parameter in trainer.lm.parameters()} == {"cpu"}
            await sync(engine, "torch", trainer, version)
            completions = await asyncio.gather(*(engine.generate(request(prompt, 40, seed=s)) for s in range(4)))
            trainer.onload()
            rows = [row_of(prompt, c, advantage=i - 1.5, weight=1 / 160) for i, c in enumerate(completions)]
            metrics = trainer.update([rows], version)
            assert metrics["train_infer_diff/mean_abs"] < 0.1 and metrics["actor/grad_norm"] > 0
    assert {parameter.dtype for parameter in trainer.lm.parameters()} == {torch.float32}

    trainer.offload()
    trainer.save(str(tmp_path))
    trainer.onload()
    resumed = Trainer(config, GPU)
    resumed.load(str(tmp_path))
    np.testing.assert_allclose(resumed.logprobs(rows), trainer.logprobs(rows), atol=1e-2)
