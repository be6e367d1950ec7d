"""The checks that need Ray's workers: NCCL, the weight syncs, and sleep."""

from pathlib import Path

from verl_lite.cluster.diagnostics import try_collectives
from verl_lite.cluster.placement import Placement
from verl_lite.cluster.workers.weight_sender import choose_transport
from verl_lite.config.planned import with_values
from verl_lite.core.errors import UsageError
from verl_lite.doctor.bench import Bench
from verl_lite.doctor.catalog import REPORT_IT
from verl_lite.doctor.outcome import Outcome, failed, not_applicable, passed
from verl_lite.doctor.tiny_job import KV_CACHE_BYTES, weight_bytes
from verl_lite.doctor.trial import NotFinite, Trial

_MIB = 2**20
_LEAST_FREED_SHARE = 0.5  # The rest is room for what else allocates on the GPU meanwhile.
_REINSTALL = f"Install verl_lite into a new virtual environment. If that does not help, this is a bug. {REPORT_IT}"


def check_ray(bench: Bench) -> Outcome:
    """Check that a private Ray starts and can reserve the GPUs."""
    bench.start_ray()
    try:
        _reserve_devices(bench).release()
    except UsageError as error:
        return failed(
            f"Ray does not see the GPUs that torch does: {error}.",
            "Ray counts GPUs with the driver's libnvidia-ml.so.1, so make that visible here. "
            "Or lower trainer.n_gpus_per_node.",
        )
    return passed(f"A private Ray starts on loopback, with {bench.gpus} GPU(s).")


def check_nccl(bench: Bench) -> Outcome:
    """Check that collectives between the GPUs deliver the right numbers."""
    if bench.gpus < 2:
        return not_applicable("It needs two GPUs.")
    bench.start_ray()
    placement = _reserve_devices(bench)
    try:
        wrong = bench.loop.run(try_collectives(placement, bench.patience_s))
    finally:
        placement.release()
    if wrong:
        return failed(
            f"NCCL delivers wrong numbers to rank(s) {', '.join(map(str, wrong))}.",
            "Try NCCL_P2P_DISABLE=1. If that helps, turn off ACS or the IOMMU in the BIOS, or keep that setting.",
        )
    return passed(f"All-reduce, all-gather and broadcast are exact across {bench.gpus} GPUs.")


def check_workers(bench: Bench) -> Outcome:
    """Check that the trainer and the engines start on the same devices."""
    pools = bench.trial("colocated").pools
    return passed(pools.layout.describe("colocated", pools.rollout.engine))


def check_store_sync(bench: Bench) -> Outcome:
    """Check that all weights reach the engines through Ray's object store."""
    if not _uses_object_store(bench):
        return not_applicable("vLLM on a GPU gets its weights by IPC or NCCL.")
    return bench.loop.run(sync_over_nan(bench.trial("colocated")))


def check_ipc_sync(bench: Bench) -> Outcome:
    """Check that all weights reach a colocated vLLM by CUDA IPC."""
    if _uses_object_store(bench):
        return not_applicable("Only vLLM on a GPU uses it.")
    return bench.loop.run(sync_over_nan(bench.trial("colocated")))


def check_nccl_sync(bench: Bench) -> Outcome:
    """Check that all weights reach a vLLM on other GPUs by NCCL."""
    if _uses_object_store(bench):
        return not_applicable("Only vLLM on a GPU uses it.")
    if bench.gpus < 2:
        return not_applicable("Only trainer.placement=split uses it, which needs two GPUs.")
    return bench.loop.run(sync_over_nan(bench.trial("split")))


def check_sleep_and_wake(bench: Bench) -> Outcome:
    """Check that a sleeping engine frees its memory, and wakes with the new weights and no old KV cache."""
    return bench.loop.run(_wake_and_sleep(bench.trial("colocated")))


async def sync_over_nan(trial: Trial) -> Outcome:
    """Fill the engines with NaN, sync the weights, and compare the engines' log-probs with the trainer's."""
    await trial.fill_engines_with_nan()
    await trial.publish()
    try:
        batch = await trial.sample()
    except NotFinite:
        return failed("An engine that was filled with NaN still has some, so the sync left weights out.", _REINSTALL)
    await trial.begin_update(batch)
    gap = await trial.update(batch)
    if not gap.is_rounding:
        return failed(f"After a sync, the engine's {gap}. A weight arrived changed, or a kernel is wrong.", _REINSTALL)
    return passed(f"After NaN and a sync, {gap}.")


async def _wake_and_sleep(trial: Trial) -> Outcome:
    """Wake the engines with new weights, and put them to sleep again. The check of the sync has left them asleep."""
    await trial.publish()
    try:
        batch = await trial.sample()
    except NotFinite:
        return failed("After waking, the engine's log-probabilities are not finite.", _REINSTALL)
    awake = await _gpu_bytes_in_use(trial)
    await trial.begin_update(batch)
    asleep = await _gpu_bytes_in_use(trial)
    gap = await trial.update(batch)
    if not gap.is_rounding:
        return failed(f"After waking with new weights, the engine's {gap}. It kept old weights or KV.", _REINSTALL)
    if not trial.pools.layout.on_gpu:
        return passed(f"After waking with new weights, {gap}. A CPU has no GPU memory to free.")

    freed = min(before - after for before, after in zip(awake, asleep, strict=True))
    # vLLM takes its whole KV cache at once. The torch engine's grows with use, so only its weights are certain.
    held = KV_CACHE_BYTES if trial.pools.rollout.engine == "vllm" else weight_bytes(Path(trial.config.model.path))
    if freed < _LEAST_FREED_SHARE * held:
        return failed(
            f"Sleep freed {freed / _MIB:.1f} MiB of a GPU, and the engine held at least {held / _MIB:.1f} MiB.",
            "Run again while no other job uses the GPUs. With trainer.placement=split the engines never sleep.",
        )
    return passed(f"Sleep frees {freed / _MIB:.1f} MiB a GPU. After waking with new weights, {gap}.")


async def _gpu_bytes_in_use(trial: Trial) -> list[int]:
    """Return a figure for each GPU. Only the difference between two calls has a meaning."""
    pools = trial.pools
    if pools.rollout.engine == "vllm" and pools.layout.on_gpu:
        # vLLM frees memory behind torch's back, so the NVIDIA driver is asked.
        return [-free for free in await pools.actor.free_gpu_bytes()]
    # The driver counts in pages as large as this whole model, so torch is asked. A new peak starts at the present use.
    await pools.rollout.take_peak_memory()
    return await pools.rollout.take_peak_memory()


def _uses_object_store(bench: Bench) -> bool:
    return choose_transport(bench.engine, on_gpu=bench.gpus > 0, colocated=True) == "object_store"


def _reserve_devices(bench: Bench) -> Placement:
    values = {"trainer.n_gpus_per_node": bench.gpus, "trainer.stall_timeout_s": bench.patience_s}
    return Placement(with_values(bench.config, values))
