"""Keeps secrets out of a report that is meant to be pasted in public."""

import os
import re

_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH|COOKIE|HEADERS", re.IGNORECASE)
_URL_USER = re.compile(r"(?<=://)[^/\s]+@")
_URL_QUERY = re.compile(r"(://[^\s?]+\?)\S+")
_SHORTEST_SECRET = 6  # hiding every "1" or "false" would make the report unreadable
HIDDEN = "<hidden>"


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def redact(text: str) -> str:
    """Hide the values of secret environment variables, and the credentials and queries of URLs."""
    secrets = [value for name, value in os.environ.items() if is_secret_name(name) and len(value) >= _SHORTEST_SECRET]
    for secret in sorted(secrets, key=len, reverse=True):  # one secret may contain another
        text = text.replace(secret, HIDDEN)
    text = _URL_USER.sub(f"{HIDDEN}@", text)
    return _URL_QUERY.sub(rf"\1{HIDDEN}", text)
