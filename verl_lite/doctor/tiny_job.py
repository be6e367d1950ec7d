"""A training job that needs no download: a tiny random model, its tokenizer, and a few tasks."""

import json
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from verl_lite.doctor import reward

STEPS = 2  # the second samples from weights that the first has changed
VOCABULARY_SIZE = 320  # a multiple of 64, which vLLM does not pad
KV_CACHE_BYTES = 256 * 2**20
_SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_ARCHITECTURE: dict[str, Any] = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,  # a size that FlashAttention, FlashInfer and vLLM's CPU kernels all have
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,  # At the usual 0.02, all tokens are about equally likely, whatever is wrong.
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": _SPECIAL_TOKENS.index("<|im_end|>"),
}


def tiny_job(folder: Path) -> dict[str, Any]:
    """Write the job's files unless they are there, and return its keys."""
    model = folder / "model"
    tasks = folder / "tasks.jsonl"
    if not tasks.exists():
        _save_model(model)
        _save_tokenizer(model)
        rows = [{"prompt": f"What is {number} + 7?", "answer": str(number + 7)} for number in range(16)]
        tasks.write_text("\n".join(json.dumps(row) for row in rows))
    return {
        "model.path": str(model),
        "data.train_files": str(tasks),
        "data.train_batch_size": 4,
        "data.max_response_length": 32,
        "reward.fn": f"{reward.__file__}:score",
        "reward.num_workers": 1,
        "rollout.n": 4,
        "rollout.max_staleness": 0,  # Only a token from the present weights can be compared with the trainer.
        "rollout.max_num_seqs": 16,
        # A whole GPU's worth of this model's KV cache would be millions of blocks, which vLLM is slow to set up.
        "rollout.engine_kwargs.kv_cache_memory_bytes": KV_CACHE_BYTES,
        "rollout.gpu_memory_utilization": 0.1,
        "rollout.sync_bucket_mb": 0.5,  # so that a sync takes several buckets, as a real model's does
        "actor.optim.lr": 0.01,  # one update then moves the log-probabilities far more than rounding does
        "trainer.total_training_steps": STEPS,
        "trainer.max_restarts": 0,  # a restart would hide the fault
        "trainer.run_dir": str(folder / "run"),
    }


def weight_bytes(model: Path) -> int:
    """Return the size of the weights in bf16, as an engine on a GPU holds them."""
    return (model / "model.safetensors").stat().st_size


def _save_model(folder: Path) -> None:
    torch.manual_seed(0)
    model: Any = LlamaForCausalLM(LlamaConfig(**_ARCHITECTURE))
    model.to(torch.bfloat16).save_pretrained(folder)


def _save_tokenizer(folder: Path) -> None:
    """Save a tokenizer in which each byte is a token."""
    tokens = _SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL_TOKENS)
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=_TEMPLATE
    )
    wrapped.save_pretrained(folder)
