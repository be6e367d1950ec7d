"""Warnings about steps that look healthy on a reward curve and are not."""

from collections.abc import Iterator, Mapping

# Mean gap of a fresh token's log-prob. Rounding gives about 1e-6 in fp32, and 1e-2 in bf16.
_GAP_LIMITS = {"cpu": 1e-3, "gpu": 0.1}
_KL_LIMIT = 0.5
_MASKED_LIMIT = 0.5


def alarms(metrics: Mapping[str, float], batch_size: int, *, on_gpu: bool) -> Iterator[tuple[str, str]]:
    """Each warning with its kind, by which repeats are recognised."""
    if (gap := metrics.get("train_infer_diff/mean_abs", 0)) > _GAP_LIMITS["gpu" if on_gpu else "cpu"]:
        yield (
            "gap",
            f"sampler and trainer disagree on the same weights: their log-probs differ by {gap:.3g} on average and "
            f"{metrics['train_infer_diff/max_abs']:.3g} at most. "
            "Check rollout.engine_kwargs and rollout.candidate_replay",
        )
    elif (kl := metrics.get("train_infer_diff/new_infer/kl", 0)) > _KL_LIMIT:
        yield (
            "gap",
            f"the trainer is far from the policy that sampled the batch (KL {kl:.3g} a token). "
            "Lower rollout.max_staleness or actor.optim.lr; if it stays at staleness 0, the engine is at fault",
        )
    if (masked := metrics.get("actor/pg_clipfrac", 0)) > _MASKED_LIMIT:
        yield "masked", f"{masked:.0%} of the tokens are masked or clipped, and give no gradient"
    if metrics.get("actor/skipped_steps") or metrics.get("critic/skipped_steps"):
        yield "skipped", "the gradient was not finite, so the update was skipped"
    if (groups := metrics.get("dynsam/groups_trained", 0)) > batch_size:
        yield "surplus", f"{groups} groups were due, so the step took them all; the next steps take fewer"
