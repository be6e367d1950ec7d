"""Reads single weights from a checkpoint of any number of ranks, with no process group."""

import contextlib
import pickle
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, TensorStorageMetadata

from verl_lite.core.errors import RunError
from verl_lite.learner.stored import ExactReader
from verl_lite.models import nf4
from verl_lite.models.lora import is_adapter

_PREFIX = "model."


class SavedWeights:
    """The model's tensors in a checkpoint, by their names. `shapes` has the shape of each.

    It reads the metadata once. `dcp.load` would read it again for each tensor, and it grows with the ranks.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        with self._reading(".metadata"):
            self._reader = ExactReader(url)
            self._metadata = self._reader.read_metadata()
            self._reader.set_up_storage_reader(self._metadata, is_coordinator=True)
        self._entries = {
            key.removeprefix(_PREFIX): entry
            for key, entry in self._metadata.state_dict_metadata.items()
            if key.startswith(_PREFIX) and isinstance(entry, TensorStorageMetadata)
        }
        self.shapes = {name: entry.size for name, entry in self._entries.items()}
        modules = [name.removesuffix(nf4.CODES_SUFFIX) for name in self.shapes if name.endswith(nf4.CODES_SUFFIX)]
        self._quantized_modules = {nf4.weight_name_of(module): module for module in modules}

    def mismatches(self, wanted: dict[str, torch.Size]) -> list[str]:
        """Name the tensors in which the checkpoint, apart from its adapters, differs from a model of these shapes."""
        found = {
            name: shape for name, shape in self.shapes.items() if not (is_adapter(name) or nf4.is_quantized_state(name))
        }
        differing = set()
        for name, module in self._quantized_modules.items():
            block_count = self.shapes[module + nf4.SCALES_SUFFIX][0]  # the codes are flat, and tell no more than this
            if name in wanted and nf4.count_blocks(wanted[name]) == block_count:
                found[name] = wanted[name]
            else:
                differing.add(name)
        differing.update(name for name, _ in wanted.items() ^ found.items())
        return sorted(differing)

    def read_base(self, name: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """Read a parameter of the plain model, and dequantise it if the run kept it in 4 bits."""
        module = self._quantized_modules.get(name)
        if module is None:
            return self.read(name, dtype)
        codes = self.read(module + nf4.CODES_SUFFIX, None)
        scales = self.read(module + nf4.SCALES_SUFFIX, None)
        return nf4.dequantize(codes, scales, shape).to(dtype)

    def read(self, name: str, dtype: torch.dtype | None) -> Tensor:
        """Read a whole tensor, in `dtype` or, if that is None, in the dtype that it was saved in."""
        tensor = torch.empty(self.shapes[name], dtype=dtype or self._entries[name].properties.dtype)
        planner = DefaultLoadPlanner()
        with self._reading(name):
            planner.set_up_planner({_PREFIX + name: tensor}, self._metadata)
            self._reader.read_data(planner.create_local_plan(), planner).wait()
        return tensor

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        """Turn any failure to read `name` into a RunError of one line."""
        try:
            yield
        except pickle.UnpicklingError as error:  # torch's message advises an unsafe load
            raise RunError(f"cannot read {name} from {self._url}: its data is damaged") from error
        except Exception as error:  # each store has its own exceptions
            cause = str(error).partition("\n")[0]
            raise RunError(f"cannot read {name} from {self._url}: {type(error).__name__}: {cause}") from error
