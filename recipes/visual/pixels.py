"""Comparing screenshots."""

import io
from pathlib import Path

from verl_lite import InfraError

try:
    from PIL import Image, ImageChops
except ImportError:
    raise InfraError('pillow is not installed (pip install ".[visual]")') from None

# A pixel is wholly wrong once a channel is off by this much, of 255.
_WRONG = 64
_FLAT_CANDIDATES = 4


def size_of(path: Path) -> tuple[int, int]:
    with Image.open(path) as image:
        return image.size


def is_blank(data: bytes) -> bool:
    return _open(data).getcolors(1) is not None


def background_of(data: bytes) -> str:
    return _commonest(_open(data))[0]


def similarity(screenshot: bytes, reference: bytes) -> float:
    """The share that the screenshot removes of the error of the best one-colour page, so background earns nothing."""
    target = _open(reference)
    flat = min(_error(Image.new("RGB", target.size, colour), target) for colour in _commonest(target))
    return max(0.0, 1 - _error(_open(screenshot), target) / flat)


def _open(data: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(data)).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def _commonest(image: Image.Image) -> list[str]:
    counts = sorted(image.getcolors(image.width * image.height) or [], reverse=True)
    return [f"rgb{colour}" for _, colour in counts[:_FLAT_CANDIDATES]]


def _error(one: Image.Image, other: Image.Image) -> int:
    red, green, blue = ImageChops.difference(one, other).split()
    worst = ImageChops.lighter(red, ImageChops.lighter(green, blue))
    return sum(min(distance, _WRONG) * count for distance, count in enumerate(worst.histogram()))
