"""Warnings about a run that is not learning, or that looks healthy on a reward curve and is not.

A run prints them as it goes, and the viewer finds the same ones in metrics.jsonl. An alarm stays silent if a step lacks
its metric. A user's loss need not report actor/pg_clipfrac, for example.
"""

import math
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from statistics import fmean
from typing import NamedTuple

StepMetrics = Mapping[str, float]
_Finding = tuple[str, str]  # an alarm's kind and its text

LENGTH_CORRELATION = "critic/rewards/length_correlation"
_PATIENCE = 3  # Most alarms need this many steps in a row, since one small batch proves little.
# The mean gap between the sampler's and the trainer's log-prob of a token, under the same weights.
# Rounding gives about 1e-6 in fp32, as on a CPU, and 1e-2 in bf16.
_MAX_GAP = {"cpu": 1e-3, "gpu": 0.1}
_MAX_KL = 0.5  # between the sampler and the trainer, in nats a token
_MAX_KL_AN_UPDATE = 0.25
_MAX_KL_GROWTH = 4.0  # as a multiple of the KL in the first steps
_HARMLESS_KL = 0.05  # Growth that stays below this is not reported.
_MAX_MASKED_SHARE = 0.5
_MAX_EQUAL_GROUP_SHARE = 0.9
_MAX_TRUNCATED_SHARE = 0.5
_COLLAPSED_ENTROPY = 0.1  # as a share of the entropy in the first steps
_MASTERED_PASS_RATE = 0.9  # From here on, low entropy only means that the model knows the answers.
_MIN_SOURCE_GROUPS = 12  # A source with fewer groups in the latest steps gets no alarms of its own.
_SOURCE_SHARE = re.compile(r"source/(.+)/share")
_SAMPLER_KL = "train_infer_diff/new_infer/kl"
_MAX_LENGTH_CORRELATION = 0.7
_MAX_FAILED_SHARE = 0.2
# The policy has diverged once its entropy is both this many times that of the first step, and this many nats above it.
_DIVERGED_ENTROPY_FACTOR = 2.0
_DIVERGED_ENTROPY_RISE = 1.0
_COLLAPSED_PASS_RATE = 0.2  # as a share of the best one so far
_NOTABLE_PASS_RATE = 0.2  # Below this, a few small batches without a pass can be chance.


class Alarm(NamedTuple):
    """One sign of trouble in one step."""

    kind: str  # by which, with the source, repeats are recognised
    text: str
    source: str | None = None  # None if it is about the whole run


class Alarms:
    """Watches the metrics of successive steps for known signs of trouble, and gives advice with each."""

    def __init__(self, compares_within_groups: Callable[[str | None], bool], batch_size: int, *, on_gpu: bool) -> None:
        """The function says whether a source, or for None every source, learns only from the differences in a group."""
        self._compares_within_groups = compares_within_groups
        self._batch_size = batch_size
        self._max_gap = _MAX_GAP["gpu" if on_gpu else "cpu"]
        self._first_steps: list[StepMetrics] = []
        self._latest_steps: deque[StepMetrics] = deque(maxlen=_PATIENCE)
        # Once most replies have grown to the limit, a step has no correlation. The last known ones then stand.
        self._length_correlations: deque[float] = deque(maxlen=_PATIENCE)
        self._best_pass_rate = 0.0

    def after(self, step: StepMetrics) -> Iterator[Alarm]:
        """Take a step's metrics, and yield the alarms that they raise."""
        if "actor/grad_norm" not in step:  # These are the metrics of a validation alone.
            return
        self._latest_steps.append(step)
        if len(self._first_steps) < _PATIENCE:
            self._first_steps.append(step)
        of_episodes = dict(self._episode_alarms(step, source=None))
        findings = [
            *self._divergence_alarms(step),
            *self._length_alarms(step),
            *self._update_alarms(step),
            *self._sampler_gap_alarms(step),
            *self._entropy_alarms(step),
            *of_episodes.items(),
        ]
        yield from (Alarm(kind, text) for kind, text in findings)
        for source in self._sources_with_enough_groups(step):
            for kind, text in self._episode_alarms(step, source):
                if kind not in of_episodes:
                    yield Alarm(kind, f"in {source}, {text}", source)

    def _sources_with_enough_groups(self, step: StepMetrics) -> Iterator[str]:
        sources = [match[1] for match in map(_SOURCE_SHARE.fullmatch, step) if match]
        for source in sources:
            names = [f"source/{source}/dynsam/groups_trained", f"source/{source}/dynsam/groups_rejected"]
            groups = sum(latest.get(name, 0) for latest in self._latest_steps for name in names)
            if groups >= _MIN_SOURCE_GROUPS:
                yield source

    def _divergence_alarms(self, step: StepMetrics) -> Iterator[_Finding]:
        advice = f"Lower actor.optim.lr, which is {step.get('actor/lr', 0):g}, and start from an earlier checkpoint"
        first = self._first_steps[0].get("actor/entropy")
        entropy = step.get("actor/entropy", 0)
        if self._lasts("dynsam/avg@n", lambda _: True):
            self._best_pass_rate = max(self._best_pass_rate, fmean(each["dynsam/avg@n"] for each in self._latest_steps))
        best = self._best_pass_rate
        if first is not None and entropy > max(_DIVERGED_ENTROPY_FACTOR * first, first + _DIVERGED_ENTROPY_RISE):
            yield (
                "diverged",
                f"the updates are wrecking the policy: its entropy rose from {first:.2g} to {entropy:.2g}. {advice}",
            )
        elif kl := self._jump_of(step):
            jump = f"it is {kl:.2g} nats a token (KL) away from the one that sampled the batch"
            yield "diverged", f"the updates are wrecking the policy: {jump}. {advice}"
        elif best >= _NOTABLE_PASS_RATE and self._lasts(
            "dynsam/avg@n", lambda rate: rate < _COLLAPSED_PASS_RATE * best
        ):
            fall = f"the pass rate fell from {best:.0%} to {step['dynsam/avg@n']:.0%}"
            yield "diverged", f"{fall}. Unless the tasks got harder, the updates are wrecking the policy. {advice}"

    def _jump_of(self, step: StepMetrics) -> float | None:
        """Return a large KL that is due to the size of the updates, and not to their number or to the engine."""
        if self._first_steps[0].get(_SAMPLER_KL, math.inf) >= _HARMLESS_KL:
            return None
        if step.get("actor/first_update_kl", 0) > _MAX_KL:
            return step["actor/first_update_kl"]
        updates = step.get("partial/avg_staleness", math.inf)
        kl = step.get(_SAMPLER_KL, 0)
        return kl if kl > max(_MAX_KL, _MAX_KL_AN_UPDATE * updates) else None

    def _length_alarms(self, step: StepMetrics) -> Iterator[_Finding]:
        correlations = self._length_correlations
        if LENGTH_CORRELATION in step:
            correlations.append(step[LENGTH_CORRELATION])
        elif step.get("response_length/clip_ratio", 0) <= _MAX_TRUNCATED_SHARE:
            correlations.clear()
        if len(correlations) == _PATIENCE and fmean(correlations) > _MAX_LENGTH_CORRELATION:
            text = (
                "longer replies get more reward than shorter ones of their group that have the same outcome "
                f"(correlation {fmean(correlations):.2f}). Read the best episodes, and check the reward or its judge. "
                "If the longer ones do get more right, let the reward return that share as acc"
            )
            yield "length", text

    def _update_alarms(self, step: StepMetrics) -> Iterator[_Finding]:
        masked = step.get("actor/pg_clipfrac", 0)
        if masked > _MAX_MASKED_SHARE:
            advice = "Lower actor.optim.lr or rollout.max_staleness"
            yield "masked", f"{masked:.0%} of the tokens are masked or clipped, and give no gradient. {advice}"

        if step.get("actor/skipped_steps") or step.get("critic/skipped_steps"):
            advice = "Check the size of the rewards, or lower the learning rate"
            yield "skipped", f"the gradient was not finite, so the update was skipped. {advice}"

        groups = step.get("dynsam/groups_trained", 0)
        if groups > self._batch_size:
            yield "surplus", f"{groups} groups were due, so the step took them all; the next steps take fewer"

        actor_was_updated = self._lasts("actor/weights_changed", lambda _: True)  # It is not, while a critic warms up.
        if actor_was_updated and self._lasts("actor/grad_norm", lambda norm: norm == 0):
            advice = "Every advantage is 0: see the scores with `verl-lite view`, and try the reward with `check`"
            yield "still", f"the weights are not moving: the gradient was 0 for {_PATIENCE} steps. {advice}"
        elif self._lasts("actor/weights_changed", lambda share: share == 0):
            advice = f"Raise actor.optim.lr, which is {step['actor/lr']:g} now"
            yield "still", f"the weights are not moving: {_PATIENCE} updates were too small to change any. {advice}"

    def _sampler_gap_alarms(self, step: StepMetrics) -> Iterator[_Finding]:
        gap = step.get("train_infer_diff/mean_abs", 0)
        kl = step.get(_SAMPLER_KL, 0)
        initial_kl = self._initial(_SAMPLER_KL)
        grown_kl = max(_HARMLESS_KL, _MAX_KL_GROWTH * initial_kl)
        advice = "Lower rollout.max_staleness or actor.optim.lr; if it stays at staleness 0, the engine is at fault"
        if gap > self._max_gap:
            text = (
                f"sampler and trainer disagree on the same weights: their log-probs differ by {gap:.3g} on average and "
                f"{step['train_infer_diff/max_abs']:.3g} at most. "
                "Check rollout.quantization, rollout.engine_kwargs and rollout.candidate_replay"
            )
            yield "gap", text
        elif kl > _MAX_KL:
            yield "gap", f"the trainer is far from the policy that sampled the batch (KL {kl:.3g} a token). {advice}"
        elif self._lasts(_SAMPLER_KL, lambda value: value > grown_kl):
            growth = f"from {initial_kl:.2g} to {kl:.2g} a token"
            yield "gap", f"the KL between sampler and trainer has grown {growth}. {advice}"

    def _entropy_alarms(self, step: StepMetrics) -> Iterator[_Finding]:
        initial = self._initial("actor/entropy")
        has_collapsed = self._lasts("actor/entropy", lambda entropy: entropy < _COLLAPSED_ENTROPY * initial)
        if has_collapsed and step.get("dynsam/avg@n", 1) < _MASTERED_PASS_RATE:
            text = (
                f"entropy is collapsing, from {initial:.2g} to {step['actor/entropy']:.2g}, so a group's episodes "
                "hardly differ. Lower actor.optim.lr, or set actor.entropy_coeff or actor.policy_loss.retune.enable"
            )
            yield "entropy", text

    def _episode_alarms(self, step: StepMetrics, source: str | None) -> Iterator[_Finding]:
        """Yield the alarms about the episodes of one source, or of the whole run if `source` is None."""
        prefix = f"source/{source}/" if source else ""

        equal_groups = f"{prefix}dynsam/equal_groups"
        are_equal = self._lasts(equal_groups, lambda share: share >= _MAX_EQUAL_GROUP_SHARE)
        if are_equal and self._compares_within_groups(source):
            is_easy = step[f"{prefix}dynsam/avg@n"] > 0.5
            advice = "Use harder tasks" if is_easy else "Try the reward with `verl-lite check`, use easier tasks"
            text = f"{step[equal_groups]:.0%} of the groups have equal rewards, and teach nothing"
            yield "equal", f"{text}. {advice}, or raise rollout.n"

        truncated = f"{prefix}dynsam/truncated/seq_rate"
        if self._lasts(truncated, lambda share: share > _MAX_TRUNCATED_SHARE):
            advice = "Raise data.max_response_length or agent.max_turn_tokens, or ask for shorter answers"
            yield "truncated", f"{step[truncated]:.0%} of the episodes are cut off. {advice}"

        for kind, name, what in (
            ("unscored", f"{prefix}dynsam/infra_error/seq_rate", "get no score, and are left out"),
            ("failed", f"{prefix}dynsam/failed_attempt/seq_rate", "break their reward or sandbox, and count as wrong"),
        ):
            if self._lasts(name, lambda share: share > _MAX_FAILED_SHARE):
                yield kind, f"{step[name]:.0%} of the episodes {what}. Read their errors"

        if self._lasts(f"{prefix}agent/used_tools", lambda share: share == 0):
            advice = "See how `verl-lite check` renders them, ask for their use in the prompt, or start from SFT"
            yield "tools", f"the model has called none of its tools in {_PATIENCE} steps. {advice}"

    def _lasts(self, name: str, holds: Callable[[float], bool]) -> bool:
        """Return whether each of the latest steps has the metric, with a value for which `holds` is true."""
        if len(self._latest_steps) < _PATIENCE:
            return False
        return all(name in step and holds(step[name]) for step in self._latest_steps)

    def _initial(self, name: str) -> float:
        """Return a metric's mean over the first steps since the command started."""
        return fmean(step.get(name, 0) for step in self._first_steps)
