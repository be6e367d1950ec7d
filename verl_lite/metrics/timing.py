"""Where a step's time goes, and which setting moves its largest part."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from verl_lite.agent.phases import PHASES, Phase
from verl_lite.algo.group_filter import rejects_equal_groups
from verl_lite.config.schema import Config
from verl_lite.core.timeline import Span

# These metrics do not overlap, and together they make timing_s/step.
PARTS = {
    "timing_s/gen/sampling": "sampling",
    "timing_s/gen/tools": "tools and environments",
    "timing_s/gen/grading": "grading",
    "timing_s/gen/idle": "waiting with no episode at work",
    "timing_s/update_actor": "the update",
    "timing_s/update_weights": "the weight sync",
    "timing_s/testing": "validation",
    "timing_s/save_checkpoint": "saving",
    "timing_s/bookkeeping": "bookkeeping",
}


class Stopwatch:
    """Times each step and its stages, for the metrics timing_s/*."""

    def __init__(self) -> None:
        self.spans: list[Span] | None = None  # While this is a list, each stage is added to it.
        self._lap_started_at = time.monotonic()
        self._stage_seconds = defaultdict[str, float](float)

    @contextlib.contextmanager
    def time(self, stage: str) -> Iterator[None]:
        """Add the time of a `with` block to timing_s/STAGE."""
        started_at = time.monotonic()
        yield
        seconds = time.monotonic() - started_at
        self._stage_seconds[f"timing_s/{stage}"] += seconds
        if self.spans is not None:
            end_s = time.time()
            self.spans.append(Span("controller", "loop", stage, end_s - seconds, end_s))

    def seconds_of(self, stage: str) -> float:
        """Return the time of a stage since the last lap."""
        return self._stage_seconds.get(f"timing_s/{stage}", 0.0)

    def divide_wait(self, seconds_of_hosts: Sequence[Mapping[Phase, float]]) -> None:
        """Divide the wait for the batch by what the harness hosts' episodes did meanwhile.

        The hosts work side by side, so their seconds may add up to more than the wait. They then give its proportions.
        """
        wait_s = self._stage_seconds["timing_s/gen"]
        totals = {phase: sum(seconds[phase] for seconds in seconds_of_hosts) for phase in PHASES}
        busy_s = sum(totals.values())
        scale = wait_s / busy_s if busy_s > wait_s else 1.0
        for phase, seconds in totals.items():
            self._stage_seconds[f"timing_s/gen/{phase}"] = scale * seconds
        self._stage_seconds["timing_s/gen/idle"] = max(0.0, wait_s - busy_s)

    def lap(self, tokens: float, sampled_tokens: float) -> dict[str, float]:
        """Return the times since the last lap and the rates of these tokens, and start the next lap."""
        now = time.monotonic()
        seconds = now - self._lap_started_at
        metrics = {
            **self._stage_seconds,
            "timing_s/step": seconds,
            "perf/throughput": tokens / seconds,
            "perf/sampling_throughput": sampled_tokens / seconds,
        }
        self._lap_started_at = now
        self._stage_seconds.clear()
        return metrics


class TimeAccount:
    """Adds up the steps of a run, to say at its end what cost the most."""

    def __init__(self, config: Config, *, on_gpu: bool) -> None:
        self._config = config
        self._on_gpu = on_gpu
        self._totals = dict.fromkeys([*PARTS, "timing_s/step", "dynsam/equal_groups"], 0.0)
        self._steps = 0

    def add(self, metrics: Mapping[str, float]) -> None:
        self._steps += "timing_s/step" in metrics
        for name in self._totals:
            self._totals[name] += metrics.get(name, 0)

    def describe(self) -> list[str]:
        """Return a line with the largest cost and what to try, or none if there was no step."""
        total_s = self._totals["timing_s/step"]
        if not total_s:
            return []
        largest = max(PARTS, key=self._totals.__getitem__)
        share = self._totals[largest] / total_s
        return [f"The largest cost was {PARTS[largest]}, with {share:.0%} of the steps' time. {self._advice(largest)}"]

    def _advice(self, part: str) -> str:
        if part.startswith("timing_s/gen/"):
            return self._advice_on_waiting(part)
        return {
            "timing_s/update_actor": self._advice_on_the_update(),
            "timing_s/update_weights": "A higher data.train_batch_size or rollout.sync_bucket_mb lowers its share.",
            "timing_s/testing": "A higher trainer.test_freq lowers it.",
            "timing_s/save_checkpoint": "A higher trainer.save_freq lowers it.",
            "timing_s/bookkeeping": "A trainer.run_dir on a faster disk lowers it, and so do fewer of trainer.logger.",
        }[part]

    def _advice_on_waiting(self, part: str) -> str:
        rollout = self._config.rollout
        could_adapt = rejects_equal_groups(self._config.algorithm.filter_groups) and not rollout.adaptive.enable
        if could_adapt and self._totals["dynsam/equal_groups"] > self._steps / 2:
            return "Most groups had equal rewards, and rollout.adaptive.enable=true would spend less on those."
        is_waiting_cheap = part != "timing_s/gen/sampling" or self._on_gpu  # A CPU is busy while it samples.
        if not rollout.max_staleness and is_waiting_cheap:
            return "With rollout.max_staleness above 0, a step would not wait for its slowest episode."
        if part == "timing_s/gen/tools":
            return "Try a higher agent.num_workers or agent.max_concurrent, or a lower agent.tool_timeout_s."
        if part == "timing_s/gen/grading" and self._config.reward.judge.base_url:
            return "Try a higher reward.judge.max_concurrent."
        if part == "timing_s/gen/grading":
            return "Try a higher reward.num_workers, or agent.num_workers for an environment's verify."
        if part == "timing_s/gen/idle":
            return "A higher agent.num_workers lets more hosts hand the episodes around."
        if self._on_gpu and not rollout.speculative.method:
            return "Try rollout.speculative.method=ngram, or a lower data.max_response_length."
        return "It falls with data.max_response_length."

    def _advice_on_the_update(self) -> str:
        config = self._config
        if not self._on_gpu:
            return "It falls with data.max_response_length, and with model.lora_rank above 0."
        if config.model.enable_activation_offload or config.actor.fsdp_config.offload_policy:
            return "It offloads to fit, which more GPUs or model.lora_rank above 0 would spare."
        if not config.actor.use_torch_compile:
            return "Try actor.use_torch_compile=true."
        return "Try a higher actor.ppo_max_token_len_per_gpu, or more GPUs."
