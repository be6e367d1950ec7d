import itertools
import re
from dataclasses import replace

import pytest

from tests.support.config import ROOT, make_config
from tests.support.episodes import episode
from verl_lite.core.errors import UsageError
from verl_lite.core.task import Task
from verl_lite.core.trajectory import Draw, Sample, Verdict
from verl_lite.metrics.batch_metrics import validation_metrics
from verl_lite.preflight.best_metric import check_best_metric
from verl_lite.reward.math.answer import grade
from verl_lite.reward.verdicts import verdict_of_result


def figures(*tasks, pass_score=0.5):
    samples = [
        Sample(Draw(n, n, "s"), tuple(replace(episode(0.0), verdict=v, pass_score=pass_score) for v in verdicts))
        for n, verdicts in enumerate(tasks)
    ]
    return {name.removeprefix("val-aux/s/acc/"): value for name, value in validation_metrics(samples).items()}


def replies(*answers):
    return [verdict_of_result(grade(f"The answer is {answer}.", "7")) for answer in answers]


def test_pass_and_majority():
    result = figures(replies(7, 7, 5, 6), replies(5, 5, 7, 6))
    assert result["pass@2"] == pytest.approx((5 / 6 + 1 / 2) / 2) and result["pass@4"] == 1
    assert result["maj@2"] == pytest.approx((1 + 0 + 0 + 0.5) / 4) and result["maj@4"] == 0.5


def test_a_failure_does_no_better_than_a_wrong_answer():
    for failure in (Verdict.failed_attempt("broke"), Verdict(None, "error", "down")):
        assert figures([*replies(7), failure])["maj@2"] == figures(replies(7, 5))["maj@2"] == 0.5


def test_a_reward_without_answers_has_no_majority_and_its_own_threshold():
    scores = [Verdict(4.0), Verdict(6.0), Verdict(1.0)]
    assert "maj@3" not in figures(scores)
    assert [figures(scores, pass_score=score)["pass@3"] for score in (6, 7)] == [1, 0]


@pytest.mark.parametrize(
    ("name", "refusal"),
    [
        ("val-core/sums/acc/mean@4", None),
        ("val-aux/sums/acc/pass@2", None),
        ("val-aux/sums/harness/bash/score/mean", None),
        ("critic/score/mean", None),
        ("reward_extra/style/mean", None),
        ("val-core/sums/acc/mean@1", r"did you mean val-core/sums/acc/mean@4\?"),
        ("val-aux/other/harness/bash/score/mean", "logs no"),
        ("critic/scores/mean", r"did you mean critic/score/mean\?"),
        ("accuracy", "logs no accuracy"),
    ],
)
def test_best_metric_must_be_one_that_the_run_logs(name, refusal):
    config = make_config({"trainer.best_metric": name, "rollout.val_kwargs.n": 4})
    tasks = [Task([], None, "sums", {})]
    if refusal:
        with pytest.raises(UsageError, match=refusal):
            check_best_metric(config, tasks)
    else:
        check_best_metric(config, tasks)
        assert name.startswith("val-") == is_refused(config, [])


def test_any_training_metric_of_the_manual_may_be_the_best_metric():
    page = (ROOT / "docs/reference/metrics.md").read_text()
    names = []
    for pattern in re.findall(r"`([a-z_]+/[^`* ]+)`", page):
        choices = [part.split(",") for part in re.split("[{}]", pattern)]
        names += map("".join, itertools.product(*choices))
    assert {"dynsam/score/stderr", "critic/rewards/length_correlation", "moe/NAME/mean"} < set(names)
    refused = [name for name in names if is_refused(make_config({"trainer.best_metric": name}), [])]
    assert refused == ["acc/stderr"]  # The manual gives only the end of this name of validation.


def is_refused(config, tasks):
    try:
        check_best_metric(config, tasks)
    except UsageError:
        return True
    return False
