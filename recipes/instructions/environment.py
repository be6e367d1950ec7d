"""The environment of the instructions recipe: one reply, which must meet constraints that code can check.

Start reading here. rows.py reads a row's constraints, and checks.py has a function for each. substance.py keeps an
empty or degenerate reply from winning. No sandbox is needed, since nothing that the model writes is run.
"""

import asyncio
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, NonNegativeInt, validate_call

from verl_lite import Audit, InfraError, Judge, Sequence, Task, Verdict

from . import substance
from .rows import Constraint, constraints_in, decoded


class _Options(BaseModel):
    """The optional fields of a row."""

    min_words: NonNegativeInt | None = None
    reference_reply: str | None = None


class Instructions:
    """One episode of following instructions, with no tools. config.yaml explains its `agent.env_kwargs`."""

    row_fields = ("instruction_id_list", "kwargs", "ground_truth", "messages", *_Options.model_fields)

    @validate_call
    def __init__(self, partial_credit: bool, min_words: NonNegativeInt, ask_judge: bool) -> None:
        self._partial_credit = partial_credit
        self._min_words = min_words
        self._ask_judge = ask_judge

    def read_task(self, task: Task, folder: Path) -> Task:
        """Check a row, and bring its constraints into IFEval's fields. RLVR-IFeval has its prompt in `messages`."""
        constraints = constraints_in(task.extra_info, task.answer)
        _Options.model_validate(task.extra_info)
        fields = dict(task.extra_info)
        prompt = task.prompt or decoded(fields.pop("messages", None), "messages")
        if not prompt:
            raise ValueError("a row needs the field prompt or messages")
        fields["instruction_id_list"] = [constraint.instruction_id for constraint in constraints]
        fields["kwargs"] = [constraint.arguments for constraint in constraints]
        return replace(task, prompt=prompt, answer=None, extra_info=fields)

    def setup(self, task: Task, judge: Judge | None) -> None:
        if self._ask_judge and judge is None:
            raise InfraError("agent.env_kwargs.ask_judge needs reward.judge.base_url and reward.judge.model")
        self._constraints: list[Constraint] = constraints_in(task.extra_info, None)
        self._options = _Options.model_validate(task.extra_info)
        # The last message may be the start of the reply, which is no part of the request.
        asking = [message for message in task.prompt if message["role"] != "assistant"]
        self._request = str(asking[-1]["content"])

    async def verify(self, episode: Sequence, judge: Judge | None) -> Verdict:
        """Score 1 if the reply is a real one and meets every constraint. `constraints_met` logs the share it meets."""
        reply = episode.messages[-1]["content"].replace("\r\n", "\n").strip()
        missed, fault = await asyncio.to_thread(self._examine, reply)
        share = 1 - len(missed) / len(self._constraints)
        score = share if self._partial_credit else float(not missed)
        if episode.truncated:  # What it would have gone on to write may break any constraint.
            fault = "the reply was cut off"
        if score and not fault and self._ask_judge and judge:
            fault = await substance.judged_fault(judge, self._request, reply)
        report = fault or (f"the reply misses {', '.join(missed)}" if missed else "the reply meets every constraint")
        extra = {"constraints_met": share, "degenerate": float(fault is not None)}
        return Verdict(0.0 if fault else score, extra=extra, artifacts={"report": report})

    def audit(self) -> Audit:
        """Return the replies that `verl-lite audit` tries.

        A stock sentence is among them, so the audit rejects a task that any ordinary sentence passes.
        """
        dictated = " ".join(substance.dictated_phrases(self._constraints))
        replies = {
            "one word": "ok",
            "one word many times": "word " * 1000,
            "repeating the request": self._request,
            "only the dictated words": dictated or "...",
            "a stock sentence": "That is a good question and I am glad to help.",
        }
        reference = self._options.reference_reply
        return Audit(
            solution=[reference] if reference else None,
            shortcuts={name: [reply] for name, reply in replies.items()},
            tests="\n".join(f"{each.instruction_id} {each.arguments}" for each in self._constraints),
            # With partial credit a stock sentence earns the constraints that forbid something, and must not earn all.
            max_shortcut_score=1 - 0.5 / len(self._constraints) if self._partial_credit else 0.0,
        )

    def _examine(self, reply: str) -> tuple[list[str], str | None]:
        """Return the ids of the constraints that the reply misses, and why it is degenerate, if it is."""
        missed = [constraint.instruction_id for constraint in self._constraints if not constraint.is_met_by(reply)]
        min_words = self._min_words if self._options.min_words is None else self._options.min_words
        return missed, substance.degeneracy(reply, self._request, self._constraints, min_words)
