"""model.exclude_modules and model.lora_adapter_path."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.support.models import plain_logprobs, plain_model
from tests.support.ranks import CPU
from tests.support.trainers import own_rows, trainer_for
from verl_lite.core.errors import UsageError
from verl_lite.learner.trainer import Trainer
from verl_lite.preflight.settings.checks import training_config
from verl_lite.preflight.settings.compose import compose

pytestmark = pytest.mark.usefixtures("one_rank")


def test_excluded_maps_get_no_adapter(model_path):
    overrides = {"model.lora_rank": 2, "model.exclude_modules": ["k_proj", r".*\.0\..*", "mlp"]}
    trained = trainer_for(model_path("dense"), overrides).trained
    assert {name.partition(".lora_")[0] for name in trained} == {f"model.layers.1.self_attn.{x}_proj" for x in "qvo"}


@pytest.mark.parametrize(("pattern", "message"), [("kproj", "names no module"), (".*", "leaves no"), ("(", "regular")])
def test_an_exclusion_that_cannot_be_meant_is_refused(pattern, message, model_path):
    with pytest.raises(UsageError, match=message):
        trainer_for(model_path("dense"), {"model.lora_rank": 2, "model.exclude_modules": [pattern]})


def config_with_adapter(path, folder, **settings):
    torch.manual_seed(0)
    settings = LoraConfig(
        r=3, lora_alpha=5, target_modules=["v_proj", "up_proj"], **{"init_lora_weights": False} | settings
    )
    model = get_peft_model(plain_model(path), settings).eval()
    model.save_pretrained(folder)
    values = {"model.path": path, "data.train_files": "t", "reward.fn": "math", "model.lora_adapter_path": str(folder)}
    return model, training_config(compose(values | {"model.lora_rank": 64}))


def test_training_goes_on_from_an_adapter_of_pefts(model_path, tmp_path):
    model, config = config_with_adapter(model_path("dense"), tmp_path)
    trainer = Trainer(config, CPU)
    [row, *_] = own_rows(trainer)
    expected = plain_logprobs(model, row.token_ids, row.positions).detach().numpy()
    np.testing.assert_allclose(row.sampled.logprobs, expected, atol=1e-4)
    assert np.abs(trainer.base_logprobs([row])[0] - expected).max() > 0.05


@pytest.mark.parametrize(
    "variant",
    [{"use_dora": True}, {"use_rslora": True}, {"modules_to_save": ["lm_head"]}, {"init_lora_weights": "pissa"}],
)
def test_an_adapter_that_computes_something_else_is_refused(variant, model_path, tmp_path):
    with pytest.raises(UsageError, match="which is not built"):
        config_with_adapter(model_path("dense"), tmp_path, **variant)
