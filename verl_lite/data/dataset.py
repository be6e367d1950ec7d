"""The training and validation tasks of a run."""

import hashlib
import json
import logging
import random
from collections.abc import Callable
from dataclasses import dataclass

from verl_lite.config.schema import DataConfig
from verl_lite.data.files import read_rows
from verl_lite.data.task import Task, parse_task
from verl_lite.errors import UsageError
from verl_lite.seeds import derive_seed
from verl_lite.trajectory import Message

log = logging.getLogger(__name__)
Render = Callable[[list[Message]], list[int]]


@dataclass(frozen=True)
class Dataset:
    train: list[Task]
    validation: list[Task]
    longest_prompt: int

    def fingerprint(self) -> str:
        """Changes when a position in `train` no longer means the same task."""
        digest = hashlib.sha256()
        for task in self.train:
            digest.update(json.dumps([task.prompt, task.answer, task.source], default=str, sort_keys=True).encode())
        return digest.hexdigest()


def load_dataset(config: DataConfig, render: Render, seed: int, *, needs_answer: bool) -> Dataset:
    train, longest = _load(config.train_files, "data.train_files", config, render, needs_answer)
    validation: list[Task] = []
    if config.val_files:
        validation, longest_held_out = _load(config.val_files, "data.val_files", config, render, needs_answer)
        longest = max(longest, longest_held_out)
    elif config.val_fraction:
        train, validation = _hold_out(train, config.val_fraction, seed)
    return Dataset(train, validation, longest)


def first_task(config: DataConfig, *, needs_answer: bool) -> Task:
    for spec in config.train_files:
        for place, row in read_rows(spec, "data.train_files"):
            return parse_task(row, place, config, needs_answer=needs_answer)
    raise UsageError(f"data.train_files: there are no rows in {', '.join(config.train_files)}")


def _load(specs: list[str], key: str, config: DataConfig, render: Render, needs_answer: bool) -> tuple[list[Task], int]:
    tasks, too_long, longest = [], [], 0
    for spec in specs:
        for place, row in read_rows(spec, key):
            task = parse_task(row, place, config, needs_answer=needs_answer)
            try:
                length = len(render(task.prompt))
            except Exception as error:  # a template raises what its author chose
                raise UsageError(f"{place}: the chat template cannot render {config.prompt_key}: {error}") from error
            if length > config.max_prompt_length:
                too_long.append((length, place))
            else:
                tasks.append(task)
                longest = max(longest, length)
    if too_long:
        length, place = max(too_long)
        report = (
            f"{key}: {len(too_long)} of {len(too_long) + len(tasks)} prompts are longer than "
            f"data.max_prompt_length={config.max_prompt_length}; the longest has {length} tokens ({place})"
        )
        if not tasks:
            raise UsageError(report)
        log.warning("%s. They are left out.", report)
    if not tasks:
        raise UsageError(f"{key}: there are no rows in {', '.join(specs)}")
    return tasks, longest


def _hold_out(tasks: list[Task], fraction: float, seed: int) -> tuple[list[Task], list[Task]]:
    count = max(1, round(fraction * len(tasks)))
    if count >= len(tasks):
        raise UsageError(f"data.val_fraction={fraction} leaves none of the {len(tasks)} tasks for training")
    held_out = set(random.Random(derive_seed(seed, "hold out")).sample(range(len(tasks)), count))
    return [task for i, task in enumerate(tasks) if i not in held_out], [tasks[i] for i in sorted(held_out)]
