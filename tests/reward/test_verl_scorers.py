import json

import pytest

from tests.support.config import make_config
from verl_lite.agent.spec import AgentSpecs
from verl_lite.compat.verl.scorers import grade
from verl_lite.core.errors import UsageError
from verl_lite.preflight.workload import load_workload

GSM8K, MATH = "openai/gsm8k", "DigitalLearningGmbH/MATH-lighteval"


@pytest.mark.parametrize(
    ("source", "response", "truth", "score"),
    [
        (GSM8K, "#### 3, or rather\n#### 1,200 apples", "1200", 1),
        (GSM8K, "#### -4", -4, 1),
        (GSM8K, "The answer is \\boxed{18}", "18", 0),
        (GSM8K, "#### 18.", "18", 0),
        (GSM8K, "#### 18" + " and so on" * 30, "18", 0),
        (MATH, "\\boxed{3}, no: $\\boxed{\\dfrac{1}{2}}$.", "\\frac12", 1),
        (MATH, "\\boxed{10}", "10\\%", 1),
        (MATH, "$\\boxed 7$", "7", 1),
        (MATH, "\\boxed{\\text{east}}", "\\text{east}", 1),
        (MATH, "\\boxed{7}, no: \\boxed{8}", "7", 0),
        (MATH, "\\boxed{7", "7", 0),
        (MATH, "The answer is 7.\n#### 7", "7", 0),
    ],
)
def test_each_source_wants_its_own_form(source, response, truth, score):
    assert grade(source, response, truth)["score"] == score


def test_a_source_without_a_scorer_is_refused_when_the_tasks_load(tmp_path):
    for name, source in {"train": GSM8K, "val": "riddles"}.items():
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"prompt": "?", "answer": "1", "data_source": source}))
    files = {f"data.{name}_files": str(tmp_path / f"{name}.jsonl") for name in ("train", "val")}
    with pytest.raises(UsageError, match="no scorer for the data_source 'riddles', only"):
        load_workload(AgentSpecs(make_config(files | {"reward.fn": "verl"})), None, training=True)


@pytest.mark.timeout(method="thread")  # math-verify uses the alarm signal itself
@pytest.mark.parametrize(("source", "form"), [(GSM8K, "#### {}\n"), (MATH, "\\boxed{{{}}}")])
def test_reasoning_is_not_the_answer(source, form):
    right, wrong = form.format(36), form.format(40)
    assert grade(source, f"<think>{wrong}</think>{right}", "36")["score"] == 1
    assert grade(source, f"<think>{right} Let me recount the", "36")["score"] == 0
    assert grade(source, f"<think>{right}</think>It is 40.", "36")["score"] == 0
    assert grade(source, f"{right} Let me recount the", "36", answer_str="")["score"] == 0


@pytest.mark.timeout(method="thread")
@pytest.mark.parametrize(("truth", "answer"), [("1.6 \\times 10^{-19}", "9.1 \\times 10^{-31}"), ("No", "on")])
def test_a_box_that_verl_finds_wrong_is_wrong(truth, answer):
    assert grade(MATH, f"\\boxed{{{answer}}}", truth)["score"] == 0
