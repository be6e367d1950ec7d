"""The metrics of each source, and of the mixer, the curriculum and the dispatcher."""

from statistics import fmean

from verl_lite.metrics.batch_metrics import Metrics, group_by_source, sampler_metrics
from verl_lite.schedule.curriculum import BINS, Curriculum
from verl_lite.schedule.dispatch import Dispatcher
from verl_lite.schedule.sampler import Sampler
from verl_lite.schedule.scheduler import Batch, Scheduler


def source_metrics(batch: Batch, sources: list[str], version: int) -> Metrics:
    """Return a step's metrics for each source, or nothing for a lone source, whose figures are the run's."""
    if len(sources) < 2:
        return {}
    trained = group_by_source(batch.samples)
    rejected = group_by_source(batch.rejected)
    metrics: Metrics = {}
    for source in sources:
        samples = trained[source]
        values = {"share": len(samples) / len(batch.samples), **sampler_metrics(samples, rejected[source])}
        if samples:
            episodes = [episode for sample in samples for episode in sample.scored]
            values["critic/score/mean"] = fmean(score for sample in samples for score in sample.scores)
            values["response_length/mean"] = fmean(episode.response_length for episode in episodes)
            values["response_length/clip_ratio"] = fmean(episode.is_cut_off for episode in episodes)
            values["partial/avg_staleness"] = fmean(version - sample.oldest_version for sample in samples)
        metrics |= {f"source/{source}/{name}": value for name, value in values.items()}
    return metrics


def scheduler_metrics(scheduler: Scheduler) -> Metrics:
    """Return the present state of the ledger, the mixer, the curriculum and the dispatcher."""
    sampler = scheduler.sampler
    metrics: Metrics = {}
    for source, counts in sampler.ledger().items():
        metrics |= {f"ledger/{source}/{outcome}": count for outcome, count in counts.items()}
    metrics |= _mixer_metrics(sampler)
    metrics |= _curriculum_metrics(sampler.curriculum)
    metrics |= _dispatch_metrics(scheduler.dispatcher)
    return metrics


def _mixer_metrics(sampler: Sampler) -> Metrics:
    metrics: Metrics = {}
    for name, source in sampler.sources.items():
        is_active = name in sampler.quotas.shares
        pace = sampler.mixer.paces[name]
        values = {
            "quota": sampler.quotas.shares.get(name, 0),
            "surplus": sampler.quotas.surplus.get(name, 0),
            "acceptance": pace.acceptance,
            "duration_s": pace.seconds,
            "budget": sampler.mixer.budget(name) if is_active else 0,
            "running": len(source.buffer.running),
            "ready": len(source.buffer.ready),
            "replayed": source.replayed,
            "continued": source.continued,
        }
        metrics |= {f"mixer/{name}/{key}": value for key, value in values.items()}
    metrics["mixer/skipped_sources"] = len(sampler.skipped)
    return metrics


def _curriculum_metrics(curriculum: Curriculum) -> Metrics:
    seen = len(curriculum.records)
    return {
        "curriculum/seen_tasks": seen,
        "curriculum/retired_tasks": len(curriculum.retired),
        "curriculum/resting_tasks": len(curriculum.resting),
        **{f"curriculum/hist9_ratio/{index}": curriculum.histogram[index] / max(1, seen) for index in range(BINS)},
    }


def _dispatch_metrics(dispatcher: Dispatcher) -> Metrics:
    return {
        "dispatch/waited_groups": dispatcher.counts["waited_groups"],
        "dispatch/split_groups": dispatcher.counts["split_groups"],
        "dispatch/overbooked_episodes": dispatcher.counts["overbooked_episodes"],
        "dispatch/episodes/max": int(dispatcher.episodes.max()),
        "dispatch/kv_reserved/max": max(0.0, float(dispatcher.reserved.max() / dispatcher.capacity.kv_tokens)),
    }
