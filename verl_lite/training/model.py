"""One rank's part of a sharded model. By itself it is a reference model or a teacher."""

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn

from verl_lite.config.schema import ActorConfig, Config
from verl_lite.errors import UsageError
from verl_lite.modeling.attention import is_packable
from verl_lite.modeling.loading import CausalLM, build_skeleton, compute_dtype, load_model
from verl_lite.modeling.routing import Routing
from verl_lite.modeling.state import weights_of
from verl_lite.modeling.vision import freeze_vision
from verl_lite.seeds import derive_seed
from verl_lite.training.activations import recompute_layers, tile_mlps
from verl_lite.training.lora import add_adapters, is_adapter
from verl_lite.training.microbatch import FILLER, MicroBatch, cut
from verl_lite.training.moe import ExpertLoad, freeze_routers, round_experts
from verl_lite.training.policy import Policy
from verl_lite.training.rows import Row
from verl_lite.training.sequence_parallel import Slice, require_splittable
from verl_lite.training.sharding import compile_policy, load_shards, shard
from verl_lite.training.stored import load_weights
from verl_lite.trajectory import Floats

_TOKEN_BUDGET = {"cpu": 1024, "cuda": 16384}


def micro_batch_tokens(actor: ActorConfig, device: torch.device) -> int:
    return (actor.ppo_max_token_len_per_gpu or _TOKEN_BUDGET[device.type]) * actor.ulysses_sequence_parallel_size


class ShardedModel:
    """Every rank of the process group must make the same calls in the same order.

    Under sequence parallelism, each run of `copies` consecutive ranks must also get the same rows.
    """

    def __init__(self, config: Config, device: torch.device, *, trainable: bool) -> None:
        actor, model = config.actor, config.model
        self.device, self.copies = device, actor.ulysses_sequence_parallel_size
        self.lora_scale = model.lora_alpha / model.lora_rank if trainable and model.lora_rank else 0.0
        self._always_offloaded = actor.fsdp_config.offload_policy
        self._max_tokens = micro_batch_tokens(actor, device)
        self._group = dist.new_subgroups(self.copies)[0] if self.copies > 1 else None
        # The model stays in evaluation mode: dropout would make it differ from the engine.
        self.lm = build_skeleton(model, torch.float32 if trainable and not self.lora_scale else compute_dtype(device))
        require_splittable(self.lm.config, self.copies)
        self.lm.requires_grad_(trainable)
        if trainable and actor.freeze_router:
            freeze_routers(self.lm)
        freeze_vision(self.lm)
        with torch.device("meta"):
            self._extend(self.lm, config)
        recomputes = model.enable_gradient_checkpointing or model.enable_activation_offload
        self.rounded = round_experts(self.lm, recompute=not recomputes) if actor.expert_format else {}
        self.routing = Routing(self.lm)
        self.expert_load = ExpertLoad(self.routing)
        self._replays_routes = trainable and config.rollout.enable_rollout_routing_replay
        if model.mlp_tile_tokens:
            tile_mlps(self.lm, model.mlp_tile_tokens)
        self.policy = self._with_head(config)
        if trainable and recomputes:
            recompute_layers(self.lm, offload=model.enable_activation_offload)
        shard(self.policy, self.lm, device, actor.fsdp_config)
        load_shards(self.lm, self._source(config), device, offload=self._always_offloaded)
        self.logprobs([FILLER])  # a model that cannot run fails now, before anything is generated
        if self._replays_routes:
            self._check_replay()

    def forward(self, batch: MicroBatch, *, counts_load: bool = False) -> tuple[Tensor, Tensor]:
        """Log-prob and entropy of each target.

        The experts' load is counted at the places that predict a trained token, so that the layout changes nothing.
        """
        own = Slice(batch, self._group) if self._group else batch
        self.routing.forced = own.routes() if self._replays_routes else None
        logprobs, entropy = self.policy(own)
        if counts_load and self.routing.used:
            weights = batch.per_token(lambda row: row.weight)
            counted = (weights[own.own] if isinstance(own, Slice) else weights).nonzero().squeeze(1)
            self.expert_load.add(torch.from_numpy(own.sources).to(self.device)[counted])
        return (own.join(logprobs), own.join(entropy)) if isinstance(own, Slice) else (logprobs, entropy)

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

    def start_from(self, url: str) -> None:
        """Takes the base's weights from the actor of another run."""
        own = {name: tensor for name, tensor in self._weights().items() if not is_adapter(name)}
        load_weights(url, {name: tensor for name, tensor in own.items() if not name.startswith("value_head.")}, {})

    def offload(self) -> None:
        """Frees the GPU for another pool."""
        self._move(torch.device("cpu"))
        torch.cuda.empty_cache()

    def onload(self) -> None:
        self._move(self.device)

    def _weights(self) -> dict[str, Tensor]:
        return {name: tensor.detach() for name, tensor in weights_of(self.lm).items()}

    def _extend(self, lm: CausalLM, config: Config) -> None:
        """Adds the modules that model.path does not have, with their first values."""
        if self.lora_scale:
            add_adapters(lm, config.model)

    def _with_head(self, config: Config) -> nn.Module:
        actor, temperature = config.actor, config.rollout.temperature
        chunk_bytes = int(actor.logits_chunk_mb * 2**20)
        policy = Policy(self.lm, temperature, chunk_bytes, entropy_has_gradient=actor.entropy_coeff != 0)
        if actor.use_torch_compile:
            compile_policy(policy)
        return policy

    def _source(self, config: Config) -> CausalLM | None:
        if dist.get_rank():
            return None
        # Some buffers are computed in the model's dtype, and in fp32 they must not be rounded to the checkpoint's.
        source = load_model(config.model, torch.float32 if compute_dtype(self.device) == torch.float32 else "auto")
        torch.manual_seed(derive_seed(config.trainer.seed, "new modules"))
        self._extend(source, config)
        return source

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
