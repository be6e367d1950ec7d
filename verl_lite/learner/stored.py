"""Writes and reads tensors through torch.distributed.checkpoint, and words its errors for the user."""

import contextlib
import hashlib
import io
from collections.abc import Iterator
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint._fsspec_filesystem import FileSystem, FsspecReader
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import _FileSystemWriter

from verl_lite.core.errors import RunError


class HashingWriter(_FileSystemWriter):
    """Writes a rank's shards to a path or URL. It hashes them on their way, so that no node has to read them back.

    Its base is not torch's public writer, which would also change how `async_save` copies the state.
    """

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self.checksums: dict[str, str] = {}  # the SHA-256 of each shard that is written, by its URL
        self.fs = _HashingFileSystem(self.checksums)  # type: ignore[assignment]
        self.path = self.fs.init_path(url)


class _HashingFileSystem(FileSystem):
    """Records in `checksums` the SHA-256 of each shard file that is written through it."""

    def __init__(self, checksums: dict[str, str]) -> None:
        super().__init__()
        self._checksums = checksums

    @contextlib.contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        with super().create_stream(path, mode) as stream:
            hashing = _HashingStream(stream)
            yield hashing
        if path.endswith(".distcp"):
            self._checksums[path] = hashing.digest.hexdigest()


class _HashingStream:
    """A file that also hashes what is written to it."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.digest = hashlib.sha256()

    def write(self, data: bytes) -> int:
        self.digest.update(data)
        return int(self._stream.write(data))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class ExactReader(FsspecReader):
    """Reads each stored tensor with one request for its bytes.

    torch's reader seeks about in a file, and s3fs would download 50 MB after each seek.
    """

    def _slice_file(self, file: Any, sinfo: Any) -> io.BytesIO:
        store: Any = self.fs
        path = store.concat_path(self.path, sinfo.relative_path)
        return io.BytesIO(store.fs.cat_file(path, start=sinfo.offset, end=sinfo.offset + sinfo.length))


def load_weights(url: str, required: dict[str, Tensor], optional: dict[str, Any]) -> None:
    """Load a checkpoint into the given tensors, in place.

    `required` has weights by name, all of which the checkpoint must have. `optional` is nested as the whole checkpoint
    is, and those of its tensors that the checkpoint lacks keep their values.
    """
    with failing_to(f"load the checkpoint {url}"):
        dcp.load({"model": required}, storage_reader=ExactReader(url))
        dcp.load(optional, storage_reader=ExactReader(url), planner=dcp.DefaultLoadPlanner(allow_partial_load=True))


@contextlib.contextmanager
def failing_to(action: str) -> Iterator[None]:
    """Turn any error into a RunError of one line, which begins with "cannot" and the `action`."""
    try:
        yield
    except (CheckpointException, Exception) as error:  # Each store has its own exceptions.
        cause: BaseException = error
        if isinstance(error, CheckpointException):  # It holds an error and a traceback for each rank that failed.
            cause, _ = next(iter(error.failures.values()))
        raise RunError(f"cannot {action}: {type(cause).__name__}: {cause}") from None
