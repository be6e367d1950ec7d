"""A group of episodes as the batch that TRL's GRPOTrainer would give a reward function."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from verl_lite.chat.messages import split_prefill
from verl_lite.config.schema import TaskDataConfig
from verl_lite.core.task import Task
from verl_lite.core.trajectory import Message, Sequence

Text = str | list[Message]  # TRL calls a dataset of the first kind standard, and one of the second conversational.


class TrainerState:
    """What a reward function gets as `trainer_state`. A field of TRL's that has no value here raises an error."""

    def __init__(self, global_step: int, max_steps: int | None) -> None:
        self.global_step = global_step
        if max_steps:
            self.max_steps = max_steps

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"trainer_state has no {name}. It has global_step, and in training max_steps")


@dataclass(frozen=True)
class Batch:
    """The replies to one task, in TRL's terms."""

    prompt: Text
    columns: dict[str, Any]  # the rest of the task's row
    completions: list[Text]
    completion_ids: list[list[int]] | None  # None if the replies came as text, from a file or an endpoint
    trainer_state: TrainerState

    def __len__(self) -> int:
        return len(self.completions)

    def only(self, members: list[int]) -> "Batch":
        """Return the batch of the replies with these indices."""
        ids = self.completion_ids and [self.completion_ids[member] for member in members]
        return replace(self, completions=[self.completions[member] for member in members], completion_ids=ids)


def batch_of(task: Task, sequences: list[Sequence], data: TaskDataConfig, max_steps: int | None) -> Batch:
    """Return the batch of a task's episodes. `data` says under which names the task's row had its fields."""
    has_tokens = any(sequence.contexts for sequence in sequences)
    return Batch(
        prompt=_prompt(task),
        columns=columns_of(task, data),
        completions=[_completion(task, sequence) for sequence in sequences],
        completion_ids=[_completion_ids(sequence) for sequence in sequences] if has_tokens else None,
        trainer_state=TrainerState(_newest_version(sequences), max_steps),
    )


def columns_of(task: Task, data: TaskDataConfig) -> dict[str, Any]:
    """Return the task's row. The columns that the task took for its own fields get their names back."""
    columns: dict[str, Any] = {"data_source": task.data_source or task.source, "extra_info": task.extra_info}
    if task.answer is not None:
        columns["reward_model"] = {"ground_truth": task.answer}
        columns[data.answer_key or "answer"] = task.answer
    if data.prompt_key != "prompt":
        columns[data.prompt_key] = _prompt(task)
    return dict.fromkeys(task.absent_columns) | columns | task.extra_info


def with_absent_columns(tasks: list[Task], data: TaskDataConfig) -> list[Task]:
    """Tell each task which columns only the others have. In TRL's datasets, a row has None in those."""
    names = {name for task in tasks for name in columns_of(task, data)}
    told = []
    for task in tasks:
        absent = names - columns_of(task, data).keys()
        told.append(replace(task, absent_columns=tuple(absent)) if absent else task)
    return told


def completion_messages(task: Task, sequence: Sequence) -> list[Message]:
    """Return the messages from the model's first reply on.

    A lone reply keeps its reasoning in its content, as in TRL, which parses replies only where there are tools.
    """
    has_tools = any(conversation.tools for conversation in sequence.conversations)
    if sequence.turns <= 1 and not has_tools:
        return [{"role": "assistant", "content": _written_text(task, sequence)}]
    prompt, _ = split_prefill(task.prompt)
    examples = len(_replies_in(prompt))
    replies = _replies_in(sequence.messages)
    if not replies:
        return [{"role": "assistant", "content": ""}]
    # An agent program may have sent a history of its own, without the prompt's examples.
    first_reply = replies[min(examples, len(replies) - 1)]
    return list(sequence.messages[first_reply:])


def _prompt(task: Task) -> Text:
    return task.text_prompt or task.prompt


def _completion(task: Task, sequence: Sequence) -> Text:
    return _written_text(task, sequence) if task.text_prompt else completion_messages(task, sequence)


def _written_text(task: Task, sequence: Sequence) -> str:
    """Return the model's last reply without its prefill, which TRL counts as a part of the prompt."""
    _, prefill = split_prefill(task.prompt)
    return sequence.response.removeprefix(prefill)


def _replies_in(messages: Iterable[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message["role"] == "assistant"]


def _completion_ids(sequence: Sequence) -> list[int]:
    """Return the ids that follow the prompt, with the stop tokens and the tools' results, as in TRL."""
    segments = [segment for context in sequence.contexts for segment in context.segments[1:]]
    return [token_id for segment in segments for token_id in segment.token_ids.tolist()]


def _newest_version(sequences: list[Sequence]) -> int:
    """Return how many steps had been trained when the last token was sampled, which is TRL's global_step."""
    turns = [turn for sequence in sequences for context in sequence.contexts for turn in context.turns()]
    return max((int(turn.versions.max()) for turn in turns if len(turn.versions)), default=0)
