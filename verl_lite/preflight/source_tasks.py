"""Loads and measures the tasks of one source, after trying its agent on the first task."""

import asyncio
import functools
import itertools
import logging
from dataclasses import replace

from verl_lite.agent.harness import Harness
from verl_lite.agent.spec import AgentSpec, Survey
from verl_lite.chat.messages import with_messages
from verl_lite.chat.template import ChatTemplate
from verl_lite.config.schema import RewardConfig, SourceSpec
from verl_lite.core.errors import UsageError
from verl_lite.core.task import Task
from verl_lite.core.trajectory import ToolSchema
from verl_lite.data.dataset import Dataset, Render, TaskReader
from verl_lite.data.task import is_blank
from verl_lite.preflight.prompt_checks import check_prompts, check_tool_support
from verl_lite.reward.function import BUILT_INS, VERL
from verl_lite.reward.trl_batch import with_absent_columns

log = logging.getLogger(__name__)


def load_source(
    agent_spec: AgentSpec,
    reader: TaskReader,
    harnesses: list[Harness],
    chat: ChatTemplate | None,
    *,
    model_path: str,
    seed: int,
    evaluates_train: bool,
) -> tuple[Dataset, Render]:
    """Return a source's checked tasks, and the function that renders one as it was measured.

    Prompts are measured with the harness that makes them longest, tools included. Without `chat` they are not measured.
    """
    source = agent_spec.source
    if reader.transcripts and not source.agent.is_plain:
        agent_tools = functools.cache(functools.partial(_tools_for_transcripts, agent_spec, harnesses[0], reader))
        transcripts = replace(reader.transcripts, opening=harnesses[0].opening, agent_tools=agent_tools)
        reader = replace(reader, transcripts=transcripts)
    is_plain = source.agent.is_plain or not agent_spec.batch_source.uses_environment
    if is_plain:  # A single reply or a transcript has nothing to try, and the first task may be slow to read.
        surveyed = [Survey(harnesses[0], tools=[], first_messages=[])]
    else:
        surveyed = asyncio.run(_survey(agent_spec, harnesses, reader))

    if chat is None:
        dataset = replace(reader.load(_render_nothing, seed), prompt_lengths={})
        check_prompts(agent_spec, dataset, surveyed, chat, model_path)
        _require_scorers(source.reward, dataset)
        return _with_absent_columns(source, dataset), _render_nothing

    has_tools = bool(source.agent.command) or any(entry.tools for entry in surveyed)
    check_tool_support(chat, model_path, has_tools=has_tools, talks=agent_spec.talks)
    longest = surveyed[0] if is_plain else max(surveyed, key=lambda entry: _opening_length(chat, entry))

    def render(task: Task) -> list[int]:
        if longest.first_messages:  # Those of the first task stand for all, since only an episode can tell them.
            task = replace(task, prompt=with_messages(task.prompt, longest.first_messages))
        return agent_spec.batch_source.render(chat, task, longest.harness, longest.tools)

    def count(tasks: list[Task]) -> list[int]:
        if longest.first_messages or any(task.tools is not None for task in tasks):
            return [len(render(task)) for task in tasks]
        return chat.lengths([longest.harness.opening(task.prompt) for task in tasks], longest.tools)

    dataset = reader.load(render, seed, count, positions=chat.max_positions, evaluates_train=evaluates_train)
    _require_scorers(source.reward, dataset)
    check_prompts(agent_spec, dataset, surveyed, chat, model_path)
    if source.reward.fn:
        _warn_of_missing_answers(dataset.train or dataset.validation)
    return _with_absent_columns(source, dataset), render


async def _survey(agent_spec: AgentSpec, harnesses: list[Harness], reader: TaskReader) -> list[Survey]:
    """Set up one episode under each harness, and return the tools that it had."""
    await agent_spec.check_sandbox()
    await agent_spec.check_user()
    distinct = {harness.name: harness for harness in harnesses}.values()
    task_streams = itertools.tee(reader.tasks(), len(distinct))  # The first tasks are read only once.
    return [await agent_spec.survey(harness, tasks) for harness, tasks in zip(distinct, task_streams, strict=True)]


def _tools_for_transcripts(agent_spec: AgentSpec, harness: Harness, reader: TaskReader) -> list[ToolSchema]:
    """Return the tools that an episode of the first transcript's row would have."""
    try:
        [survey] = asyncio.run(_survey(agent_spec, [harness], reader))
    except UsageError as error:
        raise UsageError(
            f"a transcript without the field {reader.config.tools_key} gets the agent's tools, and {error}. "
            "To do without the agent, give each row that field, as [] if it has no tools"
        ) from error
    return survey.tools


def _opening_length(chat: ChatTemplate, entry: Survey) -> int:
    """Return the tokens of the shortest possible prompt under a harness."""
    try:
        return len(chat.render(entry.harness.opening([{"role": "user", "content": "?"}]), entry.tools))
    except Exception as error:  # A template raises whatever its author chose.
        raise UsageError(f"the chat template cannot render the harness {entry.harness.name}: {error}") from error


def _render_nothing(task: Task) -> list[int]:
    return []


def _with_absent_columns(source: SourceSpec, dataset: Dataset) -> Dataset:
    """Give all tasks the same columns, if a reward function may be in TRL's form."""
    if all(function in BUILT_INS for function in source.reward.functions.values()):
        return dataset
    tasks = with_absent_columns(dataset.train + dataset.validation, source.data)
    return replace(dataset, train=tasks[: len(dataset.train)], validation=tasks[len(dataset.train) :])


def _require_scorers(reward: RewardConfig, dataset: Dataset) -> None:
    """Under reward.fn=verl, refuse tasks whose data_source has no scorer."""
    if VERL in reward.functions.values():
        from verl_lite.compat.verl.scorers import require_scorers  # math-verify takes a second to import.

        require_scorers(task.data_source or task.source for task in (*dataset.train, *dataset.validation))


def _warn_of_missing_answers(tasks: list[Task]) -> None:
    if all(task.answer is None for task in tasks):
        log.warning("No task has an answer, so a reward for one reply gets ground_truth=None. See data.answer_key.")
        return
    blank = [task for task in tasks if is_blank(task.answer)]
    if blank:
        first = blank[0].headline
        log.warning("%d of %d tasks have an empty answer or none. The first asks %.80r", len(blank), len(tasks), first)
