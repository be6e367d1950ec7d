"""One rank's part of a sharded model. By itself it is the reference model."""

from collections.abc import Iterator

import torch
import torch.distributed as dist

from verl_lite.config.schema import Config
from verl_lite.modeling.attention import is_packable
from verl_lite.modeling.loading import build_skeleton, compute_dtype
from verl_lite.training.microbatch import FILLER, MicroBatch, cut
from verl_lite.training.policy import Policy
from verl_lite.training.routers import freeze_routers
from verl_lite.training.rows import Row
from verl_lite.training.sharding import compile_policy, load_shards, recompute_layers, shard
from verl_lite.trajectory import Floats

_TOKEN_BUDGET = {"cpu": 1024, "cuda": 16384}


class ShardedModel:
    """Every rank of the process group must make the same calls in the same order."""

    def __init__(self, config: Config, device: torch.device, *, trainable: bool) -> None:
        actor = config.actor
        self.device = device
        self._always_offloaded = actor.fsdp_config.offload_policy
        self._max_tokens = actor.ppo_max_token_len_per_gpu or _TOKEN_BUDGET[device.type]
        # The model stays in evaluation mode: dropout would make it differ from the engine.
        self.lm = build_skeleton(config.model, torch.float32 if trainable else compute_dtype(device))
        self.lm.requires_grad_(trainable)
        if trainable and actor.freeze_router:
            freeze_routers(self.lm)
        self.policy = Policy(
            self.lm,
            config.rollout.temperature,
            int(actor.logits_chunk_mb * 2**20),
            entropy_has_gradient=actor.entropy_coeff != 0,
        )
        if actor.use_torch_compile:
            compile_policy(self.policy)
        if trainable and config.model.enable_gradient_checkpointing:
            recompute_layers(self.lm)
        shard(self.policy, device, offload=self._always_offloaded)
        load_shards(self.lm, config.model, device, offload=self._always_offloaded)
        self.logprobs([FILLER])  # a model that cannot run fails now, before anything is generated

    def micro_batches(self, rows: list[Row]) -> Iterator[tuple[list[int], MicroBatch]]:
        """The same number on every rank, each with the indices of its rows. A filler has none."""
        packed = is_packable(self.lm.config)
        batches = cut(rows, self._max_tokens, packed=packed)
        count = torch.tensor(len(batches))
        dist.all_reduce(count, dist.ReduceOp.MAX)
        batches += [[]] * (int(count) - len(batches))
        # Reducing after each micro-batch keeps gradients sharded. A lone rank would only copy them.
        reduces_each = dist.get_world_size() > 1 or self._always_offloaded
        for number, indices in enumerate(batches, 1):
            self.policy.set_requires_gradient_sync(reduces_each or number == len(batches))  # type: ignore[operator]
            yield indices, MicroBatch([rows[i] for i in indices] or [FILLER], self.device, packed=packed)

    @torch.no_grad()
    def logprobs(self, rows: list[Row]) -> list[Floats]:
        """For each row, the log-prob of each generated token."""
        results: dict[int, Floats] = {}
        for indices, batch in self.micro_batches(rows):
            results.update(zip(indices, batch.per_row(self.policy(batch)[0]), strict=False))
        self.policy.reshard()  # type: ignore[operator]  # FSDP keeps the root whole for a backward pass
        return [results[index] for index in range(len(rows))]

    def offload(self) -> None:
        """Frees the GPU for another pool."""
        self._move(torch.device("cpu"))
        torch.cuda.empty_cache()

    def onload(self) -> None:
        self._move(self.device)

    def _move(self, device: torch.device) -> None:
        if not self._always_offloaded:
            self.policy.to(device)
