"""The checks, in the order in which they run."""

from collections.abc import Sequence
from dataclasses import dataclass

_QUICK_S = 90.0
_WITH_WORKERS_S = 300.0
REPORT_IT = "Please report it, with all of this output."


@dataclass(frozen=True)
class Check:
    """One question about the machine.

    `function` takes a Bench and returns an Outcome. It is given as MODULE:NAME, because only the checking process may
    import torch: a broken installation can crash or hang the process that does.
    """

    name: str
    function: str
    deadline_s: float
    fix: str  # for a crash, a hang or an unforeseen error
    needs: tuple[str, ...] = ()


CHECKS = (
    Check(
        "driver",
        "verl_lite.doctor.devices:check_driver",
        _QUICK_S,
        "See whether `nvidia-smi` and `python -c 'import torch'` work. A stuck driver needs a reboot.",
    ),
    Check(
        "vllm-build",
        "verl_lite.doctor.devices:check_vllm_build",
        _QUICK_S,
        "Install the vllm extra into a new virtual environment.",
        needs=("driver",),
    ),
    Check(
        "bf16",
        "verl_lite.doctor.devices:check_bf16",
        _QUICK_S,
        "Take other CUDA libraries off LD_LIBRARY_PATH, so that torch loads its own cuBLAS.",
        needs=("driver",),
    ),
    Check(
        "linear-attention",
        "verl_lite.doctor.linear_attention:check_linear_attention",
        _WITH_WORKERS_S,
        "Only models such as Qwen3.5 need these kernels. Install them again, as docs/install.md says.",
        needs=("driver",),
    ),
    Check(
        "sandbox",
        "verl_lite.doctor.sandbox:check_sandbox",
        _QUICK_S,
        "See whether the backend works by itself, or choose another agent.sandbox (docs/guides/sandboxes.md).",
    ),
    Check(
        "ray",
        "verl_lite.doctor.workers:check_ray",
        _QUICK_S,
        "Ray needs loopback, room in /dev/shm (docker run --shm-size=16g), and a high `ulimit -n` and `ulimit -u`.",
        needs=("driver",),
    ),
    Check(
        "nccl",
        "verl_lite.doctor.workers:check_nccl",
        _QUICK_S,
        "Run again with NCCL_DEBUG=INFO. Give a container more /dev/shm (docker run --shm-size=16g). "
        "If NCCL_P2P_DISABLE=1 helps, turn off ACS or the IOMMU in the BIOS, or keep that setting.",
        needs=("ray",),
    ),
    Check(
        "workers",
        "verl_lite.doctor.workers:check_workers",
        _WITH_WORKERS_S,
        "Free the memory that other jobs hold. If vLLM is the cause, install the vllm extra into a new virtual "
        "environment, or set rollout.name=torch.",
        needs=("ray", "nccl"),
    ),
    Check(
        "store-sync",
        "verl_lite.doctor.workers:check_store_sync",
        _WITH_WORKERS_S,
        f"Ray's object store needs room in /dev/shm. If it has that, this is a bug. {REPORT_IT}",
        needs=("workers",),
    ),
    Check(
        "ipc-sync",
        "verl_lite.doctor.workers:check_ipc_sync",
        _WITH_WORKERS_S,
        "Unset PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF, and run a container with --ipc=host. "
        "trainer.placement=split and rollout.name=torch need no CUDA IPC.",
        needs=("workers",),
    ),
    Check(
        "sleep-wake",
        "verl_lite.doctor.workers:check_sleep_and_wake",
        _WITH_WORKERS_S,
        "Unset PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF. With trainer.placement=split the engines never sleep.",
        needs=("store-sync", "ipc-sync"),
    ),
    Check(
        "nccl-sync",
        "verl_lite.doctor.workers:check_nccl_sync",
        _WITH_WORKERS_S,
        "Run again with NCCL_DEBUG=INFO, and try NCCL_P2P_DISABLE=1. trainer.placement=colocated needs no such sync.",
        needs=("workers",),
    ),
    Check(
        "speculation",
        "verl_lite.doctor.accelerations:check_speculation",
        _WITH_WORKERS_S,
        "Leave rollout.speculative.method unset.",
        needs=("sleep-wake",),
    ),
    Check(
        "kv-offload",
        "verl_lite.doctor.accelerations:check_kv_offload",
        _WITH_WORKERS_S,
        "The offload needs room in /dev/shm (docker run --shm-size). Or leave rollout.kv_offload_gib at 0.",
        needs=("sleep-wake",),
    ),
    Check(
        "fp8",
        "verl_lite.doctor.accelerations:check_fp8",
        _WITH_WORKERS_S,
        "FP8 needs a GPU of compute capability 8.9 or later. Leave rollout.quantization unset.",
        needs=("sleep-wake",),
    ),
    Check(
        "training",
        "verl_lite.doctor.training:check_training",
        _WITH_WORKERS_S,
        f"vLLM compiles kernels here, which needs a C compiler. If that is not the cause, this is a bug. {REPORT_IT}",
        needs=("workers",),
    ),
)


def with_prerequisites(names: Sequence[str]) -> list[Check]:
    """Return the named checks and all that they need, in the order in which they run."""
    wanted = set(names)
    for check in reversed(CHECKS):
        if check.name in wanted:
            wanted.update(check.needs)
    return [check for check in CHECKS if check.name in wanted]
