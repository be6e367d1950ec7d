"""Describes where the pools would run, on the hardware that the config gives, since the cluster may be elsewhere."""

from collections.abc import Iterator

import torch

from verl_lite.cluster import survey
from verl_lite.preflight.memory.hardware import hardware_for, is_like_this_machine, vllm_build_for
from verl_lite.preflight.memory.plan import MemoryPlan
from verl_lite.preflight.run import Run
from verl_lite.rollout.protocol import EngineSpec
from verl_lite.rollout.selection import create_engine


def plan_for_described_hardware(run: Run) -> tuple[MemoryPlan, str | None]:
    """Return the plan, and the reason if `rollout.name=auto` passes vLLM over."""
    trainer = run.config.trainer
    gpus_here = torch.cuda.device_count()
    gpus = trainer.n_gpus_per_node
    if gpus is None:
        gpus = gpus_here or (1 if trainer.device_memory_gib else 0)
    # This machine stands for the nodes if it has as many GPUs as each of them.
    gpu_bytes = survey.smallest_gpu() if 0 < gpus <= gpus_here else None
    host_bytes = survey.memory() if gpus <= gpus_here else None
    hardware = hardware_for(trainer, trainer.nnodes, gpus, gpu_bytes, host_bytes)
    engine, obstacle = run.choose_engine(hardware.on_gpu, vllm_build_for(hardware))
    return run.plan_memory(hardware, engine), obstacle


def describe_placement(plan: MemoryPlan, obstacle: str | None) -> Iterator[str]:
    """Yield the lines about the layout and the engine. Raises UsageError if the engine refuses its settings."""
    config = plan.config
    job = plan.usage.job
    hardware = plan.usage.hardware
    is_here = is_like_this_machine(hardware)
    has_own_settings = config.rollout.engine_kwargs or config.rollout.speculative.method
    if has_own_settings and (is_here or job.engine == "torch"):
        # Constructing an engine checks its settings, and loads no weights.
        create_engine(job.engine, EngineSpec(config.model, config.rollout, job.engine_len, hardware.on_gpu))
    yield plan.usage.layout.describe(config.trainer.placement, job.engine)
    if obstacle:
        yield f"The engine is torch, because {obstacle}."
    if not is_here or hardware.nnodes > 1:
        yield f"This machine has {torch.cuda.device_count()} GPUs and is one node, so the run needs a cluster."
