"""Images in messages. A message's `content` stays text, with a placeholder for each of its `images`."""

import base64
import hashlib
import io
import re
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import PIL.Image
import PIL.ImageOps

PLACEHOLDER = re.compile(r"(\[image [0-9a-f]{24}\])")
_LIVE_IMAGES: "weakref.WeakValueDictionary[str, Image]" = weakref.WeakValueDictionary()


class Image(str):
    """An image file. As text it is its placeholder, which has a digest of `data`, so no log or judge gets the bytes.

    Equal files are one object in a process, however they got there.
    """

    data: bytes

    def __new__(cls, data: bytes) -> "Image":
        placeholder = f"[image {hashlib.sha256(data).hexdigest()[:24]}]"
        image = super().__new__(cls, placeholder)
        image.data = data
        return _LIVE_IMAGES.setdefault(placeholder, image)

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return Image, (self.data,)

    @classmethod
    def of(cls, source: bytes | PIL.Image.Image) -> "Image":
        """Make an image from a file's bytes or a picture. Raise ValueError now if it could not be decoded later."""
        try:
            if isinstance(source, PIL.Image.Image):
                file = io.BytesIO()
                _as_rgb(source).save(file, "PNG")
                return cls(file.getvalue())
            PIL.Image.open(io.BytesIO(source)).load()
        except Exception as error:  # Each codec has its own exceptions.
            raise ValueError(f"it is not an image that Pillow can read ({type(error).__name__})") from error
        return cls(source)

    def pixels(self) -> PIL.Image.Image:
        """Decode the image to RGB."""
        return _as_rgb(PIL.Image.open(io.BytesIO(self.data)))

    def data_url(self) -> str:
        kind = PIL.Image.open(io.BytesIO(self.data)).get_format_mimetype()
        return f"data:{kind};base64,{base64.b64encode(self.data).decode()}"


def images_of(messages: Iterable[Mapping[str, Any]]) -> dict[str, Image]:
    """Return the messages' images by their placeholders."""
    return {image: image for message in messages for image in message.get("images", ())}


def as_image(data: bytes) -> Image | None:
    """Return the bytes as an image if they begin like a common image file. The pixels are not decoded."""
    try:
        PIL.Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "GIF", "WEBP"))
    except Exception:  # Each codec has its own exceptions.
        return None
    return Image(data)


def joined(pieces: Iterable[str], separator: str = "") -> tuple[str, tuple[Image, ...]]:
    """Return the content and the distinct images of a message that is made of these texts and images."""
    pieces = list(pieces)
    content = separator.join(map(str, pieces))
    images = dict.fromkeys(piece for piece in pieces if isinstance(piece, Image))
    return content, tuple(images)


def in_openai_form(message: dict[str, Any]) -> dict[str, Any]:
    """Return the message as OpenAI's API takes it: if it has images, with content parts and data URLs."""
    images = images_of([message])
    if not images:
        return message
    content: list[dict[str, Any]] = []
    for piece in PLACEHOLDER.split(message["content"]):
        if piece in images:
            content.append({"type": "image_url", "image_url": {"url": images[piece].data_url()}})
        elif piece:
            content.append({"type": "text", "text": piece})
    return {name: value for name, value in message.items() if name != "images"} | {"content": content}


def _as_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Return the picture upright and in RGB, with white where it is transparent."""
    picture = PIL.ImageOps.exif_transpose(picture)
    if picture.has_transparency_data:
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
