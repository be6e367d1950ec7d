"""The bytes that a rollout engine holds on each of its devices. These have never been compared with vLLM on a GPU."""

from dataclasses import dataclass

from verl_lite.config import planned
from verl_lite.preflight.memory.hardware import GIB
from verl_lite.preflight.memory.job import PlannedJob
from verl_lite.preflight.memory.profile import BF16, FP32

_CUDA_GRAPH_BYTES = 0.5 * GIB
# The tokens of one forward pass over prompts.
_VLLM_PREFILL_TOKENS = 8192
_TORCH_PREFILL_TOKENS = 4096
_SAMPLER_COPIES = 4  # of the logits of a batch, in fp32
# On a CPU, vLLM packs its weights anew in each sync, and the heap keeps the copies. Measured on a 350M model.
_CPU_VLLM_COPIES = 4
_CPU_VLLM_PROCESS_BYTES = 1 * GIB


@dataclass(frozen=True)
class EngineMemory:
    """The bytes that one replica of the engine takes on each of its `tensor_parallel` devices."""

    job: PlannedJob
    tensor_parallel: int
    on_gpu: bool

    @property
    def weights(self) -> float:
        model = self.job.actor
        config = self.job.config
        adapters = model.whole.trained if config.model.lora_rank else 0
        policy = model.plain_parameters * self._number_bytes
        if config.rollout.quantization or config.rollout.engine_kwargs.get("quantization"):
            # The embeddings and the head keep their 16 bits.
            policy = model.plain_parameters + model.root.parameters
        return (policy + self.draft_weights) / self.tensor_parallel + adapters * self._number_bytes

    @property
    def draft_weights(self) -> float:
        """The weights that a whole replica has for speculative decoding. An MTP head is about one more layer."""
        model = self.job.actor
        if self.job.config.rollout.speculative.method == "mtp":
            return (model.largest_layer.parameters + 2 * model.hidden_size**2) * self._number_bytes
        return self.job.draft.plain_parameters * self._number_bytes if self.job.draft else 0

    @property
    def working(self) -> float:
        """The activations of a prefill or of sampling. A pass without gradients keeps about half of one layer's."""
        model = self.job.actor
        is_vllm = self.job.uses_vllm
        default_tokens = _VLLM_PREFILL_TOKENS if is_vllm else _TORCH_PREFILL_TOKENS
        tokens = self._option("max_num_batched_tokens") or default_tokens
        if not is_vllm:  # The torch engine never cuts a prompt, and after an update it reads each episode again.
            tokens = max(tokens, self.job.engine_len)
        prefill = tokens * model.widest_layer_bytes / 2
        rollout = self.job.config.rollout
        positions = 1 + rollout.speculative.num_tokens if rollout.speculative.method else 1
        sampler = _SAMPLER_COPIES * rollout.max_num_seqs * positions * model.vocabulary * FP32
        return max(prefill, sampler) + (_CUDA_GRAPH_BYTES if is_vllm else 0)

    @property
    def least(self) -> float:
        """The fewest bytes that the engine can run in.

        Its cache must hold the longest context. For a hybrid model, vLLM also wants a block for each sequence.
        """
        cache = max(self.job.engine_len * self.cache_bytes_a_token, self.users_cache_bytes)
        if self.job.uses_vllm:
            blocks = self.job.config.rollout.max_num_seqs * self.job.actor.hybrid_block_bytes
            cache = max(cache, blocks / self.tensor_parallel)
        return self.weights + self.working + cache

    def on_a_cpu(self, wanted_tokens: float) -> float:
        """Return a whole replica's CPU memory. vLLM takes its cache at once, and the torch engine as it needs it."""
        weights = self.job.actor.plain_parameters * FP32
        if self.job.uses_vllm:
            return _CPU_VLLM_COPIES * weights + _CPU_VLLM_PROCESS_BYTES + (self.users_cache_bytes or 1 * GIB)
        weights *= 2  # It keeps each matrix in a second layout too.
        return weights + min(self.users_cache_bytes or 4 * GIB, wanted_tokens * self.cache_bytes_a_token)

    @property
    def cache_bytes_a_token(self) -> float:
        """The KV cache of one token. Beyond one device for each KV head, the heads are copied and not divided."""
        model = self.job.actor
        is_fp8 = str(self.job.config.rollout.engine_kwargs.get("kv_cache_dtype")).startswith("fp8")
        number_bytes = 1 if is_fp8 else self._number_bytes
        numbers = model.kv_numbers_per_token
        if self.job.draft:
            numbers += self.job.draft.kv_numbers_per_token
        if self.job.config.rollout.speculative.method == "mtp":
            numbers += 2 * model.mixing.kv_heads * model.mixing.head_size
        return numbers * number_bytes / min(self.tensor_parallel, model.kv_heads)

    @property
    def sync_buffer(self) -> float:
        """The bytes of one transfer of weights. A tensor is never cut, and a layer is gathered whole."""
        largest = max(self.job.actor.largest_tensor, self.job.actor.largest_layer.parameters) * self._number_bytes
        return max(largest, self.job.config.rollout.sync_bucket_mb * 2**20)

    @property
    def users_share(self) -> float | None:
        """The share of a GPU that the user has set. One in rollout.engine_kwargs wins, as it does inside vLLM."""
        config = self.job.config
        configured = None if planned.ENGINE_SHARE in config.unset else config.rollout.gpu_memory_utilization
        return self._option("gpu_memory_utilization") or configured

    @property
    def users_cache_bytes(self) -> float:
        """The size of the KV cache that the user has set, or 0."""
        return self._option("kv_cache_memory_bytes")

    @property
    def _number_bytes(self) -> int:
        return BF16 if self.on_gpu else FP32

    def _option(self, name: str) -> float:
        """Return a number of rollout.engine_kwargs, or 0. The engine refuses a value of another type."""
        value = self.job.config.rollout.engine_kwargs.get(name)
        return value if isinstance(value, int | float) else 0
