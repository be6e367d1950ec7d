"""Warnings about a run that is not learning, or that looks healthy on a reward curve and is not.

An alarm stays silent if a step lacks its metric. A user's loss need not report actor/pg_clipfrac, for example.
"""

import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from statistics import fmean

from verl_lite.algo.method import Method
from verl_lite.config.schema import Config

StepMetrics = Mapping[str, float]
Alarm = tuple[str, str]  # its kind, by which repeats are recognised, and its text

_PATIENCE = 3  # Most alarms need this many steps in a row, since one small batch proves little.
# The mean gap between the sampler's and the trainer's log-prob of a token, under the same weights.
# Rounding gives about 1e-6 in fp32, as on a CPU, and 1e-2 in bf16.
_MAX_GAP = {"cpu": 1e-3, "gpu": 0.1}
_MAX_KL = 0.5  # between the sampler and the trainer, in nats a token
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


class Alarms:
    """Watches the metrics of successive steps for known signs of trouble, and gives advice with each."""

    def __init__(self, config: Config, *, on_gpu: bool) -> None:
        self._config = config
        self._max_gap = _MAX_GAP["gpu" if on_gpu else "cpu"]
        method = Method(config)
        self._min_group_sizes = {source: method.advantages_of(source).min_group_size for source in config.weights}
        self._first_steps: list[StepMetrics] = []
        self._latest_steps: deque[StepMetrics] = deque(maxlen=_PATIENCE)

    def after(self, step: StepMetrics) -> Iterator[Alarm]:
        """Take a step's metrics, and yield the alarms that they raise."""
        if "actor/grad_norm" not in step:  # These are the metrics of a validation alone.
            return
        self._latest_steps.append(step)
        if len(self._first_steps) < _PATIENCE:
            self._first_steps.append(step)
        yield from self._update_alarms(step)
        yield from self._sampler_gap_alarms(step)
        yield from self._entropy_alarms(step)

        run_alarms = dict(self._episode_alarms(step, source=None))
        yield from run_alarms.items()
        for source in self._sources_with_enough_groups(step):
            for kind, text in self._episode_alarms(step, source):
                if kind not in run_alarms:
                    yield f"{kind} {source}", f"in {source}, {text}"

    def _sources_with_enough_groups(self, step: StepMetrics) -> Iterator[str]:
        sources = [match[1] for match in map(_SOURCE_SHARE.fullmatch, step) if match]
        for source in sources:
            names = [f"source/{source}/dynsam/groups_trained", f"source/{source}/dynsam/groups_rejected"]
            groups = sum(latest.get(name, 0) for latest in self._latest_steps for name in names)
            if groups >= _MIN_SOURCE_GROUPS:
                yield source

    def _update_alarms(self, step: StepMetrics) -> Iterator[Alarm]:
        masked = step.get("actor/pg_clipfrac", 0)
        if masked > _MAX_MASKED_SHARE:
            advice = "Lower actor.optim.lr or rollout.max_staleness"
            yield "masked", f"{masked:.0%} of the tokens are masked or clipped, and give no gradient. {advice}"

        if step.get("actor/skipped_steps") or step.get("critic/skipped_steps"):
            advice = "Check the size of the rewards, or lower the learning rate"
            yield "skipped", f"the gradient was not finite, so the update was skipped. {advice}"

        groups = step.get("dynsam/groups_trained", 0)
        if groups > self._config.data.train_batch_size:
            yield "surplus", f"{groups} groups were due, so the step took them all; the next steps take fewer"

        actor_was_updated = self._lasts("actor/weights_changed", lambda _: True)  # It is not, while a critic warms up.
        if actor_was_updated and self._lasts("actor/grad_norm", lambda norm: norm == 0):
            advice = "Every advantage is 0: see the scores with `verl-lite view`, and try the reward with `check`"
            yield "still", f"the weights are not moving: the gradient was 0 for {_PATIENCE} steps. {advice}"
        elif self._lasts("actor/weights_changed", lambda share: share == 0):
            advice = f"Raise actor.optim.lr, which is {step['actor/lr']:g} now"
            yield "still", f"the weights are not moving: {_PATIENCE} updates were too small to change any. {advice}"

    def _sampler_gap_alarms(self, step: StepMetrics) -> Iterator[Alarm]:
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

    def _entropy_alarms(self, step: StepMetrics) -> Iterator[Alarm]:
        initial = self._initial("actor/entropy")
        has_collapsed = self._lasts("actor/entropy", lambda entropy: entropy < _COLLAPSED_ENTROPY * initial)
        if has_collapsed and step.get("dynsam/avg@n", 1) < _MASTERED_PASS_RATE:
            text = (
                f"entropy is collapsing, from {initial:.2g} to {step['actor/entropy']:.2g}, so a group's episodes "
                "hardly differ. Lower actor.optim.lr, or set actor.entropy_coeff or actor.policy_loss.retune.enable"
            )
            yield "entropy", text

    def _episode_alarms(self, step: StepMetrics, source: str | None) -> Iterator[Alarm]:
        """Yield the alarms about the episodes of one source, or of the whole run if `source` is None."""
        prefix = f"source/{source}/" if source else ""
        sources = [source] if source else list(self._config.weights)
        compares_within_groups = all(self._min_group_sizes.get(self._config.mixed_as(name), 1) > 1 for name in sources)

        equal_groups = f"{prefix}dynsam/equal_groups"
        if compares_within_groups and self._lasts(equal_groups, lambda share: share >= _MAX_EQUAL_GROUP_SHARE):
            is_easy = step[f"{prefix}dynsam/avg@n"] > 0.5
            advice = "Use harder tasks" if is_easy else "Try the reward with `verl-lite check`, use easier tasks"
            text = f"{step[equal_groups]:.0%} of the groups have equal rewards, and teach nothing"
            yield "equal", f"{text}. {advice}, or raise rollout.n"

        truncated = f"{prefix}dynsam/truncated/seq_rate"
        if self._lasts(truncated, lambda share: share > _MAX_TRUNCATED_SHARE):
            advice = "Raise data.max_response_length or agent.max_turn_tokens, or ask for shorter answers"
            yield "truncated", f"{step[truncated]:.0%} of the episodes are cut off. {advice}"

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
