"""The memory plan that `check` prints and `train` follows."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from verl_lite.config import planned
from verl_lite.config.schema import Config
from verl_lite.core.errors import UsageError
from verl_lite.preflight.memory.hardware import GIB, Hardware, in_gib
from verl_lite.preflight.memory.job import PlannedJob
from verl_lite.preflight.memory.reasons import reason_for
from verl_lite.preflight.memory.remedies import remedies_for
from verl_lite.preflight.memory.search import SettingsSearch
from verl_lite.preflight.memory.usage import MemoryUsage

log = logging.getLogger(__name__)

# The other planned keys change nothing on a CPU, and these three nothing without an engine.
_CPU_KEYS = (planned.CHECKPOINTING, planned.MICRO_BATCH_TOKENS, planned.TILE_TOKENS)
_ENGINE_KEYS = (planned.PLACEMENT, planned.TENSOR_PARALLEL, planned.ENGINE_SHARE)


@dataclass(frozen=True)
class MemoryPlan:
    """The fastest settings with which a job fits its hardware or, if it cannot fit, those that come closest."""

    usage: MemoryUsage

    @classmethod
    def make(cls, job: PlannedJob, hardware: Hardware) -> "MemoryPlan":
        """Search for the settings. A plan is returned even if it does not fit; see `require_fit`."""
        return cls(SettingsSearch(job, hardware).best())

    @property
    def fits(self) -> bool:
        return not self.usage.shortages

    @property
    def values(self) -> dict[str, Any]:
        """The value of each planned key that matters to this job, whether the user set it or the plan."""
        usage = self.usage
        values = usage.planned_values
        keys = list(planned.BEFORE_PLANNING if usage.hardware.on_gpu else _CPU_KEYS)
        if usage.hardware.on_gpu and not usage.job.actor.expert_count:
            keys.remove(planned.EXPERT_PARALLEL)
        return {key: values[key] for key in keys if usage.layout.rollout or key not in _ENGINE_KEYS}

    @property
    def chosen(self) -> dict[str, Any]:
        """The values that the plan chose, which are those of the keys that the user left unset."""
        return {key: value for key, value in self.values.items() if key in self.usage.job.config.unset}

    @property
    def config(self) -> Config:
        """The job's config with the chosen values."""
        return planned.with_values(self.usage.job.config, self.chosen)

    def require_fit(self) -> None:
        """Raise UsageError, with settings that would fit, if the job does not."""
        if self.fits:
            return
        if not self.usage.job.config.trainer.require_fit:
            log.warning(
                "The run may not fit (trainer.require_fit=false): %s.", "; ".join(map(str, self.usage.shortages))
            )
            return
        lines = [f"the run does not fit {self._hardware_name()}. With the settings that come closest:"]
        lines += [f"  {shortage}" for shortage in self.usage.shortages]
        job = self.usage.job
        if job.engine_len > max(job.limits.values()):
            lines.append(
                f"The longest validation task needs {job.engine_len:,} tokens, which is more than training does."
            )
        remedies = [_as_command_line(overrides) for overrides in remedies_for(self.usage)]
        if remedies:
            lines += ["It fits with any one of these lines:", *(f"  {remedy}" for remedy in remedies)]
        else:
            lines.append("Nothing that was tried makes it fit. It needs a smaller model, or larger GPUs or nodes.")
        raise UsageError("\n".join(lines))

    def as_json(self) -> str:
        peak_gib = round(self.usage.update_peak / GIB, 2)
        host_gib = round(self.usage.host / GIB, 2)
        return json.dumps({"fits": self.fits, "peak_gib": peak_gib, "host_gib": host_gib, "chosen": self.chosen})

    def describe(self) -> Iterator[str]:
        """Yield the lines that tell a person each setting with its reason, and the memory that the run needs."""
        usage = self.usage
        model = usage.job.actor
        yield (
            f"For {self._hardware_name()}, {model.plain_parameters:,} parameters ({model.whole.trained:,} trained) "
            f"and rows of up to {usage.job.longest:,} tokens:"
        )
        if usage.job.engine_len > usage.job.longest:
            yield f"  The engines take {usage.job.engine_len:,} tokens, for the longest validation prompt."
        for key, value in self.values.items():
            reason = reason_for(key, usage) if key in self.chosen else "you set it"
            yield f"  {_as_override(key, value)}: {reason}."
        if usage.hardware.on_gpu:
            phases = ", ".join(f"{in_gib(size)} in {phase}" for phase, size in usage.phases.items())
            yield f"A GPU has room for {in_gib(usage.gpu_room)} of tensors. It needs {phases}."
        parts = ", ".join(f"{in_gib(size)} for {what}" for what, size in usage.host_parts.items())
        yield f"A node needs {in_gib(usage.host)} of CPU memory: {parts}."
        if usage.hardware.host_bytes is None:
            yield "`train` checks that against the nodes. To check it here, set trainer.host_memory_gib."

    def _hardware_name(self) -> str:
        hardware = self.usage.hardware
        if hardware.on_gpu:
            return f"{hardware.nnodes} × {hardware.gpus_per_node} GPUs of {in_gib(hardware.gpu_bytes)}"
        return f"CPUs with {in_gib(hardware.host_bytes)} a node" if hardware.host_bytes else "CPUs"


def _as_command_line(overrides: dict[str, Any]) -> str:
    return " ".join(_as_override(key, value) for key, value in overrides.items())


def _as_override(key: str, value: Any) -> str:
    if isinstance(value, float):
        return f"{key}={value:g}"
    return f"{key}={value if isinstance(value, str) else json.dumps(value)}"
