"""Tiny models that see, and the oracle for them: transformers' own path from pixels."""

import numpy as np
import PIL.Image
import torch
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageTextToText, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support.models import _COMMON, ARCHITECTURES, VLLM_LINEAR_ATTENTION, build_tokenizer

# As SmolVLM's first one, it renders nothing for a content that is plain text.
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ '<fake_token_around_image><image>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4, "initializer_range": 0.2}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
_ROPE["mrope_interleaved"] = True  # transformers always interleaves. Qwen's checkpoints say so for vLLM.


def picture(seed):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (16, 32, 3), np.uint8))


def save_seeing_model(kind, folder):
    torch.manual_seed(0)
    tokenizer = build_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>", "<fake_token_around_image>"]})
    tokenizer.chat_template = _TEMPLATE
    if kind == "idefics3":
        text = _COMMON | {"model_type": "llama"}
        vision, own = {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}, {"pad_token_id": 0}
        images = Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=_TEMPLATE).save_pretrained(folder)
    else:
        text = _COMMON | ARCHITECTURES["qwen3_5"][1] | VLLM_LINEAR_ATTENTION | {"rope_parameters": _ROPE}
        vision, own = {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16}, {}
        Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 4096}).save_pretrained(folder)
    own |= {"image_token_id": tokenizer.convert_tokens_to_ids("<image>"), "tie_word_embeddings": False}
    config = AutoConfig.for_model(kind, text_config=text, vision_config=_TOWER | vision, **own)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def plain_seeing_model(path):
    return AutoModelForImageTextToText.from_pretrained(path, attn_implementation="eager").eval()


def plain_row_logprobs(model, row):
    ids, inputs = torch.as_tensor(row.token_ids).long()[None], {}
    if row.images:
        processor = AutoImageProcessor.from_pretrained(model.name_or_path, backend="pil")
        inputs = dict(processor([[shown.image.pixels() for shown in row.images]], return_tensors="pt"))
    if "image_grid_thw" in inputs:
        inputs["mm_token_type_ids"] = (ids == model.config.image_token_id).int()
    logprobs = model(input_ids=ids, **inputs, use_cache=False).logits[0].log_softmax(-1)
    return logprobs[row.positions - 1, ids[0, row.positions]]
