"""An episode as a judge sees it."""

import json
from typing import Any

from verl_lite.agent.loop import cut
from verl_lite.agent.markup import split_reasoning
from verl_lite.trajectory import Message, Sequence


def transcript(sequence: Sequence, max_chars: int) -> dict[str, Any]:
    """Without the model's reasoning, which nothing should reward. The longest texts are cut first."""
    steps = []
    for messages in [conversation.messages for conversation in sequence.conversations] or [sequence.messages]:
        first = next((i for i, message in enumerate(messages) if message["role"] == "assistant"), len(messages))
        steps += [step for message in messages[first:] for step in _steps(message)]
    artifacts = {name: text for name, text in sequence.artifacts.items() if isinstance(text, str)}
    size = _fair_size([*(len(text) for _, text in steps), *map(len, artifacts.values())], max_chars)
    return {
        "steps": [{kind: cut(text, size)} for kind, text in steps],
        "artifacts": {name: cut(text, size) for name, text in artifacts.items()},
    }


def quotes(shown: dict[str, Any], evidence: str) -> bool:
    """Whether `evidence` is in what the model wrote or left behind, apart from white space."""
    own = [text for step in shown["steps"] for kind, text in step.items() if kind.startswith("model")]
    wanted = "".join(evidence.split())
    return bool(wanted) and any(wanted in "".join(text.split()) for text in [*own, *shown["artifacts"].values()])


def _steps(message: Message) -> list[tuple[str, str]]:
    if message["role"] != "assistant":
        return [(message["role"], message["content"])]
    _, text = split_reasoning(message["content"], opened=False)
    steps = [("model", text)] if text else []
    for function in (entry["function"] for entry in message.get("tool_calls", ())):
        values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in function["arguments"].items()}
        steps.append(("model_call", "\n".join([function["name"], *(f"{k}: {v}" for k, v in values.items())])))
    return steps


def _fair_size(lengths: list[int], total: int) -> int:
    """The largest cap on each length under which they sum to at most `total`."""
    for index, length in enumerate(sorted(lengths)):
        if length > (share := total // (len(lengths) - index)):
            return share
        total -= length
    return max(lengths, default=0)
