"""Plays one episode against an engine."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

import numpy as np

from verl_lite.agent.chat import Chat
from verl_lite.data.task import Task
from verl_lite.rollout.protocol import Completion, Request, Sampling
from verl_lite.trajectory import Context, Sampled, Segment, Sequence

Generate = Callable[[Request], Awaitable[Completion]]


@dataclass(frozen=True)
class Agent:
    chat: Chat
    generate: Generate
    sampling: Sampling
    max_response_length: int

    async def play(self, task: Task, seed: int, wave: int = 1) -> Sequence:
        prompt = np.array(self.chat.render(task.prompt), np.int32)
        request = Request(prompt, self.max_response_length, self.chat.stop_ids, self.sampling, seed, wave)
        turn = await complete_turn(self.generate, request)
        reply = {"role": "assistant", "content": self.chat.decode(turn.token_ids.tolist())}
        context = Context((Segment(prompt), Segment(turn.token_ids, turn.sampled)))
        return Sequence((*task.prompt, reply), (context,), truncated=turn.reason == "length")


async def complete_turn(generate: Generate, request: Request) -> Completion:
    """Partial rollout: resubmits after each abort, with the tokens so far and the rest of the budget."""
    parts: list[Completion] = []
    while True:
        parts.append(part := await generate(request))
        if part.reason != "abort":
            token_ids = np.concatenate([part.token_ids for part in parts])
            return Completion(token_ids, Sampled.concat([part.sampled for part in parts]), part.reason)
        request = replace(
            request,
            token_ids=np.concatenate([request.token_ids, part.token_ids]),
            max_tokens=request.max_tokens - len(part.token_ids),
            wave=1,
        )
