import pytest

from tests.support.config import make_config
from tests.support.episodes import sample
from verl_lite.agent.spec import AgentSpec
from verl_lite.core.trajectory import Draw
from verl_lite.metrics.harness_gap import harness_gap_metrics


def of_task(scores, index):
    return sample(scores, Draw(index, index, "default"))


def test_the_gap_compares_the_same_tasks_and_a_failure_counts_as_wrong():
    validated = [of_task((0.5, None), 0), of_task((1.0, 1.0), 1), of_task((0.0, 0.5), 2)]
    under_trained = [of_task((1.0, 1.0), 0), of_task((0.5, 0.5), 2)]
    metrics = harness_gap_metrics(validated, under_trained)
    expected = {"trained": 0.75, "held_out": 0.25, "mean": 0.5, "stderr": 0.25}
    assert metrics == pytest.approx({f"val-aux/default/harness_gap/{name}": expected[name] for name in expected})


@pytest.mark.parametrize(
    ("trained", "validated", "expected"),
    [(["bash"], [], set()), (["bash"], ["bash", "editor"], {"editor"}), ([], ["editor", "default"], {"editor"})],
)
def test_only_a_harness_that_training_lacks_is_held_out(trained, validated, expected):
    config = make_config({"agent.harness": trained, "agent.val_harness": validated})
    assert AgentSpec(config.top_level_spec).held_out_harness_names == expected
