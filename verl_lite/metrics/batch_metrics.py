"""The metrics that the controller computes from metadata. The manual describes each."""

from collections import Counter, defaultdict
from statistics import fmean

from verl_lite.core.trajectory import Episode, Sample, Verdict, accuracies
from verl_lite.metrics.agent_metrics import agent_metrics, harness_metrics, player_metrics
from verl_lite.metrics.attempt_metrics import attempt_metrics
from verl_lite.metrics.length_bias import length_bias_metrics
from verl_lite.metrics.uncertainty import standard_error
from verl_lite.schedule.curriculum import BINS, pass_rate_bin
from verl_lite.schedule.plan import BatchItem

Metrics = dict[str, float]


def batch_metrics(batch: list[Sample], rejected: list[Sample], plan: list[list[BatchItem]], version: int) -> Metrics:
    """Return the metrics of a step's groups. `version` is that of the weights that train on them."""
    episodes = [episode for sample in batch for episode in sample.scored]
    items = [item for mini_batch in plan for item in mini_batch]
    staleness = [version - sample.oldest_version for sample in batch]
    return {
        **_mean_min_max("critic/score", [score for sample in batch for score in sample.scores]),
        **_mean_min_max("critic/rewards", [item.reward for item in items]),
        **_mean_min_max("critic/advantages", [item.advantage for item in items]),
        **length_bias_metrics(items),
        **_reward_extra_metrics([episode.verdict for episode in episodes]),
        **_mean_min_max("response_length", [episode.response_length for episode in episodes]),
        "response_length/clip_ratio": fmean(episode.is_cut_off for episode in episodes),
        **_mean_min_max("ctx_total_length", [episode.total_length for episode in episodes]),
        "partial/avg_staleness": fmean(staleness),
        "partial/max_staleness": max(staleness),
        "partial/multi_version_episodes": sum(episode.newest_version > episode.oldest_version for episode in episodes),
        **sampler_metrics(batch, rejected),
        **agent_metrics([episode for sample in batch + rejected for episode in sample.episodes]),
        "perf/total_num_tokens": sum(episode.total_length for episode in episodes),
    }


def _reward_extra_metrics(verdicts: list[Verdict]) -> Metrics:
    """Return the mean of each figure that the reward gave besides its score."""
    extra: defaultdict[str, list[float]] = defaultdict(list)
    for verdict in verdicts:
        for name, value in verdict.extra.items():
            extra[name].append(value)
    if "acc" in extra:  # A failed attempt reports no figures, and is still wrong.
        extra["acc"] += [0.0 for verdict in verdicts if verdict.is_failed_attempt and not verdict.extra]
    return {f"reward_extra/{name}/mean": fmean(values) for name, values in extra.items()}


def sampler_metrics(batch: list[Sample], rejected: list[Sample]) -> Metrics:
    """Return the metrics of dynamic sampling (dynsam), which count the rejected groups too.

    A metric that no group defines is left out, as for a source that had no group in this step.
    """
    samples = batch + rejected
    episodes = [episode for sample in samples for episode in sample.episodes]
    metrics: Metrics = {"dynsam/groups_trained": len(batch), "dynsam/groups_rejected": len(rejected)}
    if episodes:
        metrics |= {
            "dynsam/attempts/mean": fmean(sample.attempts for sample in samples),
            "dynsam/agg_turn/mean": fmean(episode.turns for episode in episodes),
            "dynsam/infra_error/seq_rate": fmean(episode.verdict.score is None for episode in episodes),
            "dynsam/failed_attempt/seq_rate": fmean(episode.verdict.is_failed_attempt for episode in episodes),
            "dynsam/truncated/seq_rate": fmean(episode.is_cut_off for episode in episodes),
            "dynsam/reward_timeout/seq_rate": fmean(episode.verdict.status == "timeout" for episode in episodes),
        }

    group_scores = [fmean(sample.scores) for sample in samples if sample.scores]
    if group_scores:
        metrics["dynsam/score/mean"] = fmean(group_scores)
    if len(group_scores) > 1:
        metrics["dynsam/score/stderr"] = standard_error(group_scores)

    comparable = [sample for sample in samples if len(sample.scored) > 1]
    if comparable:
        metrics["dynsam/equal_groups"] = fmean(sample.has_equal_rewards for sample in comparable)

    activities = [episode.activity for episode in episodes if episode.activity]
    with_tools = [activity for activity in activities if "offered_tools" in activity.counts]
    if with_tools:
        metrics["agent/used_tools"] = fmean("tool_calls" in activity.counts for activity in with_tools)

    pass_rates = [fmean(episode.passed for episode in sample.scored) for sample in samples if sample.scores]
    if pass_rates:
        bins = Counter(map(pass_rate_bin, pass_rates))
        metrics |= {
            "dynsam/avg@n": fmean(pass_rates),
            "dynsam/passrate/zero": bins[0] / len(pass_rates),
            "dynsam/passrate/one": bins[BINS - 1] / len(pass_rates),
            **{f"dynsam/passrate/hist9_ratio/{index}": bins[index] / len(pass_rates) for index in range(BINS)},
        }
    return metrics


def validation_metrics(samples: list[Sample]) -> Metrics:
    """Return the validation metrics of each source. Every task counts, and a failure counts as a wrong answer."""
    metrics: Metrics = {}
    for source, groups in group_by_source(samples).items():
        episodes = [episode for sample in groups for episode in sample.episodes]
        accuracies_by_task = accuracies([[episode.verdict for episode in sample.episodes] for sample in groups])
        group_size = len(groups[0].context_tokens)
        task_means = [fmean(task) for task in accuracies_by_task]
        metrics[f"val-core/{source}/acc/mean@{group_size}"] = fmean(task_means)

        prefix = f"val-aux/{source}"
        if len(task_means) > 1:
            metrics[f"{prefix}/acc/stderr"] = standard_error(task_means)
        metrics |= {
            f"{prefix}/tasks": len(groups),
            f"{prefix}/failed_attempt/seq_rate": fmean(episode.verdict.is_failed_attempt for episode in episodes),
            f"{prefix}/response_length/mean": fmean(episode.response_length for episode in episodes),
            f"{prefix}/response_length/clip_ratio": fmean(episode.is_cut_off for episode in episodes),
        }
        if all(episode.player is None for episode in episodes):
            tasks = [[(episode.verdict, _is_solved(episode)) for episode in sample.episodes] for sample in groups]
            metrics |= {f"{prefix}/acc/{name}": value for name, value in attempt_metrics(tasks).items()}
        solved = list(filter(_is_solved, episodes))
        if solved:
            metrics[f"{prefix}/tokens_per_solved"] = fmean(episode.response_length for episode in solved)
        metrics |= harness_metrics(episodes, f"{prefix}/harness", counts_unscored=True)
        metrics |= player_metrics(episodes, f"{prefix}/player")
    return metrics | unscored_metrics(samples)


def _is_solved(episode: Episode) -> bool:
    return episode.verdict.is_solved(episode.pass_score)


def unscored_metrics(samples: list[Sample]) -> Metrics:
    """Return the share of each source's validation episodes that have no score."""
    metrics = {}
    for source, groups in group_by_source(samples).items():
        is_unscored = [episode.verdict.score is None for sample in groups for episode in sample.episodes]
        metrics[f"val-aux/{source}/infra_error/seq_rate"] = fmean(is_unscored)
    return metrics


def group_by_source(samples: list[Sample]) -> defaultdict[str, list[Sample]]:
    """Return the groups of each source. A source that has none gives an empty list."""
    groups: defaultdict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        groups[sample.draw.source].append(sample)
    return groups


def _mean_min_max(name: str, values: list[float] | list[int]) -> Metrics:
    return {f"{name}/mean": fmean(values), f"{name}/min": min(values), f"{name}/max": max(values)}
