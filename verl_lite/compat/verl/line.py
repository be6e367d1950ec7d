"""A command line in mid-translation: our keys' values, and verl's keys that nothing has read yet."""

from collections.abc import Sequence
from typing import Any

from verl_lite.config.keys import enclosing_keys, key_of
from verl_lite.config.parse import parse


class CommandLine:
    """A command line that is being translated. Rules take verl's keys from it, and set ours."""

    def __init__(self, values: dict[str, Any], foreign: dict[str, Any], overrides: Sequence[str]) -> None:
        self._positions = {key_of(override): index for index, override in enumerate(overrides)}
        self._values = values
        # verl's keys that no rule has taken yet, in the user's order. Those that stay here have no effect.
        self.unread = dict(sorted(foreign.items(), key=lambda entry: self._position(entry[0])))
        self.given = set(self._positions)  # the keys that the user set, under either name
        self.idle: list[str] = []  # our keys that the user set to no effect
        self.refusals: list[str] = []

    def take(self, key: str, hint: Any, default: Any = None) -> Any:
        """Mark one of verl's keys as read, and return its value, of the type `hint`. Null counts as left out."""
        value = self.unread.pop(key, None)
        return default if value is None else parse(hint, value, key)

    def get(self, key: str) -> Any:
        """Return the present value of one of our keys."""
        value: Any = self._values
        for name in key.split("."):
            value = value.get(name)
        return value

    def set(self, key: str, value: object, *, source: str | None = None) -> None:
        """Set one of our keys from verl's key `source`, unless the user gave ours later in the line."""
        if source and self._position(key) > self._position(source):
            return
        *sections, name = key.split(".")
        section = self._values
        for section_name in sections:
            section = section.setdefault(section_name, {})
        section[name] = value
        if source:
            self.given.add(key)

    def overrule(self, key: str, value: object) -> None:
        """Set one of our keys as verl would, and list it as idle if the user gave it another value."""
        if key in self.given and self.get(key) != value:
            self.idle.append(key)
        self.set(key, value)

    def was_typed(self, key: str) -> bool:
        """Return whether the user has set the key under this very name."""
        return self._position(key) >= 0

    def refuse(self, key: str, value: object, advice: str) -> None:
        """Record a setting that cannot be honoured. All of them are reported together at the end."""
        self.refusals.append(f"{key}={value}: {advice}.")

    def _position(self, key: str) -> int:
        """Return the index of the last override that sets the key or a section around it, or -1."""
        return max(self._positions.get(name, -1) for name in enclosing_keys(key))
