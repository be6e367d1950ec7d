"""Seeds that depend on what is being sampled, never on when or where."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """A 63-bit hash of `parts` that is the same in every process."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
