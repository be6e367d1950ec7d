"""How much worse the policy does under harnesses that it was not trained with.

A gap that grows means that the policy is learning its harness's prompt and tools, and not the task.
"""

from statistics import fmean

from verl_lite.core.trajectory import Sample, Verdict, accuracies
from verl_lite.metrics.batch_metrics import Metrics, group_by_source
from verl_lite.metrics.uncertainty import standard_error


def harness_gap(trained: list[list[Verdict]], held_out: list[list[Verdict]]) -> dict[str, float]:
    """Compare two kinds of harness. Each list has the verdicts of every task, in the same order.

    The gap is the mean over the tasks of (accuracy under a trained harness − accuracy under a held-out one).
    """
    # Both sides go in together, so that a failure counts the same on each.
    means = [fmean(task) for task in accuracies(trained + held_out)]
    trained_means = means[: len(trained)]
    held_out_means = means[len(trained) :]
    gaps = [first - second for first, second in zip(trained_means, held_out_means, strict=True)]
    figures = {"trained": fmean(trained_means), "held_out": fmean(held_out_means), "mean": fmean(gaps)}
    if len(gaps) > 1:
        figures["stderr"] = standard_error(gaps)
    return figures


def harness_gap_metrics(validated: list[Sample], under_trained_harnesses: list[Sample]) -> Metrics:
    """Return each source's gap. The second list has some of the first one's tasks, played again as training would."""
    validated_by_task = {sample.draw.task_index: sample for sample in validated}
    metrics = {}
    for source, trained in group_by_source(under_trained_harnesses).items():
        held_out = [validated_by_task[sample.draw.task_index] for sample in trained]
        for name, value in harness_gap(_verdicts(trained), _verdicts(held_out)).items():
            metrics[f"val-aux/{source}/harness_gap/{name}"] = value
    return metrics


def _verdicts(samples: list[Sample]) -> list[list[Verdict]]:
    return [[episode.verdict for episode in sample.episodes] for sample in samples]
