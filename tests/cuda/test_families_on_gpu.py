"""Every architecture on a GPU in bf16, against stock transformers in fp32. `pytest -s` shows the errors."""

import asyncio
import gc

import numpy as np
import pytest
import torch

from tests.support.config import make_config
from tests.support.engines import perturb, request, running_engine, sync
from tests.support.episodes import random_ids, row_of
from tests.support.models import ARCHITECTURES, MORE_EXPERTS, plain_logprobs, plain_model, save_model
from verl_lite.learner.objective import Objective
from verl_lite.learner.trainer import Trainer
from verl_lite.models.experts import count_experts

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.usefixtures("gpu_rank"),
]
GPU = torch.device("cuda:0")
RNG = np.random.default_rng(0)
PROMPT = random_ids(RNG, 10)
PROMPTS = [PROMPT] * 3 + [np.concatenate([PROMPT, random_ids(RNG, n)]) for n in (1, 70)] + [PROMPT[:1], PROMPT[:4]]
MEAN_GAP = 0.03  # between log-probs
GRADIENT_ERROR = 0.08


async def sample_rows(engine, prompts, temperature=1.0):
    """Return rows of many lengths, so that requests join and leave a running batch."""
    requests = [request(prompt, 3 + 7 * i % 20, seed=i, temperature=temperature) for i, prompt in enumerate(prompts)]
    completions = await asyncio.gather(*map(engine.generate, requests))
    pairs = enumerate(zip(prompts, completions, strict=True))
    return [row_of(prompt, completion, advantage=i % 3 - 0.8, weight=0.01) for i, (prompt, completion) in pairs]


def mean_gap(rows, logprobs):
    return np.abs(np.concatenate([row.sampled.logprobs for row in rows]) - np.concatenate(logprobs)).mean()


def gradient_error(trainer, oracle, rows, temperature=1.0):
    """Return the distance of the trainer's gradient from the oracle's, as a share of that one's norm."""
    for row in rows:
        logprobs = plain_logprobs(oracle, row.token_ids, row.positions, temperature)
        (-row.weight * torch.tensor(row.advantage) * logprobs).sum().backward()
    trainer.backward(rows, Objective(trainer.method, 0, GPU))
    names = [name for name, parameter in trainer.trained.items() if parameter.grad is not None]
    actual = torch.cat([trainer.trained[name].grad.to_local().cpu().flatten() for name in names])
    expected = torch.cat([oracle.get_parameter(name).grad.flatten() for name in names])
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("name", ARCHITECTURES | MORE_EXPERTS)
async def test_sampling_the_gradient_and_a_sync(name, tmp_path):
    path = save_model(name, tmp_path, torch.bfloat16, initializer_range=0.1)
    oracle = plain_model(path)
    trainer = Trainer(make_config({"model.path": path, "rollout.temperature": 0.8}), GPU)
    async with running_engine("torch", path, {"rollout.max_num_seqs": 4}, on_gpu=True) as engine:
        rows = await sample_rows(engine, PROMPTS, 0.8)
        gap = mean_gap(rows, [plain_logprobs(oracle, row.token_ids, row.positions, 0.8).detach() for row in rows])
        error = gradient_error(trainer, oracle, rows, 0.8)

        perturb(trainer)
        stale_gap = mean_gap(rows, trainer.logprobs(rows))
        await sync(engine, "torch", trainer, 1)
        rows = await sample_rows(engine, PROMPTS, 0.8)
        synced_gap = mean_gap(rows, trainer.logprobs(rows))
    print(f"{name}: gap {gap:.3f}, gradient {error:.3f}, stale gap {stale_gap:.3f}, synced gap {synced_gap:.3f}")
    slack = 3 if count_experts(oracle.config) else 1  # Rounding sends a few tokens to other experts.
    assert max(gap, synced_gap) < slack * MEAN_GAP and error < slack * GRADIENT_ERROR
    assert stale_gap > 3 * synced_gap


async def test_graphs_follow_a_cache_that_grows_and_a_batch_that_drains_and_leave_no_memory(tmp_path):
    path = save_model("qwen3", tmp_path, torch.bfloat16, initializer_range=0.1)
    oracle = plain_model(path)
    async with running_engine("torch", path, on_gpu=True) as engine:
        await sample_rows(engine, PROMPTS)
        await engine.pause()
        gc.collect()
        at_rest = torch.cuda.memory_allocated()
        await engine.resume(0)

        early = asyncio.create_task(engine.generate(request(PROMPT, 1500)))
        await sample_rows(engine, PROMPTS)
        assert not early.done()
        rows = await sample_rows(engine, [random_ids(RNG, 5 + i) for i in range(70)])
        rows.append(row_of(PROMPT, await early))
        await engine.pause()
        assert torch.cuda.memory_allocated() <= at_rest
        await engine.sleep()
        assert torch.cuda.memory_allocated() <= at_rest - 2 * oracle.num_parameters()
    for row in rows:
        assert mean_gap([row], [plain_logprobs(oracle, row.token_ids, row.positions).detach()]) < 2 * MEAN_GAP


async def test_a_rotary_embedding_that_reads_the_positions_is_decoded_without_graphs(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    path = save_model("llama", tmp_path, torch.bfloat16, initializer_range=0.1, rope_parameters=rope)
    oracle = plain_model(path)
    async with running_engine("torch", path, on_gpu=True) as engine:
        rows = await sample_rows(engine, PROMPTS)
    assert mean_gap(rows, [plain_logprobs(oracle, row.token_ids, row.positions).detach() for row in rows]) < MEAN_GAP


@pytest.mark.parametrize(
    "overrides",
    [
        {"actor.logits_chunk_mb": 0.01, "actor.ppo_max_token_len_per_gpu": 40},
        {"model.enable_activation_offload": True, "model.mlp_tile_tokens": 16},
        {"actor.use_torch_compile": True, "model.enable_gradient_checkpointing": True},
    ],
    ids=["small chunks", "offloaded tiles", "compiled"],
)
async def test_the_settings_of_an_update_keep_its_gradient(overrides, tmp_path):
    path = save_model("qwen3", tmp_path, torch.bfloat16, initializer_range=0.1, tie_word_embeddings=True)
    async with running_engine("torch", path, on_gpu=True) as engine:
        rows = await sample_rows(engine, PROMPTS)
    trainer = Trainer(make_config({"model.path": path} | overrides), GPU)
    assert gradient_error(trainer, plain_model(path), rows) < GRADIENT_ERROR


@pytest.mark.parametrize("name", ["moe", "mimo_v2_flash"])
async def test_replay_of_routes_and_candidates(name, tmp_path):
    path = save_model(name, tmp_path, torch.bfloat16, initializer_range=0.1)
    replay = {"rollout.enable_rollout_routing_replay": True}
    async with running_engine("torch", path, replay, on_gpu=True) as engine:
        sampling = {"top_k": 7, "record_candidates": True, "record_routes": True}
        rows = [row_of(prompt, await engine.generate(request(prompt, 30, **sampling))) for prompt in PROMPTS]
    trainer = Trainer(make_config({"model.path": path} | replay), GPU)
    assert mean_gap(rows, trainer.logprobs(rows)) < MEAN_GAP
