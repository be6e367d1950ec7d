import asyncio
import dataclasses
from collections import deque

import numpy as np
import pytest
import torch

from tests.support.config import make_config
from tests.support.engines import perturb, request, running_engine, sync
from tests.support.episodes import random_ids, row_of
from tests.support.models import ARCHITECTURES, plain_distribution, plain_logprobs, plain_model
from tests.support.ranks import CPU
from verl_lite.core.errors import UsageError
from verl_lite.learner.trainer import Trainer
from verl_lite.models.loading import load_model
from verl_lite.rollout.protocol import Sampling
from verl_lite.rollout.torch_engine.batcher import Batcher, BatchLimits, DecodeJob
from verl_lite.rollout.torch_engine.cpu_linear import tune_for_cpu
from verl_lite.rollout.torch_engine.sampling import sample

RNG = np.random.default_rng(0)
PROMPT = random_ids(RNG, 10)


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
async def test_requests_join_and_leave_a_running_batch_in_every_architecture(name, model_path, one_rank):
    prompts = [PROMPT] * 3 + [np.concatenate([PROMPT, random_ids(RNG, n)]) for n in (1, 50)] + [PROMPT[:1], PROMPT[:4]]
    requests = [request(prompt, 3 + (7 * i) % 20, seed=i) for i, prompt in enumerate(prompts)]
    async with running_engine("torch", model_path(name), {"rollout.max_num_seqs": 4}) as engine:
        completions = await asyncio.gather(*map(engine.generate, requests))
        oracle = plain_model(model_path(name))
        for prompt, completion in zip(prompts, completions, strict=True):
            row = row_of(prompt, completion)
            expected = plain_logprobs(oracle, row.token_ids, row.positions).detach()
            np.testing.assert_allclose(completion.sampled.logprobs, expected, atol=1e-4)

        trainer = Trainer(make_config({"model.path": model_path(name)}), CPU)
        perturb(trainer)
        await sync(engine, "torch", trainer, 1)
        completion = await engine.generate(requests[1])
        [trained] = trainer.logprobs([row_of(PROMPT, completion)])
        np.testing.assert_allclose(completion.sampled.logprobs, trained, atol=1e-4)


@pytest.mark.parametrize("truncation", [{"top_p": 0.9, "top_k": 128}, {"top_k": 7, "temperature": 1.5}])
async def test_candidate_replay_closes_the_gap_that_truncation_opens(truncation, model_path, one_rank):
    async with running_engine("torch", model_path("dense")) as engine:
        completion = await engine.generate(request(PROMPT, 40, record_candidates=True, **truncation))
    overrides = {"rollout.temperature": truncation.get("temperature", 1.0), "actor.logits_chunk_mb": 0.01}
    trainer = Trainer(make_config({"model.path": model_path("dense")} | overrides), CPU)
    replayed = row_of(PROMPT, completion)
    plain = dataclasses.replace(replayed, sampled=dataclasses.replace(replayed.sampled, candidates=None))
    with_replay, without = (np.abs(trainer.logprobs([r])[0] - r.sampled.logprobs).max() for r in (replayed, plain))
    print(f"{truncation}: gap {with_replay:.1e} with replay, {without:.1e} without")
    assert with_replay < 1e-4 and without > 0.05


def test_top_p_keeps_the_smallest_set_that_reaches_it():
    logits = torch.tensor([[0.05, 0.5, 0.15, 0.3]]).log()
    [choice] = sample(logits, [Sampling(top_p=0.75, top_k=4, record_candidates=True)], [0.999999])
    assert (choice.token, choice.candidates) == (3, [1, 3])
    assert choice.logprob == pytest.approx(np.log(0.3 / 0.8))


def test_each_token_owns_its_share_of_the_unit_interval():
    weights = torch.rand(300, generator=torch.Generator().manual_seed(0), dtype=torch.float64) + 0.1
    weights[[0, 127, 128, 299]] = 0
    shares = weights / weights.sum()
    possible = shares.nonzero()[:, 0].tolist()
    middles = (shares.cumsum(0) - shares / 2)[possible].tolist()
    choices = sample(
        shares.log().expand(len(middles) + 2, -1), [Sampling()] * (len(middles) + 2), [0.0, *middles, 1 - 2**-50]
    )
    assert [choice.token for choice in choices] == [1, *possible, 298]


async def test_tokens_are_drawn_from_the_distribution_that_is_reported(model_path):
    async with running_engine("torch", model_path("dense")) as engine:
        drawn = await asyncio.gather(
            *(engine.generate(request(PROMPT, 1, seed=s, temperature=0.5)) for s in range(3000))
        )
    expected = plain_distribution(plain_model(model_path("dense")), PROMPT, [len(PROMPT)], 0.5)[0].exp().detach()
    shares = np.bincount([completion.token_ids[0] for completion in drawn], minlength=len(expected)) / len(drawn)
    assert expected.max() > 0.1
    np.testing.assert_allclose(shares, expected, atol=0.03)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_turn_cut_after_any_token_goes_on_as_it_would_have(temperature, model_path):
    model = load_model(make_config({"model.path": model_path("dense")}).model, torch.float32)

    def run(prompt, count):
        batcher, job = (
            Batcher(model, BatchLimits(8, 10**6, 10**6)),
            DecodeJob(request(prompt, count, temperature=temperature)),
        )
        batcher.step([job], set())
        while batcher.running:
            batcher.step([], set())
        return job.completion(0).token_ids

    whole = run(PROMPT, 12)
    for cut in range(1, 12):
        assert run(np.concatenate([PROMPT, whole[:cut]]), 12 - cut).tolist() == whole[cut:].tolist()


@pytest.mark.parametrize(
    ("limits", "admitted"),
    [
        (BatchLimits(3, 10**6, 10**6), 3),
        (BatchLimits(9, 79, 10**6), 2),
        (BatchLimits(9, 1, 1), 1),
        (BatchLimits(9, 10**6, 25), 4),
    ],
)
def test_admission_respects_each_limit(limits, admitted, model_path):
    model = load_model(make_config({"model.path": model_path("dense")}).model, torch.float32)
    waiting = deque(DecodeJob(request(PROMPT + i // 2, 10)) for i in range(8))  # pairs share a prompt
    assert len(Batcher(model, limits).admit(waiting)) == admitted == 8 - len(waiting)


async def test_a_wave_gives_the_same_bits_however_its_requests_arrive(model_path):
    requests = [dataclasses.replace(request(random_ids(RNG, 5 + i), 20 - i, seed=i), wave=6) for i in range(6)]
    async with running_engine("torch", model_path("dense")) as engine:

        async def late(asked, delay):
            await asyncio.sleep(delay)
            return (await engine.generate(asked)).sampled.logprobs.tobytes()

        at_once = await asyncio.gather(*(late(asked, 0) for asked in requests))
        assert await asyncio.gather(*(late(asked, 0.02 * (6 - i)) for i, asked in enumerate(requests))) == at_once


async def test_an_incomplete_update_and_broken_weights_are_errors(model_path, one_rank):
    async with running_engine("torch", model_path("dense")) as engine:
        await engine.start_weight_update()
        with pytest.raises(RuntimeError, match=r"left out .*lm_head"):
            await engine.finish_weight_update()
        trainer = Trainer(make_config({"model.path": model_path("dense")}), CPU)
        trainer.lm.model.norm.weight.detach().fill_(torch.nan)
        await sync(engine, "torch", trainer, 1)
        with pytest.raises(FloatingPointError):
            await engine.generate(request(PROMPT))


async def test_an_unknown_engine_argument_is_refused():
    with pytest.raises(UsageError, match=r"rollout\.engine_kwargs\.kv_cache_dtype"):
        async with running_engine("torch", "unused", {"rollout.engine_kwargs": {"kv_cache_dtype": "fp8"}}):
            pass


class Waits(torch.overrides.TorchFunctionMode):
    """Records the calls that on a GPU would make the host wait, up to the copy that brings the results."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name = function.__name__
        reads = name in ("cpu", "item", "tolist", "numpy", "nonzero", "unique", "__bool__", "__int__", "__float__")
        uploads = name == "tensor" and "device" in (keywords or {})
        if name in ("__getitem__", "__setitem__"):
            indices = arguments[1] if isinstance(arguments[1], tuple) else [arguments[1]]
            uploads = any(isinstance(index, list | range) for index in indices)
        if (reads or uploads) and not (name == "tolist" and "cpu" in self.calls):
            self.calls.append(name)
        return function(*arguments, **(keywords or {}))


def test_a_decode_step_waits_for_the_device_once(model_path):
    model = load_model(make_config({"model.path": model_path("dense")}).model, torch.float32)
    batcher = Batcher(model, BatchLimits(sequences=4, kv_tokens=1000, prefill_tokens=100))
    settings = [{}, {"temperature": 0.0}, {"top_k": 5, "record_candidates": True}]
    batcher.step([DecodeJob(request(PROMPT, **sampling)) for sampling in settings], set())
    with Waits() as waits:
        batcher.step([], set())
    assert waits.calls == ["__int__", "cpu"]  # The first is in MaskedDecodeLayout, which no GPU runs.


@pytest.mark.parametrize("rows", [1, 7, 300])
def test_a_packed_layer_follows_every_change_of_its_weight(rows):
    model = torch.nn.Sequential(torch.nn.Linear(48, 20))
    tune_for_cpu(model)
    inputs = torch.randn(2, rows, 48)
    for _ in range(2):
        with torch.inference_mode():
            torch.testing.assert_close(model(inputs), inputs @ model[0].weight.T + model[0].bias)
        model[0].weight.detach().normal_(std=0.1)
