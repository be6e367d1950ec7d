"""Where the pools would run, and whether they would fit."""

import logging
from collections.abc import Iterator

import torch

from verl_lite.check.memory import Estimate, Need
from verl_lite.cluster.survey import memory
from verl_lite.config.schema import Config
from verl_lite.rollout.protocol import EngineSpec
from verl_lite.rollout.selection import choose_engine, create_engine, installed_vllm_build
from verl_lite.run import Run
from verl_lite.schedule.layout import Layout, plan_layout
from verl_lite.training.model import micro_batch_tokens

log = logging.getLogger(__name__)
_GIB = 2**30
_UNSEEN_GPU = 80 * _GIB
_USABLE = 0.9  # the rest goes to the runtime, its buffers and fragmentation


def planned_layout(config: Config) -> Layout:
    """As the config asks, since the cluster may be elsewhere. Without trainer.n_gpus_per_node it is like this node."""
    wanted = config.trainer.n_gpus_per_node
    return plan_layout(config, [torch.cuda.device_count() if wanted is None else wanted] * config.trainer.nnodes)


def describe_placement(run: Run, layout: Layout) -> Iterator[str]:
    config, is_here = run.config, layout.gpus_per_node <= torch.cuda.device_count()
    build = installed_vllm_build() if is_here else "gpu"
    engine, obstacle = choose_engine(config.rollout, layout.on_gpu, build, **run.sight)
    if config.rollout.engine_kwargs and (is_here or engine == "torch"):
        create_engine(engine, EngineSpec(config.model, config.rollout, run.work.max_model_len, layout.on_gpu))
    yield layout.describe(config.trainer.placement, engine)
    if obstacle:
        yield f"The engine is torch, because {obstacle}."
    if not is_here or layout.nnodes > 1:
        yield f"This machine has {torch.cuda.device_count()} GPUs and is one node, so the run needs a cluster."


def describe_memory(run: Run, layout: Layout) -> Iterator[str]:
    config, longest = run.config, run.work.max_model_len
    device = torch.device("cuda" if layout.on_gpu else "cpu")
    estimate, offloads = Estimate(config, device), config.actor.fsdp_config.offload_policy and layout.on_gpu
    trainer, engine = estimate.trainer(len(layout.actor), holds_state=not offloads), estimate.engine()
    total, what = _device_memory(layout)
    room = _USABLE * total
    if not layout.on_gpu:  # one memory holds all processes of a node at once
        models = estimate.state(1) * bool(layout.critic) + engine.fixed * (len(layout.rollout) + bool(layout.reference))
        room = (room - models / layout.nnodes) / -(-len(layout.actor) // layout.nnodes)
    tokens = max(longest, micro_batch_tokens(config.actor, device))
    yield f"The model has {estimate.parameters:,} parameters, and {estimate.trained:,} are trained. {what}"
    yield (
        f"A trainer rank needs about {_gib(trainer.at(tokens))}: {_gib(trainer.fixed)}, "
        f"and {_gib(tokens * trainer.per_token)} for a micro-batch of {tokens:,} tokens."
    )
    if offloads:
        yield f"It keeps {_gib(estimate.state(len(layout.actor)))} more in CPU memory."
    most, positions = trainer.longest_in(room), estimate.positions
    limit = f"the model's {positions:,} positions" if positions and positions < most else f"about {most:,} tokens"
    yield f"The longest context that it could train has {limit}. This run's has {longest:,}."
    if trainer.at(tokens) > room:
        log.warning("The update may run out of memory. Try %s.", _remedy(config, trainer, room, longest))
    if layout.rollout:
        yield from _describe_engine(config, engine, total if layout.on_gpu else None, longest)


def _describe_engine(config: Config, engine: Need, gpu: int | None, longest: int) -> Iterator[str]:
    yield f"An engine needs {_gib(engine.fixed)} a device, and {_gib(longest * engine.per_token)} for each context."
    if gpu and engine.per_token:
        held = engine.longest_in(config.rollout.gpu_memory_utilization * gpu)
        yield f"Its cache holds about {held:,} tokens, which is {held // longest:,} such contexts."
        if held < longest:
            log.warning("The engine may not fit. Raise rollout.gpu_memory_utilization or tensor_model_parallel_size.")


def _remedy(config: Config, trainer: Need, room: float, longest: int) -> str:
    if trainer.fixed > room:
        return "more devices, model.lora_rank or actor.fsdp_config.offload_policy=true"
    if trainer.at(longest) <= room:
        return "a lower actor.ppo_max_token_len_per_gpu"
    if config.model.enable_gradient_checkpointing or config.model.enable_activation_offload:
        return "model.enable_activation_offload, model.mlp_tile_tokens or actor.ulysses_sequence_parallel_size"
    return "model.enable_gradient_checkpointing=true"


def _device_memory(layout: Layout) -> tuple[int, str]:
    if not layout.on_gpu:
        return memory(), f"This machine has {_gib(memory())}."
    if not torch.cuda.device_count():
        return _UNSEEN_GPU, f"There is no GPU here, so one is taken to have {_gib(_UNSEEN_GPU)}."
    total = torch.cuda.get_device_properties(0).total_memory
    return total, f"A GPU here has {_gib(total)}."


def _gib(size: float) -> str:
    return f"{size / _GIB:,.1f} GiB" if size >= _GIB / 2 else f"{size / 2**20:,.0f} MiB"
