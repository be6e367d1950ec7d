"""Sends each step's metrics to the run folder, the trackers and the alarms."""

import logging
import re
import shlex
from collections.abc import Mapping

from verl_lite.algo.method import Method
from verl_lite.config.schema import Config
from verl_lite.core.trajectory import Sample
from verl_lite.metrics.alarms import Alarms
from verl_lite.metrics.repeated_warnings import RepeatedWarnings
from verl_lite.metrics.timing import TimeAccount
from verl_lite.metrics.trackers.opened import OpenTrackers
from verl_lite.metrics.trackers.plugin import TrackerInputs
from verl_lite.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

# A run without engines reports only the metrics whose names start like this. The others are about sampling and rewards.
_TRAINER_METRIC_PREFIXES = (
    r"actor/(?!skipped_episodes)",  # This includes the statistics of a user's loss.
    r"timing_s/(?!group|gen/)",
    r"perf/(?!tokens/|sampling)",
    r"source/.*/share",
    r"(response_length|ctx_total_length)/(mean|min|max)",
    r"val-|ledger/|faults/|moe/",
)
_TRAINER_METRIC = re.compile("|".join(_TRAINER_METRIC_PREFIXES))
# What rollout, training and grading cost. The summary of a run with graders has their totals.
_TOKEN_COSTS = ("perf/tokens/rollout", "perf/total_num_tokens", "perf/tokens/grading")
_TIME_COSTS = ("timing_s/group/rollout", "timing_s/update_actor", "timing_s/group/grading")


def alarms_for(config: Config, *, on_gpu: bool) -> Alarms:
    method = Method(config)
    min_group_sizes = {source: method.advantages_of(source).min_group_size for source in config.weights}

    def compares_within_groups(source: str | None) -> bool:
        sources = [source] if source else config.weights
        return all(min_group_sizes.get(config.mixed_as(name), 1) > 1 for name in sources)

    return Alarms(compares_within_groups, config.data.train_batch_size, on_gpu=on_gpu)


class Reporter:
    """Tells the user how a run is going: its metrics, its warnings, and a summary at the end."""

    def __init__(self, config: Config, folder: RunFolder, step: int | None, total_steps: int, *, on_gpu: bool) -> None:
        """`step` is that of the checkpoint that the run starts from, or None if there is none."""
        self.folder = folder
        self._alarms = alarms_for(config, on_gpu=on_gpu)
        self._has_engines = Method(config).needs_engines
        self._has_graders = any(reward.has_graders for reward in config.rewards)
        self._costs = dict.fromkeys(_TOKEN_COSTS + _TIME_COSTS, 0.0)
        self._time = TimeAccount(config, on_gpu=on_gpu)
        self._validation_scores: dict[str, list[float]] = {}
        self._warnings = RepeatedWarnings()

        moved_to = folder.rewind(step)
        if moved_to:
            log.warning("The run folder had records of steps that no checkpoint holds. They are now in %s.", moved_to)
        first_step = step or 0
        folder.write_config(config, first_step)
        inputs = TrackerInputs.of(config, folder.url, first_step, total_steps)
        self._trackers = OpenTrackers(config.trainer.logger, inputs)

    def report(self, step: int, metrics: Mapping[str, float], *, amends: bool = False) -> None:
        """Record a step's metrics. With `amends`, they are added to the line that this step already has."""
        metrics = {name: value for name, value in metrics.items() if self._has_engines or _TRAINER_METRIC.match(name)}
        if self._trackers.failures:
            metrics["faults/tracker_errors"] = self._trackers.failures
        if amends:
            self.folder.amend_metrics(metrics)
        else:
            self.folder.append_metrics(step, metrics)
        self._trackers.log(step, metrics)
        for alarm in self._alarms.after(metrics):
            self._warnings.warn(f"alarm {alarm.kind} {alarm.source}", f"step {step}: {alarm.text}")
        self._time.add(metrics)
        for name in self._costs:
            self._costs[name] += metrics.get(name, 0)
        for name, value in metrics.items():
            if name.startswith("val-core/"):
                self._validation_scores.setdefault(name, []).append(value)

    def notice_failures(self, sample: Sample) -> None:
        """Warn about what went wrong in a group as soon as it ends, since its step may be far off."""
        warn = self._warnings.warn
        if sample.grading.error:
            warn("ungraded", f"a group has no verdict, and is not trained on: {sample.grading.error}")
        for episode in sample.episodes:
            verdict = episode.verdict
            if verdict.score is None:
                warn("unscored", f"an episode has no score: {verdict.error}")
            elif verdict.is_failed_attempt and verdict.error:
                if verdict.status == "timeout":
                    advice = "See reward.timeout_s"
                else:
                    advice = "To stop there, add a breakpoint and trainer.debug=true"
                warn("failed_attempt", f"an episode counts as a failed attempt: {verdict.error}. {advice}")
            elif episode.ending == "exit_code" and episode.activity:
                output = episode.activity.agent_output
                warn("exit_code", f"agent.command exited with an error, and was graded. It printed:\n{output}")

    def summarise(self, checkpoint_step: int | None, best_step: int | None) -> None:
        """Print how the validation scores moved, what took the most time, and where the results are."""
        lines = [f"{name}: {scores[0]:.3f} → {scores[-1]:.3f}" for name, scores in self._validation_scores.items()]
        if self._has_graders:
            tokens = ", ".join(f"{self._costs[name]:,.0f}" for name in _TOKEN_COSTS)
            seconds = ", ".join(f"{self._costs[name]:,.0f}" for name in _TIME_COSTS)
            lines.append(f"Rollout, training, grading: {tokens} tokens; {seconds} s")
        lines += self._time.describe()
        lines.append(f"Done. The results are in {self.folder.url}")
        lines.append("  metrics.jsonl  a line for each step")
        lines.append("  episodes/      what the model wrote, and how it scored")
        if checkpoint_step:
            best = f", the best global_step_{best_step}" if best_step else ""
            lines.append(f"  checkpoints/   the latest is global_step_{checkpoint_step}{best}")
        lines.append(f"To look at them: verl-lite view {shlex.quote(self.folder.url)}")
        print("\n".join(lines), flush=True)

    def close(self) -> None:
        self._trackers.close()
