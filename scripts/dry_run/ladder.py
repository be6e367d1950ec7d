"""The jobs on which the plan is held against the dry run: the hardware ladder, and common first runs."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from scripts.dry_run.models import write_config
from verl_lite.config.defaults import CONF_DIR, default_config
from verl_lite.config.keys import leaves
from verl_lite.config.schema import Config
from verl_lite.preflight.memory.hardware import hardware_for
from verl_lite.preflight.memory.job import PlannedJob, ProfileCache
from verl_lite.preflight.memory.plan import MemoryPlan

_DEFAULT_ROW = 1024 + 512  # data.max_prompt_length and data.max_response_length


@dataclass(frozen=True)
class Rung:
    """One job: a model of models.py on a hardware preset, whose longest row has `longest` tokens."""

    model: str
    preset: str
    longest: int = _DEFAULT_ROW
    overrides: dict[str, Any] = field(default_factory=dict)
    label: str = ""  # It tells rungs with the same model, preset and length apart.

    @property
    def name(self) -> str:
        return f"{self.model}:{self.label or self.preset}:{self.longest}"

    def config(self, folder: Path) -> Config:
        """Write the model's config.json under `folder`, and return the job's config."""
        values = {"model.path": write_config(self.model, folder), "data.max_response_length": self.longest - 1024}
        return default_config(_preset_values(self.preset) | values | self.overrides)

    def plan(self, folder: Path) -> MemoryPlan:
        """Return the plan for the preset's cards with vLLM. A preset that names no card has 80 GB ones."""
        config = self.config(folder)
        trainer = config.trainer
        hardware = hardware_for(trainer, trainer.nnodes, trainer.n_gpus_per_node, None, None)
        return MemoryPlan.make(PlannedJob(config, {None: self.longest}, "vllm", ProfileCache()), hardware)


def _preset_values(name: str) -> dict[str, Any]:
    """Read a hardware preset without Hydra, which a machine with only torch does not have."""
    values = yaml.safe_load((CONF_DIR / "hardware" / f"{name}.yaml").read_text())
    inherited: dict[str, Any] = {}
    for parent in values.pop("defaults", []):
        if parent != "_self_":
            inherited |= _preset_values(parent)
    return inherited | dict(leaves(values))


def _launcher(name: str, nodes: int, prompts: int, group: int, longest: int = 262_144) -> Rung:
    """Return the rung with the sizes of scripts/NAME.sh."""
    sizes = {"trainer.nnodes": nodes, "data.train_batch_size": prompts, "rollout.n": group}
    return Rung("Qwen3.5-9B", "node", longest, sizes, label=f"{name}.sh")


LAUNCHERS = [
    _launcher("code", nodes=8, prompts=64, group=16),
    _launcher("cyber", nodes=8, prompts=64, group=16),
    _launcher("general", nodes=4, prompts=64, group=8),
    _launcher("visual", nodes=8, prompts=32, group=8),
    _launcher("music", nodes=8, prompts=32, group=8, longest=116_384),
]
_FLASH = {
    "trainer.nnodes": 32,
    "trainer.device_memory_gib": 139,  # an H200
    "data.train_batch_size": 256,
    "rollout.n": 16,
}

LADDER = [
    Rung("SmolLM2-360M", "gpu24"),
    Rung("Qwen2.5-7B", "gpu24_qlora"),
    Rung("Qwen3-1.7B", "gpu80"),
    Rung("Qwen2.5-7B", "gpu80_lora"),
    Rung("Qwen3-0.6B", "gpu24"),
    Rung("Qwen3-8B", "node"),
    Rung("Qwen3.5-9B", "node"),
    Rung("Qwen3-30B-A3B", "node"),
    Rung("Qwen2.5-72B", "node_lora"),
    Rung("Qwen3-8B", "cluster"),
    Rung("Qwen3-30B-A3B", "cluster"),
    Rung("Qwen3-8B", "cluster", 131_072),
    *LAUNCHERS,
    Rung("MiMo-V2-Flash", "node", 262_144, _FLASH, label="32x8-H200"),
]
