"""The model that is being trained, as an agent sees it. It keeps each token with the context that it was sampled in.

Sampled text is never tokenised again. For a request that appends to a conversation, only the text that the chat
template adds after the last reply is tokenised, and the ids are appended to the same Context. If the template has
rewritten the history, as some do to drop reasoning, a new Context begins.
"""

import asyncio
import bisect
import logging
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from verl_lite.agent.journal import Journal
from verl_lite.agent.model import ChatRequest, ContextFull, Reply, RequestError
from verl_lite.chat.replies import parse_reply, restated_reply, verbatim_reply
from verl_lite.chat.template import ChatTemplate
from verl_lite.core.images import images_of
from verl_lite.core.limits import TextTooLong
from verl_lite.core.seeds import derive_seed
from verl_lite.core.trajectory import Completion, Context, Message, Routes, Segment, images_in
from verl_lite.rollout.protocol import Request, Sampling

log = logging.getLogger(__name__)
T = TypeVar("T")
Generate = Callable[[Request], Awaitable[Completion]]
# A long history would hold up the event loop. There is one thread, since tokenizers are not safe on several.
_TEXT_THREAD = ThreadPoolExecutor(1, "tokenizer")
_WARNED_OF_LONG_PROMPTS: weakref.WeakSet[ChatTemplate] = weakref.WeakSet()  # Each run has a template of its own.


@dataclass(frozen=True)
class GenerationSpec:
    """How a TokenModel gets its tokens: the chat template, the engine's `generate`, and the settings for it."""

    chat: ChatTemplate
    generate: Generate
    sampling: Sampling
    max_response_length: int
    max_model_len: int
    wave: int = 1  # how many requests are sent at once; see Request
    kept_prompt_tokens: int | None = None  # A longer first prompt loses its start, unless it has images.


@dataclass
class _GrowingContext:
    """A Context that turns are still added to. A turn of the model has its Reply, which may yet gain flags."""

    turns: list[tuple[Segment, Reply | None]] = field(default_factory=list)
    routes: list[Routes] = field(default_factory=list)

    def as_context(self) -> Context:
        segments = tuple(
            replace(segment, flags=frozenset(reply.flags)) if reply else segment for segment, reply in self.turns
        )
        return Context(segments, np.concatenate(self.routes) if self.routes else None)


@dataclass(frozen=True)
class _TokenBranch:
    """What is kept of a conversation from one request to the next."""

    context: _GrowingContext
    message_count: int  # how many of the agent's messages it covers
    adapted: list[Message]  # those messages, in the form that the template takes
    text: str  # their rendering, for which the context has the tokens
    token_limit: int
    is_rewritten: bool = False  # Whether it is already known that the template does not keep the last reply.


@dataclass(frozen=True)
class _DecodedTurn:
    """A completion as text, cut off at the first stop text if it has one."""

    token_ids: list[int]
    text: str  # of all those ids
    before_stop: str
    stop: str | None


class TokenModel:
    """A Model that samples one episode's replies from an engine, and records their tokens for training."""

    def __init__(self, generation: GenerationSpec, seed: int, journal: Journal | None = None) -> None:
        self._generation = generation
        self._chat = generation.chat
        self._seed = seed
        self._contexts: list[_GrowingContext] = []
        self._journal = journal or Journal()
        self._journal.on_clear = self._contexts.clear

    async def answer(self, request: ChatRequest, turn: int, earlier: _TokenBranch | None) -> tuple[Reply, _TokenBranch]:
        generation = self._generation
        branch, added = await on_text_thread(self._extend, request, earlier)
        context = branch.context
        segments = [*(segment for segment, _ in context.turns), added]
        prompt = np.concatenate([segment.token_ids for segment in segments])
        images = images_in(segments)
        room = branch.token_limit - len(prompt)
        if room <= request.reserve:
            raise self._context_full(len(prompt), branch.token_limit)
        if not earlier and room < generation.max_response_length:
            _warn_of_long_prompts(self._chat, generation.max_model_len)

        routed_tokens = sum(len(routes) for routes in context.routes)
        engine_request = Request(
            token_ids=prompt,
            max_tokens=min(room, request.max_tokens or room),
            stop_ids=self._chat.stop_ids,
            sampling=generation.sampling,
            seed=derive_seed(self._seed, turn) if turn else self._seed,
            wave=generation.wave,
            routes_from=routed_tokens,
            images=images,
        )
        completion = await complete_turn(generation.generate, engine_request, self._journal.next_turn(prompt, images))
        segment, reply, branch = await on_text_thread(self._read_reply, completion, request, branch, len(prompt), turn)

        if not context.turns:
            self._contexts.append(context)
        context.turns += [(added, None), (segment, reply)]
        if completion.routes is not None:
            # A stop text may have cut the turn short, and no forward pass has routed its last token yet.
            newly_routed = len(prompt) + len(segment.token_ids) - 1 - routed_tokens
            context.routes.append(completion.routes[:newly_routed])
        return reply, branch

    async def count_tokens(self, request: ChatRequest) -> int:
        """Return the tokens of the request's prompt, as those of a new conversation."""
        _, prompt = await on_text_thread(self._extend, request, None)
        return len(prompt.token_ids)

    def contexts(self) -> tuple[Context, ...]:
        return tuple(context.as_context() for context in self._contexts)

    def untrained(self) -> "TokenModel":
        return TokenModel(replace(self._generation, wave=1), derive_seed(self._seed, "user"))

    def _context_full(self, prompt_tokens: int, limit: int) -> ContextFull:
        cause = "see data.max_prompt_length and data.max_response_length"
        positions = self._chat.max_positions
        if positions and prompt_tokens >= positions:
            limit = positions
            cause = "the model has no more positions"
        return ContextFull(
            f"the maximum context length is {limit} tokens, and the messages have {prompt_tokens} ({cause})"
        )

    def _extend(self, request: ChatRequest, earlier: _TokenBranch | None) -> tuple[_TokenBranch, Segment]:
        """Return the branch up to where the reply begins, and the tokens that its context does not have yet."""
        chat = self._chat
        images = images_of(request.messages)
        obstacle = chat.why_no_images() if images else None
        if obstacle:
            raise RequestError(f"the episode has an image, and {obstacle}")
        try:
            if earlier:
                adapted = earlier.adapted + chat.adapt(request.messages[earlier.message_count :])
            else:
                adapted = chat.adapt(request.messages)
            text, prefill = chat.prefilled(chat.text(adapted, request.tools), request.prefill)
        except Exception as error:  # A template raises whatever its author chose.
            raise RequestError(f"the chat template cannot render the messages: {error}") from error

        try:
            added = None
            if earlier and not earlier.is_rewritten:
                last_reply, _ = earlier.context.turns[-1]
                added = chat.continuation(earlier.text, int(last_reply.token_ids[-1]), text + prefill, images)
            context = earlier.context if earlier and added else _GrowingContext()
            if added is None and chat.has_template:
                added = chat.segment(text + prefill, images)
            elif added is None:
                added = Segment(np.array(chat.render(request.messages, prefill=request.prefill), np.int32))
        except TextTooLong as error:
            raise ContextFull(str(error)) from error
        except ValueError as error:
            raise RequestError(f"the model's processor refuses an image: {error}") from error

        kept_tokens = self._generation.kept_prompt_tokens
        if kept_tokens and not (earlier or images):
            added = Segment(added.token_ids[-kept_tokens:])

        if earlier:  # A context that the template started by rewriting history goes on with the earlier budget.
            token_limit = earlier.token_limit
        else:
            wanted = len(added.token_ids) + self._generation.max_response_length
            token_limit = min(wanted, self._generation.max_model_len)
        return _TokenBranch(context, len(request.messages), adapted, text, token_limit), added

    def _read_reply(
        self, completion: Completion, request: ChatRequest, branch: _TokenBranch, prompt_tokens: int, turn: int
    ) -> tuple[Segment, Reply, _TokenBranch]:
        """Return the completion as tokens to train on and as a reply for the agent, and the branch that it ends."""
        chat = self._chat
        decoded = self._decode(completion, request.stop)
        token_count = len(decoded.token_ids)
        segment = Segment(completion.token_ids[:token_count], completion.sampled.head(token_count), request=turn)

        tools = request.tools if request.tools and request.reads_calls else None
        last_ids = decoded.token_ids[-1:]
        parsed = parse_reply(chat, branch.text, request.prefill, decoded.before_stop, last_ids, tools, f"call_{turn}")
        ends_with_marker = decoded.stop is not None and decoded.stop == chat.turn_end.marker
        reply = Reply(
            text=parsed.text,
            content=parsed.content,
            reasoning=parsed.reasoning,
            calls=parsed.calls,
            prompt_tokens=prompt_tokens,
            tokens=token_count,
            truncated=completion.reason == "length" and not decoded.stop,
            stopped_at=None if ends_with_marker else decoded.stop,
            token_ids=segment.token_ids,
            has_stray_ids=chat.has_stray_ids(decoded.token_ids),
            has_broken_markup=parsed.has_broken_markup,
        )

        if chat.family:
            message, text_so_far = restated_reply(chat, chat.family, branch.adapted, request.tools, branch.text, parsed)
            if text_so_far and ends_with_marker:
                text_so_far += str(decoded.stop)
        else:
            message, text_so_far = verbatim_reply(chat, branch.text, request.prefill + decoded.text)
            if ends_with_marker:  # The template writes the marker after the message, which must not have it too.
                message, _ = verbatim_reply(chat, branch.text, reply.text)
        branch = replace(
            branch,
            message_count=branch.message_count + 1,
            adapted=[*branch.adapted, message],
            text=text_so_far or "",
            is_rewritten=text_so_far is None,
        )
        return segment, reply, branch

    def _decode(self, completion: Completion, stop_texts: tuple[str, ...]) -> _DecodedTurn:
        """Decode a completion, and end it with the token that completes the first stop text."""
        chat = self._chat
        ids = completion.token_ids.tolist()
        text = chat.decode_marked(ids)
        end_marker = chat.turn_end.marker
        if end_marker:  # No engine can stop at it, since it takes several tokens.
            stop_texts = (*stop_texts, end_marker)
        found = [stop for stop in stop_texts if stop in text]
        if not found:
            return _DecodedTurn(ids, text, before_stop=text, stop=None)
        stop = min(found, key=lambda candidate: text.find(candidate) + len(candidate))
        before_stop, _, after_stop = text.partition(stop)
        has_ended_itself = stop == end_marker and completion.reason == "stop" and not after_stop.strip()
        if not has_ended_itself:
            counts = range(len(ids))
            ids = ids[: bisect.bisect_left(counts, True, key=lambda count: stop in chat.decode_marked(ids[:count]))]
            text = chat.decode_marked(ids)
        return _DecodedTurn(ids, text, before_stop, stop)


async def on_text_thread(function: Callable[..., T], *arguments: object) -> T:
    """Call a function that uses the tokenizer, on the one thread that may do so."""
    return await asyncio.get_running_loop().run_in_executor(_TEXT_THREAD, function, *arguments)


def _warn_of_long_prompts(chat: ChatTemplate, limit: int) -> None:
    if chat in _WARNED_OF_LONG_PROMPTS:
        return
    _WARNED_OF_LONG_PROMPTS.add(chat)
    log.warning(
        f"A prompt leaves less than data.max_response_length of a context's {limit} tokens. "
        "Raise data.max_prompt_length, if the model has the positions."
    )


async def complete_turn(generate: Generate, request: Request, chunks: list[Completion] | None = None) -> Completion:
    """Sample a whole turn, however often the engine aborts it to take new weights. This is partial rollout.

    After each abort the request is submitted again, with the tokens so far and the rest of the budget. `chunks` holds
    what was sampled before a restart, and gets each new chunk as it arrives.
    """
    if chunks is None:
        chunks = []
    while not chunks or chunks[-1].reason == "abort":
        next_request = _continued(request, Completion.join(chunks)) if chunks else request
        chunks.append(await generate(next_request))
    return Completion.join(chunks)


def _continued(request: Request, so_far: Completion) -> Request:
    routed_tokens = 0 if so_far.routes is None else len(so_far.routes)
    return replace(
        request,
        token_ids=np.concatenate([request.token_ids, so_far.token_ids]),
        max_tokens=request.max_tokens - len(so_far.token_ids),
        wave=1,
        routes_from=request.routes_from + routed_tokens,
    )
