"""Decoding for any architecture, recurrent ones included, with the model's own attention and cache."""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verl_lite.modeling.loading import CausalLM
from verl_lite.trajectory import Ints


@dataclass
class _Cohort:
    sequences: list[int]
    length: int = 0
    cache: Any = None


class CohortDecoder:
    """Sequences that start together with equal lengths, as a group's do, share a batch. Nothing is padded."""

    def __init__(self, model: CausalLM) -> None:
        self._model = model
        self._cohorts: list[_Cohort] = []
        self._parameters = inspect.signature(model.forward).parameters
        self._cache_name = "cache_params" if "cache_params" in self._parameters else "past_key_values"

    def prefill(self, prompts: dict[int, Ints]) -> Tensor:
        by_length: dict[int, _Cohort] = {}
        for sequence, tokens in prompts.items():
            by_length.setdefault(len(tokens), _Cohort([])).sequences.append(sequence)
        self._cohorts += by_length.values()
        return self._extend(list(by_length.values()), prompts)

    def decode(self, tokens: dict[int, int]) -> Tensor:
        return self._extend(self._cohorts, {sequence: np.array([token]) for sequence, token in tokens.items()})

    def release(self, sequences: set[int]) -> None:
        for cohort in self._cohorts:
            kept = [row for row, sequence in enumerate(cohort.sequences) if sequence not in sequences]
            if 0 < len(kept) < len(cohort.sequences):
                cohort.cache.reorder_cache(torch.tensor(kept, device=self._model.device))
            cohort.sequences = [cohort.sequences[row] for row in kept]
        self._cohorts = [cohort for cohort in self._cohorts if cohort.sequences]

    def _extend(self, cohorts: list[_Cohort], tokens: dict[int, Ints]) -> Tensor:
        logits: dict[int, Tensor] = {}
        for cohort in cohorts:
            input_ids = torch.from_numpy(np.stack([tokens[s] for s in cohort.sequences])).to(self._model.device).long()
            count, added = input_ids.shape
            positions = torch.arange(cohort.length, cohort.length + added, device=input_ids.device).expand(count, -1)
            optional = {"logits_to_keep": 1, "position_ids": positions}
            output = self._model(
                input_ids,
                use_cache=True,
                **{self._cache_name: cohort.cache},
                **{name: value for name, value in optional.items() if name in self._parameters},
            )
            cohort.cache, cohort.length = output[self._cache_name], cohort.length + added
            logits.update(zip(cohort.sequences, output.logits[:, -1], strict=True))
        return torch.stack([logits[sequence] for sequence in tokens])
