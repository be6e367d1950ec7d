"""Speculative decoding and the KV offload on real vLLM: they spare work, and change no probability."""

import asyncio
import collections
import itertools

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.engines import perturb, request, running_engine, sync
from tests.support.episodes import random_ids, row_of
from tests.support.models import ARCHITECTURES, VLLM_LINEAR_ATTENTION, plain_model, save_model
from tests.support.trainers import trainer_for, weights
from verl_lite.metrics.engine_metrics import engine_metrics

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

# With so few tokens, each reply can be counted, and a prompt has every pair of tokens for an n-gram draft to find.
VOCABULARY, REPLY, SAMPLES, TEMPERATURE = 4, 4, 1500, 1.5
PROMPT = np.random.default_rng(0).integers(VOCABULARY, size=60, dtype=np.int32)
SMALL_CACHE = {"kv_cache_memory_bytes": 2**26}


def add_mtp_head(folder):
    """Give a Qwen3.5 checkpoint the tensors of a random head, which transformers does not know of."""
    tensors = load_file(f"{folder}/model.safetensors")
    layer = f"model.layers.{ARCHITECTURES['qwen3_5'][1]['layer_types'].index('full_attention')}."
    head = {name.replace(layer, "mtp.layers.0."): t.clone() for name, t in tensors.items() if name.startswith(layer)}
    head |= {f"mtp.{name}.weight": torch.zeros(64) for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")}
    save_file(tensors | head | {"mtp.fc.weight": 0.2 * torch.randn(64, 128)}, f"{folder}/model.safetensors")


def logprobs_of_every_reply(model, temperature):
    replies = list(itertools.product(range(VOCABULARY), repeat=REPLY))
    ids = torch.tensor([[*PROMPT, *reply] for reply in replies])
    with torch.no_grad():
        distributions = (model(ids, use_cache=False).logits[:, -REPLY - 1 : -1] / temperature).log_softmax(-1)
    return dict(zip(replies, distributions.gather(-1, ids[:, -REPLY:, None])[..., 0].numpy(), strict=True))


def p_value(counts, logprobs):
    """Pearson's chi-squared test of the replies' counts. Those that are expected fewer than 5 times share a bin."""
    expected = SAMPLES * np.exp([values.sum() for values in logprobs.values()])
    observed = np.array([counts[reply] for reply in logprobs])
    is_rare = expected < 5
    expected, observed = (np.append(values[~is_rare], values[is_rare].sum()) for values in (expected, observed))
    statistic = ((observed - expected) ** 2 / expected).sum()
    return float(torch.special.gammaincc(torch.tensor((len(expected) - 1) / 2), torch.tensor(statistic / 2)))


@pytest.mark.parametrize(
    "method", ["ngram", "draft_model", pytest.param("mtp", marks=pytest.mark.extra("torchvision"))]
)
async def test_speculative_tokens_follow_the_policy_after_a_sync(method, tmp_path, one_rank):
    settings = {"rollout.speculative.method": method, "rollout.engine_kwargs": SMALL_CACHE}
    tolerance = 1e-4
    if method == "mtp":
        changes = VLLM_LINEAR_ATTENTION | {"mtp_num_hidden_layers": 1}
        add_mtp_head(path := save_model("qwen3_5", tmp_path, vocab_size=VOCABULARY, **changes))
        tolerance = 0.2  # On a CPU, vLLM runs it in bf16.
    else:
        path = save_model("dense", tmp_path, vocab_size=VOCABULARY)
    if method == "draft_model":  # It is the policy before the update.
        settings["rollout.speculative.draft_path"] = path
    trainer = trainer_for(path)
    perturb(trainer)
    policy = plain_model(path)
    policy.load_state_dict(weights(trainer))

    async with running_engine("vllm", path, settings) as engine:
        await engine.pause()
        await engine.fill_with_nan()
        await sync(engine, "vllm", trainer, version=1)
        asked = [request(PROMPT, REPLY, seed=seed, temperature=TEMPERATURE) for seed in range(SAMPLES)]
        completions = await asyncio.gather(*map(engine.generate, asked))
        acceptance = engine_metrics(engine.take_counts())["rollout/draft_acceptance_rate"]

    exact = logprobs_of_every_reply(policy, TEMPERATURE)
    replies = [tuple(completion.token_ids.tolist()) for completion in completions]
    gap = max(np.abs(c.sampled.logprobs - exact[reply]).max() for c, reply in zip(completions, replies, strict=True))
    counts = collections.Counter(replies)
    p, p_of_another = p_value(counts, exact), p_value(counts, logprobs_of_every_reply(policy, 0.8 * TEMPERATURE))
    print(
        f"{method}: accepted {acceptance:.2f}, gap {gap:.1e}, p {p:.2f}, and at another temperature {p_of_another:.0e}"
    )
    assert 0.02 < acceptance < 0.98
    assert gap < tolerance
    assert p_of_another < 1e-3 < p


async def test_an_episode_that_waits_finds_its_cache_on_the_host_until_the_weights_change(
    model_path, one_rank, monkeypatch
):
    from verl_lite.rollout.vllm_engine import accelerations

    def with_plain_copies(kv_connector_extra_config, real=accelerations.KVTransferConfig):
        stand_in = {"spec_name": "CopyingSpec", "spec_module_path": "tests.support.kv_offload"}
        return real(kv_connector_extra_config=kv_connector_extra_config | stand_in)

    monkeypatch.setattr(accelerations, "KVTransferConfig", with_plain_copies)
    rng = np.random.default_rng(0)
    trainer = trainer_for(path := model_path("dense"))
    # A token takes 512 bytes, so the device has room for 4,096 and the host for 16,384.
    settings = {"rollout.kv_offload_gib": 2**-7, "rollout.engine_kwargs": {"kv_cache_memory_bytes": 2**21}}
    async with running_engine("vllm", path, settings) as engine:
        assert await engine.kv_tokens() == pytest.approx(16_384, rel=0.05)

        async def next_turn(history):
            for _ in range(8):  # Other episodes take all of the device's cache.
                await engine.generate(request(random_ids(rng, 1024), 1))
            engine.take_counts()
            completion = await engine.generate(request(history))
            np.testing.assert_allclose(
                completion.sampled.logprobs, trainer.logprobs([row_of(history, completion)])[0], atol=1e-4
            )
            return engine.take_counts()["cached_tokens"]

        prompt = random_ids(rng, 256)
        reply = await engine.generate(request(prompt, 260))
        history = np.concatenate([prompt, reply.token_ids, random_ids(rng, 20)])
        assert await next_turn(history) == 512  # These are all whole blocks, those of the reply too.
        perturb(trainer)
        await sync(engine, "vllm", trainer, version=1, colocated=False)
        assert await next_turn(history) == 0
