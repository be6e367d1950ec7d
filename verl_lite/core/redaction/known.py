"""The secrets that a process knows of, and their removal from text.

A secret is either likely, as a password or a value from the environment is, or only possible, as any other argument
of a plug-in is. Messages lose both kinds. Results and transcripts lose only the likely ones, since a plug-in's
argument may well be a prompt or a word that the model uses too.
"""

import json
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from verl_lite.core.redaction.shapes import HIDDEN, hide_urls, is_secret_name, looks_random, url_credentials

SHORTEST = 6  # characters; replacing every "1" or "false" would make all text unreadable
_SHORTEST_NUMBER = 8
_SEPARATORS = re.compile(r"""[\s=:,;&'"{}\[\]()]+""")
_WORD_OR_FLAG = re.compile(r"[A-Za-z][a-z]{0,11}[.!?]?|--[a-z-]+")
_PASSWORD_NAME = re.compile(r"pass(word|wd|phrase)|secret", re.IGNORECASE)
# A variable such as SECRET_NAME or Kubernetes' AUTH_SERVICE_HOST says where a secret is or what needs it.
_ABOUT_A_SECRET = re.compile(r".*_(NAME|NAMESPACE|HOST|ADDR|PORT|REGION|METHOD|MODE|TYPE|FILE|PATH|DIR|SOCK)")
_FIELD_ARGUMENT = re.compile(r"(?!.*(api|access|private|auth)).*[a-z]_(key|token)")  # such as answer_key
_FIELD_NAME = re.compile(r"[a-z]+(_[a-z]+)*")
_WORDS_OF_A_HEADER = 3  # as in "Authorization: Bearer TOKEN"
# These fields of an episode or of a summary quote programs and errors, and not the model.
_MESSAGE_FIELDS = ("error", "errors", "causes", "agent_output")


class Secret(NamedTuple):
    """How a secret text is redacted: by what, and whether from results too or only from messages."""

    label: str  # what stands in its place
    is_likely: bool


class Secrets:
    """A set of secret values, each in every form that it may be quoted in. It replaces them in text by labels."""

    def __init__(self) -> None:
        self._known: dict[str, Secret] = {}

    def add(self, value: str, label: str, *, is_likely: bool) -> None:
        """Add a value in each form that other code may quote: escaped, a line at a time, or one word of it."""
        for text in (value, *map(str.strip, value.splitlines())):
            if is_likely or not _is_plain(text):
                is_token = looks_random(text) and " " not in text
                self._add_forms(text, Secret(label, is_likely or is_token))
        self.add_urls(value)
        words = [] if os.path.exists(value) else _SEPARATORS.split(value)
        is_header = is_likely and len(words) <= _WORDS_OF_A_HEADER
        for word in words:
            if not _is_plain(word):
                self._add_forms(word, Secret(label, is_header or looks_random(word)))

    def add_named(self, name: str, value: str, label: str) -> None:
        """Add a value that its name makes likely, unless it is one such as answer_key=solution or eos_token=</s>."""
        names_a_field = _FIELD_ARGUMENT.fullmatch(name) and _FIELD_NAME.fullmatch(value)
        is_ordinary = names_a_field or _is_plain(value) or value.startswith("<")
        self.add(value, label, is_likely=bool(_PASSWORD_NAME.search(name)) or not is_ordinary)

    def add_urls(self, text: str) -> None:
        """Add the credentials of each URL in the text."""
        for credential in url_credentials(text):
            self._add_forms(credential, Secret(HIDDEN, is_likely=True))

    def add_environment(self) -> None:
        """Add the variables that plug-ins and libraries read by themselves, as far as they can be told from others."""
        for name, value in os.environ.items():
            is_token = looks_random(value) and not re.search(r"\s|://|::|^/.*:/", value)
            has_secret_name = is_secret_name(name) and not _ABOUT_A_SECRET.fullmatch(name)
            if (has_secret_name or is_token) and not os.path.exists(value):
                self.add_named(name, value, f"${{{name}}}")
            self.add_urls(value)

    def export(self) -> dict[str, Secret]:
        """Return what another process passes to `adopt`."""
        return dict(self._known)

    def adopt(self, known: Mapping[str, Secret]) -> None:
        """Add the secrets that another process has exported."""
        self._known = self._known | dict(known)

    def clear(self) -> None:
        self._known = {}

    def redact_message(self, text: str) -> str:
        """Remove the likely and the possible secrets, and the credentials of any URL."""
        return hide_urls(self._replace(text, likely_only=False))

    def redact_result(self, text: str) -> str:
        """Remove only the likely secrets."""
        return self._replace(text, likely_only=True)

    def found_in(self, text: str) -> bool:
        """Return whether the text holds a likely secret."""
        return self.redact_result(text) != text

    def redact_record(self, value: Any, *, is_message: bool = False) -> Any:
        """Redact each text within an episode's line or a summary. The names of its fields stay."""
        if isinstance(value, str):
            return self.redact_message(value) if is_message else self.redact_result(value)
        if isinstance(value, list | tuple):
            return [self.redact_record(item, is_message=is_message) for item in value]
        if not isinstance(value, Mapping):
            return value
        record = {}
        for name, item in value.items():
            is_field = not is_message and _FIELD_NAME.fullmatch(str(name))
            safe_name = name if is_field else self.redact_record(name, is_message=is_message)
            record[safe_name] = self.redact_record(item, is_message=is_message or name in _MESSAGE_FIELDS)
        return record

    def _add_forms(self, text: str, secret: Secret) -> None:
        """Add the text as it is, and as Python, JSON and URLs escape it."""
        if len(text.strip()) < SHORTEST:
            return
        if len(text) < _SHORTEST_NUMBER and re.fullmatch(r"[\d.e+-]+", text):  # Results are full of such numbers.
            secret = secret._replace(is_likely=False)
        escaped = (repr(text)[1:-1], json.dumps(text)[1:-1], quote(text, safe="", errors="replace"), unquote(text))
        for form in (text, *escaped):
            previous = self._known.get(form)
            is_new_or_likelier = previous is None or (secret.is_likely and not previous.is_likely)
            if len(form) >= SHORTEST and is_new_or_likelier:
                self._known = self._known | {form: secret}  # Other threads may be reading the old dict.

    def _replace(self, text: str, *, likely_only: bool) -> str:
        known = self._known
        found = [form for form, secret in known.items() if (secret.is_likely or not likely_only) and form in text]
        if not found:
            return text
        longest_first = sorted(found, key=len, reverse=True)  # One secret may contain another.
        return re.sub("|".join(map(re.escape, longest_first)), lambda match: known[match[0]].label, text)


def _is_plain(text: str) -> bool:
    """Return whether it is a word, a flag or a file, which messages need for their own sense."""
    return bool(_WORD_OR_FLAG.fullmatch(text)) or os.path.exists(text)


SECRETS = Secrets()  # those that this process knows of
