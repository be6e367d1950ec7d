"""The images of an episode log, as a zip file beside it. The log itself has only their placeholders."""

import io
import zipfile
from collections.abc import Iterable

from verl_lite.core.images import Image
from verl_lite.storage.run_folder import RunFolder


class ImageArchive:
    """Collects the first images that fit into a number of megabytes."""

    def __init__(self, megabytes: float) -> None:
        self._room = megabytes * 2**20
        self._images: set[Image] = set()

    def add(self, images: Iterable[Image]) -> None:
        for image in images:
            if image not in self._images and len(image.data) <= self._room:
                self._images.add(image)
                self._room -= len(image.data)

    def write(self, folder: RunFolder, log: str) -> None:
        """Write the archive of the log with this name, unless there is no image."""
        if not self._images:
            return
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w") as archive:
            for image in self._images:
                archive.writestr(digest_in(image), image.data)
        folder.write(_archive_of(log), file.getvalue())


def read_images(folder: RunFolder, log: str, digests: Iterable[str]) -> dict[str, Image]:
    """Return those of the images with these digests that the log's archive has."""
    name = _archive_of(log)
    if folder.stamp(name) is None:
        return {}
    with folder.reading(name), folder.fs.open(folder.path(name), "rb") as file, zipfile.ZipFile(file) as archive:
        return {digest: Image(archive.read(digest)) for digest in set(digests) & set(archive.namelist())}


def digest_in(placeholder: str) -> str:
    return placeholder.removeprefix("[image ").removesuffix("]")


def _archive_of(log: str) -> str:
    return log.removesuffix(".jsonl") + ".images.zip"
