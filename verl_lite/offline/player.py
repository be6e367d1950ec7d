"""Plays and scores tasks with no trainer and no Ray: on one engine in this process, or on an endpoint."""

import asyncio
import contextlib
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from verl_lite.agent.harness import Harness
from verl_lite.agent.model import Model
from verl_lite.agent.runner import Played, Runner
from verl_lite.agent.spec import AgentSpecs
from verl_lite.agent.token_model import GenerationSpec, TokenModel
from verl_lite.chat.template import ChatTemplate
from verl_lite.config.schema import Config
from verl_lite.core.seeds import derive_seed, validation_seed
from verl_lite.core.task import Task
from verl_lite.offline.scripted import open_runner
from verl_lite.preflight.workload import Workload, load_workload
from verl_lite.rollout.protocol import EngineSpec, Sampling
from verl_lite.rollout.selection import choose_engine, create_engine, installed_vllm_build

log = logging.getLogger(__name__)
_PROGRESS_EVERY_S = 30.0
MakeModel = Callable[[Task, int], Model]  # It takes a task and a seed, and returns the model for one episode.


class PlayJob(NamedTuple):
    """One group to play: a task under a harness."""

    task_index: int
    task: Task
    harness: Harness
    episodes: int | None = None  # The default is rollout.val_kwargs.n.


@dataclass(frozen=True)
class Policy:
    """The model that a Player has started, with the runner of its episodes."""

    runner: Runner
    make_model: MakeModel

    async def play(
        self, task: Task, harness: Harness, episodes: int, seed: int, usage: Counter[str] | None = None
    ) -> list[Played]:
        """Play and score one group. `usage` counts what the environment asks the judge."""
        models = [self.make_model(task, derive_seed(seed, member)) for member in range(episodes)]
        return await self.runner.run_group(task, harness, models, training=False, usage=usage)


class Player:
    """Plays groups for the commands that do not train: eval, audit and rubrics."""

    def __init__(self, config: Config, *, training: bool = False, added_tokens: int = 0) -> None:
        """`training` says whether the harnesses of training will be played too, on the tasks that training keeps.

        `added_tokens` makes room for text that the caller adds to a task's prompt.
        """
        self.agent_specs = AgentSpecs(config)
        self._config = config
        self._chat: ChatTemplate | None = None  # An endpoint takes messages, and applies its own template.
        if not config.eval.base_url:
            self._chat = ChatTemplate(config.model, config.data.apply_chat_template_kwargs)
        self._workload = load_workload(self.agent_specs, self._chat, training=training)
        if self._chat:
            limits = {name: limit + added_tokens for name, limit in self._workload.val_limits.items()}
            limits = {name: min(limit, self._chat.max_positions or limit) for name, limit in limits.items()}
            self._workload = replace(self._workload, val_limits=limits)
        self.episodes_at_once = config.agent.max_concurrent or config.rollout.max_num_seqs
        self.tasks = self._workload.dataset.validation or self._workload.dataset.train

    @contextlib.asynccontextmanager
    async def start(self) -> AsyncIterator[Policy]:
        """Start the engine, or connect to the endpoint, for the length of the block."""
        async with contextlib.AsyncExitStack() as stack:
            runner = await stack.enter_async_context(open_runner(self.agent_specs))
            if self._chat:
                make_model = await _start_engine(self._config, self._chat, self._workload, stack)
            else:
                make_model = await _connect_to_endpoint(self._config, stack)
            stack.push_async_callback(runner.close)  # Its episodes must end before their model does.
            yield Policy(runner, make_model)

    async def play(self, jobs: list[PlayJob], take: Callable[[PlayJob, list[Played]], Awaitable[None]]) -> None:
        """Play the jobs, several at once, and hand each one's episodes to `take` as soon as they are scored."""
        config = self._config
        group_size = config.rollout.val_kwargs.n
        async with self.start() as policy:
            waiting_jobs = iter(jobs)  # All workers take from this one iterator.
            done = 0
            reported_at = time.monotonic()

            async def worker() -> None:
                nonlocal done, reported_at
                for job in waiting_jobs:
                    seed = validation_seed(config.trainer.seed, job.task_index)
                    played = await policy.play(job.task, job.harness, job.episodes or group_size, seed)
                    await take(job, played)
                    done += 1
                    if time.monotonic() - reported_at > _PROGRESS_EVERY_S:
                        reported_at = time.monotonic()
                        log.info("%d of %d done", done, len(jobs))

            groups_at_once = math.ceil(self.episodes_at_once / group_size)
            await asyncio.gather(*(worker() for _ in range(groups_at_once)))


async def _start_engine(
    config: Config, chat: ChatTemplate, workload: Workload, stack: contextlib.AsyncExitStack
) -> MakeModel:
    """Start the built-in or plug-in engine of rollout.name in this process. `stack` closes it."""
    import torch

    on_gpu = config.trainer.n_gpus_per_node != 0 and torch.cuda.is_available()
    engine_name, obstacle = choose_engine(
        config.rollout,
        on_gpu,
        installed_vllm_build(),
        served=config.model,
    )
    if obstacle:
        log.info("Using the torch engine: %s.", obstacle)
    has_images = workload.dataset.has_images
    spec = EngineSpec(config.model, config.rollout, workload.engine_len, on_gpu, takes_images=has_images)
    engine = create_engine(engine_name, spec)
    stack.push_async_callback(engine.close)
    await engine.start()
    await engine.resume(0)

    sampling = Sampling.for_validation(config)
    generators = {}
    for name, context_limit in workload.val_limits.items():
        data = config.source_specs[name].data
        generation = GenerationSpec(chat, engine.generate, sampling, data.max_response_length, context_limit)
        generators[name] = replace(generation, kept_prompt_tokens=data.kept_prompt_tokens)
    return lambda task, seed: TokenModel(generators[config.source_spec(task.source).name], seed)


async def _connect_to_endpoint(config: Config, stack: contextlib.AsyncExitStack) -> MakeModel:
    """Open a client for the OpenAI-compatible server at eval.base_url. `stack` closes it."""
    from verl_lite.agent.endpoint_model import EndpointModel, open_client  # The SDK takes a second to import.

    client = await stack.enter_async_context(open_client(config.eval.base_url, config.eval.api_key_env))
    sampling = Sampling.for_validation(config)
    models = {
        name: EndpointModel(client, config.model.path, sampling, source.data.max_response_length)
        for name, source in config.source_specs.items()
    }
    return lambda task, seed: models[config.source_spec(task.source).name]
