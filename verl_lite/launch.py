"""Sets a run up, from the cheapest check to the weights, and takes it down again."""

import asyncio
import contextlib
import logging
import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from verl_lite.agent.blueprint import Blueprints
from verl_lite.agent.chat import Chat
from verl_lite.agent.preflight import load_work
from verl_lite.cluster.nodes import check_nodes
from verl_lite.cluster.placement import Placement
from verl_lite.cluster.pools import Pools
from verl_lite.cluster.runtime import ray_session
from verl_lite.cluster.shipping import Shipment, ship
from verl_lite.collector import Collector
from verl_lite.config.checks import for_dense_model
from verl_lite.config.reward_checks import refuse_idle_judge
from verl_lite.config.schema import Config
from verl_lite.controller import Controller
from verl_lite.data.dataset import Dataset
from verl_lite.data.task import Task, task_key
from verl_lite.errors import UsageError
from verl_lite.grading.rubrics import read_rubrics
from verl_lite.modeling.experts import count_experts
from verl_lite.modeling.loading import read_architecture
from verl_lite.observe.checkpoints import Checkpoints
from verl_lite.observe.reporter import Reporter
from verl_lite.observe.run_folder import RunFolder
from verl_lite.observe.shelf import fingerprints
from verl_lite.observe.trackers import require_trackers
from verl_lite.replay import Replay
from verl_lite.rollout.protocol import EngineName, Request, Sampling
from verl_lite.rollout.selection import choose_engine, installed_vllm_build
from verl_lite.schedule.dispatch import Order
from verl_lite.schedule.layout import Layout
from verl_lite.schedule.sampler import Sampler
from verl_lite.schedule.scheduler import Scheduler, capacity_of
from verl_lite.trajectory import Sample

log = logging.getLogger(__name__)
_PROBE_PROMPT_TOKENS, _PROBE_TOKENS = 256, 8


@dataclass(frozen=True)
class _Run:
    config: Config
    dataset: Dataset
    folder: RunFolder
    checkpoints: Checkpoints
    replay: Replay
    sampler: Sampler
    step: int
    total_steps: int
    probe: Request
    limits: dict[str | None, int]  # tokens of the longest Context, for each part of the config
    harnesses: dict[str, int]  # of each source that is trained on


def launch(config: Config) -> str:
    """Trains, and returns the run folder."""
    require_trackers(config.trainer.logger)
    chat = Chat(config.model, config.data.apply_chat_template_kwargs)
    config = config if count_experts(read_architecture(config.model)) else for_dense_model(config)
    if not (run := _prepare(config, chat)):
        return str(config.trainer.run_dir)
    with ray_session(config.trainer.nnodes), contextlib.ExitStack() as stack:
        placement = Placement(config)
        stack.callback(placement.release)
        engine, obstacle = choose_engine(config.rollout, placement.layout.on_gpu, installed_vllm_build())
        if obstacle:
            log.info("Using the torch engine: %s.", obstacle)
        _announce(run, placement.layout, engine)
        check_nodes(config, placement, engine, run.folder)
        shipment = ship(config, run.dataset.train + run.dataset.validation, placement)
        asyncio.run(_train(run, Pools(shipment.config, placement, engine), shipment))
    return run.folder.url


def _prepare(config: Config, chat: Chat) -> _Run | None:
    """None if the run is finished."""
    trainer, data = config.trainer, config.data
    blueprints = Blueprints(config)
    if not blueprints.ask_judge:
        refuse_idle_judge(config.rewards)
    work = load_work(blueprints, chat, training=True)
    dataset, labels = work.dataset, [task.source for task in work.dataset.train]
    _match_rubrics(config, dataset.train)
    tasks = sum(count for label, count in Counter(labels).items() if config.mixed_as(label) in config.weights)
    steps_of_epochs = math.ceil(trainer.total_epochs * tasks / data.train_batch_size)
    total_steps = trainer.total_training_steps or steps_of_epochs

    assert trainer.run_dir is not None
    folder = RunFolder(trainer.run_dir)
    folder.create()
    checkpoints = Checkpoints(folder, config, dataset.fingerprint())
    step, state = checkpoints.restore()
    if step >= total_steps:
        log.info("%s is at step %d already. Raise trainer.total_training_steps to go on.", folder.url, step)
        return None
    sampler = Sampler(config, labels, total_steps, step, state)
    replay = Replay(config, checkpoints, fingerprints(config, dataset.train) if config.mixer.replay else {})
    prompt = np.array(chat.render((first := dataset.train[0]).prompt)[-_PROBE_PROMPT_TOKENS:], np.int32)
    budget = min(_PROBE_TOKENS, config.of_source(first.source).data.max_response_length)
    probe = Request(prompt, budget, (), Sampling.for_training(config), seed=0)
    harnesses = {name: len(blueprints.parts[config.part_of(name)].training) for name in config.weights}
    return _Run(config, dataset, folder, checkpoints, replay, sampler, step, total_steps, probe, work.limits, harnesses)


def _match_rubrics(config: Config, tasks: list[Task]) -> None:
    urls = {name: part.reward.grs.rubrics for name, part in config.parts().items() if part.data.train_files}
    for url in sorted(set(filter(None, urls.values()))):
        rubrics, own = read_rubrics(url), [task for task in tasks if urls[config.part_of(task.source)] == url]
        if not (count := sum(task_key(task) in rubrics for task in own)):
            raise UsageError(
                f"reward.grs.rubrics: {url} has none of the training tasks; run `verl-lite rubrics` on them"
            )
        log.info("%d of %d training tasks have rubrics in %s.", count, len(own), url)


def _announce(run: _Run, layout: Layout, engine: EngineName) -> None:
    config = run.config
    devices = f"{layout.nnodes} × {layout.gpus_per_node} GPUs" if layout.on_gpu else "CPU"
    log.info(
        f"Training {config.model.path} to step {run.total_steps} on {len(run.dataset.train)} tasks, "
        f"{config.data.train_batch_size} × {config.rollout.n} episodes a step, "
        f"staleness at most {config.rollout.max_staleness}.\n"
        f"{devices}, {config.trainer.placement}: {len(layout.actor)} trainer rank(s), "
        f"{len(layout.rollout)} {engine} replica(s), {len(layout.reference)} reference rank(s).\n"
        f"Run folder: {run.folder.url}"
    )
    for name, share in run.sampler.quotas.shares.items() if config.data.sources else ():
        log.info(
            "Source %s: %.4g groups a step, from %d tasks.", name, share, len(run.sampler.sources[name].cursor.tasks)
        )
    if config.actor.restore_router:
        outcome = "the routers are those of model.path again" if run.step else "there is no checkpoint to change"
        log.warning("actor.restore_router: %s.", outcome)


async def _scheduler(run: _Run, pools: Pools) -> Scheduler:
    config = run.config
    # A wave needs all its requests at once, which an agent's turns and a cap on episodes do not allow.
    in_waves = pools.engine == "torch" and not config.has_agents and not config.agent.max_concurrent
    capacity = capacity_of(config, len(pools.rollout), await pools.kv_tokens())
    limits = {name: [run.limits[config.part_of(name)]] * count for name, count in run.harnesses.items()}
    return Scheduler(config, run.sampler, capacity, limits, lockstep=in_waves and config.rollout.max_staleness == 0)


async def _train(run: _Run, pools: Pools, shipment: Shipment) -> None:
    config = run.config
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(pools.close)
        await pools.start(run.limits, run.checkpoints.weights_url(run.step) if run.step else None, run.probe)

        reporter = Reporter(config, run.folder, run.step, run.total_steps, on_gpu=pools.layout.on_gpu)
        stack.callback(reporter.close)

        async def run_group(order: Order, task: Task) -> Sample:
            reporter.notice_failures(sample := await pools.run_group(order, shipment.task(task)))
            return sample

        collector = Collector(config, run.dataset, await _scheduler(run, pools), run_group, pools.progress)
        stack.push_async_callback(collector.close)
        validates = bool(run.dataset.validation)
        await Controller(
            config, pools, collector, run.checkpoints, run.replay, reporter, run.step, run.total_steps, validates
        ).run()
    reporter.summarise(run.checkpoints.latest_step())
