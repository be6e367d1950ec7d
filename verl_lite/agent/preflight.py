"""Loads the tasks of a run or an evaluation, after trying each source's agent on its first task."""

import asyncio
import functools
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

from verl_lite.agent.blueprint import Blueprint, Blueprints
from verl_lite.agent.chat import Chat
from verl_lite.agent.harness import Harness
from verl_lite.agent.image_checks import check_images
from verl_lite.config.schema import Config
from verl_lite.config.sources import naming
from verl_lite.data.dataset import Dataset, Reader, Render
from verl_lite.data.task import Task, is_blank
from verl_lite.errors import UsageError
from verl_lite.reward.function import VERL
from verl_lite.trajectory import ToolSchema

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Work:
    dataset: Dataset
    limits: dict[str | None, int]  # tokens of the longest Context, for each part of the config
    show: Callable[[Task], str]  # the text of a task's prompt, as it was measured

    @property
    def max_model_len(self) -> int:
        return max(self.limits.values())


def load_work(blueprints: Blueprints, chat: Chat | None, *, training: bool) -> Work:
    """Prompts are measured with the harness that makes them longest, tools included. Without `chat` they are not."""
    datasets, limits, renders = [], {}, {}
    for name, blueprint in blueprints.parts.items():
        if not (blueprint.config.data.train_files or blueprint.config.data.val_files):
            continue
        with naming(blueprints.config, name):
            harnesses = blueprint.training * training + blueprint.validation
            dataset, limits[name], renders[name] = _load_part(name, blueprint, harnesses, chat)
            has_images = check_images(blueprint, harnesses, dataset, chat, training=training)
        datasets.append(replace(dataset, has_images=has_images))
    if None in limits:
        for name in sorted({task.source for task in datasets[-1].validation} & blueprints.parts.keys()):
            _require_top_level_keys(blueprints.config, name)
            limits[name] = max(limits.get(name, 0), limits[None])
    train, validation = [t for own in datasets for t in own.train], [t for own in datasets for t in own.validation]
    longest, has_images = max(own.longest_prompt for own in datasets), any(own.has_images for own in datasets)
    lengths = {key: value for own in datasets for key, value in own.prompt_lengths.items()}
    too_long = {key: value for own in datasets for key, value in own.too_long.items()}

    def show(task: Task) -> str:
        assert chat
        return chat.show(renders[blueprints.config.part_of(task.source)](task))

    return Work(Dataset(train, validation, longest, has_images, lengths, too_long), limits, show)


def _require_top_level_keys(config: Config, source: str) -> None:
    """Top-level validation rows were read and measured under those, and are played under the source that they name."""
    own, top = ((c.agent, c.sandbox, c.reward, c.data.max_response_length) for c in (config.of_source(source), config))
    if own != top:
        raise UsageError(
            f"data.val_files has rows whose data_source is {source}, a source with keys of its own: "
            f"move them to data.sources.{source}.val_files"
        )


def _load_part(
    name: str | None, blueprint: Blueprint, harnesses: list[Harness], chat: Chat | None
) -> tuple[Dataset, int, Render]:
    config, data = blueprint.config, blueprint.config.data
    reader = blueprint.reader(name)
    offers: list[tuple[Harness, list[ToolSchema]]] = [(harnesses[0], [])]
    if not config.agent.is_plain:  # a lone reply has nothing to try, and the first task may be slow to read
        offers = asyncio.run(_survey(blueprint, harnesses, reader))
    if chat is None:
        unmeasured = replace(reader.load(lambda _: [], config.trainer.seed), prompt_lengths={})
        return _scorable(config, unmeasured), 0, lambda _: []
    _check_template(blueprint, chat, has_tools=any(tools for _, tools in offers))

    def length(offer: tuple[Harness, list[ToolSchema]]) -> int:
        try:
            return len(chat.render(offer[0].opening([{"role": "user", "content": "?"}]), offer[1]))
        except Exception as error:  # a template raises what its author chose
            raise UsageError(f"the chat template cannot render the harness {offer[0].name}: {error}") from error

    harness, tools = offers[0] if config.agent.is_plain else max(offers, key=length)

    def render(task: Task) -> list[int]:
        if task.tools is None:
            return chat.render(harness.opening(task.prompt), tools)
        return (chat.longest_context if config.is_supervised else chat.render)(task.prompt, task.tools)

    def count(tasks: list[Task]) -> list[int]:
        if any(task.tools is not None for task in tasks):
            return [len(render(task)) for task in tasks]
        return chat.lengths([harness.opening(task.prompt) for task in tasks], tools)

    if reader.transcripts and not config.agent.is_plain:
        reader = replace(reader, transcripts=replace(reader.transcripts, offer=offers[0]))
    dataset = _scorable(config, reader.load(render, config.trainer.seed, count))
    if config.reward.fn:
        _mention_answers(dataset.train or dataset.validation)
    needed = dataset.longest_prompt + (0 if config.is_supervised else data.max_response_length)
    if chat.max_positions and needed > chat.max_positions:
        raise UsageError(
            f"data.max_response_length={data.max_response_length} and the longest prompt's {dataset.longest_prompt} "
            f"tokens exceed the model's {chat.max_positions} positions"
        )
    allowed = data.max_prompt_length + data.max_response_length  # an agent also writes prompts of its own
    return dataset, needed if config.agent.is_plain else min(allowed, chat.max_positions or allowed), render


def _scorable(config: Config, dataset: Dataset) -> Dataset:
    if config.reward.fn == VERL:
        from verl_lite.reward.verl_scorers import require_scorers  # math-verify takes a second to import

        require_scorers(task.data_source or task.source for task in (*dataset.train, *dataset.validation))
    return dataset


async def _survey(
    blueprint: Blueprint, harnesses: list[Harness], reader: Reader
) -> list[tuple[Harness, list[ToolSchema]]]:
    await blueprint.check_sandbox()
    distinct = {harness.name: harness for harness in harnesses}.values()
    return [
        (h, await blueprint.survey(h, own))
        for h, own in zip(distinct, itertools.tee(reader.tasks(), len(distinct)), strict=True)
    ]


def _mention_answers(tasks: list[Task]) -> None:
    if all(task.answer is None for task in tasks):
        log.warning("No task has an answer, so the reward function gets ground_truth=None. See data.answer_key.")
    elif blank := [task for task in tasks if is_blank(task.answer)]:
        first = blank[0].prompt[-1]["content"]
        log.warning("%d of %d tasks have an empty answer or none. The first asks %.80r", len(blank), len(tasks), first)


def _check_template(blueprint: Blueprint, chat: Chat, *, has_tools: bool) -> None:
    path, has_tools = blueprint.config.model.path, has_tools or bool(blueprint.config.agent.command)
    if has_tools and not chat.has_template:
        raise UsageError(f"model.path: {path} has no chat template, which episodes of several turns need")
    if not chat.has_template or (has_tools and not chat.knows_tools):
        _mention_template(chat, path)


@functools.lru_cache(maxsize=1)  # once, however many sources there are
def _mention_template(chat: Chat, path: str) -> None:
    if not chat.has_template:
        log.warning("%s has no chat template, so prompts are given to it as plain text.", path)
    else:
        log.info("The chat template of %s has no tools in a form that is read, so they go in the system prompt.", path)
