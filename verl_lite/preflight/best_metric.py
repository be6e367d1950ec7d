"""Refuses a trainer.best_metric that the run will never log."""

import re
from dataclasses import replace

from verl_lite.algo.group_inputs import example_episodes
from verl_lite.config.parse import did_you_mean
from verl_lite.config.schema import Config
from verl_lite.core.errors import UsageError
from verl_lite.core.task import Task
from verl_lite.core.trajectory import Draw, Sample, Verdict
from verl_lite.metrics.alarms import LENGTH_CORRELATION
from verl_lite.metrics.batch_metrics import batch_metrics, unscored_metrics, validation_metrics
from verl_lite.schedule.plan import BatchItem

_KEY = "trainer.best_metric"
# These names have parts that a plug-in, a harness or a player chooses, or that only the workers know.
_OPEN_NAMES = re.compile(
    r"reward_extra/.+/mean|critic/(vf_\w+|values/mean|returns/mean|grad_norm|lr|skipped_steps|weights_changed)"
    r"|(actor|agent|curriculum|dispatch|distill|faults|gar|grs|harness|judge|ledger|length_penalty|mixer|moe|penalty"
    r"|perf|player|rollout|source|timing_s|train_infer_diff)/.+"
)
_OPEN_VALIDATION_NAMES = re.compile(r"val-aux/(.+?)/(harness|harness_gap|player)/.+")


def check_best_metric(config: Config, validation: list[Task]) -> None:
    name = config.trainer.best_metric
    if not name or _OPEN_NAMES.fullmatch(name):
        return
    sources = sorted({task.source for task in validation})
    if name.startswith("val-") and not (sources and config.trainer.test_freq > 0):
        raise UsageError(f"{_KEY}={name} needs validation tasks, and trainer.test_freq above 0")
    open_name = _OPEN_VALIDATION_NAMES.fullmatch(name)
    if open_name and open_name[1] in sources:
        return
    known = [*_validation_names(config, sources), *_training_names()]
    if name not in known:
        advice = did_you_mean(name, known) or ". docs/reference/metrics.md lists the metrics"
        raise UsageError(f"{_KEY}: this run logs no {name}{advice}")


def _validation_names(config: Config, sources: list[str]) -> list[str]:
    two_tasks_each = [_example_group(source, config.rollout.val_kwargs.n) for source in sources * 2]
    if config.batch_source == "transcripts":
        return [*(f"val-core/{source}/logprob/mean" for source in sources), *unscored_metrics(two_tasks_each)]
    return list(validation_metrics(two_tasks_each))


def _training_names() -> list[str]:
    group = _example_group("example", 2)
    items = [BatchItem(group.draw, episode, advantage=0.0, weight=1.0) for episode in group.episodes]
    # A standard error needs two groups. The correlation with length needs more episodes than these.
    return [*batch_metrics([group, group], [], [items], version=0), LENGTH_CORRELATION]


def _example_group(source: str, size: int) -> Sample:
    """Return a group that has every figure: its episodes are solved, and each gives an answer."""
    verdict = Verdict(1.0, answer_id=0)
    episodes = [replace(episode, verdict=verdict) for episode in example_episodes([1.0] * size, [8] * size)]
    return Sample(Draw(0, 0, source), tuple(episodes))
