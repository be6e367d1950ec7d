"""Reads and draws reference images, and compares a screenshot with one, pixel by pixel."""

import base64
import io
import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from verl_lite import InfraError

try:
    from PIL import Image, ImageChops
except ImportError:
    raise InfraError('pillow is not installed (pip install ".[visual]")') from None

# A pixel is wholly wrong once a channel is off by this much, of 255.
_MAX_PIXEL_ERROR = 64
_FLAT_CANDIDATES = 4  # The best one-colour page is sought among this many of the reference's commonest colours.


class Box(NamedTuple):
    """A rectangle of one CSS colour. `x` and `y` are the pixels from the top left to its own top left."""

    x: int
    y: int
    width: int
    height: int
    colour: str


def drawing_of(boxes: Iterable[Box], width: int, height: int) -> str:
    """Return the data: URL of a picture of these boxes on white."""
    image = Image.new("RGB", (width, height), "white")
    for box in boxes:
        image.paste(box.colour, (box.x, box.y, box.x + box.width, box.y + box.height))
    file = io.BytesIO()
    image.save(file, "png")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def is_data_url(image: str) -> bool:
    """Return whether a reference image is given in the row itself, and not by a path."""
    return image.startswith("data:")


def read(image: str) -> bytes:
    """Return the bytes of an image that is given by its path or as a data: URL in base64."""
    return base64.b64decode(image.partition(",")[2]) if is_data_url(image) else Path(image).read_bytes()


def size_of(data: bytes) -> tuple[int, int]:
    """Return the width and height of an image."""
    with Image.open(io.BytesIO(data)) as image:
        return image.size


def shrunk(data: bytes, max_pixels: int, max_side: int) -> bytes:
    """Return the image as it is if it is within these limits, and else as a JPEG that is scaled down to them."""
    width, height = size_of(data)
    scale = min(math.sqrt(max_pixels / (width * height)), max_side / max(width, height))
    if scale >= 1:
        return data
    file = io.BytesIO()
    _open(data).resize((max(int(width * scale), 1), max(int(height * scale), 1))).save(file, "jpeg")
    return file.getvalue()


def is_blank(data: bytes) -> bool:
    """Return whether the image has only one colour."""
    return _open(data).getcolors(1) is not None


def background_of(data: bytes) -> str:
    """Return the image's commonest colour, as CSS writes it."""
    return _commonest_colours(_open(data))[0]


def similarity(screenshot: bytes, reference: bytes) -> float:
    """Return 1 − error / (error of the best one-colour page), or 0 if that is negative.

    So a page earns nothing for getting only the background right.
    """
    target = _open(reference)
    flat_pages = (Image.new("RGB", target.size, colour) for colour in _commonest_colours(target))
    flat_error = min(_error(page, target) for page in flat_pages)
    return max(0.0, 1 - _error(_open(screenshot), target) / flat_error)


def _open(data: bytes) -> Image.Image:
    """Return the image in RGB, on white where it is transparent."""
    image = Image.open(io.BytesIO(data)).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def _commonest_colours(image: Image.Image) -> list[str]:
    counts = sorted(image.getcolors(image.width * image.height) or [], reverse=True)
    return [f"rgb{colour}" for _, colour in counts[:_FLAT_CANDIDATES]]


def _error(one: Image.Image, other: Image.Image) -> int:
    """Return the sum over all pixels of the largest difference in any channel, which is capped for each pixel."""
    red, green, blue = ImageChops.difference(one, other).split()
    worst = ImageChops.lighter(red, ImageChops.lighter(green, blue))
    return sum(min(distance, _MAX_PIXEL_ERROR) * count for distance, count in enumerate(worst.histogram()))
