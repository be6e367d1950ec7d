"""One rank's part of a sharded model. By itself it is the reference model."""

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from verl_lite.config.schema import Config
from verl_lite.errors import UsageError
from verl_lite.modeling.attention import is_packable
from verl_lite.modeling.loading import build_skeleton, compute_dtype
from verl_lite.modeling.routing import Routing
from verl_lite.training.microbatch import FILLER, MicroBatch, cut
from verl_lite.training.moe import ExpertLoad, freeze_routers, round_experts
from verl_lite.training.policy import Policy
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
        recomputes = config.model.enable_gradient_checkpointing
        self.rounded = round_experts(self.lm, recompute=not recomputes) if actor.expert_format else {}
        self.routing = Routing(self.lm)
        self.expert_load = ExpertLoad(self.routing)
        self._replays_routes = trainable and config.rollout.enable_rollout_routing_replay
        self.policy = Policy(
            self.lm,
            config.rollout.temperature,
            int(actor.logits_chunk_mb * 2**20),
            entropy_has_gradient=actor.entropy_coeff != 0,
        )
        if actor.use_torch_compile:
            compile_policy(self.policy)
        if trainable and recomputes:
            recompute_layers(self.lm)
        shard(self.policy, device, offload=self._always_offloaded)
        load_shards(self.lm, config.model, device, offload=self._always_offloaded)
        self.logprobs([FILLER])  # a model that cannot run fails now, before anything is generated
        if self._replays_routes:
            self._check_replay()

    def forward(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """Log-prob and entropy of each target."""
        self.routing.forced = batch.routes() if self._replays_routes else None
        logprobs, entropy = self.policy(batch)
        return logprobs, entropy

    def count_load(self, batch: MicroBatch) -> None:
        """Of the latest pass, at the places that predict a trained token, so that the layout changes nothing."""
        if self.routing.used:
            counted = batch.per_token(lambda row: row.weight).nonzero().squeeze(1)
            self.expert_load.add(torch.from_numpy(batch.sources).to(self.device)[counted])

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
            results.update(zip(indices, batch.per_row(self.forward(batch)[0]), strict=False))
        self.policy.reshard()  # type: ignore[operator]  # FSDP keeps the root whole for a backward pass
        return [results[index] for index in range(len(rows))]

    def offload(self) -> None:
        """Frees the GPU for another pool."""
        self._move(torch.device("cpu"))
        torch.cuda.empty_cache()

    def onload(self) -> None:
        self._move(self.device)

    def _check_replay(self) -> None:
        if self.routing.used:
            others = ((self.routing.routes().long() + 1) % self.routing.n_experts).cpu()
            self.logprobs([replace(FILLER, routes=others.numpy())])
            if all(used.cpu().equal(others[:, layer]) for layer, used in self.routing.used.items()):
                return
        raise UsageError(
            f"rollout.enable_rollout_routing_replay: the routers of {self.lm.config.model_type} cannot be steered"
        )

    def _move(self, device: torch.device) -> None:
        if not self._always_offloaded:
            self.policy.to(device)
