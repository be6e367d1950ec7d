"""Cuts the text of a reply at its tokens, so that a person can see which number belongs to which word."""

import functools
import itertools
from collections.abc import Callable

_INCOMPLETE = "\ufffd"  # Decoding gives this for a part of a character.
_MAX_JOINED = 16  # tokens; bytes that never make a character would otherwise be decoded again and again


class TokenTexts:
    """Gives each token its text. A character of several tokens goes to the last of them."""

    def __init__(self, decode: Callable[[list[int]], str], anchor_ids: list[int]) -> None:
        """Tokens are decoded after `anchor_ids`, since some tokenizers strip a space from the start of a text."""
        self._decode = decode
        self._anchor_ids = anchor_ids
        self._anchor_length = len(decode(anchor_ids))
        self._text_of_one = functools.cache(lambda token_id: self._text_of([token_id]))

    def of(self, token_ids: list[int]) -> list[str]:
        """Return one text for each id."""
        texts: list[str] = []
        for has_parts, run in itertools.groupby(token_ids, lambda token_id: _INCOMPLETE in self._text_of_one(token_id)):
            ids = list(run)
            texts += self._join_parts(ids) if has_parts else map(self._text_of_one, ids)
        return texts

    def _join_parts(self, token_ids: list[int]) -> list[str]:
        texts = []
        start = 0
        for end in range(1, len(token_ids) + 1):
            text = self._text_of(token_ids[start:end])
            may_go_on = text.endswith(_INCOMPLETE) and end < len(token_ids) and end - start < _MAX_JOINED
            texts.append("" if may_go_on else text)
            if not may_go_on:
                start = end
        return texts

    def _text_of(self, token_ids: list[int]) -> str:
        return self._decode(self._anchor_ids + token_ids)[self._anchor_length :]
