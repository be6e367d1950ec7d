"""Decoding for any architecture, recurrent ones included, with the attention and the cache that transformers has."""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verl_lite.core.trajectory import ImageSpan, Ints
from verl_lite.models.line import concat_indices
from verl_lite.models.loading import CausalLM
from verl_lite.models.routing import Routing
from verl_lite.models.transfers import to_device
from verl_lite.models.vision import RowWithImages, VisionEncoder


@dataclass
class _Cohort:
    """Sequences that have the same length, and so can share a batch without padding."""

    sequences: list[int]  # in the order of the cache's rows
    next_position: int = 0  # It can be less than the length, since a grid of image tokens takes fewer positions.
    cache: Any = None


class CohortDecoder:
    """A Decoder (see batcher.py) that runs one forward pass for each cohort.

    A cohort is the sequences that start together with equal lengths and equal images, as the episodes of a group do.
    Nothing is padded, and equal prompts are computed once.
    """

    def __init__(self, model: CausalLM, routing: Routing | None = None) -> None:
        self._model = model
        self._routing = routing
        self._vision_encoder = VisionEncoder(model)
        self._routes: dict[int, list[Tensor]] = {}  # for each sequence, those of each forward pass
        self._cohorts: list[_Cohort] = []
        self._forward_parameters = inspect.signature(model.forward).parameters
        self._cache_name = "cache_params" if "cache_params" in self._forward_parameters else "past_key_values"

    def expect(self, sequences: int, longest: int) -> None:
        """Do nothing, since transformers' cache grows by itself."""

    def prefill(self, prompts: dict[int, Ints], images: dict[int, tuple[ImageSpan, ...]] | None = None) -> Tensor:
        images = images or {}
        by_length_and_images: dict[tuple[int, tuple[ImageSpan, ...]], list[int]] = {}
        for sequence, tokens in prompts.items():
            key = (len(tokens), images.get(sequence, ()))
            by_length_and_images.setdefault(key, []).append(sequence)

        logits: dict[int, Tensor] = {}
        for (_, image_spans), sequences in by_length_and_images.items():
            cohort = _Cohort(sequences)
            self._cohorts.append(cohort)
            cohort_logits = self._start(cohort, [prompts[sequence] for sequence in sequences], image_spans)
            logits.update(zip(sequences, cohort_logits, strict=True))
        return torch.stack([logits[sequence] for sequence in prompts])

    def decode(self, tokens: dict[int, int]) -> Tensor:
        logits: dict[int, Tensor] = {}
        for cohort in self._cohorts:
            column = np.array([[tokens[sequence]] for sequence in cohort.sequences], np.int32)
            logits.update(zip(cohort.sequences, self._extend(cohort, column), strict=True))
            self._keep_routes(cohort, rows=list(range(len(column))))
        return torch.stack([logits[sequence] for sequence in tokens])

    def routes(self, sequence: int) -> Tensor:
        return torch.cat(self._routes[sequence])

    def release(self, sequences: set[int], may_continue: set[int]) -> None:
        for sequence in sequences:
            self._routes.pop(sequence, None)
        for cohort in self._cohorts:
            kept_rows = [row for row, sequence in enumerate(cohort.sequences) if sequence not in sequences]
            if 0 < len(kept_rows) < len(cohort.sequences):
                cohort.cache.reorder_cache(to_device(kept_rows, torch.long, self._model.device))
            cohort.sequences = [cohort.sequences[row] for row in kept_rows]
        self._cohorts = [cohort for cohort in self._cohorts if cohort.sequences]

    def forget(self) -> None:
        """Do nothing, since this decoder keeps nothing of released sequences."""

    def _start(self, cohort: _Cohort, prompts: list[Ints], images: tuple[ImageSpan, ...]) -> Tensor:
        """Return the logits after each prompt. Each distinct prompt runs once, and its row of the cache is copied."""
        distinct_prompts, inverse = np.unique(prompts, axis=0, return_inverse=True)
        rows = inverse.ravel()
        rows_on_device = torch.tensor(rows, device=self._model.device)
        logits = self._extend(cohort, distinct_prompts, images)[rows_on_device]
        cohort.cache.reorder_cache(rows_on_device)
        self._keep_routes(cohort, rows.tolist())
        return logits

    def _keep_routes(self, cohort: _Cohort, rows: list[int]) -> None:
        """Add the routes of the latest pass to each sequence's. `rows` has the row of each sequence in that pass."""
        if self._routing:
            routes = self._routing.routes().unflatten(0, (max(rows) + 1, -1))
            for sequence, row in zip(cohort.sequences, rows, strict=True):
                self._routes.setdefault(sequence, []).append(routes[row])

    def _extend(self, cohort: _Cohort, tokens: Ints, images: tuple[ImageSpan, ...] = ()) -> Tensor:
        """Add ids of the shape [rows, tokens] to the cohort's cache, and return the logits after each row."""
        input_ids = concat_indices([tokens], self._model.device)
        row_count, token_count = input_ids.shape
        end = cohort.next_position + token_count
        positions = torch.arange(cohort.next_position, end, device=input_ids.device).expand(row_count, -1)
        inputs = {"input_ids": input_ids}
        if images:
            places = np.arange(tokens.size).reshape(tokens.shape)
            rows = [RowWithImages(row, images, row_places) for row, row_places in zip(tokens, places, strict=True)]
            inputs = self._vision_encoder.inputs(input_ids, positions, rows)
            positions = inputs.pop("position_ids")
            end = int(positions.max()) + 1
        cohort.next_position = end

        optional = {"logits_to_keep": 1, "position_ids": positions}
        accepted = {name: value for name, value in optional.items() if name in self._forward_parameters}
        output = self._model(**inputs, use_cache=True, **{self._cache_name: cohort.cache}, **accepted)
        cohort.cache = output[self._cache_name]
        logits: Tensor = output.logits[:, -1]
        return logits
