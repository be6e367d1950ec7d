"""QLoRA against stock peft on a model with dequantised weights."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from torch._subclasses import FakeTensorMode

from tests.learner.test_gradient import assert_same_gradient
from tests.learner.test_lora import adapted
from tests.storage.test_export import IDS, ROW, export, gap, save
from tests.support.config import make_config
from tests.support.models import plain_logprobs, save_model
from tests.support.nf4 import QLORA, round_to_nf4, rounded_model, rounded_peft_model
from tests.support.ranks import CPU, on_ranks, whole
from tests.support.trainers import changed, own_rows, trainer_for, weights
from verl_lite.algo.method import Method
from verl_lite.core.errors import UsageError
from verl_lite.learner.critic import Critic
from verl_lite.learner.objective import Objective
from verl_lite.learner.token_credit import ScoredEpisode
from verl_lite.models import nf4
from verl_lite.models.lora import is_adapter
from verl_lite.preflight.method_checks import refuse_mismatches
from verl_lite.schedule.state import SamplerState
from verl_lite.storage.catalog import Checkpoints
from verl_lite.storage.identity import origin_of
from verl_lite.storage.resume import find_start, require_same_model
from verl_lite.storage.run_folder import RunFolder

pytestmark = pytest.mark.usefixtures("one_rank")
ORIGIN = {"lora_rank": 4, "lora_alpha": 8, "load_in_4bit": True}


def gradient_of(trainer):
    rows = own_rows(trainer, 5)
    trainer.backward(rows, Objective(trainer.method, 0, CPU))
    return weights(trainer), {name: whole(p.grad) for name, p in trainer.trained.items()}, rows


def assert_matches_peft(path, trained, gradient, rows):
    model = rounded_peft_model(path, trained)
    for row in rows:
        logprobs = plain_logprobs(model, row.token_ids, row.positions)
        np.testing.assert_allclose(row.sampled.logprobs, logprobs.detach(), atol=1e-4)
        (-row.weight * torch.tensor(row.advantage) * logprobs).sum().backward()
    assert_same_gradient(gradient, {name: p.grad for name, p in model.named_parameters() if p.requires_grad})


def test_the_weights_are_nf4_by_its_definition_in_every_dtype(monkeypatch):
    monkeypatch.setattr(nf4, "_WEIGHTS_AT_ONCE", 640)
    torch.manual_seed(0)
    linear = torch.nn.Linear(71, 33)  # the last block is not full, nor is its last byte
    linear.weight.data.normal_()[:2] = 0
    layer = nf4.Linear4bit(linear)
    assert layer.nf4_codes.nbytes + layer.nf4_scales.nbytes == 37 * 34
    for dtype in (torch.float32, torch.bfloat16):
        assert layer.dequantize(dtype).float().equal(round_to_nf4(linear.weight))


def test_no_value_is_read_and_nothing_is_saved_for_the_backward_pass():
    saved = []
    with FakeTensorMode(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        inputs = torch.randn(2, 3, 64, requires_grad=True)
        nf4.Linear4bit(torch.nn.Linear(64, 32).requires_grad_(False))(inputs).sum().backward()
    assert not saved and inputs.grad.shape == inputs.shape


@pytest.mark.parametrize("name", ["qwen2", "moe"], ids=["with biases", "with fused experts"])
def test_one_rank_has_pefts_logprobs_and_gradient(name, model_path, caplog):
    trainer = adapted(model_path(name), QLORA | {"model.target_modules": ["q_proj", "o_proj"]})
    assert_matches_peft(model_path(name), *gradient_of(trainer))
    assert "model.layers.0.self_attn.q_proj.weight" in nf4.quantized_layers(trainer.lm)
    assert caplog.text.count("does not quantise this model's fused experts") == (name == "moe")


def train_on_each_rank(path, url):
    trainer = adapted(path, QLORA | {"model.enable_gradient_checkpointing": True})
    trainer.save(url)
    split = trainer_for(path, QLORA | {"actor.context_parallel_size": 2})
    split.load(url)
    return *gradient_of(trainer), split.logprobs([ROW])[0]


@pytest.mark.slow
def test_two_ranks_match_peft_also_with_sequence_parallelism_and_resume_on_one(model_path, tmp_path):
    path, url = model_path("llama"), str(tmp_path / "saved")
    first, second = on_ranks(2, tmp_path, train_on_each_rank, path, url)
    trained, gradient, rows, split_logprobs = first
    assert_matches_peft(path, trained, gradient, rows + second[2])

    resumed = trainer_for(path, QLORA)
    for layer in nf4.quantized_layers(resumed.lm).values():
        layer.nf4_codes.zero_()  # so that they must come from the checkpoint
    resumed.load(url)
    assert not changed(weights(resumed), trained)
    np.testing.assert_allclose(resumed.logprobs([ROW])[0], split_logprobs, atol=1e-4)


@pytest.mark.slow
def test_the_reference_and_a_critic_start_from_the_rounded_base(model_path, tmp_path):
    path = model_path("dense")
    trainer = adapted(path, QLORA | {"actor.kl_loss_coef": 0.1, "actor.kl_loss_type": "kl"})
    rows, base = own_rows(trainer), rounded_model(path)
    gaps = [row.sampled.logprobs - plain_logprobs(base, row.token_ids, row.positions).detach().numpy() for row in rows]
    assert trainer.update([rows], 2)["actor/kl_loss"] == pytest.approx(np.mean(gaps), rel=1e-3)

    trainer.save(str(tmp_path))
    critic_settings = {"model.path": path, "algorithm.adv_estimator": "gae", "critic.optim.lr": 1e-2}
    critic = Critic(make_config(QLORA | critic_settings), CPU)
    critic.start_from(str(tmp_path))
    before = weights(critic)
    for version in range(3):  # the head starts at zero, and so does B
        critic.update([[ScoredEpisode([row], 1.0) for row in rows]], version)
    assert nf4.quantized_layers(critic.lm).keys() == nf4.quantized_layers(trainer.lm).keys()
    assert changed(before, weights(critic)) == {n for n in before if is_adapter(n) or n.startswith("value_head.")}


def test_an_export_gives_the_trainers_logits_merged_or_as_an_adapter_with_its_base(model_path, tmp_path):
    path = model_path("tied")
    trainer = adapted(path, QLORA | {"model.target_modules": ["q_proj", "down_proj"]})
    logprobs = save(trainer, tmp_path / "run", path, **ORIGIN)
    assert gap(export(tmp_path / "run", tmp_path / "merged"), logprobs) < 1e-4

    folder = export(tmp_path / "run", tmp_path / "adapter", "--adapter")
    model = AutoPeftModelForCausalLM.from_pretrained(folder)  # which finds the base by itself
    np.testing.assert_allclose(plain_logprobs(model, IDS, range(4, 16)).detach(), logprobs, atol=1e-4)

    wider = save_model("tied", tmp_path / "wider", intermediate_size=256)
    with pytest.raises(UsageError, match=r"shape of 6 tensors, such as model\.layers\.0\.mlp\.down_proj\.weight"):
        export(tmp_path / "run", tmp_path / "refused", "--model", wider)


@pytest.mark.parametrize("was_quantized", [False, True])
def test_a_resume_or_init_from_with_the_key_changed_is_refused(was_quantized, model_path, tmp_path):
    dataset = SimpleNamespace(fingerprint=lambda: "tasks", train=[])
    settings = QLORA | {"model.path": model_path("dense")}
    before = origin_of(make_config(settings | {"model.load_in_4bit": was_quantized}), dataset, None)
    after = origin_of(make_config(settings | {"model.load_in_4bit": not was_quantized}), dataset, None)
    checkpoints = Checkpoints(RunFolder(str(tmp_path)))
    slot = checkpoints.begin(1)
    trainer_for(model_path("dense"), settings).save(checkpoints.weights_url(1))
    checkpoints.commit(slot, before, SamplerState(), None, None)

    assert find_start(checkpoints, before, allow_changes=False).step == 1
    with pytest.raises(UsageError, match=r"trained with another model\.load_in_4bit"):
        find_start(checkpoints, after, allow_changes=True)
    require_same_model(before, before)
    with pytest.raises(UsageError, match=r"init_from was trained with model\.load_in_4bit="):
        require_same_model(before, after)


def test_four_bits_without_adapters_are_refused():
    config = make_config()
    with pytest.raises(UsageError, match=r"load_in_4bit needs model\.lora_rank"):
        refuse_mismatches(Method(replace(config, model=replace(config.model, load_in_4bit=True))))
