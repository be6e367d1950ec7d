"""All of an episode's requests to the model, each matched to the conversation that it appends to."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

from verl_lite.agent.model import ChatRequest, Model, Reply, RequestError
from verl_lite.agent.penalties import PenaltyRules
from verl_lite.core.trajectory import Activity, Conversation, Ending, Message, Sequence


class TurnLimit(RequestError):
    """The episode has used all the turns that agent.max_turns allows."""


@runtime_checkable
class CountsTokens(Protocol):
    """A Model that has its tokenizer at hand."""

    async def count_tokens(self, request: ChatRequest, /) -> int:
        """Return the tokens of the request's prompt. Raise RequestError if it cannot be rendered."""


@dataclass(eq=False)
class _Branch:
    """A conversation that ends with a reply of the model, and that a later request may append to."""

    conversation: Conversation
    gists: list[object]  # one for each message before that reply, as the agent last sent it
    model_state: Any  # what Model.answer returned with the last reply
    busy: bool = False  # A request is appending to it, so another one that forks from it starts a new Context.

    @property
    def reply(self) -> Message:
        return self.conversation.messages[-1]


class Dialogue:
    """Stands between an agent and its model, and makes the episode's Sequence from what passes.

    An agent sends its whole history with each request. A request that extends an earlier conversation continues that
    branch. Any other, such as one from a sub-agent or one after compaction, starts a new branch.
    """

    def __init__(
        self,
        model: Model,
        max_turns: int,
        max_turn_tokens: int | None,
        rules: PenaltyRules,
        turn_numbers: Iterator[int] | None = None,
    ) -> None:
        """Dialogues that share a model also share `turn_numbers`, which number its requests."""
        self.counts: Counter[str] = Counter()  # for metrics
        self.turns_left = max_turns
        self.agent_output: str | None = None  # the last output of an agent.command that failed
        self._model = model
        self._max_turn_tokens = max_turn_tokens
        self._rules = rules
        self._branches: list[_Branch] = []
        self._replies: list[Reply] = []
        self._last_response: tuple[tuple[Message, ...], str] | None = None  # the messages, and the reply's whole text
        self._turn_numbers = turn_numbers or itertools.count()
        self._turns: set[int | None] = set()  # the numbers of this dialogue's requests
        self._rewards: dict[int, float] = {}  # by the index in `_replies`
        self._rewarded_reply = 0  # the index of the last reply that was the episode's response

    async def reply(
        self, request: ChatRequest, *, aside: bool = False, is_response: bool = True, matches_call_ids: bool = False
    ) -> Reply:
        """Return the model's reply, and record it.

        An `aside`, such as a summary, is trained, but is not the episode's response and uses none of its turns. A
        sub-agent's reply does use a turn, and has `is_response` unset.

        `matches_call_ids` is for an agent that tidies a call's arguments before it runs them and hands the reply back.
        The conversation then goes on, with the arguments as the model wrote them. A recording must not set it, since
        its calls may have the ids of the model's by chance.
        """
        if not aside and self.turns_left <= 0:
            raise TurnLimit("the episode has used all its turns (agent.max_turns)")
        gists = [_gist(message) for message in request.messages]
        earlier = self._branch_extended_by(request, gists, matches_call_ids=matches_call_ids)
        request = self._with_token_limit(request)

        turn = next(self._turn_numbers)
        self._turns.add(turn)
        turns_used = 0 if aside else 1
        self.turns_left -= turns_used
        if earlier:
            earlier.busy = True
        try:
            reply, model_state = await self._model.answer(request, turn, earlier.model_state if earlier else None)
        except BaseException:
            self.turns_left += turns_used
            if earlier:
                earlier.busy = False
            raise

        if earlier:
            self._branches.remove(earlier)
            self.counts["rewritten_replies"] += gists[len(earlier.gists)] != _gist(earlier.reply)
        conversation = _appended(earlier.conversation if earlier else Conversation(()), request, reply, turn)
        self._branches.append(_Branch(conversation, gists, model_state))
        self._flag_and_count(reply, request)
        if is_response and not aside:
            self._last_response = conversation.messages, reply.text
            self._rewarded_reply = len(self._replies) - 1
        return reply

    async def untrained_reply(self, request: ChatRequest) -> Reply:
        """Return the model's reply to a request that is no part of the episode, such as one for a title."""
        self.counts["side_requests"] += 1
        model = self._model.untrained()
        reply, _ = await model.answer(self._with_token_limit(request), self.counts["side_requests"], None)
        return reply

    async def count_tokens(self, request: ChatRequest) -> int | None:
        """Return the tokens of the request's prompt, or None if the model cannot tell."""
        if not isinstance(self._model, CountsTokens):
            return None
        try:
            return await self._model.count_tokens(request)
        except RequestError:
            return None

    def add_reward(self, reward: float) -> None:
        """Add to the reward of the last turn, or of the first if there has been none yet."""
        self._rewards[self._rewarded_reply] = self._rewards.get(self._rewarded_reply, 0.0) + reward

    @property
    def has_replied(self) -> bool:
        return self._last_response is not None

    @property
    def is_stopped(self) -> bool:
        """Whether a penalty rule has ended the episode."""
        return any(self._rules.stops(reply.flags) for reply in self._replies)

    def record(self, prompt: list[Message], ending: Ending, harness: str | None) -> Sequence:
        """Return the episode as a Sequence, with its penalties. `harness` is a name, or None for a single reply."""
        messages, response = self._last_response or (tuple(prompt), "")
        contexts = tuple(context for context in self._model.contexts() if context.segments[-1].request in self._turns)
        turn_rewards = tuple(self._rewards.get(index, 0.0) for index in range(len(self._replies)))
        counts = {name: count for name, count in self.counts.items() if count > 0}
        counts["contexts"] = len(contexts) or len(self._branches)  # A model behind an endpoint records no contexts.
        sequence = Sequence(
            messages,
            contexts,
            response=response,
            response_length=sum(reply.tokens for reply in self._replies),
            turns=len(self._replies),
            ending="early_stop" if self.is_stopped else ending,
            conversations=tuple(branch.conversation for branch in self._branches),
            activity=Activity(harness, counts, self.agent_output) if harness else None,
            turn_rewards=turn_rewards if self._rewards else None,
            has_cut_turn=any(reply.truncated for reply in self._replies),
        )
        return self._rules.apply(sequence)

    def _with_token_limit(self, request: ChatRequest) -> ChatRequest:
        token_limits = [limit for limit in (request.max_tokens, self._max_turn_tokens) if limit]
        return replace(request, max_tokens=min(token_limits, default=None))

    def _branch_extended_by(
        self, request: ChatRequest, gists: list[object], *, matches_call_ids: bool
    ) -> _Branch | None:
        """Return the longest free branch that the request begins with, and that has the same tools.

        Only a branch's last reply may match by its calls' ids. A later change to a call is a rewritten history.
        """

        def is_extended(branch: _Branch) -> bool:
            reply_index = len(branch.gists)
            if len(gists) <= reply_index or gists[:reply_index] != branch.gists:
                return False
            if list(branch.conversation.tools) != request.tools:
                return False
            if gists[reply_index] == _gist(branch.reply):
                return True
            return matches_call_ids and _gist_by_ids(request.messages[reply_index]) == _gist_by_ids(branch.reply)

        matches = [branch for branch in self._branches if not branch.busy and is_extended(branch)]
        return max(matches, key=lambda branch: len(branch.gists), default=None)

    def _flag_and_count(self, reply: Reply, request: ChatRequest) -> None:
        tool_names = {tool["function"]["name"] for tool in request.tools}
        reply.flags.update(self._rules.detect(reply, self._replies, tool_names))
        self._replies.append(reply)
        self.counts["tool_calls"] += len(reply.calls)
        self.counts["offered_tools"] = max(self.counts["offered_tools"], len(request.tools))


def _appended(earlier: Conversation, request: ChatRequest, reply: Reply, turn: int) -> Conversation:
    # Earlier messages are kept as they were, since an agent may hand a reply back without its reasoning.
    new_messages = request.messages[len(earlier.messages) :]
    messages = (*earlier.messages, *new_messages, reply.message)
    replies = (*earlier.replies, (turn, len(messages) - 1))
    return Conversation(messages, tuple(request.tools), replies)


def _gist(message: Message) -> object:
    """Return what agents preserve of a message.

    They renumber calls, serialise arguments anew, trim text and drop reasoning, so none of that is compared.
    """
    calls = [(entry["function"]["name"], entry["function"]["arguments"]) for entry in message.get("tool_calls", ())]
    return message["role"], message["content"].strip(), calls


def _gist_by_ids(message: Message) -> object:
    """Return what is preserved of a message by an agent that changes the arguments of calls, and keeps their ids."""
    calls = [(entry["function"]["name"], entry.get("id")) for entry in message.get("tool_calls", ())]
    return message["role"], message["content"].strip(), calls
