"""Loads the tasks of a run or an evaluation, after trying its agent on the first of them."""

import asyncio
import logging
from dataclasses import dataclass

from verl_lite.agent.blueprint import Blueprint
from verl_lite.agent.chat import Chat
from verl_lite.agent.harness import Harness
from verl_lite.data.dataset import Dataset, first_task, load_dataset
from verl_lite.data.task import Task
from verl_lite.errors import UsageError
from verl_lite.reward.function import BUILT_INS
from verl_lite.trajectory import Message, ToolSchema

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Work:
    dataset: Dataset
    max_model_len: int  # tokens of the longest Context


def load_work(blueprint: Blueprint, harnesses: list[Harness], chat: Chat | None) -> Work:
    """Prompts are measured with the harness that makes them longest, tools included. Without `chat` they are not."""
    config, data = blueprint.config, blueprint.config.data
    needs_answer = config.reward.fn in BUILT_INS
    offers: list[tuple[Harness, list[ToolSchema]]] = [(harnesses[0], [])]
    if not config.agent.is_plain:  # a lone reply has nothing to try, and the first task may be slow to read
        offers = asyncio.run(_survey(blueprint, harnesses, first_task(data, needs_answer=needs_answer)))
    if chat is None:
        return Work(load_dataset(data, lambda _: [], config.trainer.seed, needs_answer=needs_answer), 0)
    _check_template(blueprint, chat, has_tools=any(tools for _, tools in offers))

    def length(offer: tuple[Harness, list[ToolSchema]]) -> int:
        try:
            return len(chat.render(offer[0].opening([{"role": "user", "content": "?"}]), offer[1]))
        except Exception as error:  # a template raises what its author chose
            raise UsageError(f"the chat template cannot render the harness {offer[0].name}: {error}") from error

    harness, tools = offers[0] if config.agent.is_plain else max(offers, key=length)

    def render(prompt: list[Message]) -> list[int]:
        return chat.render(harness.opening(prompt), tools)

    dataset = load_dataset(data, render, config.trainer.seed, needs_answer=needs_answer)
    if config.reward.fn and all(task.answer is None for task in dataset.train):
        log.warning("No task has an answer, so the reward function gets ground_truth=None. See data.answer_key.")
    needed = dataset.longest_prompt + data.max_response_length
    if chat.max_positions and needed > chat.max_positions:
        raise UsageError(
            f"data.max_response_length={data.max_response_length} and the longest prompt's {dataset.longest_prompt} "
            f"tokens exceed the model's {chat.max_positions} positions"
        )
    allowed = data.max_prompt_length + data.max_response_length  # an agent also writes prompts of its own
    return Work(dataset, needed if config.agent.is_plain else min(allowed, chat.max_positions or allowed))


async def _survey(blueprint: Blueprint, harnesses: list[Harness], task: Task) -> list[tuple[Harness, list[ToolSchema]]]:
    await blueprint.check_sandbox()
    return [(harness, await blueprint.survey(harness, task)) for harness in {h.name: h for h in harnesses}.values()]


def _check_template(blueprint: Blueprint, chat: Chat, *, has_tools: bool) -> None:
    path, has_tools = blueprint.config.model.path, has_tools or bool(blueprint.config.agent.command)
    if has_tools and not chat.has_template:
        raise UsageError(f"model.path: {path} has no chat template, which episodes of several turns need")
    if not chat.has_template:
        log.warning("%s has no chat template, so prompts are given to it as plain text.", path)
    elif has_tools and not chat.knows_tools:
        log.info("The chat template of %s has no tools in a form that is read, so they go in the system prompt.", path)
