"""Puts a run on its workers, and does so again from the last checkpoint when a worker is lost for good."""

import asyncio
import contextlib
import logging
from dataclasses import replace

from verl_lite.cluster.nodes import check_nodes
from verl_lite.cluster.placement import Placement, place_again
from verl_lite.cluster.pools import Pools
from verl_lite.cluster.pools.ranks import StartingWeights
from verl_lite.cluster.runtime import ray_session
from verl_lite.cluster.shipping.send import ship
from verl_lite.cluster.workers.host_setup import ContextLimits
from verl_lite.config.planned import with_values
from verl_lite.config.schema import Config
from verl_lite.core.errors import RunError, WorkerLost
from verl_lite.metrics.reporter import Reporter
from verl_lite.preflight.memory.hardware import hardware_for, vllm_build_for
from verl_lite.preflight.run import Run, prepare
from verl_lite.rollout.protocol import EngineName
from verl_lite.rollout.selection import installed_vllm_build
from verl_lite.schedule.sampler import Sampler
from verl_lite.storage.importing import import_checkpoint
from verl_lite.storage.outcome import Outcome, write_outcome
from verl_lite.storage.resume import Start
from verl_lite.train.announcement import announce
from verl_lite.train.controller import Controller
from verl_lite.train.restarts import RestartBudget
from verl_lite.train.signals import StopSignals

log = logging.getLogger(__name__)


def launch(config: Config) -> str:
    """Check the run, train it to its last step, and return the run folder."""
    run = prepare(config)
    _refuse_misfit_early(run)
    run.create_folders()
    with run.lock.held():
        if config.trainer.resume_from_path:
            import_checkpoint(run.folder, config.trainer.resume_from_path)
        start = run.find_start()
        if run.is_done(start):
            advice = "Raise trainer.total_training_steps to go on"
            log.info("%s is at step %d already. %s.", run.folder.url, start.step, advice)
        else:
            _train_and_record_outcome(_with_base_of_checkpoint(run, start), start)
    return run.folder.url


def _train_and_record_outcome(run: Run, start: Start) -> None:
    outcome = Outcome("stopped")
    try:
        outcome = Outcome("finished", last_save_s=_train_with_restarts(run, start))
    except Exception as error:
        outcome = Outcome("failed", str(error) or type(error).__name__)
        raise
    finally:
        with contextlib.suppress(RunError):  # The store may be what has failed, or the folder another run's by now.
            run.lock.check()
            write_outcome(run.folder, outcome)


def _refuse_misfit_early(run: Run) -> None:
    """Refuse a run that does not fit the GPUs that its config describes. That needs no cluster to be started."""
    trainer = run.config.trainer
    if trainer.require_fit and trainer.device_memory_gib and trainer.n_gpus_per_node:
        hardware = hardware_for(trainer, trainer.nnodes, trainer.n_gpus_per_node, None, None)
        engine, _ = run.choose_engine(hardware.on_gpu, vllm_build_for(hardware))
        run.plan_memory(hardware, engine).require_fit()


def _with_base_of_checkpoint(run: Run, start: Start) -> Run:
    """Return the run with the checkpoint's record of whether the weights under its LoRA adapters are model.path's.

    A resumed run takes all its weights from the checkpoint, so the present config cannot tell.
    """
    if not (start.manifest and start.step):
        return run
    return replace(run, origin=replace(run.origin, has_plain_base=start.manifest.origin.has_plain_base))


def _train_with_restarts(run: Run, start: Start) -> float | None:
    """Return the seconds of the last save, if they are known."""
    trainer = run.config.trainer
    first_step = start.step
    sampler = _create_sampler(run, start)
    restarts = RestartBudget(trainer.max_restarts)
    signals = StopSignals(trainer.shutdown_timeout_s)
    with ray_session(trainer.nnodes), signals.handled():  # Ray sets a signal handler of its own, so it comes first.
        placement = Placement(run.config)
        while True:
            try:
                return asyncio.run(_attempt(run, start, sampler, placement, restarts, signals))
            except WorkerLost as error:
                signals.check()
                restarts.count_restart(error)
                log.warning("%s\nThe run starts again from its last checkpoint.", error)
            finally:
                placement.release()

            start = run.find_start()
            if run.is_done(start):
                log.info("The last step was saved, so the run is done. The results are in %s", run.folder.url)
                return None
            run.require_unedited_plugins()
            if start.step != first_step:  # These weights have been trained since the routers were restored.
                actor = replace(run.config.actor, restore_router=False)
                run = replace(run, config=replace(run.config, actor=actor))
            sampler = _create_sampler(run, start)
            placement = place_again(run.config, placement)


async def _attempt(
    run: Run, start: Start, sampler: Sampler, placement: Placement, restarts: RestartBudget, signals: StopSignals
) -> float:
    """Start workers, and train until the last step or until one is lost for good. Return the last save's seconds."""
    engine, obstacle = run.choose_engine(placement.gpus_per_node > 0, installed_vllm_build())
    if obstacle:
        log.info("Using the torch engine: %s.", obstacle)
    check_nodes(run.config, placement, engine, run.folder)
    run = _follow_memory_plan(run, placement, engine)
    announce(run, start, sampler, placement.layout, engine)
    # The schedule of the learning rate needs the number of steps, which may have been given in epochs.
    config = with_values(run.config, {"trainer.total_training_steps": run.total_steps})
    shipment = ship(config, run.dataset.train + run.dataset.validation, placement)

    async with contextlib.AsyncExitStack() as stack:
        pools = Pools(shipment.config, run.method, placement, engine)
        stack.push_async_callback(pools.close)
        limits = ContextLimits(training=run.workload.limits, validation=run.workload.val_limits)
        weights = _starting_weights(run, start)
        await pools.start(limits, weights, run.probe, run.dataset.examples(), has_images=run.dataset.has_images)

        run.lock.check()
        await asyncio.to_thread(run.checkpoints.set_later_aside)  # A save would wait for this on an object store.
        resumed_step = start.manifest.step if start.manifest else None
        reporter = Reporter(run.config, run.folder, resumed_step, run.total_steps, on_gpu=placement.layout.on_gpu)
        stack.callback(reporter.close)

        controller = Controller(run, start, sampler, pools, shipment, reporter, restarts)
        stack.push_async_callback(controller.close)
        await controller.train(signals)
    reporter.summarise(run.checkpoints.latest_step(), run.checkpoints.best_step())
    return controller.last_save_s


def _follow_memory_plan(run: Run, placement: Placement, engine: EngineName) -> Run:
    """Lay the pools out as the plan says, and return the run with the plan's settings."""
    gpu_bytes, host_bytes = placement.smallest_memories()
    hardware = hardware_for(run.config.trainer, placement.nnodes, placement.gpus_per_node, gpu_bytes, host_bytes)
    plan = run.plan_memory(hardware, engine)
    plan.require_fit()
    log.info("The memory plan. %s", "\n".join(plan.describe()))
    placement.layout = plan.usage.layout
    return replace(run, config=plan.config)


def _starting_weights(run: Run, start: Start) -> StartingWeights:
    saved_roles = start.manifest.roles if start.manifest else []
    has_new_critic = run.method.needs_critic and "critic" not in saved_roles
    if has_new_critic and start.step:
        log.warning("The checkpoint has no critic, so one starts afresh.")
    unverified_files = run.checkpoints.large_files(start.manifest, saved_roles) if start.manifest else []
    some_model_uses_init_from = not saved_roles or has_new_critic or run.method.needs_reference_pool
    if some_model_uses_init_from:
        unverified_files += run.initial_files
    saved_urls = {role: run.checkpoints.weights_url(start.step, role) for role in saved_roles}
    return StartingWeights(saved_urls, run.initial_url, unverified_files)


def _create_sampler(run: Run, start: Start) -> Sampler:
    task_sources = [task.source for task in run.dataset.train]
    return Sampler(run.config, task_sources, run.total_steps, start.step, start.state)
