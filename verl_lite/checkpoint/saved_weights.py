"""Reads single weights from a checkpoint of any number of ranks, with no process group."""

import contextlib
import pickle
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, TensorStorageMetadata
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader

from verl_lite.errors import RunError

_PREFIX = "model."


class SavedWeights:
    """`dcp.load` would read the metadata again for each tensor, and that grows with the ranks."""

    def __init__(self, url: str) -> None:
        self._url = url
        # s3fs would read 50 MB ahead for each rank's part of each tensor.
        options = {"default_block_size": 2**18} if url.startswith("s3://") else {}
        with self._reading(".metadata"):
            self._reader = FsspecReader(url, **options)
            self._metadata = self._reader.read_metadata()
            self._reader.set_up_storage_reader(self._metadata, is_coordinator=True)
        self._entries = {
            key.removeprefix(_PREFIX): entry
            for key, entry in self._metadata.state_dict_metadata.items()
            if key.startswith(_PREFIX) and isinstance(entry, TensorStorageMetadata)
        }
        self.shapes = {name: entry.size for name, entry in self._entries.items()}

    def read(self, name: str, dtype: torch.dtype | None) -> Tensor:
        tensor = torch.empty(self.shapes[name], dtype=dtype or self._entries[name].properties.dtype)
        planner = DefaultLoadPlanner()
        with self._reading(name):
            planner.set_up_planner({_PREFIX + name: tensor}, self._metadata)
            self._reader.read_data(planner.create_local_plan(), planner).wait()
        return tensor

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except pickle.UnpicklingError as error:  # torch's message advises an unsafe load
            raise RunError(f"cannot read {name} from {self._url}: its data is damaged") from error
        except Exception as error:  # each store has its own exceptions
            cause = str(error).partition("\n")[0]
            raise RunError(f"cannot read {name} from {self._url}: {type(error).__name__}: {cause}") from error
