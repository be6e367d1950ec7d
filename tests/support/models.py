"""Tiny models that make faults visible: a large init scale, real merges, dropout and a meddling generation config."""

import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

from verl_lite.models.linear_attention import keep_kernels_off_the_cpu

TOKENIZER_SIZE, VOCAB_SIZE = 320, 384  # the model has ids that the tokenizer lacks
PAD, START, END = 0, 1, 2
STOP_IDS = (PAD, END)
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ prefix | default('') }}{% endif %}"
)
_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
    "attention_dropout": 0.3,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": END,
}
_EXPERTS = {"num_experts_per_tok": 2}
_MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_GRANITE_4 = {"num_local_experts": 0, "shared_intermediate_size": 128, "position_embedding_type": "rope"}
ARCHITECTURES = {
    "dense": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "moe": ("qwen3_moe", _EXPERTS | {"num_experts": 8, "moe_intermediate_size": 64, "norm_topk_prob": True}),
    "gemma3_text": ("gemma3_text", _MIXED | {"final_logit_softcapping": 3.0}),
    "granite": ("granite", {"logits_scaling": 2.0, "attention_multiplier": 0.1}),
    "granitemoe": ("granitemoe", _EXPERTS | {"num_local_experts": 4, "logits_scaling": 2.0}),
    "granitemoehybrid": ("granitemoehybrid", _GRANITE_4 | {"layer_types": ["attention", "attention"]}),
    "llama": ("llama", {"num_attention_heads": 4, "num_key_value_heads": 2}),
    "mimo_v2_flash": ("mimo_v2_flash", _EXPERTS | _MIXED | {"n_routed_experts": 4, "moe_intermediate_size": 32,
                                                            "head_dim": 48, "v_head_dim": 32}),
    "mistral": ("mistral", {"sliding_window": 6}),
    "mixtral": ("mixtral", _EXPERTS | {"num_local_experts": 4, "sliding_window": 6}),
    "olmo2": ("olmo2", {}),
    "qwen2": ("qwen2", _MIXED | {"use_sliding_window": True}),
    "qwen3": ("qwen3", _MIXED | {"use_sliding_window": True}),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32, "use_sliding_window": True,
                                           "sliding_window": 6}),
    # These keep their own attention and cache.
    "gpt2": ("gpt2", {"tie_word_embeddings": True}),
    "gemma2": ("gemma2", _MIXED | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0}),
    "granite_mamba": ("granitemoehybrid", _GRANITE_4 | {"layer_types": ["mamba", "attention"], "mamba_n_heads": 4,
                                                        "mamba_d_state": 4, "mamba_chunk_size": 8}),
    "mamba": ("mamba", {"state_size": 4}),
    "qwen3_5": ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16,
                                 "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 2}),
}  # fmt: skip
_FOUR = _EXPERTS | {"moe_intermediate_size": 32}
_GROUPED = _FOUR | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
_SHARED = _FOUR | {"num_experts": 4, "shared_expert_intermediate_size": 32}
MORE_EXPERTS = {
    "deepseek_v3": ("deepseek_v3", _GROUPED | {"num_key_value_heads": 2, "q_lora_rank": 16, "kv_lora_rank": 16,
                                               "qk_rope_head_dim": 32, "qk_nope_head_dim": 16, "v_head_dim": 16}),
    "glm4_moe": ("glm4_moe", _GROUPED),
    "gpt_oss": ("gpt_oss", _EXPERTS | _MIXED | {"num_local_experts": 4}),
    "olmoe": ("olmoe", _EXPERTS | {"num_experts": 4}),
    "qwen2_moe": ("qwen2_moe", _SHARED),
    "qwen3_5_moe": ("qwen3_5_moe_text", _SHARED | ARCHITECTURES["qwen3_5"][1]),
    "qwen3_next": ("qwen3_next", _SHARED | ARCHITECTURES["qwen3_5"][1]),
}  # fmt: skip
# vLLM's CPU kernels for linear attention take no smaller heads.
VLLM_LINEAR_ATTENTION = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
MOE_FAMILIES = ["moe", "granitemoe", "mixtral", "mimo_v2_flash", *MORE_EXPERTS]


def build_tokenizer():
    rng = random.Random(0)
    lines = [f"user assistant What is {rng.randrange(99)} + {rng.randrange(99)}? The answer is" for _ in range(500)]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENIZER_SIZE,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(lines, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=TEMPLATE
    )


def save_model(name, folder, dtype=torch.float32, **changes):
    model_type, own = (ARCHITECTURES | MORE_EXPERTS)[name]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **_COMMON | own | changes))
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith("sinks"):  # they start equal, which would hide a mix-up of heads
            torch.nn.init.normal_(parameter, 1.0, 1.0)
    model.generation_config = GenerationConfig(
        do_sample=True, top_k=5, temperature=0.3, repetition_penalty=1.5, eos_token_id=list(STOP_IDS)
    )
    model.to(dtype).save_pretrained(folder)
    build_tokenizer().save_pretrained(folder)
    return str(folder)


def plain_model(path):
    """The oracle: stock transformers, with the attention that follows the architecture's definition."""
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, attn_implementation="eager").eval()
    keep_kernels_off_the_cpu(model)
    return model


def plain_distribution(model, token_ids, positions, temperature=1.0):
    """[positions, vocabulary] log-probs of the tokens at `positions`, from one pass over one sequence."""
    logits = model(torch.as_tensor(token_ids).long()[None], use_cache=False).logits[0]
    return (logits[torch.as_tensor(positions) - 1] / temperature).log_softmax(-1)


def plain_logprobs(model, token_ids, positions, temperature=1.0):
    targets = torch.as_tensor(token_ids).long()[torch.as_tensor(positions)]
    return plain_distribution(model, token_ids, positions, temperature).gather(-1, targets[:, None])[:, 0]
