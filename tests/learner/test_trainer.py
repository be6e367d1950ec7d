import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.config import make_config
from tests.support.models import plain_logprobs, plain_model, save_model
from tests.support.ranks import CPU, on_ranks
from tests.support.trainers import changed, own_rows, trainer_for, weights
from verl_lite.core.errors import RunError, UsageError
from verl_lite.learner import model as sharded
from verl_lite.learner.model import ShardedModel
from verl_lite.learner.outgoing import OutgoingWeights


def meet_bad_gradients(path):
    trainer = trainer_for(path, {"actor.max_nonfinite_steps": 2})
    good = own_rows(trainer)
    bad = [dataclasses.replace(row, advantage=np.inf) for row in good] if dist.get_rank() == 1 else good
    before = weights(trainer)
    skipped = trainer.update([bad], 0)["actor/skipped_steps"], changed(before, weights(trainer))
    recovered = trainer.update([good], 1)
    trainer.update([bad], 2)
    with pytest.raises(RunError, match="not finite 2 times in a row"):
        trainer.update([bad], 3)
    return skipped, recovered, all(tensor.isfinite().all() for tensor in weights(trainer).values())


def test_a_bad_gradient_on_one_rank_is_skipped_on_all_and_stops_the_run_if_it_repeats(model_path, tmp_path):
    for skipped, recovered, finite in on_ranks(2, tmp_path, meet_bad_gradients, model_path("dense")):
        assert skipped == (1, set())
        assert recovered["actor/skipped_steps"] == 0 and recovered["actor/grad_norm"] > 0 and finite


def test_small_updates_to_a_bf16_checkpoint_are_kept(tmp_path, one_rank):
    trainer = trainer_for(save_model("dense", tmp_path, torch.bfloat16), {"actor.optim.lr": 1e-6})
    before = weights(trainer)
    trainer.update([own_rows(trainer)], 0)
    moments = [tensor for state in trainer.optimizer_state().values() for tensor in state.values()]
    assert {tensor.dtype for tensor in [*trainer.lm.parameters(), *moments]} == {torch.float32}
    assert changed(before, weights(trainer)) == before.keys() >= {"model.norm.weight"}


def test_buffers_are_not_rounded_to_a_bf16_checkpoints_dtype(tmp_path, one_rank):
    path = save_model("gemma3_text", tmp_path, torch.bfloat16, hidden_size=160)  # it scales embeddings by √160
    for row in own_rows(trainer_for(path)):
        expected = plain_logprobs(plain_model(path), row.token_ids, row.positions).detach()
        np.testing.assert_allclose(row.sampled.logprobs, expected, atol=1e-4)


def outgoing_names(path):
    return {name for name, _ in OutgoingWeights(trainer_for(path), checkpoint_names=True, with_tower=False).stream()}


def test_every_rank_sends_a_wrapped_models_text_decoder_under_its_checkpoints_names(model_path, tmp_path):
    text = AutoConfig.from_pretrained(model_path("qwen3_5")).to_dict()
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "model")
    saved = {name for name in load_file(tmp_path / "model/model.safetensors") if ".visual." not in name}
    assert on_ranks(2, tmp_path, outgoing_names, str(tmp_path / "model")) == [saved, saved]


def test_updates_equal_plain_adamw_with_clipping_decay_and_warm_up(model_path, one_rank):
    settings = {"actor.grad_clip": 0.1, "actor.optim.weight_decay": 0.1, "actor.optim.lr_warmup_steps": 2}
    trainer = trainer_for(model_path("tied"), settings | {"actor.optim.eps": 1e-4})
    model = plain_model(model_path("tied"))
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-4, weight_decay=0.1)
    for version, lr in enumerate([5e-4, 1e-3, 1e-3]):
        rows = own_rows(trainer, version)
        metrics = trainer.update([rows], version)
        for row in rows:
            (
                -row.weight * row.advantage[0].item() * plain_logprobs(model, row.token_ids, row.positions).sum()
            ).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        assert metrics["actor/grad_norm"] == pytest.approx(norm.item(), rel=1e-3) and norm > 0.1
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(weights(trainer), dict(model.named_parameters()), atol=1e-5, rtol=0)


def train_and_save(path, load_from, save_to, steps):
    offloads = {"actor.fsdp_config.param_offload": True, "actor.fsdp_config.optimizer_offload": True}
    trainer = trainer_for(path, {"actor.optim.eps": 1e-4} | offloads)
    if load_from:
        trainer.load(load_from)
    for step in steps:
        trainer.update([own_rows(trainer, step)], step)
        trainer.offload()
        trainer.onload()
    if save_to:
        trainer.save(save_to)
    return weights(trainer), trainer.lm.lm_head.weight is trainer.lm.model.embed_tokens.weight


@pytest.mark.slow
def test_a_checkpoint_of_two_ranks_resumes_on_one_two_and_three_with_the_tie_intact(model_path, tmp_path):
    path, checkpoint = model_path("tied"), str(tmp_path / "checkpoint")
    straight, _ = on_ranks(2, tmp_path, train_and_save, path, None, None, [0, 1])[0]
    on_ranks(2, tmp_path, train_and_save, path, None, checkpoint, [0])
    for ranks in (1, 2, 3):
        resumed, tied = on_ranks(ranks, tmp_path, train_and_save, path, checkpoint, None, [1])[0]
        assert tied
        torch.testing.assert_close(resumed, straight, atol=0 if ranks == 2 else 1e-5, rtol=0)


def test_a_damaged_checkpoint_is_an_error(model_path, tmp_path, one_rank):
    trainer = trainer_for(model_path("dense"))
    trainer.save(str(tmp_path))
    [shard] = tmp_path.glob("*.distcp")
    shard.write_bytes(shard.read_bytes()[:-5000])
    with pytest.raises(RunError, match="cannot load the checkpoint"):
        trainer.load(str(tmp_path))


def watch_loading(path):
    loads, load_model = [], sharded.load_model
    sharded.load_model = lambda *arguments: loads.append(1) or load_model(*arguments)
    parameters = list(trainer_for(path).lm.parameters())
    return len(loads), sum(p.to_local().numel() for p in parameters) / sum(p.numel() for p in parameters)


def test_one_rank_reads_the_checkpoint_and_each_holds_its_share(model_path, tmp_path):
    assert on_ranks(2, tmp_path, watch_loading, model_path("dense")) == [(1, 0.5), (0, 0.5)]


def test_later_ppo_steps_are_clipped_around_the_weights_that_the_batch_began_with(model_path, one_rank):
    trainer = trainer_for(model_path("dense"), {"actor.policy_loss.loss_mode": "vanilla", "actor.optim.lr": 1e-2})
    rows = own_rows(trainer)
    for row in rows:
        row.sampled.logprobs[:] -= 3  # PPO must not anchor on these
    assert trainer.update([rows], 0)["actor/pg_clipfrac"] == 0
    assert trainer.update([rows, rows], 1)["actor/pg_clipfrac"] > 0.1


def test_the_gap_counts_only_tokens_of_the_weights_being_trained(model_path, one_rank):
    trainer = trainer_for(model_path("dense"))
    rows = own_rows(trainer)
    rows[0].sampled.versions[:2] = 5
    rows[0].sampled.logprobs[:3] += [0.25, 0.0, 1.0]
    assert trainer.update([rows, rows], 5)["train_infer_diff/max_abs"] == pytest.approx(0.25, abs=1e-4)
    assert "train_infer_diff/max_abs" not in trainer.update([rows], 6)


def test_the_reference_gives_the_starting_models_logprobs_in_row_order(model_path, one_rank):
    config = make_config({"model.path": model_path("dense"), "actor.ppo_max_token_len_per_gpu": 20})
    rows = own_rows(ShardedModel(config, CPU, trainable=False))
    for row in rows:
        expected = plain_logprobs(plain_model(model_path("dense")), row.token_ids, row.positions).detach()
        np.testing.assert_allclose(row.sampled.logprobs, expected, atol=1e-4)


def test_checkpoints_that_would_load_wrongly_are_refused(model_path, tmp_path, one_rank):
    folder = Path(shutil.copytree(model_path("dense"), tmp_path / "model"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    with pytest.raises(UsageError, match="tie_word_embeddings"):
        trainer_for(str(folder))

    tensors = load_file(folder / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(UsageError, match=r"no weights for 1 tensors, such as model\.norm\.weight"):
        trainer_for(str(folder))


def test_a_head_with_an_unknown_transform_is_refused(tmp_path, one_rank):
    with pytest.raises(UsageError, match="changes its logits after the head"):
        trainer_for(save_model("dense", tmp_path, logit_scale=2.0))  # Llama ignores the key
