"""The actor's update: the forward and backward passes of a batch, and its optimizer steps."""

import math
from dataclasses import astuple, replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from verl_lite.algo.bounds import ClipBoundState
from verl_lite.algo.method import Method
from verl_lite.config.schema import Config
from verl_lite.core.trajectory import Floats
from verl_lite.learner.flops import FlopCounter
from verl_lite.learner.learner import Learner
from verl_lite.learner.microbatch import MicroBatch
from verl_lite.learner.objective import Objective
from verl_lite.learner.rows import OLD_LOGPROBS, REF_LOGPROBS, Row
from verl_lite.learner.token_record import TokenColumns
from verl_lite.models.lora import adapters_off

_STORED_CLIP_BOUNDS = "tuning"  # their name in a checkpoint


class Trainer(Learner):
    """One rank of the actor, which is the policy that is being trained."""

    def __init__(self, config: Config, device: torch.device) -> None:
        self.method = Method(config)
        super().__init__(config, device)
        self.clip_bounds = ClipBoundState()
        self.recorded_tokens: dict[int, TokenColumns] = {}  # of the last update, for the rows with a record_key
        self._critic_warmup = config.trainer.critic_warmup
        self._flops = FlopCounter(config.model)

    def update(self, mini_batches: list[list[Row]], version: int) -> dict[str, float]:
        """In each epoch, take one optimizer step for each list of this rank's rows. `version` counts the updates."""
        objective = Objective(self.method, version, self.device, self.clip_bounds)
        has_ref_logprobs = self.method.config.algorithm.kl_reward_coef > 0  # The rewards have needed them already.
        if self.method.needs_ref_logprobs and self.lora_scale and not has_ref_logprobs:
            mini_batches = [self._with_base_logprobs(rows) for rows in mini_batches]
        if version < self._critic_warmup:
            metrics = self._only_measure(mini_batches, objective)
            epochs = 1
        else:
            epochs = self._config.ppo_epochs
            metrics = self._train(mini_batches, objective, updates=version - self._critic_warmup)
        metrics |= objective.metrics(epochs * len(mini_batches))
        has_stepped = version >= self._critic_warmup and math.isfinite(metrics["actor/grad_norm"])
        self.recorded_tokens = objective.token_record.by_episode(was_trained=has_stepped)
        metrics |= self.expert_load.take_metrics()
        metrics |= self.micro_batch_limit.take_metrics("perf")
        self.clip_bounds = self.clip_bounds.after(metrics["actor/entropy"], self._config.policy_loss.retune)
        return metrics

    def backward(self, rows: list[Row], objective: Objective, *, weights_unchanged: bool = True) -> None:
        """Compute the gradient of the objective over all ranks' rows, without taking an optimizer step."""

        def loss_of(batch: MicroBatch, logprobs: Tensor, entropy: Tensor) -> Tensor:
            objective.count_flops(self._flops.of(batch, has_backward=torch.is_grad_enabled()))
            return objective.loss(batch, logprobs, entropy, weights_unchanged=weights_unchanged)

        self.accumulate(rows, loss_of, [objective.tally])

    def kl_from_sampler(self, rows: list[Row]) -> float | None:
        """Estimate how far the present weights are from those that sampled this rank's rows, in nats a token."""
        gaps = [row.sampled.logprobs - logprobs for row, logprobs in zip(rows, self.logprobs(rows), strict=True)]
        known = [gap for of_row in gaps for gap in of_row.tolist() if math.isfinite(gap)]
        return fmean(known) if known else None

    def base_logprobs(self, rows: list[Row]) -> list[Floats]:
        """Return the log-probs of LoRA's base, which chooses its experts as a reference would."""
        with adapters_off(self.lm):
            return self.logprobs([replace(row, routes=None) for row in rows])

    def _train(self, mini_batches: list[list[Row]], objective: Objective, updates: int) -> dict[str, float]:
        correction = self.method.config.algorithm.sampler_correction
        has_old_logprobs = self.method.loss.takes("old_logprobs") and not correction.bypass
        if has_old_logprobs:
            # The first mini-batch gets them from its own forward pass, unless they are also needed before or after it.
            first = 0 if self._config.ppo_epochs > 1 or correction.normalise else 1
            later_batches = [self._with_logprobs(rows, OLD_LOGPROBS) for rows in mini_batches[first:]]
            mini_batches = mini_batches[:first] + later_batches
        steps = mini_batches * self._config.ppo_epochs

        def backward(index: int) -> None:
            rows = steps[index]
            if correction.normalise:
                logprobs = [row.columns[OLD_LOGPROBS] for row in rows] if has_old_logprobs else self.logprobs(rows)
                objective.normalise_weights(rows, logprobs)
            self.backward(rows, objective, weights_unchanged=index == 0)

        return self.optimise(backward, steps=len(steps), updates=updates)

    @torch.no_grad()
    def _only_measure(self, mini_batches: list[list[Row]], objective: Objective) -> dict[str, float]:
        """Compute the objective for its metrics alone, as the actor does while the critic warms up."""
        self.backward([row for rows in mini_batches for row in rows], objective)
        return {"actor/lr": 0.0, "actor/grad_norm": 0.0, "actor/skipped_steps": 0}

    def _with_logprobs(self, rows: list[Row], column: str) -> list[Row]:
        """Return the rows with their log-probs under the present weights, as the column of this name."""
        return _with_column(rows, column, self.logprobs(rows))

    def _with_base_logprobs(self, rows: list[Row]) -> list[Row]:
        return _with_column(rows, REF_LOGPROBS, self.base_logprobs(rows))

    def _progress(self) -> dict[str, Any]:
        clip_bounds = torch.tensor(astuple(self.clip_bounds), dtype=torch.float64)
        return super()._progress() | {_STORED_CLIP_BOUNDS: clip_bounds}

    def _restore_progress(self, progress: dict[str, Any]) -> None:
        super()._restore_progress(progress)
        self.clip_bounds = ClipBoundState(*progress[_STORED_CLIP_BOUNDS].tolist())


def _with_column(rows: list[Row], name: str, arrays: list[Floats]) -> list[Row]:
    return [replace(row, columns=row.columns | {name: array}) for row, array in zip(rows, arrays, strict=True)]
