"""Rollouts and scores with no trainer and no Ray: one engine in this process, or an endpoint."""

import asyncio
import contextlib
import json
import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from verl_lite.agent.blueprint import Blueprint
from verl_lite.agent.chat import Chat
from verl_lite.agent.harness import Harness
from verl_lite.agent.model import Model
from verl_lite.agent.preflight import Work, load_work
from verl_lite.agent.runner import Played, Runner
from verl_lite.agent.token_model import Generator, TokenModel
from verl_lite.config.schema import Config
from verl_lite.data.task import Task
from verl_lite.observe.episode_log import episode_fields
from verl_lite.observe.eval_files import EvalFiles
from verl_lite.observe.eval_report import Attempt, describe, summarise
from verl_lite.reward.pool import RewardPool
from verl_lite.rollout.protocol import EngineSpec, Sampling
from verl_lite.rollout.selection import choose_engine, create_engine, installed_vllm_build
from verl_lite.seeds import derive_seed

log = logging.getLogger(__name__)
_PROGRESS_EVERY_S = 30.0
MakeModel = Callable[[int], Model]  # from a seed


def evaluate(config: Config) -> list[dict[str, Any]]:
    """A summary for each source and harness. Every task is tried under every harness."""
    blueprint = Blueprint(config)
    chat = None if config.eval.base_url else Chat(config.model, config.data.apply_chat_template_kwargs)
    work = load_work(blueprint, blueprint.validation, chat)
    with contextlib.ExitStack() as stack:
        evaluation = _Evaluation(blueprint, work, EvalFiles(config, stack))
        asyncio.run(evaluation.run(chat))
    return evaluation.finish()


class _Evaluation:
    def __init__(self, blueprint: Blueprint, work: Work, files: EvalFiles) -> None:
        self._blueprint, self._config, self._work, self._files = blueprint, blueprint.config, work, files
        self._tasks = work.dataset.validation or work.dataset.train
        self._attempts: defaultdict[tuple[str, str], list[list[Attempt]]] = defaultdict(list)
        self._done, self._reported_at = 0, time.monotonic()

    async def run(self, chat: Chat | None) -> None:
        config, harnesses, k = self._config, self._blueprint.validation, self._config.rollout.val_kwargs.n
        log.info(
            f"Evaluating {config.model.path} on {len(self._tasks)} tasks under {', '.join(h.name for h in harnesses)}: "
            f"{k} episode(s) each at temperature {config.rollout.val_kwargs.temperature:g} (rollout.val_kwargs)."
        )
        async with contextlib.AsyncExitStack() as stack:
            rewards = RewardPool(config.reward) if config.reward.fn else None
            if rewards:
                stack.push_async_callback(rewards.close)
                await rewards.start()
            make_model = await (_local_model(config, chat, self._work, stack) if chat else _endpoint(config, stack))
            runner = Runner(self._blueprint, rewards.score if rewards else None)
            stack.push_async_callback(runner.close)
            await runner.start()
            jobs = ((index, task, harness) for index, task in enumerate(self._tasks) for harness in harnesses)

            async def work() -> None:
                for index, task, harness in jobs:
                    models = [make_model(derive_seed(config.trainer.seed, "eval", index, i)) for i in range(k)]
                    self._record(index, task, harness, await runner.run_group(task, harness, models, training=False))

            at_once = config.agent.max_concurrent or config.rollout.max_num_seqs
            await asyncio.gather(*(work() for _ in range(-(-at_once // k))))

    def finish(self) -> list[dict[str, Any]]:
        summaries = [
            {"source": source, "harness": harness} | summarise(tasks)
            for (source, harness), tasks in sorted(self._attempts.items())
        ]
        self._files.folder.write("summary.jsonl", "".join(json.dumps(summary) + "\n" for summary in summaries))
        for summary in summaries:
            log.info("%s", describe(summary))
            if summary["failed"]:
                counts = summary["failed"], summary["episodes"], next(iter(summary["errors"]))
                log.warning("%d of those %d episodes have no score and are left out, most often for: %s", *counts)
        if self._config.eval.sft_file:
            log.info("%d conversations are in %s", self._files.sft_lines, self._config.eval.sft_file)
        log.info("The results are in %s", self._files.folder.url)
        return summaries

    def _record(self, index: int, task: Task, harness: Harness, played: list[Played]) -> None:
        attempts = []
        for sequence, verdict in played:
            attempt = Attempt(verdict, sequence.ending, sequence.turns, sequence.response_length)
            attempts.append(attempt)
            self._files.add_episode({"task_index": index, "source": task.source} | episode_fields(sequence, verdict))
            for conversation in sequence.conversations if attempt.passed else ():
                line = {"messages": conversation.messages, "tools": conversation.tools, "data_source": task.source}
                self._files.add_sft(line)
        self._attempts[task.source, harness.name].append(attempts)
        self._done += 1
        if time.monotonic() - self._reported_at > _PROGRESS_EVERY_S:
            self._reported_at = time.monotonic()
            log.info("%d of %d done", self._done, len(self._tasks) * len(self._blueprint.validation))


async def _local_model(config: Config, chat: Chat, work: Work, stack: contextlib.AsyncExitStack) -> MakeModel:
    import torch

    on_gpu = config.trainer.n_gpus_per_node != 0 and torch.cuda.is_available()
    name, obstacle = choose_engine(config.rollout, on_gpu, installed_vllm_build())
    if obstacle:
        log.info("Using the torch engine: %s.", obstacle)
    engine = create_engine(name, EngineSpec(config.model, config.rollout, work.max_model_len, on_gpu))
    stack.push_async_callback(engine.close)
    await engine.start()
    await engine.resume(0)
    sampling, budget = Sampling.for_validation(config), config.data.max_response_length
    generator = Generator(chat, engine.generate, sampling, budget, work.max_model_len)
    return lambda seed: TokenModel(generator, seed)


async def _endpoint(config: Config, stack: contextlib.AsyncExitStack) -> MakeModel:
    import openai

    from verl_lite.agent.endpoint_model import EndpointModel

    key = os.environ.get(config.eval.api_key_env) or "none"  # a local server wants none, but the SDK does
    client = await stack.enter_async_context(openai.AsyncOpenAI(base_url=config.eval.base_url, api_key=key))
    model = EndpointModel(client, config.model.path, Sampling.for_validation(config), config.data.max_response_length)
    return lambda seed: model
