"""A model that is sharded over the ranks of a pool. By itself it is a reference model or a teacher."""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from verl_lite.algo.method import Method
from verl_lite.config.parallel import ParallelSizes
from verl_lite.config.schema import ActorConfig, Config, ModelConfig
from verl_lite.core.errors import UsageError
from verl_lite.core.seeds import derive_seed
from verl_lite.core.trajectory import Floats
from verl_lite.learner.activations import recompute_layers, tile_mlps
from verl_lite.learner.context_parallel import MicroBatchSlice, require_splittable
from verl_lite.learner.expert_parallel import require_splittable_experts
from verl_lite.learner.fsdp_reset import abandon_pass
from verl_lite.learner.meshes import Meshes
from verl_lite.learner.micro_batch_limit import MicroBatchLimit
from verl_lite.learner.microbatch import FILLER, Cutter, MicroBatch
from verl_lite.learner.moe import ExpertLoad, freeze_routers
from verl_lite.learner.offloading import Offloader
from verl_lite.learner.policy import Policy
from verl_lite.learner.rounded_experts import gathering_rounded, matrices_to_round
from verl_lite.learner.rows import Row
from verl_lite.learner.sharding import compile_policy, load_shards, shard
from verl_lite.learner.stored import load_weights
from verl_lite.learner.tally import Tally
from verl_lite.learner.voting import OtherRankOutOfMemory, vote_to_go_on, vote_to_stop
from verl_lite.models.delta_rule import try_backward_pass
from verl_lite.models.experts import count_experts
from verl_lite.models.families import family_of
from verl_lite.models.loading import CausalLM, build_skeleton, compute_dtype, load_model
from verl_lite.models.lora import add_adapters, is_adapter
from verl_lite.models.norms import fuse_norms
from verl_lite.models.routing import Routing
from verl_lite.models.state import weights_of
from verl_lite.models.vision import freeze_vision

DEFAULT_MICRO_BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}
# It is called with the indices of a micro-batch's rows, and with the micro-batch.
MicroBatchFunction = Callable[[list[int], MicroBatch], None]


def micro_batch_tokens(actor: ActorConfig, device: torch.device) -> int:
    """Return the tokens that a micro-batch may have at first, over all the ranks that split it."""
    tokens_per_gpu = actor.ppo_max_token_len_per_gpu or DEFAULT_MICRO_BATCH_TOKENS[device.type]
    return tokens_per_gpu * actor.context_parallel_size


class ShardedModel:
    """One rank of a language model that FSDP2 has sharded. It computes log-probs, in micro-batches that fit the memory.

    Every rank of the process group must make the same calls in the same order. Under context parallelism, each group
    of `context_parallel_size` consecutive ranks must also get the same rows.
    """

    role = "reference or teacher"  # in messages

    def __init__(self, config: Config, device: torch.device, *, trainable: bool) -> None:
        actor = config.actor
        model = config.model
        self.device = device
        self.context_parallel_size = actor.context_parallel_size
        has_adapters = trainable and model.lora_rank > 0
        self.lora_scale = model.lora_alpha / model.lora_rank if has_adapters else 0.0
        self._fsdp_config = actor.fsdp_config
        self._replays_routes = trainable and config.rollout.enable_rollout_routing_replay
        self._offloader: Offloader | None = None  # It is made at the first offload, since many runs have none.

        self.lm = self._build_without_weights(config, trainable=trainable)
        sizes = ParallelSizes.of(actor, dist.get_world_size())
        if not count_experts(self.lm.config):  # The teacher or the critic of a mixture of experts may be dense.
            sizes = replace(sizes, expert=1)
        sizes.require_equal_shares(count_experts(self.lm.config))
        self.meshes = Meshes(sizes, device)
        self._cutter = Cutter.of(self.lm.config)
        self.micro_batch_limit = MicroBatchLimit(config, micro_batch_tokens(actor, device), self._cutter, sizes.expert)
        self.rounded_experts = matrices_to_round(self.lm) if actor.expert_format else {}

        # Each of these steps wraps the forward methods that the steps before it have left, so their order matters.
        recomputes = model.enable_gradient_checkpointing or model.enable_activation_offload
        if device.type == "cuda":
            fuse_norms(self.lm)
        self.routing = Routing(self.lm)
        self.expert_load = ExpertLoad(self.routing)
        if model.mlp_tile_tokens:
            tile_mlps(self.lm, model.mlp_tile_tokens)
        self.policy = self._with_head(config)
        if trainable and recomputes:
            recompute_layers(self.lm, offload=model.enable_activation_offload)

        shard(self.policy, self.lm, self.meshes, device, offload=actor.fsdp_config.offload_policy)
        load_shards(self.lm, self._source(config), device, offload=actor.fsdp_config.offload_policy)
        self.logprobs([FILLER])  # A model that cannot run fails now, before anything is generated.
        if trainable and family_of(self.lm.config).has_delta_rule:
            try_backward_pass(device)
        if self._replays_routes:
            self._check_replay()

    def forward(self, batch: MicroBatch, *, counts_load: bool = False) -> tuple[Tensor, Tensor]:
        """Return the log-prob of each target and the entropy at its position, both as [targets].

        With `counts_load`, the tokens that each expert gets are counted. Only those that predict a trained token
        count, so that padding and shared prefixes do not change the result.
        """
        local_batch = MicroBatchSlice(batch, self.meshes.context) if self.meshes.context else batch
        self.routing.forced = local_batch.routes() if self._replays_routes else None
        logprobs, entropy = self.policy(local_batch)
        if counts_load and self.routing.used:
            trained_sources = local_batch.sources[local_batch.has_weight]
            self.expert_load.add(torch.from_numpy(trained_sources).to(self.device))
        if isinstance(local_batch, MicroBatchSlice):
            return local_batch.join(logprobs), local_batch.join(entropy)
        return logprobs, entropy

    def micro_batches(self, rows: list[Row]) -> Iterator[tuple[list[int], MicroBatch]]:
        """Yield the indices of each micro-batch's rows, and the micro-batch.

        Every rank yields the same number of them. A rank that has fewer adds fillers, which have no indices.
        """
        batches = self._cutter.cut(rows, self.micro_batch_limit.tokens)
        filler_count = _largest_on_any_rank(len(batches)) - len(batches)
        batches += [[] for _ in range(filler_count)]
        self.micro_batch_limit.forget_micro_batches()
        for number, indices in enumerate(batches, start=1):
            self._choose_reductions(is_last=number == len(batches))
            batch_rows = [rows[index] for index in indices] or [FILLER]
            self.micro_batch_limit.note_micro_batch(batch_rows)
            yield indices, MicroBatch(batch_rows, self.device, packed=self._cutter.packed)

    @torch.no_grad()
    def logprobs(self, rows: list[Row]) -> list[Floats]:
        """Return, for each row, the log-prob of each trained token."""
        results: dict[int, Floats] = {}

        def score(indices: list[int], batch: MicroBatch) -> None:
            logprobs, _ = self.forward(batch)
            results.update(zip(indices, batch.per_row(logprobs), strict=False))  # A filler has a row but no index.

        self._run_pass(rows, score)
        return [results[index] for index in range(len(rows))]

    def start_from(self, url: str) -> None:
        """Load the base weights from the actor's checkpoint of another run. Adapters and a value head stay as is."""
        base = {
            name: tensor
            for name, tensor in self._weights().items()
            if not is_adapter(name) and not name.startswith("value_head.")
        }
        load_weights(url, required=base, optional={})
        self._note_load()

    def offload(self) -> None:
        """Leave the GPU to another pool: move what the config says to the host, and release the cached memory."""
        if self._offloader is None:
            self._offloader = self._build_offloader()
        if self._offloader is not None:
            self._offloader.offload()
        self._release_memory()

    def onload(self) -> None:
        """Bring back to the GPU what `offload` has moved."""
        if self._offloader is not None:
            self._offloader.onload()

    def _run_pass(self, rows: list[Row], process: MicroBatchFunction, tallies: Sequence[Tally[Any]] = ()) -> None:
        """Call `process` on each micro-batch of the rows."""
        if self._offloader is not None and self._offloader.is_offloaded:
            raise RuntimeError(f"The {self.role} is offloaded. Call onload() before computing with it.")
        rounded = {self.lm.get_parameter(name): dimension for name, dimension in self.rounded_experts.items()}
        with gathering_rounded(self.policy, rounded, self.device):
            self._attempt_until_it_fits(rows, process, tallies)

    def _attempt_until_it_fits(
        self, rows: list[Row], process: MicroBatchFunction, tallies: Sequence[Tally[Any]]
    ) -> None:
        """If any rank runs out of memory, all start again with smaller micro-batches.

        The gradients of the failed attempt are dropped, and so is what it added to `tallies`.
        """
        snapshots = [tally.snapshot() for tally in tallies]
        while True:
            try:
                self._attempt_pass(rows, process)
                return
            except OtherRankOutOfMemory:
                local_error = None
            except torch.OutOfMemoryError as error:
                vote_to_stop()
                local_error = str(error)
            # This is outside the handlers, because the exception's frames hold the activations for as long as it lives.
            abandon_pass(self.policy, self.device)
            for tally, snapshot in zip(tallies, snapshots, strict=True):
                tally.restore(snapshot)
            gc.collect()
            self._release_memory()
            self.micro_batch_limit.halve(local_error, self.role)

    def _attempt_pass(self, rows: list[Row], process: MicroBatchFunction) -> None:
        for indices, batch in self.micro_batches(rows):
            process(indices, batch)
        vote_to_go_on()  # A rank may run out of memory after the last collective.
        self.micro_batch_limit.forget_micro_batches()  # Their rows hold on to Ray's object store.
        # After a forward pass, FSDP keeps the root's weights gathered for a backward pass that may never come.
        self.policy.reshard()  # type: ignore[operator]

    def _choose_reductions(self, *, is_last: bool) -> None:
        """Tell FSDP how far to reduce the gradient of the next micro-batch."""
        policy: Any = self.policy
        # Only a gradient that is fully reduced goes to the host. Any other would wait on the GPU.
        reduces_fully = is_last or self._fsdp_config.offload_policy
        # A reduce-scatter after each micro-batch keeps gradients sharded. A lone rank would only copy them.
        policy.set_requires_gradient_sync(reduces_fully or dist.get_world_size() > 1)
        # Under hybrid sharding, each copy of the model sums its own micro-batches before the copies meet.
        policy.set_requires_all_reduce(reduces_fully)

    def _release_memory(self) -> None:
        """Return the allocator's cached blocks to the driver. Even a small live tensor would hold on to its block."""
        self.routing.forced = None
        self.routing.used.clear()
        torch.cuda.empty_cache()

    def _build_offloader(self) -> Offloader | None:
        """Return an offloader for the tensors that the config moves to the host, or None if it moves none."""
        config = self._fsdp_config
        changing: list[Tensor] = []
        frozen: list[Tensor] = []
        if config.param_offload:
            frozen += self.lm.buffers()
        # Under offload_policy, the parameters and the optimizer's state never leave the host.
        if config.param_offload and not config.offload_policy:
            changing += [parameter for parameter in self.lm.parameters() if parameter.requires_grad]
            frozen += [parameter for parameter in self.lm.parameters() if not parameter.requires_grad]
        if config.optimizer_offload and not config.offload_policy:
            # Muown counts its updates on the host.
            changing += [tensor for tensor in self._optimizer_tensors() if tensor.device.type == self.device.type]
        return Offloader(changing, frozen, self.device) if changing or frozen else None

    def _optimizer_tensors(self) -> list[Tensor]:
        """Return the tensors of the optimizer's state, which only a Learner has."""
        return []

    def _note_load(self) -> None:
        """Tell the offloader that a checkpoint has overwritten the weights, the frozen ones too."""
        if self._offloader is not None:
            self._offloader.note_load()

    def _weights(self) -> dict[str, Tensor]:
        return {name: tensor.detach() for name, tensor in weights_of(self.lm).items()}

    def _build_without_weights(self, config: Config, *, trainable: bool) -> CausalLM:
        """Return the model on the meta device, with all its modules, and with what is not trained frozen.

        It stays in evaluation mode for good, since dropout would make it differ from the engine.
        """
        # Weights that are trained need fp32 masters, or small updates would be rounded away.
        trains_base = trainable and not self.lora_scale
        lm = build_skeleton(config.model, torch.float32 if trains_base else compute_dtype(self.device))
        require_splittable(lm.config, self.context_parallel_size)
        require_splittable_experts(lm, config.actor.expert_parallel_size)
        lm.requires_grad_(trainable)
        if trainable and config.actor.freeze_router:
            freeze_routers(lm)
        freeze_vision(lm)
        with torch.device("meta"):
            self._add_modules(lm, config.model)
        return lm

    def _add_modules(self, lm: CausalLM, model_config: ModelConfig) -> None:
        """Add the modules that model.path does not have, with their first values."""
        if self.lora_scale:
            add_adapters(lm, model_config)

    def _with_head(self, config: Config) -> nn.Module:
        """Return the module that turns a micro-batch into the two results of `forward`. It is FSDP's root."""
        policy = Policy(
            self.lm,
            temperature=config.rollout.temperature,
            chunk_bytes=int(config.actor.logits_chunk_mb * 2**20),
            entropy_has_gradient=Method(config).needs_entropy_gradient,
        )
        if config.actor.use_torch_compile:
            compile_policy(policy)
        return policy

    def _source(self, config: Config) -> CausalLM | None:
        """On rank 0, return the whole model in CPU memory, from which the shards are filled. Other ranks get None."""
        if dist.get_rank() != 0:
            return None
        # Some buffers are computed in the model's dtype, and in fp32 they must not be rounded to the checkpoint's.
        computes_in_fp32 = compute_dtype(self.device) == torch.float32
        source = load_model(config.model, torch.float32 if computes_in_fp32 else "auto")
        torch.manual_seed(derive_seed(config.trainer.seed, "new modules"))
        self._add_modules(source, config.model)
        return source

    def _check_replay(self) -> None:
        """Raise UsageError unless forced routes take effect. It forces other experts than the latest pass chose."""
        if self.routing.used:
            other_routes = ((self.routing.routes().long() + 1) % self.routing.n_experts).cpu()
            self.logprobs([replace(FILLER, routes=other_routes.numpy())])
            if all(used.cpu().equal(other_routes[:, layer]) for layer, used in self.routing.used.items()):
                return
        raise UsageError(
            f"rollout.enable_rollout_routing_replay: the routers of {self.lm.config.model_type} cannot be steered"
        )


def _largest_on_any_rank(count: int) -> int:
    largest = torch.tensor(count)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return int(largest)
