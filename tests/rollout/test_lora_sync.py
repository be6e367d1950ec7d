"""LoRA adapters reach the engines unmerged, on top of the trainer's own base."""

import dataclasses

import numpy as np
import pytest
import torch

from scripts.experiments import lora_sync
from tests.support.config import make_config
from tests.support.engines import perturb, request, running_engine, sync
from tests.support.episodes import random_ids, row_of
from tests.support.models import save_model
from tests.support.ranks import CPU
from tests.support.trainers import trainer_for
from verl_lite.core.errors import UsageError
from verl_lite.learner.outgoing import OutgoingWeights
from verl_lite.models.state import into_one_bucket
from verl_lite.rollout.protocol import EngineSpec
from verl_lite.rollout.selection import choose_engine, create_engine
from verl_lite.rollout.torch_engine.adapters import set_adapters

LORA = {"model.lora_rank": 4, "model.lora_alpha": 12}
PROMPT = random_ids(np.random.default_rng(0), 300)  # more than two blocks of vLLM's prefix cache


@dataclasses.dataclass
class Started:
    name: str
    path: str
    engine: object

    async def gap(self, trainer):
        completion = await self.engine.generate(request(PROMPT))
        return np.abs(trainer.logprobs([row_of(PROMPT, completion)])[0] - completion.sampled.logprobs).max()


@pytest.fixture(scope="module", params=["torch", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.slow])])
async def started(request, model_path, one_rank):
    kwargs = {"kv_cache_memory_bytes": 2**25, "max_num_batched_tokens": 2048}
    async with running_engine(request.param, model_path("tied"), LORA | {"rollout.engine_kwargs": kwargs}) as engine:
        yield Started(request.param, model_path("tied"), engine)


def randomise_adapters(trainer):
    for factor in trainer.trained.values():
        factor.detach().to_local().normal_(0, 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("in_4bit", [False, True])
async def test_the_base_comes_once_and_then_the_adapters_alone(started, in_4bit):
    trainer = trainer_for(started.path, LORA | {"model.load_in_4bit": in_4bit})
    if not in_4bit:
        perturb(trainer)  # as trainer.init_from would
    await started.engine.pause()
    await started.engine.init_weight_transfer({})
    with pytest.raises(RuntimeError, match="not the base"):
        await sync(started.engine, started.name, trainer, 0, base=False)
    await started.engine.fill_with_nan()
    await sync(started.engine, started.name, trainer, 0)
    assert await started.gap(trainer) < 1e-4

    for version in (1, 2):
        randomise_adapters(trainer)
        assert await started.gap(trainer) > 0.1
        await started.engine.pause()
        await started.engine.fill_with_nan()
        await sync(started.engine, started.name, trainer, version, base=False)
        assert await started.gap(trainer) < 1e-4


async def test_an_adapter_for_a_layer_that_the_engine_lacks_is_an_error(started):
    trainer = trainer_for(started.path, LORA)
    await sync(started.engine, started.name, trainer, 0)
    factors = OutgoingWeights(trainer, checkpoint_names=False).adapters()
    misnamed = [(name.replace("layers.1.", "layers.7."), factor) for name, factor in factors.items()]
    with pytest.raises(UsageError if started.name == "vllm" else AttributeError, match="7"):
        await started.engine.update_adapters(into_one_bucket(misnamed))


async def test_a_small_update_moves_the_engine_as_it_moves_the_trainer_and_merging_would_not(tmp_path, one_rank):
    path = save_model("dense", tmp_path, torch.bfloat16, initializer_range=0.1)
    results = await lora_sync.measure(lora_sync.Experiment("torch", steps=5, samples=64), path, CPU)
    assert results["adapters"]["slope"] == pytest.approx(1, abs=0.05)
    assert results["merged"]["slope"] < 0.5


@pytest.mark.slow
async def test_in_bf16_the_engine_moves_as_the_trainer_does(tmp_path, one_rank):
    path = save_model("dense", tmp_path, torch.bfloat16, initializer_range=0.1)
    options = {"learning_rate": 1e-3, "compute": "bfloat16", "repeats_one_batch": True}
    experiment = lora_sync.Experiment("torch", steps=5, samples=128, **options)
    results = await lora_sync.measure(experiment, path, CPU)
    assert results["adapters"]["slope"] == pytest.approx(1, abs=0.05)
    assert results["half strength"]["slope"] == pytest.approx(0.5, abs=0.1)


def test_an_update_that_bf16_weights_would_round_away_reaches_the_output():
    model = torch.nn.Sequential(torch.nn.Linear(64, 1, bias=False, dtype=torch.bfloat16)).requires_grad_(False)
    model[0].weight.copy_(torch.tensor([1.0, -1.0]).repeat(32))
    a = torch.ones(1, 64, dtype=torch.bfloat16)
    b = torch.full((1, 1), 2**-11, dtype=torch.bfloat16)
    assert (model[0].weight + 2 * b @ a).equal(model[0].weight)
    set_adapters(model, [("0.lora_A.weight", a), ("0.lora_B.weight", b)], scale=2.0)
    assert model(torch.ones(1, 64, dtype=torch.bfloat16)).item() == 64 * 2**-10


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("dense", None),
        ("moe", None),
        ("deepseek_v3", "cannot take the trainer's base"),
        ("gpt_oss", "cannot take new weights"),
        ("mimo_v2_flash", "not known to apply"),
    ],
)
def test_auto_takes_the_torch_engine_where_vllm_cannot_apply_adapters(model, cause, model_path):
    config = make_config(LORA | {"model.path": model_path(model)})
    engine, obstacle = choose_engine(config.rollout, True, "gpu", trained=config.model)
    assert engine == ("torch" if cause else "vllm")
    assert cause is None or cause in obstacle


def test_vllm_on_a_cpu_is_refused_for_experts_with_adapters(model_path):
    config = make_config(LORA | {"model.path": model_path("moe"), "rollout.name": "vllm"})
    with pytest.raises(UsageError, match="need a GPU"):
        choose_engine(config.rollout, False, "cpu", trained=config.model)


@pytest.mark.slow
@pytest.mark.vllm
def test_vllm_refuses_adapters_that_it_cannot_apply_but_serves_the_model_without_a_trainer(model_path):
    config = make_config(LORA | {"model.path": model_path("moe")})
    with pytest.raises(UsageError, match="cannot be trained with vLLM"):
        create_engine("vllm", EngineSpec(config.model, config.rollout, 100, False, "object_store"))
    create_engine("vllm", EngineSpec(config.model, config.rollout, 100, False))
