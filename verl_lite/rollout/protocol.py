"""The protocol that every rollout engine follows. An engine takes token ids and returns token ids, never text."""

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol, runtime_checkable

from verl_lite.config.schema import Config, ModelConfig, RolloutConfig
from verl_lite.core.trajectory import Completion, ImageSpan, Ints

if TYPE_CHECKING:  # It would import torch into the processes that only send requests.
    from verl_lite.models.state import Bucket

# "vllm", "torch", or a user's engine as FILE.py:CLASS or package.module:CLASS.
EngineName = str
# How weights reach an engine. nccl and ipc are vLLM's own backends, and every other engine gets object_store.
Transport = Literal["object_store", "nccl", "ipc"]


@dataclass(frozen=True)
class Sampling:
    """How a request's tokens are drawn. The temperature applies first, then top-k, and then top-p."""

    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is off
    record_candidates: bool = False  # Return the tokens that top-k and top-p left at each position.
    record_routes: bool = False  # Return the experts that each token was routed to.

    @classmethod
    def for_training(cls, config: Config) -> "Sampling":
        """Return the sampling of the episodes that are trained on."""
        rollout = config.rollout
        top_k = max(rollout.top_k, 0)
        if rollout.records_candidates and not top_k:  # Top-p alone could leave the whole vocabulary to be recorded.
            top_k = rollout.candidate_cap
        return cls(
            temperature=rollout.temperature,
            top_p=rollout.top_p,
            top_k=top_k,
            record_candidates=rollout.records_candidates,
            record_routes=rollout.enable_rollout_routing_replay,
        )

    @classmethod
    def for_validation(cls, config: Config) -> "Sampling":
        """Return the sampling of validation episodes, which record nothing for the trainer."""
        validation = config.rollout.val_kwargs
        return cls(temperature=validation.temperature, top_p=validation.top_p, top_k=max(validation.top_k, 0))


@dataclass(frozen=True)
class Request:
    """A prompt to continue, until one of `stop_ids` is sampled or `max_tokens` new tokens exist."""

    token_ids: Ints
    max_tokens: int
    stop_ids: tuple[int, ...]
    sampling: Sampling
    seed: int
    # How many requests the caller sends at once. The torch engine starts such a wave together and in a fixed order.
    # Rounding depends on what shares a batch, so that is what makes a synchronous run repeat bit for bit.
    wave: int = 1
    routes_from: int = 0  # The caller already has the routes of this many tokens.
    images: tuple[ImageSpan, ...] = ()  # An engine that cannot take images must raise UsageError if there are any.


class EngineDead(Exception):
    """The process that computes for an engine is gone. The run then replaces the engine's replica."""


@dataclass(frozen=True)
class EngineSpec:
    """What an engine is constructed with."""

    model: ModelConfig
    rollout: RolloutConfig  # Its `engine_kwargs` are for the engine alone to read.
    max_model_len: int  # the most tokens that a prompt and its completion have together
    on_gpu: bool
    transport: Transport | None = None  # An engine without one gets no new weights, and serves model.path as it is.
    shares_device: bool = False  # The trainer uses the same device, so the engine sleeps during updates.
    takes_images: bool = False  # Requests may have images. Otherwise an engine need not load a vision tower.

    @property
    def takes_adapters(self) -> bool:
        """Whether the trainer will send LoRA adapters."""
        return self.transport is not None and self.model.lora_rank > 0


class Engine(Protocol):
    """Samples completions from one replica of the policy, and takes the trainer's new weights between steps.

    An engine is constructed with an EngineSpec. It should then check the spec, and load nothing until `start`.
    The calls of a weight update come in this order, where those in brackets come only if the device is shared:

        pause, [sleep, and later wake_up("weights")],
        start_weight_update, update_weights for each bucket, finish_weight_update,
        [wake_up("kv_cache")], resume

    Under LoRA the three calls of the second line bring the frozen base, and come only in the first update after
    `init_weight_transfer`. Every update then has one call of `update_adapters`, before the KV cache wakes.

    Before a run, a user's engine is tried on a CPU with a tiny model; see preflight/plugin_trials/engine.py. A class
    that cannot run there says so with the attribute `needs_gpu = True`.
    """

    async def start(self) -> None:
        """Load the model. The engine is paused afterwards."""

    async def kv_tokens(self) -> int | None:
        """Return how many tokens the KV cache of a started engine holds, or None if that is not known."""

    async def generate(self, request: Request) -> Completion:
        """Return the continuation of a prompt, after waiting for as long as the engine is paused.

        Many calls run at once. One version of the weights samples the whole completion. Each log-prob is that of the
        distribution which the token was drawn from, so it comes after the temperature, top-k and top-p.
        """

    async def pause(self) -> None:
        """End the running requests with the reason "abort" and their tokens so far, and drop the whole KV cache."""

    async def resume(self, version: int) -> None:
        """Go on serving requests, and label the tokens that are sampled from now on with `version`."""

    async def sleep(self) -> None:
        """Give up the GPU's memory. The weights will be sent again, except for the frozen base of LoRA."""

    async def wake_up(self, tag: Literal["weights", "kv_cache"]) -> None:
        """Take back the GPU memory for the weights, or that for the KV cache."""

    async def init_weight_transfer(self, init_info: dict[str, Any]) -> None:
        """Connect to a trainer. Under the object_store transport there is nothing to connect."""

    async def start_weight_update(self) -> None:
        """Prepare for the calls of `update_weights` that together bring every weight once."""

    async def update_weights(self, update: Any) -> None:
        """Load some weights. `update` is a Bucket under the object_store transport, and else vLLM's update info.

        `Bucket.tensors()` yields names and tensors. Every engine but vLLM gets the names of the loaded transformers
        model, which can differ from those in the checkpoint's files.
        """

    async def finish_weight_update(self) -> None:
        """Complete the update. Raise if it left out a weight."""

    async def update_adapters(self, factors: "Bucket") -> None:
        """Replace the LoRA adapters, which are applied unmerged. `factors` has all of them, under every transport."""

    async def fill_with_nan(self) -> None:
        """Overwrite with NaN every weight that the next sync must restore, so that a weight that it misses shows.

        Under LoRA that is the base until it has arrived, and then the adapters alone.
        The engine must be paused, and its weights awake.
        """

    async def take_peak_memory(self) -> int:
        """Return the largest peak of GPU memory among the engine's devices since the last call, in bytes.

        It counts the tensors that the engine holds, so not the CUDA context. It is 0 on a CPU.
        """

    async def close(self) -> None:
        """Release the engine's threads, processes and files."""


@runtime_checkable
class CountingEngine(Protocol):
    """An engine that also counts how much work it could spare. metrics/engine_metrics.py reads the counts."""

    def take_counts(self) -> Counter[str]:
        """Return prompt_tokens, cached_tokens, drafted_tokens and accepted_tokens, since the last call."""
