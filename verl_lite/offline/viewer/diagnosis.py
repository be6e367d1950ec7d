"""Finds a run's alarms again in its metrics, for the viewer's first page."""

from collections.abc import Iterable, Mapping

from verl_lite.metrics.alarms import Alarms, StepMetrics
from verl_lite.offline.viewer.records import Json

_QUIET_STEPS = 3  # An alarm is over once this many steps have not raised it.
_SAMPLED_STEPS = 20  # The names of these first steps' metrics tell what kind of run it is.
_COMPARING_ESTIMATORS = ("grpo", "rloo", "turn_grpo", "gpg", "gdpo", "reinforce_plus_plus_baseline")
_NOT_A_FAULT = "surplus"


def diagnose(steps: Iterable[tuple[int, StepMetrics]], settings: Mapping[str, str]) -> list[Json]:
    """Return each alarm with its latest text, the steps of its latest spell, and whether it is over."""
    steps = [(step, metrics) for step, metrics in steps if "actor/grad_norm" in metrics]
    names = {name for _, metrics in steps[:_SAMPLED_STEPS] for name in metrics}
    alarms = Alarms(
        compares_within_groups=lambda source: _compares_within_groups(source, settings, names),
        batch_size=0,  # It serves only the warning that is not a fault.
        on_gpu=_has_run_on_gpu(settings, names),
    )
    found: dict[tuple[str, str | None], Json] = {}
    for step, metrics in steps:
        for alarm in alarms.after(metrics):
            earlier = found.get((alarm.kind, alarm.source))
            goes_on = earlier and step - earlier["last_step"] <= _QUIET_STEPS
            span = {"first_step": earlier["first_step"] if earlier and goes_on else step, "last_step": step}
            found[alarm.kind, alarm.source] = alarm._asdict() | span
    faults = [alarm for alarm in found.values() if alarm["kind"] != _NOT_A_FAULT]
    return [alarm | {"is_over": steps[-1][0] - alarm["last_step"] >= _QUIET_STEPS} for alarm in faults]


def _compares_within_groups(source: str | None, settings: Mapping[str, str], metric_names: set[str]) -> bool:
    """Return whether equal rewards are sure to teach nothing. A user's estimator is not loaded to find that out."""
    prefix = f"distill/{source}/" if source else "distill/"
    has_teacher = any(name.startswith(prefix) for name in metric_names)
    return not has_teacher and settings.get("algorithm.adv_estimator") in _COMPARING_ESTIMATORS


def _has_run_on_gpu(settings: Mapping[str, str], metric_names: set[str]) -> bool:
    if "timing_s/bookkeeping" in metric_names:  # A release that logs this logs the memory of any GPU too.
        return any(name.startswith("perf/peak_memory_gib/") for name in metric_names)
    return settings.get("trainer.n_gpus_per_node") != "0"
