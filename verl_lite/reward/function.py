"""The seam for reward functions: what reward.fn may name, what it gets, and what its result means.

A function in verl's form scores one reply. One in TRL's form scores a batch, for which see trl_call.py.
"""

import inspect
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from verl_lite.chat.markup import answer_of
from verl_lite.config.schema import RewardConfig
from verl_lite.core.errors import UsageError
from verl_lite.core.plugins import describe_error, load_choice
from verl_lite.core.seeds import derive_seed
from verl_lite.core.task import Task
from verl_lite.core.trajectory import Sequence

VERL = "verl"
# The functions that compare a reply with its task's answer. They are loaded as a user's function is.
BUILT_INS = {
    "math": "verl_lite.reward.math.answer:grade",
    VERL: "verl_lite.compat.verl.scorers:grade",
}
MODEL = "model"  # This one is not in the table, because it is built from the keys under reward.model.

_VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_ARGUMENTS = (*_VERL_ARGUMENTS, "answer_str", "episode")
# The form of a function shows in how it takes the reply. The other names may as well be columns of a TRL dataset.
_REPLY_ARGUMENTS = ("solution_str", "answer_str", "episode")
_BATCH_ARGUMENTS = ("prompts", "completions", "completion_ids")


@dataclass(frozen=True)
class Signature:
    """How a reward function is called."""

    is_async: bool
    takes_batch: bool  # Whether it is in TRL's form, and so gets a group of replies and returns a list.
    takes_any: bool  # Whether it has **kwargs.
    declared: tuple[str, ...]  # its parameters, without those that reward.kwargs gives
    required: tuple[str, ...]  # those among them that have no default

    def taken(self, offered: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments that the function gets. In verl's form, **kwargs stands for the four of verl."""
        undeclared = offered if self.takes_batch else _VERL_ARGUMENTS
        names = {*self.declared, *undeclared} if self.takes_any else self.declared
        return {name: value for name, value in offered.items() if name in names}


class RewardFunction:
    """One function of reward.fn, with its reward.kwargs."""

    def __init__(self, config: RewardConfig) -> None:
        self._function, self._kwargs = _built(_load(config), config)
        self.signature = _signature_of(self._function, self._kwargs)

        if self.signature.takes_batch:  # Any parameter may be a column of the data.
            arguments = dict.fromkeys(self.signature.declared)
            given = "TRL's arguments and the data's columns"
        else:
            arguments = self.signature.taken(dict.fromkeys(_ARGUMENTS))
            given = ", ".join(_ARGUMENTS)
        try:
            inspect.signature(self._function).bind(**arguments, **self._kwargs)
        except TypeError as error:
            raise UsageError(
                f"reward.fn: cannot call {config.fn}: {error}. It is called by keyword, "
                f"with those of {given} that it declares and with reward.kwargs"
            ) from None

    def __call__(self, offered: dict[str, Any]) -> Any:
        return self._function(**(self.signature.taken(offered) | self._kwargs))


def arguments_for(task: Task, sequence: Sequence) -> dict[str, Any]:
    """Return the value of every argument that a reward function may declare."""
    tool_rewards = {} if sequence.tool_rewards is None else {"tool_rewards": list(sequence.tool_rewards)}
    return {
        "data_source": task.data_source or task.source,
        "solution_str": sequence.response,
        "ground_truth": task.answer,
        "extra_info": task.extra_info | tool_rewards,
        "answer_str": answer_of(sequence.messages[-1]["content"]) if sequence.turns else "",
        "episode": sequence,
    }


def read_result(result: object) -> tuple[float, dict[str, float]]:
    """Return the score in a function's result, and a dict's other numbers. Raise ValueError without a finite score."""
    fields = result if isinstance(result, Mapping) else {"score": result}
    numbers = {}
    for name, value in fields.items():
        number = finite_number(value)
        if number is not None:
            numbers[str(name)] = number
    if "score" not in numbers:
        raise ValueError(f"the function returned {result!r:.200}, not a finite number or a dict with such a score")
    score = numbers.pop("score")
    return score, numbers


def answer_id_of(result: object) -> int | None:
    """Return a hash of the answer that a function's result has as `pred`. The text itself stays with the episode."""
    answer = result.get("pred") if isinstance(result, Mapping) else None
    return None if answer is None else derive_seed("answer", ascii(answer))


def is_users_function(config: RewardConfig) -> bool:
    """Return whether `reward.fn` is a user's own function, and neither a built-in nor a reward model."""
    return config.fn not in (*BUILT_INS, MODEL)


def _load(config: RewardConfig) -> Callable[..., Any]:
    if config.fn == MODEL:
        from verl_lite.reward.model import RewardModel  # It imports torch, which the other rewards can do without.

        return RewardModel(config.model)
    return load_choice(str(config.fn), "reward.fn", BUILT_INS)


def _built(named: Callable[..., Any], config: RewardConfig) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Return the reward function and its further arguments. A class or a factory takes them instead, and is called.

    A factory is a function that has settings, takes nothing of a reply, and returns a function.
    """
    signature = _signature_of(named, given={})
    takes_reply = bool({*signature.declared} & {*_ARGUMENTS, *_BATCH_ARGUMENTS})
    may_be_factory = signature.declared and not (signature.takes_any or signature.is_async)
    lacks_settings = not set(signature.required) <= config.kwargs.keys()
    if takes_reply or not (inspect.isclass(named) or may_be_factory):
        return named, config.kwargs
    if lacks_settings:  # The check of the signature names what is missing.
        return named, config.kwargs
    try:
        made = named(**config.kwargs)
    except Exception as error:
        raise UsageError(f"reward.fn: calling {config.fn} failed with {describe_error(error)}") from error
    return (made, {}) if callable(made) else (named, config.kwargs)


def _signature_of(function: Callable[..., Any], given: Collection[str]) -> Signature:
    """Describe a function. `given` are the names in its reward.kwargs."""
    parameters = inspect.signature(function).parameters.values()
    by_keyword = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    declared = {each.name: each for each in by_keyword if each.name not in given}
    takes_one_reply = any(name in declared for name in _REPLY_ARGUMENTS)
    return Signature(
        is_async=inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__),
        takes_batch=not takes_one_reply and any(name in declared for name in _BATCH_ARGUMENTS),
        takes_any=any(each.kind is each.VAR_KEYWORD for each in parameters),
        declared=tuple(declared),
        required=tuple(name for name, each in declared.items() if each.default is each.empty),
    )


def finite_number(value: Any) -> float | None:
    """Return the value as a float, or None if it is not a finite number. Text is no number, even if it spells one."""
    if isinstance(value, str | bytes):
        return None
    try:
        return float(value) if math.isfinite(value) else None
    except (TypeError, ValueError, OverflowError):
        return None
