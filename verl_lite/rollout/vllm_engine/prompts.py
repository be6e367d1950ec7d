"""Turns a request's tokens and images into vLLM's input.

vLLM's own processor is passed over. It would expand the image tokens a second time, and take one that the policy
sampled for an image. Here the ids stay as they are, and the pixels are those that the trainer sees.
"""

import functools
from typing import Any

import numpy as np
import torch
from transformers import BatchFeature
from vllm.inputs import mm_input, tokens_input
from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems, PlaceholderRange

from verl_lite.core.images import Image
from verl_lite.core.trajectory import ImageSpan, Ints
from verl_lite.models.vision import process_image
from verl_lite.rollout.protocol import Request

_CACHED_IMAGES = 32


def prompt_of(request: Request, model_config: Any) -> Any:
    """Return the input for `AsyncLLM.generate`. `model_config` is vLLM's."""
    token_ids = request.token_ids.tolist()
    if not request.images:
        return tokens_input(token_ids)
    image_token = model_config.hf_config.image_token_id
    items = [_tower_inputs(model_config.model, model_config.dtype, span.image) for span in request.images]
    return mm_input(
        token_ids,
        mm_kwargs=MultiModalKwargsItems({"image": items}),
        # An image's text has its digest. It keeps equal ids with other images apart in the prefix cache.
        mm_hashes={"image": [str(span.image) for span in request.images]},
        mm_placeholders={"image": [_placeholder(request.token_ids, span, image_token) for span in request.images]},
    )


def _placeholder(token_ids: Ints, span: ImageSpan, image_token: int) -> PlaceholderRange:
    """Return where the image's features go. The markers in its span are ordinary tokens."""
    is_feature = np.asarray(token_ids[span.start : span.end] == image_token)
    return PlaceholderRange(span.start, len(is_feature), None if is_feature.all() else torch.from_numpy(is_feature))


@functools.lru_cache(_CACHED_IMAGES)
def _tower_inputs(path: str, dtype: torch.dtype, image: Image) -> Any:
    """Return what the vision tower reads of one image, as an item that vLLM can batch with others."""
    processed = process_image(path, image)
    pixels = processed["pixel_values"].to(dtype)
    if "image_grid_thw" in processed:  # Qwen's pixels are a list of patches.
        pieces = {"pixel_values": pixels}
        sizes = {"image_grid_thw": processed["image_grid_thw"]}
    else:  # Those of Idefics are a batch of one image, which is a list of tiles.
        pieces = {"pixel_values": pixels[0], "pixel_attention_mask": processed["pixel_attention_mask"][0]}
        sizes = {"num_patches": torch.tensor([len(pixels[0])])}
    piece_count = torch.tensor([len(pieces["pixel_values"])])
    fields = {name: MultiModalFieldConfig.flat_from_sizes("image", piece_count) for name in pieces}
    fields |= {name: MultiModalFieldConfig.batched("image", keep_on_cpu=True) for name in sizes}
    [item] = MultiModalKwargsItems.from_hf_inputs(BatchFeature(pieces | sizes), fields)["image"]
    return item
