"""Repeats each question that the general recipe asks its judge, to find the rubric items that are judged unsteadily."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from verl_lite.core.errors import InfraError
from verl_lite.reward.grading.judge import Answer, Judge

JUDGEMENTS = 4  # of each episode


@dataclass(frozen=True)
class Vote:
    """One judgement of one rubric item."""

    met: bool
    reason: str


@dataclass
class Ballot:
    """What the judge said during one episode."""

    votes: dict[str, list[Vote]] = field(default_factory=lambda: defaultdict(list))  # by the item's id
    errors: list[InfraError] = field(default_factory=list)

    def split_items(self) -> list[str]:
        """Return the items on which the judgements disagree."""
        return [item for item, votes in self.votes.items() if len({vote.met for vote in votes}) > 1]


class Jury(Judge):
    """Stands where the recipe's judge would, so that the repeated question is the very one that training will ask."""

    def __init__(self, judge: Judge) -> None:
        """It has no connection of its own, and passes every question on to `judge`."""
        self.usage = Counter()
        self.while_waiting = contextlib.nullcontext
        self.ballot = Ballot()
        self._judge = judge

    async def ask(self, instructions: str, data: Mapping[str, Any], answer: type[Answer], **options: Any) -> Answer:
        """Note every judgement in the ballot, and return the first."""
        questions = [self._judge.ask(instructions, data, answer, **options) for _ in range(JUDGEMENTS)]
        with self.while_waiting():
            results = await asyncio.gather(*questions, return_exceptions=True)
        judgements = []
        for result in results:
            if isinstance(result, BaseException):
                self.ballot.errors.append(InfraError(str(result)))
                raise result
            judgements.append(result)
            for verdict in result.model_dump()["answers"]:
                self.ballot.votes[verdict["id"]].append(Vote(verdict["met"], verdict["reason"]))
        return judgements[0]

    async def close(self) -> None:
        await self._judge.close()
