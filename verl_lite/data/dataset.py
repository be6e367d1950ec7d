"""Reads and measures the training and validation tasks of a run."""

import contextlib
import hashlib
import itertools
import json
import logging
import math
import random
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from verl_lite.config.schema import TaskDataConfig
from verl_lite.core.errors import UsageError
from verl_lite.core.images import images_of
from verl_lite.core.limits import TEXT_LIMIT, TextTooLong, is_deeper
from verl_lite.core.plugins import is_plugin
from verl_lite.core.task import Task, task_key
from verl_lite.data.adapting import Adapt, adapted_task
from verl_lite.data.chat_columns import offered_tools, refuse_row_template_kwargs, with_system_column
from verl_lite.data.columns import Columns
from verl_lite.data.files import ENVIRONMENT_SCHEME, read_rows
from verl_lite.data.messages import require_continuable
from verl_lite.data.split import hold_out, prompt_of
from verl_lite.data.task import Row, beside_keys, parse_task
from verl_lite.data.transcripts import TranscriptReader
from verl_lite.data.values import MAX_DEPTH, TOO_DEEP

log = logging.getLogger(__name__)
T = TypeVar("T")
Render = Callable[[Task], list[int]]  # gives the token ids of a task's prompt
Count = Callable[[list[Task]], list[int]]  # gives the lengths of what Render would give, but faster
_Measured = tuple[str, Task, int]  # a task with its place and its length in tokens

_BATCH = 512  # tasks that are measured at once
_OVERSIZED = 2**62  # stands for the length of a text that is too large to be tokenised


@dataclass(frozen=True)
class Dataset:
    """The tasks of a run or of one source, in memory, with what was learned of their lengths."""

    train: list[Task]
    validation: list[Task]
    longest_prompt: int  # tokens, of the tasks from the training files
    has_images: bool = False  # in a prompt, as a tool declares, or from an agent program
    # These two are by the key that gave the tasks, such as "data.train_files", before val_fraction splits them.
    prompt_lengths: dict[str, list[int]] = field(default_factory=dict)  # tokens of each task that can be played
    too_long: dict[str, int] = field(default_factory=dict)  # training leaves these out, and validation fails them
    longest_validation: int = 0  # tokens, of the tasks that data.max_prompt_length does not limit
    held_out: frozenset[Hashable] = frozenset()  # the prompts that val_fraction took
    shared_prompts: int = 0  # validation tasks whose prompt is also trained on

    def examples(self) -> list[Task]:
        """Return one training task and one validation task of each source."""
        by_source = [{task.source: task for task in tasks} for tasks in (self.train, self.validation)]
        return [task for examples in by_source for task in examples.values()]

    def fingerprint(self) -> str:
        """Return a digest that changes when a position in `train` no longer means the same task."""
        digest = hashlib.sha256()
        for task in self.train:
            question = task.prompt or task.extra_info  # An environment may make the prompt from the other fields.
            digest.update(json.dumps([question, task.answer, task.source], default=str, sort_keys=True).encode())
        return digest.hexdigest()


@dataclass(frozen=True)
class TaskReader:
    """Reads the tasks of one source of a mix, or of the top-level files."""

    config: TaskDataConfig
    needs_answer: bool
    source: str | None = None  # its name in the mix
    adapt: Adapt | None = None  # if the environment reads its rows itself
    transcripts: TranscriptReader | None = None  # if the rows are whole conversations
    has_environment: bool = False
    has_first_message: bool = False  # The environment opens each episode, so a row needs no prompt.
    environment_method: Callable[[str], Callable[..., Any]] | None = None  # It finds the method of env:METHOD.

    def load(
        self,
        render: Render,
        seed: int,
        count: Count | None = None,
        *,
        positions: int | None = None,
        evaluates_train: bool = False,
    ) -> Dataset:
        """Read and measure the tasks. Training leaves out those that are too long, and validation keeps all.

        `positions` is the model's context length. With `evaluates_train`, the training files are only evaluated.
        """
        config = self.config
        train: list[Task] = []
        validation: list[Task] = []
        lengths: dict[str, list[int]] = {}
        too_long: dict[str, int] = {}
        longest_prompt = 0
        longest_validation = 0
        if config.train_files:
            key = self._files_key(validation=False)
            measured = self._measured(render, count, validation=False)
            if evaluates_train:
                train, lengths[key], too_long[key] = self._keep_all(measured, key, positions)
                longest_validation = max(lengths[key])
            else:
                train, lengths[key], too_long[key] = self._keep_short(measured, key)
                longest_prompt = max(lengths[key])
        if config.val_files:
            key = self._files_key(validation=True)
            measured = self._measured(render, count, validation=True)
            validation, lengths[key], too_long[key] = self._keep_all(measured, key, positions)
            longest_validation = max(longest_validation, *lengths[key])
        held_out: frozenset[Hashable] = frozenset()
        if config.val_fraction and not config.val_files:
            train, validation, held_out = hold_out(
                train, config.val_fraction, seed, self.prompt_of, has_environment=self.has_environment
            )
            validation = _sample(validation, config.val_max_samples, shuffle=config.shuffle)
        return Dataset(
            train,
            validation,
            longest_prompt,
            prompt_lengths=lengths,
            too_long=too_long,
            longest_validation=longest_validation,
            held_out=held_out,
        )

    def prompt_of(self, task: Task) -> Hashable:
        """Return what makes two tasks the same question."""
        return prompt_of(task, is_transcript=bool(self.transcripts))

    def tasks(self) -> Iterator[Task]:
        """Yield the training tasks, or the validation tasks if there are none, lazily and without measuring them."""
        return (task for _, task in self._admitted_tasks(validation=not self.config.train_files))

    def parse(self, row: Row, place: str, *, needs_prompt: bool = True) -> Task:
        """Make a task of one row, with the system prompt and the tools that its other columns hold."""
        config = self.config
        # A column that the user has named is still required, or a misspelt name would drop every prompt.
        may_lack_prompt = self.has_first_message and config.prompt_key == "prompt"
        if self.adapt:
            task = adapted_task(row, place, config, self.adapt, needs_prompt=not may_lack_prompt)
        else:
            needs_prompt = needs_prompt and not may_lack_prompt
            task = parse_task(row, place, config, needs_answer=self.needs_answer, needs_prompt=needs_prompt)
        if not task.prompt:
            return task
        others = beside_keys(row, config)
        refuse_row_template_kwargs(others, place, config.apply_chat_template_kwargs)
        prompt = with_system_column(task.prompt, others, place)
        require_continuable(prompt, f"{place}: the field {config.prompt_key}")
        # An environment may read something else than schemas from the column, such as the names of its tools.
        tools = task.tools or offered_tools(others, place, config.tools_key, strict=not self.has_environment) or None
        is_unchanged = prompt is task.prompt and tools is task.tools
        return task if is_unchanged else replace(task, prompt=prompt, tools=tools)

    def _files_key(self, *, validation: bool) -> str:
        if self.source:
            return f"data.sources.{self.source}.{'val_files' if validation else 'files'}"
        return "data.val_files" if validation else "data.train_files"

    def _tasks(self, *, validation: bool) -> Iterator[tuple[str, Task]]:
        """Yield every task of the files, with its place."""
        config = self.config
        key = self._files_key(validation=validation)
        specs = config.val_files if validation else config.train_files
        if self.transcripts:
            columns = Columns.of([config], config.messages_key, others=[config.tools_key])
        else:
            columns = Columns.of([config])
        every_spec = [*config.train_files, *config.val_files]
        if config.task_kwargs and not any(map(_names_function, every_spec)):
            raise UsageError(
                f"data.task_kwargs are for a function that returns rows, and {key} names only files. "
                "Use a recipe that has no such arguments, such as code in place of code_ladder"
            )
        has_tasks = False
        for spec in specs:
            method = None
            if spec.startswith(ENVIRONMENT_SCHEME) and self.environment_method:
                method = self.environment_method(spec.removeprefix(ENVIRONMENT_SCHEME))
            is_function = _names_function(spec)  # The readers of files check the depth themselves.
            rows = read_rows(spec, key, columns, validation=validation, function=method, arguments=config.task_kwargs)
            for place, row in rows:
                if is_function and is_deeper(row, MAX_DEPTH):
                    raise UsageError(f"{place}: {TOO_DEEP}")
                tasks = self.transcripts.tasks(row, place) if self.transcripts else [self.parse(row, place)]
                for task in tasks:
                    if self.source and self.source != task.source:
                        task = replace(task, source=self.source, data_source=task.source)
                    has_tasks = True
                    yield place, task
        if not has_tasks:
            raise UsageError(f"{key}: there are no rows in {', '.join(specs)}")

    def _admitted_tasks(self, *, validation: bool) -> Iterator[tuple[str, Task]]:
        """Yield the tasks that data.admitted and data.blocked leave. Those lists do not apply to validation."""
        config = self.config
        if validation or not (config.admitted or config.blocked):
            yield from self._tasks(validation=validation)
            return
        admitted = _listed_task_keys(config.admitted, "data.admitted")
        blocked = _listed_task_keys(config.blocked, "data.blocked")
        total = 0
        kept = 0
        for place, task in self._tasks(validation=False):
            total += 1
            digest = task_key(task)
            is_admitted = digest in admitted or not config.admitted
            if is_admitted and digest not in blocked:
                kept += 1
                yield place, task
        key = self._files_key(validation=False)
        if not kept:
            raise UsageError(
                f"{key}: data.admitted and data.blocked leave no task. A changed one must be audited again"
            )
        log.info("%s: data.admitted and data.blocked leave %d of %d tasks.", key, kept, total)

    def _measured(self, render: Render, count: Count | None, *, validation: bool) -> Iterator[_Measured]:
        config = self.config
        tasks = self._admitted_tasks(validation=validation)
        most = config.val_max_samples if validation else config.train_max_samples
        if most and most > 0:
            tasks = iter(_sample(list(tasks), most, shuffle=config.shuffle))
        kept_tokens = config.kept_prompt_tokens
        cut_count = 0
        while batch := list(itertools.islice(tasks, _BATCH)):
            for (place, task), length in zip(batch, self._lengths(batch, render, count), strict=True):
                if kept_tokens and kept_tokens < length < _OVERSIZED and not images_of(task.prompt):
                    length = kept_tokens
                    cut_count += 1
                yield place, task, length
        if cut_count:
            key = self._files_key(validation=validation)
            log.warning("%s: %d prompts lose their start, to fit data.max_prompt_length.", key, cut_count)

    @property
    def _has_whole_transcripts(self) -> bool:
        """Whether a task is a whole transcript, to which the model adds nothing."""
        return bool(self.transcripts and not self.transcripts.as_prefixes)

    def _keep_short(self, measured: Iterator[_Measured], key: str) -> tuple[list[Task], list[int], int]:
        """Return the tasks that fit the config's limit, their lengths, and how many do not."""
        limit = self.config.max_prompt_length
        keys = "data.max_prompt_length"
        if self._has_whole_transcripts:
            limit += self.config.max_response_length
            keys += " + data.max_response_length"
        tasks = []
        lengths = []
        too_long = []
        for place, task, length in measured:
            if length > limit:
                too_long.append((length, place))
            else:
                tasks.append(task)
                lengths.append(length)
        self._report(key, too_long, len(lengths), f"are longer than {keys}={limit}", "They are left out")
        return tasks, lengths, len(too_long)

    def _keep_all(
        self, measured: Iterator[_Measured], key: str, positions: int | None
    ) -> tuple[list[Task], list[int], int]:
        """Return all tasks, the lengths of those that the model can take, and how many it cannot."""
        tasks = []
        lengths = []
        too_long = []
        limit = positions or math.inf
        for place, task, length in measured:
            tasks.append(task)
            needed = length if self._has_whole_transcripts else length + 1  # A reply has at least one token.
            if needed > limit or length == _OVERSIZED:
                too_long.append((length, place))
            else:
                lengths.append(length)
        fault = f"do not fit the model's {positions} positions" if positions else "are too large"
        self._report(key, too_long, len(lengths), fault, "They cannot be played, and count as failed")
        return tasks, lengths, len(too_long)

    def _report(self, key: str, too_long: list[tuple[int, str]], fitting: int, fault: str, consequence: str) -> None:
        """Say how many tasks are too long, and refuse the files if all are."""
        if not too_long:
            return
        length, place = max(too_long)
        what = "transcripts" if self._has_whole_transcripts else "prompts"
        size = f"is larger than {TEXT_LIMIT}" if length == _OVERSIZED else f"has {length} tokens"
        report = f"{key}: {len(too_long)} of {len(too_long) + fitting} {what} {fault}; the longest {size} ({place})"
        if not fitting:
            raise UsageError(report)
        log.warning("%s. %s.", report, consequence)

    def _lengths(self, batch: list[tuple[str, Task]], render: Render, count: Count | None) -> list[int]:
        if count:
            with contextlib.suppress(Exception):  # The loop below then finds the row that is at fault.
                return count([task for _, task in batch])
        lengths = []
        for place, task in batch:
            try:
                lengths.append(len(render(task)))
            except TextTooLong:
                lengths.append(_OVERSIZED)
            except Exception as error:  # A template raises whatever its author chose.
                column = self.config.messages_key if self.transcripts else self.config.prompt_key
                raise UsageError(f"{place}: the chat template cannot render {column}: {error}") from error
        return lengths


def _sample(items: list[T], most: int | None, *, shuffle: bool) -> list[T]:
    """Return at most so many items, in their order. The choice is the same in every run, so that scores compare."""
    if most is None or not 0 < most < len(items):
        return items
    chosen = random.Random(0).sample(range(len(items)), most) if shuffle else range(most)
    return [items[index] for index in sorted(chosen)]


def _names_function(spec: str) -> bool:
    """Return whether an entry of the training or validation files is a function or a method of the environment."""
    return spec.startswith(ENVIRONMENT_SCHEME) or is_plugin(spec)


def _listed_task_keys(specs: list[str], key: str) -> set[str]:
    """Return the task keys in the lists that `verl-lite audit` wrote."""
    task_keys = set()
    for spec in specs:
        for place, row in read_rows(spec, key):
            if not isinstance(row.get("task"), str):
                raise UsageError(f"{place}: the field task is missing or is not text; `verl-lite audit` writes it")
            task_keys.add(row["task"])
    return task_keys
