"""The vision tower of a multimodal model. It is frozen, and its output replaces the embeddings of image tokens."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from verl_lite.core.errors import UsageError
from verl_lite.core.images import Image
from verl_lite.core.trajectory import ImageSpan, Ints
from verl_lite.models.families import family_of
from verl_lite.models.line import Places, concat_indices
from verl_lite.models.loading import CausalLM, load_image_processor

_CACHED_IMAGES = 32
_TOWER_INPUTS = ("pixel_values", "pixel_attention_mask", "image_grid_thw")


def tower_of(lm: CausalLM) -> set[nn.Parameter]:
    """Return the parameters of the vision tower and its projector: all beside the text decoder and the head."""
    decoder = text_decoder_of(lm)
    if decoder is lm:
        return set()
    tower_modules = set(lm.base_model.children()) - {decoder}
    return {parameter for module in tower_modules for parameter in module.parameters()}


def text_decoder_of(lm: CausalLM) -> nn.Module:
    """Return the text decoder inside a multimodal model, or the model itself if it reads only text."""
    decoder: nn.Module = lm
    if hasattr(lm.config, "vision_config"):
        for attribute in ("language_model", "text_model"):
            if hasattr(lm.base_model, attribute):
                decoder = getattr(lm.base_model, attribute)
                break
    return decoder


def freeze_vision(lm: CausalLM) -> None:
    """Keep the vision tower and its projector from being trained."""
    for parameter in tower_of(lm):
        parameter.requires_grad_(False)


@dataclass(frozen=True)
class RowWithImages:
    """A row of a forward pass that has images."""

    token_ids: Ints
    spans: tuple[ImageSpan, ...]
    places: Places  # the index of each token among the pass's flattened inputs, or outside them if another rank has it


class VisionEncoder:
    """Turns token ids and their images into input embeddings.

    The model is never given pixels, because it would take every image token for a piece of an image, even one that the
    policy sampled. An encoder caches the features of the latest images, so it must not outlive a change of the weights.
    """

    def __init__(self, lm: CausalLM) -> None:
        self._lm = lm
        self._features = functools.lru_cache(_CACHED_IMAGES)(functools.partial(_encode, lm))
        self._grid = functools.lru_cache(_CACHED_IMAGES)(functools.partial(_grid_of, lm))

    def inputs(self, input_ids: Tensor, position_ids: Tensor, rows: Sequence[RowWithImages]) -> dict[str, Tensor]:
        """Return `inputs_embeds` and `position_ids` in the place of the two tensors, which are [batch, tokens].

        The position ids become [3, batch, tokens] if the model lays an image out as a grid.
        """
        lm = self._lm
        if not family_of(lm.config).takes_images:
            raise UsageError(f"an episode has an image, and {lm.config.name_or_path} cannot see")

        embeddings = lm.get_input_embeddings()(input_ids).flatten(0, 1)
        places, features = self._features_by_place(rows, input_ids.numel())
        if features:
            indices = concat_indices(places, input_ids.device)
            embeddings = embeddings.index_copy(0, indices, torch.cat(features).to(embeddings))
        if hasattr(lm.base_model, "get_rope_index"):
            position_ids = self._positions_in_grids(position_ids, rows)
        return {"inputs_embeds": embeddings.unflatten(0, input_ids.shape), "position_ids": position_ids}

    def _features_by_place(self, rows: Sequence[RowWithImages], input_count: int) -> tuple[list[Places], list[Tensor]]:
        """Return, image by image, the places of the image tokens among the inputs, and their features."""
        is_filled = np.zeros(input_count, bool)  # Packed rows share the images of a shared prefix.
        all_places = []
        all_features = []
        for row in rows:
            for span in row.spans:
                places = row.places[self._image_tokens(row, span)]
                is_new = (places >= 0) & (places < input_count)
                is_new[is_new] = ~is_filled[places[is_new]]
                if is_new.any():
                    is_filled[places[is_new]] = True
                    all_places.append(places[is_new])
                    all_features.append(self._features(span.image)[torch.from_numpy(is_new)])
        return all_places, all_features

    def _positions_in_grids(self, position_ids: Tensor, rows: Sequence[RowWithImages]) -> Tensor:
        """Return the positions along time, height and width. An image also shifts those of the text after it."""
        positions = position_ids.cpu().flatten().repeat(3, 1)
        for row in rows:
            is_image = np.zeros(len(row.token_ids), np.int32)
            for span in row.spans:
                is_image[self._image_tokens(row, span)] = 1
            grids = torch.cat([self._grid(span.image) for span in row.spans])
            token_ids = torch.tensor(row.token_ids, dtype=torch.long)[None]
            row_positions, _ = self._lm.base_model.get_rope_index(
                token_ids, torch.from_numpy(is_image)[None], image_grid_thw=grids
            )
            is_here = (row.places >= 0) & (row.places < position_ids.numel())
            positions[:, row.places[is_here]] = row_positions[:, 0, is_here]
        in_batch: Tensor = positions.unflatten(1, position_ids.shape).to(position_ids.device)
        return in_batch

    def _image_tokens(self, row: RowWithImages, span: ImageSpan) -> Places:
        """Return the indices of the row's tokens that stand for pieces of this image. A span also has markers."""
        return span.start + np.flatnonzero(row.token_ids[span.start : span.end] == self._lm.config.image_token_id)


@torch.no_grad()
def _encode(lm: CausalLM, image: Image) -> Tensor:
    """Return an image's features as [tokens, hidden] on the CPU.

    Each image gets a forward pass to itself, so that no other image changes its rounding.
    """
    processed = process_image(lm.config.name_or_path, image)
    inputs = {name: processed[name].to(lm.device) for name in _TOWER_INPUTS if name in processed}
    features = lm.base_model.get_image_features(**inputs, return_dict=True).pooler_output
    return torch.cat(list(features)).cpu()


def _grid_of(lm: CausalLM, image: Image) -> Tensor:
    """Return the image's numbers of patches along time, height and width, as [1, 3]."""
    grid: Tensor = process_image(lm.config.name_or_path, image)["image_grid_thw"]
    return grid


def process_image(path: str, image: Image) -> Any:
    """Return the tensors that the model at `path` takes for one image."""
    return load_image_processor(path)([image.pixels()], return_tensors="pt")
