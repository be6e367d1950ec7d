"""The bytes that one FSDP rank holds of a model. `python -m scripts.dry_run` holds them against the real trainer."""

from dataclasses import dataclass, replace
from functools import cached_property

from verl_lite.algo.method import Method
from verl_lite.config.schema import Config
from verl_lite.preflight.memory.profile import BF16, FP32, LayerActivations, ModelProfile, ParameterCount
from verl_lite.preflight.memory.settings import UpdateSettings

# The backward pass of a chunk of logits holds their log-softmax and two gradients, and some indices.
_LOGIT_COPIES = 3.25
# Bytes for each token and hidden unit: what the final norm and the head save, and the peak of the norm's backward pass.
_FINAL_NORM_SAVED = 12
_FINAL_NORM_PEAK = 26
# For small tensors that nothing below counts, and for the workspaces of kernels.
_MARGIN = 1.02


@dataclass(frozen=True)
class RankMemory:
    """The bytes that one of `ranks` holds of the actor, the critic, the reference or a teacher."""

    model: ModelProfile
    config: Config
    settings: UpdateSettings
    ranks: int
    longest: int  # tokens of the longest row
    on_gpu: bool

    @cached_property
    def weights(self) -> float:
        """The bytes of the weights. Trained ones have fp32 masters, and so do the others, except under LoRA."""
        whole = self.model.whole
        has_masters = whole.trained and not self.config.model.lora_rank
        frozen_bytes = (whole.parameters - whole.trained) * (FP32 if has_masters else self._number_bytes)
        return (whole.trained * FP32 + frozen_bytes) / self._shards + self.model.buffer_bytes

    @cached_property
    def optimizer(self) -> float:
        """The bytes of the optimizer's state. AdamW has two moments. Muown has one for the layers' matrices."""
        moments = 2 * self.model.whole.trained
        if self.config.actor.optim.name == "muown":
            moments -= self.model.whole.trained - self.model.root.trained
        return moments * FP32 / self._shards

    @cached_property
    def gradients(self) -> float:
        return self.model.whole.trained * FP32 / self._shards

    @cached_property
    def rounded_experts(self) -> float:
        """The bytes of the copy of the experts that a pass gathers from under actor.expert_format."""
        if not self.config.actor.expert_format:
            return 0
        return self.model.whole.in_experts * self._number_bytes / self._shards

    @cached_property
    def resident(self) -> float:
        """The bytes on the device between the passes of an update."""
        if self._keeps_state_on_host:
            return self.model.buffer_bytes
        return self.weights + self.optimizer

    @cached_property
    def offloaded_activations(self) -> float:
        """The layers' inputs in CPU memory. torch rounds each pinned allocation up to a power of two."""
        if not (self.settings.activation_offload and self.on_gpu):
            return 0
        return len(self.model.layers) * (1 << (int(self._hidden_states) - 1).bit_length())

    @cached_property
    def update_peak(self) -> float:
        """The bytes on the device at the fullest moment of an update."""
        gradients = 0 if self._keeps_state_on_host else self.gradients
        transient = max(
            self._in_head_backward(), self._in_layer_backward(), self._in_root_reduce(), self._in_optimizer()
        )
        return _MARGIN * (self._resident_in_a_pass + gradients + transient)

    @cached_property
    def forward_peak(self) -> float:
        """The bytes at the fullest moment of a pass without gradients, which is all that a frozen model runs."""
        most_saved = max(layer.saved.at(self._tokens, self.longest) for layer in self._activations)
        widest_layer = most_saved * self._activation_scale
        gathered = 2 * self._gathered_root + 3 * self._gathered_layer
        working = max(widest_layer, self._logits) + 2 * self._hidden_states
        return _MARGIN * (self._resident_in_a_pass + gathered + working)

    def _in_head_backward(self) -> float:
        """Return the transient bytes in the backward pass of the head and the final norm."""
        head_gradient = self.model.head.trained * self._number_bytes
        # Adding a chunk's gradient of the head to the others' makes a third tensor.
        chunk = max(head_gradient + self._logits, 3 * head_gradient + self._logits / _LOGIT_COPIES)
        numbers = self._tokens * self.model.hidden_size * self._activation_scale
        working = max(chunk + numbers * _FINAL_NORM_SAVED, head_gradient + numbers * _FINAL_NORM_PEAK)
        return self._gathered_root + self._prefetched_layer + sum(self._kept) + working

    def _in_layer_backward(self) -> float:
        """Return the transient bytes in the fullest layer's backward pass, with what the layers before it kept."""
        # FSDP holds the previous layer's gradient until this layer's is reduced.
        reducing = self._largest_layer.trained * FP32
        gathered = self._gathered_root + self._gathered_layer + self._prefetched_layer
        fixed = gathered + reducing + self.model.head.trained * self._number_bytes + self._hidden_states

        tile = min(self.settings.tile_tokens, self._tokens)
        tile_bytes = tile * max(layer.peak.per_token for layer in self.model.activations()) if tile else 0
        reduced = self.model.largest_layer.trained * FP32 / self._shards
        peak = 0.0
        kept_before = 0.0
        for layer, kept in zip(self._activations, self._kept, strict=True):
            working = (layer.peak.at(self._tokens, self.longest) + tile_bytes) * self._activation_scale
            peak = max(peak, kept_before + max(working, reduced))
            kept_before += kept
        return fixed + peak

    def _in_root_reduce(self) -> float:
        """Return the transient bytes for the embeddings and the head, which are FSDP's root.

        Their gradients are copied into one fp32 buffer, and reduced into another.
        """
        root = self.model.root
        last_layer = self._largest_layer.trained * FP32
        computing = self._gathered_root + (root.trained + self.model.head.trained) * self._number_bytes
        reducing = root.trained * (FP32 + max(self._number_bytes, FP32 / self._shards))
        if self.ranks == 1 and not self._keeps_state_on_host:  # A lone rank sums its gradients without reducing.
            reducing = root.trained * FP32
        # Gathering the root for a forward pass holds it twice.
        gathering = 2 * self._gathered_root if self._shards > 1 or self._keeps_state_on_host else 0
        return max(computing + last_layer, reducing, gathering)

    def _in_optimizer(self) -> float:
        """Return the transient bytes in the optimizer's step.

        AdamW works in place. Muown gathers one whole matrix for each rank at a time, and has some copies of one.
        """
        if self.config.actor.optim.name != "muown":
            return 0
        layer_copies = min(self._shards, 8) / 4 + 2
        if self._shards > 1:
            layer_copies /= 2
        return layer_copies * self.model.largest_layer.trained * FP32

    @cached_property
    def _kept(self) -> list[float]:
        """The bytes that each layer keeps on the device from its forward to its backward pass."""
        if self.settings.activation_offload and self.on_gpu:
            return [0.0] * len(self._activations)
        if self.settings.recomputes_layers:
            return [self._hidden_states] * len(self._activations)
        return [layer.saved.at(self._tokens, self.longest) * self._activation_scale for layer in self._activations]

    @cached_property
    def _activations(self) -> list[LayerActivations]:
        """The activations of each layer on the fullest rank."""
        settings = self.settings
        is_tiled = 0 < settings.tile_tokens < self._tokens
        traced = self.model.activations(tiled=is_tiled, split_experts=settings.expert_parallel > 1)
        added = BF16 * self.model.mixing.added_numbers(settings.context_parallel)
        # The fixed part of a peak is the weights' gradients, and a rank has those of its own experts alone.
        own_share = self._largest_layer.parameters / max(1, self.model.largest_layer.parameters)
        on_this_rank = {
            layer: LayerActivations(
                saved=replace(layer.saved, per_token=layer.saved.per_token + added),
                peak=replace(layer.peak, fixed=layer.peak.fixed * own_share, per_token=layer.peak.per_token + added),
            )
            for layer in set(traced)
        }
        return [on_this_rank[layer] for layer in traced]

    @cached_property
    def _resident_in_a_pass(self) -> float:
        return self.resident + (0 if self._keeps_state_on_host else self.rounded_experts)

    @cached_property
    def _largest_layer(self) -> ParameterCount:
        """What this rank gathers of the largest layer."""
        return self.model.largest_layer.on_a_rank(self.settings.expert_parallel)

    @cached_property
    def _logits(self) -> float:
        """The bytes of one chunk of logits, with the copies that its backward pass holds."""
        chunk = min(self.settings.logits_chunk_mb * 2**20, self._tokens * self.model.vocabulary * FP32)
        copies = _LOGIT_COPIES
        if Method(self.config).needs_entropy_gradient:  # The gradient of the entropy saves two more.
            copies += 2
        if self.model.caps_logits:  # The tanh of the cap saves its output.
            copies += 1
        return chunk * copies

    @cached_property
    def _gathered_root(self) -> float:
        return self.model.root.parameters * self._number_bytes

    @cached_property
    def _gathered_layer(self) -> float:
        return self._largest_layer.parameters * self._number_bytes

    @cached_property
    def _prefetched_layer(self) -> float:
        """The bytes of the next layer, which FSDP gathers while this one computes."""
        own_shard = self.model.largest_layer.parameters * self._number_bytes / self._shards
        return self._gathered_layer + own_shard if self._shards > 1 else 0

    @cached_property
    def _hidden_states(self) -> float:
        """The bytes of one layer's input."""
        return self._tokens * self.model.hidden_size * self._number_bytes

    @cached_property
    def _tokens(self) -> int:
        return self.settings.tokens_on_a_rank(self.longest)

    @cached_property
    def _shards(self) -> int:
        return self.settings.shards(self.ranks)

    @cached_property
    def _keeps_state_on_host(self) -> bool:
        return self.settings.offload_policy and self.on_gpu

    @cached_property
    def _number_bytes(self) -> int:
        """The bytes of a number in the passes."""
        return BF16 if self.on_gpu else FP32

    @cached_property
    def _activation_scale(self) -> float:
        """The factor on traced sizes, since the layers were traced in bf16 and a CPU computes in fp32."""
        return self._number_bytes / BF16
