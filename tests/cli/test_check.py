import json

import numpy as np
import pytest
import torch

from tests.support.config import make_config
from tests.support.episodes import random_ids, sequence_of, turn
from tests.support.ranks import CPU
from tests.support.runs import as_arguments, in_process, settings
from tests.support.trainers import trainer_for
from verl_lite.check.memory import Estimate
from verl_lite.training.rows import rows_of
from verl_lite.trajectory import Segment

PLUGINS = '''
print("chatter")

def strict(solution_str, ground_truth):
    return solution_str == f"#### {ground_truth}"

def by_source(data_source, solution_str, episode):
    return 1 / episode.response_length and solution_str == {"plain": "1.50", "boxed": r"\\boxed{1.50}"}[data_source]

def backwards(solution_str):
    return not solution_str

def fragile(solution_str, ground_truth):
    return int(solution_str) == int(ground_truth)

def look_up(word: str) -> str:
    """Finds a word."""
'''


@pytest.fixture
def check(model_path, tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(PLUGINS)

    def run(overrides, *flags):
        values = settings(tmp_path, model_path("dense"), {"reward.fn": "mine.py:strict"} | overrides)
        assert in_process("check", *flags, *as_arguments(values)) == 0
        return capsys.readouterr().out, caplog.text

    return run


def test_the_report_has_each_figure_and_nothing_is_written(check, tmp_path):
    prompts = ["What is 0 + 7?", "New \x1b[2J", "7 " * 900]
    (tmp_path / "val.jsonl").write_text("\n".join(json.dumps({"prompt": p, "answer": "7"}) for p in prompts))
    files = {"data.train_files": ["val.jsonl", "tasks.jsonl"], "data.val_files": "tasks.jsonl"}
    out, warnings = check(files | {"agent.tools": "mine.py:look_up", "actor.ppo_mini_batch_size": 1})
    for expected in (
        "│ What is 0 + 7?<|im_end|>\n  " + "  │ <|im_start|>assistant",
        "Finds a word.",
        "data.train_files: 7 tasks, and 1 more that are too long",
        "Training: 7 tasks, of which 1 repeat",
        "Validation: 5 tasks, of which 5 have the prompt of a training task",
        "2 prompts × 4 episodes = 8 episodes, and trains on them in 2 optimizer steps of 1 each",
        "3 steps take 6 prompts: 0.857 passes",
        "CPU, colocated: 1 trainer rank(s), 1 torch replica(s)",
        "sums: The gold answer, written as #### ANSWER, scores 1 on 5 task(s)",
        "An empty response scores 0 on 5",
    ):
        assert expected in out
    assert "5 validation prompts are also trained on" in warnings and "gold" not in warnings
    assert not (tmp_path / "run").exists()


def test_each_source_is_tried_in_its_own_form_with_its_answer_as_typed(check, tmp_path):
    rows = [f'{{"prompt": "?", "answer": 1.50, "data_source": "{name}"}}' for name in ("plain", "boxed")]
    (tmp_path / "two.jsonl").write_text("\n".join(rows))
    (tmp_path / "mine/extra").mkdir(parents=True)
    (tmp_path / "mine/extra/two.yaml").write_text("# @package _global_\nactor:\n  ppo_mini_batch_size: 1\n")
    values = {"data.train_files": "two.jsonl", "reward.fn": "mine.py:by_source", "+extra": "two"}
    out, _ = check(values, "--config-dir", "mine")
    assert "plain: The gold answer scores 1 " in out and r"boxed: The gold answer, written as \boxed{ANSWER}" in out
    assert "2 optimizer steps" in out and "the model's 2,048 positions" in out
    assert '"answer": 1.50,' in check(values, "--dump", "--config-dir", "mine")[0]


def test_a_prompt_cannot_steer_the_terminal(check, tmp_path):
    (tmp_path / "one.jsonl").write_text(json.dumps({"prompt": "New \x1b[2J", "answer": "7"}))
    assert "│ New \\x1b[2J" in check({"data.train_files": "one.jsonl"})[0]


@pytest.mark.parametrize(
    ("name", "warning"), [("backwards", "no more than an empty response"), ("fragile", "5 responses got no score")]
)
def test_a_doubtful_reward_gets_a_warning(name, warning, check):
    assert warning in check({"reward.fn": f"mine.py:{name}"})[1]


def test_dump_prints_the_training_tasks_and_nothing_else(check):
    out, _ = check({"agent.tools": "mine.py:look_up"}, "--dump")
    assert list(map(json.loads, out.splitlines())) == [
        {"prompt": [{"role": "user", "content": f"What is {i} + 7?"}], "answer": str(i + 7), "source": "sums"}
        for i in range(5)
    ]


def test_a_model_that_cannot_fit_its_planned_gpus_gets_advice(check, tmp_path, model_path):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (tmp_path / "big").mkdir(exist_ok=True)
        (tmp_path / "big" / name).write_bytes(open(f"{model_path('dense')}/{name}", "rb").read())  # noqa: SIM115
    shapes = {"hidden_size": 8192, "intermediate_size": 65536, "num_hidden_layers": 8}  # 13 billion parameters
    (tmp_path / "big/config.json").write_text(
        json.dumps(json.loads((tmp_path / "big/config.json").read_text()) | shapes)
    )
    big = {"model.path": "big", "actor.ppo_max_token_len_per_gpu": 1024}
    out, warnings = check(big | {"trainer.n_gpus_per_node": 8})
    assert "1 × 8 GPUs, colocated: 8 trainer rank(s)" in out and "out of memory" not in warnings
    out, warnings = check(big | {"trainer.n_gpus_per_node": 1})
    assert "could train has about 0 tokens" in out and "Try more devices" in warnings


@pytest.mark.parametrize(
    ("name", "overrides"), [("dense", {}), ("moe", {}), ("olmo2", {}), ("dense", {"model.mlp_tile_tokens": 32})]
)
def test_the_estimate_is_near_what_a_trainer_saves_and_holds(name, overrides, model_path, one_rank):
    trainer, rng = trainer_for(model_path(name), overrides), np.random.default_rng(0)

    def saved_bytes(tokens):
        rows, sizes = rows_of(sequence_of(Segment(random_ids(rng, tokens)), turn(random_ids(rng, 1))), 1.0, 1.0), {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        for _, batch in trainer.micro_batches(rows):
            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                trainer.forward(batch)[0].sum().backward()
        return sum(sizes.values())

    estimate = Estimate(make_config({"model.path": model_path(name)} | overrides), CPU)
    measured = (saved_bytes(400) - saved_bytes(200)) / 200
    assert estimate.trainer(1, holds_state=True).per_token == pytest.approx(measured, rel=0.25)
    weights = list(trainer.lm.parameters())
    moments = [own[key] for own in trainer.optimizer_state().values() for key in ("exp_avg", "exp_avg_sq")]
    held = [*weights, *moments, *(weight.grad for weight in weights if weight.grad is not None)]
    assert estimate.state(1) == sum(tensor.numel() * tensor.element_size() for tensor in held)
