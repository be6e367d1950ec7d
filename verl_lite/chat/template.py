"""A model's chat template: from messages to tokens, and from a longer conversation to the tokens that it adds.

Rendering takes three steps, which `render` does at once and an episode does one at a time:

1. `adapt` puts the messages in a form that this template takes, and defuses the text of control tokens in them.
2. `text` applies the template.
3. `segment` tokenises the text, or `continuation` tokenises only what it adds to an earlier text.

Qwen's markup for calls and reasoning is the default. A model with markup of its own has a `family`.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from transformers import AutoConfig

from verl_lite.chat.families.detection import find_format
from verl_lite.chat.families.family import Family
from verl_lite.chat.image_tokens import MARKED, ImageTokens, with_marked_images
from verl_lite.chat.jinja import PROBE_WORD, JinjaTemplate
from verl_lite.chat.markup import describe_tools, without_tool_roles
from verl_lite.chat.messages import split_prefill, without_field
from verl_lite.chat.roles import with_plain_roles
from verl_lite.chat.templated import FORMAT_FIELD, ChatFormat
from verl_lite.chat.token_counts import TokenCounter
from verl_lite.chat.token_texts import TokenTexts
from verl_lite.chat.traits import PLAIN_QUESTION, PROBE_QUESTION, probe_traits
from verl_lite.chat.turn_end import declared_stop_ids, find_turn_end
from verl_lite.chat.vocabulary import Vocabulary
from verl_lite.chat.whitespace import text_after
from verl_lite.config.schema import ModelConfig
from verl_lite.core.errors import UsageError
from verl_lite.core.images import Image, images_of
from verl_lite.core.limits import require_tokenisable
from verl_lite.core.trajectory import ImageSpan, Message, Segment, ToolSchema
from verl_lite.models.tokenizer import load_tokenizer

_OPEN_REASONING = re.compile(r"<think>\s*\Z")
_OPEN_REASONING_CHARS = 32  # Only this much of a prompt's end is searched for it.


class ChatTemplate:
    """Converts between a model's messages and its tokens. A model without a template gets messages as plain text."""

    def __init__(self, model: ModelConfig, template_kwargs: dict[str, Any]) -> None:
        architecture, text_config, tokenizer = _load(model)
        kwargs = dict(template_kwargs)
        custom_template = kwargs.pop("chat_template", None)
        response_template = kwargs.pop("response_template", None)
        if custom_template:  # It may also be the name of one of the tokenizer's templates.
            tokenizer.chat_template = tokenizer.get_chat_template(custom_template)
        self._tokenizer = tokenizer
        self.has_template = bool(tokenizer.chat_template)
        self.max_positions: int | None = getattr(text_config, "max_position_embeddings", None)
        self.vocabulary = Vocabulary(tokenizer)

        self._image_tokens = ImageTokens(model.path, architecture, tokenizer)
        has_vision = hasattr(architecture, "vision_config")
        self._jinja = JinjaTemplate(tokenizer, kwargs, self._image_tokens, has_vision=has_vision)
        if custom_template:
            _require_user_message(self._jinja)
        self.traits = probe_traits(self._jinja, tokenizer)

        declared_ids = declared_stop_ids(model.path, text_config, tokenizer)
        self.turn_end = find_turn_end(self._jinja, self.vocabulary, declared_ids, tokenizer.eos_token_id)
        self.stop_ids = self.turn_end.stop_ids
        self.family: Family | None = None
        self._adopt_family(response_template)
        # Without a format for calls that we can read, the system prompt asks for them in <tool_call> tags.
        self.has_call_format = self.family.has_calls if self.family else self.traits.knows_tools

    def render(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = (), prefill: str = "") -> list[int]:
        """Return the ids of a prompt, up to where the model begins to write."""
        images = images_of(messages)
        obstacle = self.why_no_images() if images else None
        if obstacle:
            raise ValueError(obstacle)
        if not self.has_template:
            return self._render_plain(messages, prefill)
        text, prefill = self.prefilled(self.text(self.adapt(messages), tools), prefill)
        return list(self.segment(text + prefill, images).token_ids.tolist())

    def render_task(self, prompt: list[Message], tools: Sequence[ToolSchema]) -> list[int]:
        """Return the ids of a task's prompt, in which a last message of the assistant is a prefill."""
        messages, prefill = split_prefill(prompt)
        return self.render(messages, tools, prefill)

    def lengths(self, prompts: Sequence[list[Message]], tools: Sequence[ToolSchema] = ()) -> list[int]:
        """Return the length of `render_task` for each prompt, in less time than rendering each takes."""
        if not self.has_template or any(map(images_of, prompts)):
            return [len(self.render_task(prompt, tools)) for prompt in prompts]
        defused_tools = self.vocabulary.defuse(tools)

        def text_of(prompt: list[Message]) -> str:
            messages, prefill = split_prefill(prompt)
            text, prefill = self.prefilled(self._text(self.adapt(messages), defused_tools, ends=False), prefill)
            return text + prefill

        return TokenCounter(self._tokenizer).count(map(text_of, prompts))

    def adapt(self, messages: Sequence[Message]) -> list[Message]:
        """Return the messages in the form that `text` takes."""
        adapted = []
        for message in messages:
            defused = self.vocabulary.defuse(message, tags_too=message["role"] == "tool")
            if "images" in message:
                defused = with_marked_images(defused, message["images"])
            adapted.append(defused)
        if self.family:  # It fits the whole conversation at once, since a result's form depends on its call.
            return adapted
        adapted = [self._with_reasoning_in_place(message) for message in adapted]
        return adapted if self.has_call_format else without_tool_roles(adapted)

    def text(self, adapted: Sequence[Message], tools: Sequence[ToolSchema], *, ends: bool = False) -> str:
        """Render adapted messages. Unless the text `ends` with them, it goes on to where the next reply begins."""
        return self._text(adapted, self.vocabulary.defuse(tools), ends=ends)

    def prefilled(self, text: str, prefill: str) -> tuple[str, str]:
        """Return the text before a reply, and its prefill for `encode`. A prefill replaces the template's <think>."""
        if not prefill:
            return text, ""
        prefill = self.vocabulary.defuse(prefill)
        if self.family:
            prefill = self.family.format.with_own_markers(prefill)
        return text.removesuffix(self.opens_reasoning(text)), prefill

    def encode(self, text: str) -> list[int]:
        """Return the ids of a rendered text that has no images."""
        return self.vocabulary.encode(text)

    def segment(self, text: str, images: Mapping[str, Image]) -> Segment:
        """Return the tokens of a rendered text, in which each image takes as many as the model wants."""
        ids: list[int] = []
        spans = []
        for index, piece in enumerate(MARKED.split(text)):  # Text and placeholders alternate.
            if index % 2 == 0:
                ids += self.encode(piece)
            else:
                start = len(ids)
                ids += self._image_tokens.of(images[piece])
                spans.append(ImageSpan(images[piece], start, len(ids)))
        return Segment(np.array(ids, np.int32), images=tuple(spans))

    def continuation(self, so_far: str, last_id: int, text: str, images: Mapping[str, Image]) -> Segment | None:
        """Return the tokens that `text` adds to `so_far`, or None if the template rewrote what came before.

        `so_far` ends with a reply whose last token is `last_id`. A change of white space alone is no rewrite, and the
        tokens that were sampled stay.
        """
        added_text = text_after(so_far, text)
        if added_text is None:
            return None
        if last_id in self.stop_ids:
            added = self.segment(added_text.lstrip(), images)
            is_spare = self.family is not None and self.show([last_id]) == self.family.format.spare_stop
            ending_ids = self.stop_ids if is_spare else (last_id,)
            if np.isin(added.token_ids[:1], ending_ids).any():  # The model has itself ended its turn.
                spans = tuple(ImageSpan(span.image, span.start - 1, span.end - 1) for span in added.images)
                return Segment(added.token_ids[1:], images=spans)
            if self.family:  # The template replaces the stop token, as gpt-oss's does with <|return|>.
                return None
        return self.segment(added_text, images)

    def decode(self, token_ids: list[int]) -> str:
        """Return the text of a reply, without its stop id."""
        return self.vocabulary.decode(self._without_stop(token_ids))

    def decode_marked(self, token_ids: list[int]) -> str:
        """Return the text of a reply for its parser, in which only a marker's own token counts as that marker."""
        return self.vocabulary.decode_marked(self._without_stop(token_ids))

    def show(self, token_ids: list[int]) -> str:
        """Return the text with its control tokens, for a person to read."""
        return str(self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))

    @functools.cached_property
    def token_texts(self) -> TokenTexts:
        """What `show` gives, cut at the tokens."""
        return TokenTexts(self.show, anchor_ids=self.encode("a"))

    def has_stray_ids(self, token_ids: list[int]) -> bool:
        """Return whether a reply has a control token before its end, or an id that the tokenizer lacks."""
        return not self.vocabulary.has_text(self._without_stop(token_ids))

    def opens_reasoning(self, prompt: str) -> str:
        """Return the marker, such as <think>, with which the template starts the reply, or an empty text."""
        opening = self.traits.reasoning_opening
        if opening and prompt.endswith(opening):
            return opening
        if self.family:
            return self.family.opens_reasoning(prompt)
        match = _OPEN_REASONING.search(prompt[-_OPEN_REASONING_CHARS:])
        return match[0] if match else ""

    def shows_role(self, role: str) -> bool:
        """Return whether the template writes the messages of a role, at the start or after the user's."""
        message = {"role": role, "content": PROBE_WORD}
        orders = [message, PLAIN_QUESTION], [PLAIN_QUESTION, message]
        return not self.has_template or any(self._jinja.shows_probe_word(order) for order in orders)

    def why_no_images(self) -> str | None:
        """Return why the model cannot be shown an image, or None if it can."""
        obstacle = self._image_tokens.obstacle()
        if not obstacle and not self.has_template:
            return "the model has no chat template"
        return obstacle

    def _adopt_family(self, response_template: object) -> None:
        """Look for a format of the model's own. If there is one, keep its markers and stop at its stop tokens."""
        stops = [self.show([token_id]) for token_id in self.stop_ids] + [self.turn_end.marker or ""]
        stops = [stop for stop in stops if stop]
        found = find_format(self._jinja, self._tokenizer, self.traits, stops, response_template)
        if not found:
            return
        reply_format, form = found
        self.vocabulary = Vocabulary(self._tokenizer, reply_format.markup)
        added_tokens = self._tokenizer.get_added_vocab()
        own_stops = {stop: added_tokens[stop] for stop in reply_format.stops if stop in added_tokens}
        self.stop_ids = tuple(sorted({*self.stop_ids, *own_stops.values()}))
        markers = list(self.vocabulary.markers.values())
        self.family = Family(reply_format, form, self._jinja, [*stops, *own_stops], markers)

    def _render_plain(self, messages: Sequence[Message], prefill: str) -> list[int]:
        lines = [message["content"] for message in messages]
        if prefill:
            lines.append(prefill)
        text = "\n".join(lines)
        require_tokenisable(text)
        return list(self._tokenizer.encode(text, split_special_tokens=True))

    def _text(self, adapted: Sequence[Message], defused_tools: Sequence[ToolSchema], *, ends: bool) -> str:
        if not self.has_template:
            return "\n".join(message["content"] for message in adapted)
        if self.family:
            adapted = self.family.fit(adapted)
            defused_tools = self.family.fit_tools(defused_tools)
        chat_format = self._format_of(adapted)
        if chat_format and not defused_tools:  # The template would add to the prompt, such as a default system prompt.
            return self.traits.bos + chat_format.write(adapted, ends=ends)
        messages = list(adapted)
        if not self.traits.keeps_late_system and any(message["role"] == "system" for message in messages[1:]):
            messages = with_plain_roles(messages)
        if defused_tools and not (self.has_call_format and self.traits.shows_tools):
            example_call = self.family.example_call if self.family and self.has_call_format else None
            messages = _with_system_text(messages, describe_tools(defused_tools, example_call))
            defused_tools = ()
        if messages[0]["role"] == "system" and len(messages) > 1 and not self.traits.knows_system:
            system, first, *rest = messages
            messages = [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
        return self._jinja.apply(messages, defused_tools, ends=ends)

    def _format_of(self, adapted: Sequence[Message]) -> ChatFormat | None:
        """Return the format of a prompt that came templated, if it is the model's own and can hold all the messages."""
        chat_format = self.traits.formats.get(str(adapted[0].get(FORMAT_FIELD)))
        if chat_format and any(map(_has_tool_use_or_image, adapted)):
            return None
        return chat_format

    def _with_reasoning_in_place(self, message: Message) -> Message:
        """Put the message's reasoning where the template reads it, or else in the content, as the model writes it."""
        reasoning = message.get("reasoning_content")
        field = self.traits.reasoning_field
        if not reasoning or field == "reasoning_content":
            return message
        rest = without_field(message, "reasoning_content")
        if field:
            return rest | {field: reasoning}
        return rest | {"content": f"<think>{reasoning}</think>{message['content']}"}

    def _without_stop(self, token_ids: list[int]) -> list[int]:
        return token_ids[:-1] if token_ids and token_ids[-1] in self.stop_ids else token_ids


def _load(model: ModelConfig) -> tuple[Any, Any, Any]:
    """Return the model's config, the config of its language model, and its tokenizer."""
    try:
        architecture = AutoConfig.from_pretrained(model.path, trust_remote_code=model.trust_remote_code)
        text_config = architecture.get_text_config()
        tokenizer = load_tokenizer(model.path, trust_remote_code=model.trust_remote_code)
    except Exception as error:  # The hub, the file system and each tokenizer have their own exceptions.
        raise UsageError(f"model.path: cannot load {model.path}: {error}") from error
    if not tokenizer.encode("a", add_special_tokens=False):  # Without files, transformers makes up an empty tokenizer.
        raise UsageError(f"model.path: {model.path} has no tokenizer files")
    return architecture, text_config, tokenizer


def _require_user_message(jinja: JinjaTemplate) -> None:
    prompt = jinja.probe([PROBE_QUESTION])
    if prompt and PROBE_WORD not in prompt:
        raise UsageError(
            "data.apply_chat_template_kwargs.chat_template leaves out the user's message. "
            "It must be the Jinja text of a template, and not the name of a file"
        )


def _with_system_text(messages: list[Message], system_prompt: str) -> list[Message]:
    if messages[0]["role"] == "system":
        system_prompt = f"{messages[0]['content']}\n\n{system_prompt}"
        messages = messages[1:]
    return [{"role": "system", "content": system_prompt}, *messages]


def _has_tool_use_or_image(message: Message) -> bool:
    return bool(message["role"] == "tool" or message.get("tool_calls") or MARKED.search(message["content"]))
