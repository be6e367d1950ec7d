"""The exact lengths of many rendered prompts, in less time than encoding each takes."""

import re
from collections.abc import Iterable
from typing import Any

from transformers import TokenizersBackend

from verl_lite.agent.vocabulary import BREAK


def count_tokens(tokenizer: Any, texts: Iterable[str]) -> list[int]:
    """As `Vocabulary.encode` would give. What the texts share, such as tool schemas, is encoded once."""
    cut = _cuts(tokenizer)
    pieced = [[piece for part in text.split(BREAK) for piece in cut.split(part) if piece] for text in texts]
    distinct = list({piece for pieces in pieced for piece in pieces})
    tokenizer.encode("", add_special_tokens=False)  # which turns the backend's truncation and padding off
    if _is_stock(tokenizer):
        encoded = tokenizer.backend_tokenizer.encode_batch_fast(distinct, add_special_tokens=False)  # on all cores
    else:
        encoded = (tokenizer.encode(piece, add_special_tokens=False) for piece in distinct)
    lengths = dict(zip(distinct, map(len, encoded), strict=True))
    return [sum(map(lengths.__getitem__, pieces)) for pieces in pieced]


def _is_stock(tokenizer: Any) -> bool:
    """Whether nothing stands between the text and the tokenizers library."""
    return all(
        getattr(type(tokenizer), name, None) is getattr(TokenizersBackend, name) for name in ("encode", "_encode_plus")
    )


def _cuts(tokenizer: Any) -> re.Pattern[str]:
    """Before each control token that the library finds first, whatever is around it, so that no token spans a cut."""
    added = (
        tokenizer.added_tokens_decoder.values() if _is_stock(tokenizer) and not tokenizer.split_special_tokens else ()
    )
    inner = {character for token in added for character in token.content[1:]}
    firm = [
        re.escape(token.content)
        for token in added
        if token.special and not (token.lstrip or token.single_word or token.normalized or token.content[0] in inner)
    ]
    # Trying thousands of reserved tokens at each place would cost more than it saves.
    used = [own for own in firm if own in re.escape(str(tokenizer.chat_template))] or firm[:8]
    return re.compile(f"(?={'|'.join(used)})" if used else "(?!)")
