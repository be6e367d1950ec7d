"""Turns the policy loss of each token into the loss of a micro-batch, and keeps the statistics of a step."""

from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from verl_lite.algo.bounds import ClipBoundState
from verl_lite.algo.estimators.teacher import teacher_advantages
from verl_lite.algo.kl import kl_estimate
from verl_lite.algo.losses.clip_fractions import CLIP_KINDS
from verl_lite.algo.method import Method
from verl_lite.algo.sampler_correction import SamplerCorrection, sampler_weights
from verl_lite.core.trajectory import Floats
from verl_lite.learner.microbatch import MicroBatch
from verl_lite.learner.rows import ADVANTAGES, OLD_LOGPROBS, REF_LOGPROBS, TEACHER_LOGPROBS, Row
from verl_lite.learner.tally import Tally
from verl_lite.learner.token_record import TokenRecord

_LARGEST_GAP = "largest_gap"
_LEAST_MEAN_WEIGHT = 1e-8  # Weights that are all about 0 stay so.
_TOKEN_MEAN = "actor/"  # A sum whose name starts with this is logged as a mean over the trained tokens.


class Objective:
    """The loss of one training step. Its sums stay on the device until `metrics`, so no micro-batch waits for them."""

    def __init__(
        self, method: Method, version: int, device: torch.device, clip_bounds: ClipBoundState | None = None
    ) -> None:
        """`version` is that of the trainer's weights before the step."""
        self._config = method.config.actor
        self._policy_loss = method.loss
        self._version = version
        self._has_sampler = method.needs_engines
        bounds = self._config.policy_loss
        self._positive_bounds, self._negative_bounds = (clip_bounds or ClipBoundState()).bounds(bounds)
        self._algorithm = method.config.algorithm
        self._correction = SamplerCorrection(method.config)
        self._mean_weight = 1.0
        self.tally = Tally({_LARGEST_GAP: torch.zeros((), device=device)})
        self.token_record = TokenRecord()

    def loss(self, batch: MicroBatch, logprobs: Tensor, entropy: Tensor, *, weights_unchanged: bool) -> Tensor:
        """Return this micro-batch's part of the whole batch's loss. Both tensors have the shape [trained tokens].

        `weights_unchanged` says that no optimizer step has been taken yet in this training step.
        """
        config = self._config
        sampler_logprobs = batch.per_token(lambda row: row.sampled.logprobs)
        weights = batch.per_token(lambda row: row.weight)
        is_trained = weights > 0  # A row without weight is here only to be compared with the sampler.
        # Until the first optimizer step, the old policy is the one of this very forward pass.
        old_logprobs = _column(batch, OLD_LOGPROBS) if OLD_LOGPROBS in batch.rows[0].columns else logprobs.detach()

        advantages = _token_advantages(batch, old_logprobs, self._algorithm.teacher_clip)
        losses, statistics = self._token_losses(batch, logprobs, old_logprobs, sampler_logprobs, advantages, entropy)
        is_rejected = self._correction.rejected(old_logprobs, sampler_logprobs, _lengths(batch))
        if is_rejected is not None:
            weights = weights.masked_fill(is_rejected, 0.0)
            statistics["sampler_weight/rejected"] = is_rejected
        self._add(policy_loss=weights * losses, tokens=is_trained)
        for name, values in {**statistics, "entropy": entropy}.items():
            self._add(**{_TOKEN_MEAN + name: torch.where(is_trained, values, 0)})
        recorded = {"logprob": logprobs, "entropy": entropy, "advantage": advantages, "weight": weights}
        if "pg_clipfrac" in statistics:
            recorded["clipped"] = statistics["pg_clipfrac"]
        self.token_record.add(batch.rows, recorded)

        if config.kl_loss_coef:
            kl = kl_estimate(logprobs, _column(batch, REF_LOGPROBS), config.kl_loss_type)
            # The estimate is for tokens of π.
            kl = kl * sampler_weights(logprobs, sampler_logprobs, self._correction.cap)
            losses = losses + config.kl_loss_coef * kl
            self._add(kl_loss=weights * kl)
        if config.entropy_coeff:
            losses = losses - config.entropy_coeff * entropy

        is_fresh = batch.per_token(lambda row: row.is_fresh(self._version)).bool() & weights_unchanged
        self._compare_with_sampler(logprobs.detach(), sampler_logprobs, is_fresh)
        return (weights * losses).sum()

    def normalise_weights(self, rows: list[Row], logprobs: list[Floats]) -> None:
        """Divide the importance weights from now on by their mean over these rows. Every rank must call this."""
        sums = torch.zeros(2, dtype=torch.float64)
        for row, row_logprobs in zip(rows, logprobs, strict=True):
            if not row.weight:
                continue
            recorded = torch.tensor(row.sampled.logprobs)
            weights, _ = self._correction.weights(torch.tensor(row_logprobs), recorded, [len(recorded)])
            count = 1 if self._algorithm.sampler_correction.level == "sequence" else len(weights)
            sums += torch.tensor([count * weights.mean(), count])
        dist.all_reduce(sums)
        total, count = sums.tolist()
        self._mean_weight = total / count if total > _LEAST_MEAN_WEIGHT * count else 1.0

    def count_flops(self, flops: float) -> None:
        self._add(flops=torch.tensor(flops, dtype=torch.float64))

    def metrics(self, optimizer_steps: int) -> dict[str, float]:
        """Return the step's metrics over all ranks. Every rank must call this."""
        sums, largest_gap = self._totals_of_all_ranks()
        loss_name = "actor/pg_loss" if self._has_sampler else "actor/sft_loss"
        metrics = {name: total / sums["tokens"] for name, total in sums.items() if name.startswith(_TOKEN_MEAN)}
        metrics[loss_name] = sums["policy_loss"] / optimizer_steps
        metrics["train_infer_diff/new_infer/kl"] = sums["sampler_kl"] / max(sums["compared"], 1)
        metrics["perf/update_flops"] = sums["flops"]
        if self._policy_loss.takes("positive_bounds"):
            bounds = [*self._positive_bounds, *self._negative_bounds]
            metrics |= {f"actor/bounds/{kind}": bound for kind, bound in zip(CLIP_KINDS, bounds, strict=True)}
        if self._config.kl_loss_coef:
            metrics["actor/kl_loss"] = sums["kl_loss"] / optimizer_steps
        if sums["fresh"]:
            metrics["train_infer_diff/max_abs"] = largest_gap
            metrics["train_infer_diff/mean_abs"] = sums["fresh_gap"] / sums["fresh"]
        return metrics

    def _token_losses(
        self,
        batch: MicroBatch,
        logprobs: Tensor,
        old_logprobs: Tensor,
        sampler_logprobs: Tensor,
        advantages: Tensor,
        entropy: Tensor,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Call the policy loss, and correct it for the sampler unless it does so itself."""
        if self._algorithm.sampler_correction.bypass:  # The weights below are then 1.
            old_logprobs = torch.where(sampler_logprobs.isfinite(), sampler_logprobs, old_logprobs)
        losses, statistics = self._policy_loss.compute(
            logprobs=logprobs,
            sampler_logprobs=sampler_logprobs,
            old_logprobs=old_logprobs,
            ref_logprobs=_column(batch, REF_LOGPROBS) if self._policy_loss.takes("ref_logprobs") else None,
            advantages=advantages,
            entropy=entropy,
            lengths=_lengths(batch),
            positive_bounds=self._positive_bounds,
            negative_bounds=self._negative_bounds,
        )
        if self._policy_loss.takes("sampler_logprobs") or not self._has_sampler:
            return losses, dict(statistics)
        # The loss takes its tokens to come from the old policy, but they came from the sampler's, which may be stale.
        correction, is_limited = self._correction.weights(old_logprobs, sampler_logprobs, _lengths(batch))
        return correction / self._mean_weight * losses, {**statistics, "sampler_weight/capped": is_limited}

    def _compare_with_sampler(self, logprobs: Tensor, sampler_logprobs: Tensor, is_fresh: Tensor) -> None:
        """Measure the gap between the two. It must vanish for a fresh token, which these very weights sampled."""
        gap = (logprobs - sampler_logprobs).abs()
        is_finite = gap.isfinite()
        kl = torch.where(is_finite, kl_estimate(sampler_logprobs, logprobs, "low_var_kl"), 0.0)
        fresh_gap = torch.where(is_fresh & is_finite, gap, 0.0)
        self._add(compared=is_finite, sampler_kl=kl, fresh=is_fresh & is_finite, fresh_gap=fresh_gap)
        self.tally.keep_largest(_LARGEST_GAP, fresh_gap.max())

    def _add(self, **values: Tensor) -> None:
        for name, value in values.items():
            self.tally.add(name, value.detach().sum().double())

    def _totals_of_all_ranks(self) -> tuple[dict[str, float], float]:
        """Return the sums by name, and the largest gap. A rank that had no rows does not know the names."""
        local_totals = {name: total.item() for name, total in self.tally.totals.items()}
        of_ranks: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(of_ranks, local_totals)
        largest_gap = max(totals.pop(_LARGEST_GAP) for totals in of_ranks)
        sums: dict[str, float] = defaultdict(float)
        # The ranks that split a sequence among them all compute the whole loss, so one of them stands for the rest.
        for totals in of_ranks[:: self._config.context_parallel_size]:
            for name, total in totals.items():
                sums[name] += total
        return sums, largest_gap


def _column(batch: MicroBatch, name: str) -> Tensor:
    return batch.per_token(lambda row: row.columns[name])


def _lengths(batch: MicroBatch) -> list[int]:
    return [len(row.positions) for row in batch.rows]


def _token_advantages(batch: MicroBatch, old_logprobs: Tensor, teacher_clip: float | None) -> Tensor:
    """Return each token's advantage: its episode's or the critic's, plus the teacher's where there is one."""
    advantages = batch.per_token(lambda row: row.columns.get(ADVANTAGES, row.advantage))
    if not any(TEACHER_LOGPROBS in row.columns for row in batch.rows):
        return advantages
    has_teacher = batch.per_token(lambda row: TEACHER_LOGPROBS in row.columns) > 0
    teacher_logprobs = batch.per_token(lambda row: row.columns.get(TEACHER_LOGPROBS, 0.0))
    return advantages + torch.where(has_teacher, teacher_advantages(teacher_logprobs, old_logprobs, teacher_clip), 0.0)
