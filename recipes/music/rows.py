"""The fields of a task's row."""

import re
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, Field, field_validator

MAX_BARS = 512
MAX_VOICES = 16
_ANY_LENGTH = (8, MAX_BARS)
_LENGTHS = {"short": (8, 16), "medium": (16, 32), "long": (32, MAX_BARS)}


class Meter(NamedTuple):
    units: int
    unit: int

    def __str__(self) -> str:
        return f"{self.units}/{self.unit}"

    @property
    def quarters(self) -> float:
        return 4 * self.units / self.unit

    @property
    def beats(self) -> int:
        return self.units // 3 if self.units in (6, 9, 12) else self.units


def _text(value: Any) -> str:
    """Parquet and pandas make a whole number a float where its column has nulls."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _meter(value: Any) -> Meter:
    text = "/".join(map(_text, value)) if isinstance(value, list | tuple) else _text(value)
    found = re.fullmatch(r"([1-9]\d?) */ *(1|2|4|8|16)", {"C": "4/4", "C|": "2/2"}.get(text, text))
    if not found:
        raise ValueError(f"{value!r} is not a meter such as 3/4, C or C|")
    return Meter(int(found[1]), int(found[2]))


def _bars(value: Any) -> tuple[int, int]:
    text = ("-".join(map(_text, value)) if isinstance(value, list | tuple) else _text(value)).lower()
    if text in _LENGTHS or re.fullmatch(r"1/(1|2|4|8|16|32)", text):  # ABC's L: field, which cannot be heard
        return _LENGTHS.get(text, _ANY_LENGTH)
    found = re.fullmatch(r"(\d+)(?: *[-–~] *(\d+))? *(?:bars|measures)?", text)
    if not found or not 4 <= int(found[1]) <= int(found[2] or found[1]) <= MAX_BARS:
        raise ValueError(f"{value!r} is not 4 to {MAX_BARS} bars, a range of them, or short, medium or long")
    return int(found[1]), int(found[2] or found[1])


class Row(BaseModel):
    bpm: Annotated[float, Field(ge=20, le=600)]
    meter: Annotated[Meter, BeforeValidator(_meter)]
    length: Annotated[tuple[int, int], BeforeValidator(_bars)]  # the fewest and the most bars
    nvoice_want: Annotated[int, Field(ge=1, le=MAX_VOICES)]
    reference_tune: str | None = None
    poor_tune: str | None = None

    @field_validator("bpm", mode="before")
    @classmethod
    def _without_unit(cls, value: Any) -> Any:
        return value.lower().strip().removesuffix("bpm") if isinstance(value, str) else value
