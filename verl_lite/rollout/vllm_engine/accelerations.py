"""vLLM's arguments for speculative decoding, the KV offload and FP8."""

from typing import Any

from vllm.config import KVTransferConfig

from verl_lite.config.schema import RolloutConfig, SpeculativeConfig

# The lengths of the latest text that an n-gram draft looks up among the earlier tokens.
_NGRAM_LENGTHS = {"prompt_lookup_min": 2, "prompt_lookup_max": 4}
# A rounded router would choose other experts than the trainer's, and a vision tower runs too rarely to gain.
_NOT_IN_FP8 = ["*.gate", "*visual*", "*vision_model*", "*connector*"]


def acceleration_arguments(rollout: RolloutConfig) -> dict[str, Any]:
    """Return the arguments for those of the three that are turned on."""
    arguments: dict[str, Any] = {}
    if rollout.speculative.method:
        arguments["speculative_config"] = _speculative_config(rollout.speculative)
        arguments["per_request_spec_decode_metrics"] = "summary"
        arguments["sleep_preserve_parameter_names"] = ["draft.*"]  # No sync brings these back after a sleep.
    if rollout.kv_offload_gib:
        arguments["kv_offloading_size"] = rollout.kv_offload_gib
        arguments["kv_offloading_backend"] = "native"
        # By default vLLM keeps only prompts, and an episode's next prompt has its last reply too.
        arguments["kv_transfer_config"] = KVTransferConfig(kv_connector_extra_config={"offload_prompt_only": False})
    if rollout.quantization:
        # vLLM rounds each weight as a sync brings it. Unlike scales for blocks, these fit matrices of any shape.
        arguments["quantization"] = "fp8_per_channel"
        arguments["quantization_config"] = {"ignore": _NOT_IN_FP8}
        # A reload frees tensors of vLLM's CUTLASS kernel for experts, to which its CUDA graphs still point.
        arguments["moe_backend"] = "triton"
    return arguments


def _speculative_config(speculative: SpeculativeConfig) -> dict[str, Any]:
    settings: dict[str, Any] = {"method": speculative.method, "num_speculative_tokens": speculative.num_tokens}
    if speculative.method == "ngram":
        settings |= _NGRAM_LENGTHS
    if speculative.method == "draft_model":
        settings["model"] = speculative.draft_path
    return settings
