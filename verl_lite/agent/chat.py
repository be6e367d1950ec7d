"""Between messages and token ids."""

import contextlib
import re
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from verl_lite.config.schema import ModelConfig
from verl_lite.errors import UsageError
from verl_lite.trajectory import Message

# A Unicode noncharacter, which is reserved for a program's own use.
_BREAK = "\ufdd0"


class Chat:
    def __init__(self, model: ModelConfig, template_kwargs: dict[str, Any]) -> None:
        try:
            config = AutoConfig.from_pretrained(model.path, trust_remote_code=model.trust_remote_code).get_text_config()
            self._tokenizer: Any = AutoTokenizer.from_pretrained(model.path, trust_remote_code=model.trust_remote_code)
        except Exception as error:  # the hub, the file system and each tokenizer have their own exceptions
            raise UsageError(f"model.path: cannot load {model.path}: {error}") from error
        if not self._tokenizer.encode("a", add_special_tokens=False):  # transformers makes up an empty one
            raise UsageError(f"model.path: {model.path} has no tokenizer files")
        self._template_kwargs = template_kwargs
        self.has_template = bool(self._tokenizer.chat_template)
        self.max_positions: int | None = getattr(config, "max_position_embeddings", None)

        declared = [self._tokenizer.eos_token_id, getattr(config, "eos_token_id", None)]
        with contextlib.suppress(OSError):  # the file is optional
            declared.append(GenerationConfig.from_pretrained(model.path).eos_token_id)
        ids = {i for entry in declared for i in (entry if isinstance(entry, list) else [entry])}
        self.stop_ids: tuple[int, ...] = tuple(sorted(i for i in ids if i is not None))

        special = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        alternatives = "|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)"
        self._special = re.compile(f"({alternatives})")

    def render(self, messages: list[Message]) -> list[int]:
        """The prompt's ids, up to where the model's reply begins. Special-token text in a message stays text."""
        if not self.has_template:
            text = "\n".join(message["content"] for message in messages)
            return list(self._tokenizer.encode(text, split_special_tokens=True))
        defused = [message | {"content": self._special.sub(_break_up, message["content"])} for message in messages]
        text = self._tokenizer.apply_chat_template(
            defused, **{"add_generation_prompt": True} | self._template_kwargs | {"tokenize": False}
        )
        if defused == messages:
            return list(self._tokenizer.encode(text, add_special_tokens=False))
        ids: list[int] = []
        for index, piece in enumerate(self._special.split(text)):  # odd pieces are the template's own tokens
            ids += self._tokenizer.encode(
                piece.replace(_BREAK, ""), add_special_tokens=False, split_special_tokens=index % 2 == 0
            )
        return ids

    def decode(self, token_ids: list[int]) -> str:
        """The text of a reply, without its stop id. An id that the tokenizer lacks has no text."""
        if token_ids and token_ids[-1] in self.stop_ids:
            token_ids = token_ids[:-1]
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))


def _break_up(match: re.Match[str]) -> str:
    return _BREAK.join(match[0])
