"""Where the pools would run. The hardware is that which the config describes, since the cluster may be elsewhere."""

from collections.abc import Iterator

import torch

from verl_lite.cluster import survey
from verl_lite.memory.hardware import Hardware, hardware_for
from verl_lite.memory.plan import MemoryPlan
from verl_lite.rollout.protocol import EngineSpec
from verl_lite.rollout.selection import Build, create_engine, installed_vllm_build
from verl_lite.run import Run


def plan_for_described_hardware(run: Run) -> tuple[MemoryPlan, str | None]:
    """Return the plan, and the reason if `rollout.name=auto` passes vLLM over."""
    trainer, gpus_here = run.config.trainer, torch.cuda.device_count()
    gpus = trainer.n_gpus_per_node
    if gpus is None:
        gpus = gpus_here or (1 if trainer.device_memory_gib else 0)
    # This machine stands for the nodes if it has as many GPUs as each of them.
    gpu_bytes = survey.smallest_gpu() if 0 < gpus <= gpus_here else None
    host_bytes = survey.memory() if gpus <= gpus_here else None
    hardware = hardware_for(trainer, trainer.nnodes, gpus, gpu_bytes, host_bytes)
    engine, obstacle = run.choose_engine(hardware.on_gpu, vllm_build_for(hardware))
    return run.plan_memory(hardware, engine), obstacle


def vllm_build_for(hardware: Hardware) -> Build | None:
    """Nodes with more GPUs than this machine are taken to have vLLM."""
    return installed_vllm_build() if _is_like_this_machine(hardware) else "gpu"


def describe_placement(plan: MemoryPlan, obstacle: str | None) -> Iterator[str]:
    config, job, hardware = plan.config, plan.usage.job, plan.usage.hardware
    is_here = _is_like_this_machine(hardware)
    if config.rollout.engine_kwargs and (is_here or job.engine == "torch"):
        create_engine(job.engine, EngineSpec(config.model, config.rollout, job.engine_len, hardware.on_gpu))
    yield plan.usage.layout.describe(config.trainer.placement, job.engine)
    if obstacle:
        yield f"The engine is torch, because {obstacle}."
    if not is_here or hardware.nnodes > 1:
        yield f"This machine has {torch.cuda.device_count()} GPUs and is one node, so the run needs a cluster."


def _is_like_this_machine(hardware: Hardware) -> bool:
    return hardware.gpus_per_node <= torch.cuda.device_count()
