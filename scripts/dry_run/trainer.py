"""One rank of the real trainer on fake tensors and a fake process group, with the peak of its live tensors.

The fake tensors claim to be on the CPU, since a machine without CUDA cannot run FSDP on any other device. So each
place where the trainer acts differently on a GPU, or needs real values, gets a stand-in here.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore

from scripts.bench.random_work import random_row
from verl_lite.config.schema import Config
from verl_lite.learner import expert_parallel
from verl_lite.learner import model as model_module
from verl_lite.learner.exchange import exchange
from verl_lite.learner.model import ShardedModel
from verl_lite.learner.objective import Objective
from verl_lite.learner.offloading import storage_of
from verl_lite.learner.policy import Policy
from verl_lite.learner.rows import Row
from verl_lite.learner.trainer import Trainer
from verl_lite.models import line, runs
from verl_lite.models.attention import is_packable
from verl_lite.preflight.memory.fake_model import fake_tensors, give_fake_weights
from verl_lite.preflight.memory.live_bytes import LiveBytes
from verl_lite.preflight.memory.stand_ins import EXPERT_IMBALANCE, stand_in_for_delta_rule

CPU = torch.device("cpu")


class DryRun(NamedTuple):
    """What rank 0 needs for an update of full micro-batches."""

    peak_bytes: int  # of its GPU tensors
    received_bytes: float  # from other ranks, for one micro-batch


def dry_run(config: Config, ranks: int, longest: int) -> DryRun:
    """Run one update."""
    live = _GpuBytes()
    # A second micro-batch finds the first one's gradients on the GPU, unless they went to the host.
    micro_batches = 1 if config.actor.fsdp_config.offload_policy else 2
    with _fake_process_group(ranks), _as_on_a_gpu(live), contextlib.ExitStack() as stack:
        with _without_weights(stack):
            trainer = Trainer(config, CPU)
        for storage in _state_on_the_gpu(trainer, config):
            live.count(storage)
        with live:
            trainer.backward(full_rows(trainer, config, longest, micro_batches), Objective(trainer.method, 0, CPU))
            received = live.received / micro_batches
            for optimizer in trainer.optimizers:
                optimizer.step()
    return DryRun(live.peak, received)


def frozen_peak_bytes(config: Config, ranks: int, longest: int) -> int:
    """Return the peak of rank 0's GPU tensors in a forward pass of a reference model or a teacher."""
    live = _GpuBytes()
    with _fake_process_group(ranks), _as_on_a_gpu(live), contextlib.ExitStack() as stack:
        with _without_weights(stack):
            model = ShardedModel(config, CPU, trainable=False)
        for tensor in (*model.lm.buffers(), *model.lm.parameters()):
            live.count(storage_of(tensor))
        with live, torch.no_grad():
            for _, batch in model.micro_batches(full_rows(model, config, longest, 1)):
                model.forward(batch)
    return live.peak


def full_rows(trainer: ShardedModel, config: Config, longest: int, micro_batches: int) -> list[Row]:
    """Return the worst case: rows that share no prefix, train every token and fill each micro-batch."""
    budget = max(longest, model_module.micro_batch_tokens(config.actor, torch.device("cuda")))
    lengths = [longest] * (budget // longest)
    if budget % longest and is_packable(trainer.lm.config):
        lengths.append(budget % longest)
    rng = np.random.default_rng(0)
    vocabulary = trainer.lm.config.get_text_config().vocab_size
    rows = [random_row(rng, length + 1, vocabulary) for length in lengths * micro_batches]
    for number, row in enumerate(rows):
        row.token_ids[0] = number  # Packing sorts the rows, and this keeps their order.
    return rows


class _GpuBytes(LiveBytes):
    """Counts the bytes that would be on the GPU. A fake tensor has no value, so a request for one gets 1."""

    is_paused = False
    received = 0.0  # the bytes that FSDP's collectives and the all-to-alls have brought from other ranks

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default:
            return 1
        if func in (torch.ops.c10d._allgather_base_.default, torch.ops.c10d._reduce_scatter_base_.default):
            self.received += abs(args[0].nbytes - args[1].nbytes)
        if func is torch.ops.c10d.alltoall_base_.default and args[3]:  # args[3] has the rows from each rank.
            self.received += args[0].nbytes * (1 - args[3][0] / sum(args[3]))
        return super().__torch_dispatch__(func, types, args, kwargs)

    def count(self, storage: UntypedStorage) -> None:
        if not self.is_paused:
            super().count(storage)

    def stop_counting(self, storage: UntypedStorage) -> None:
        self.now -= self._sizes[id(storage)]
        self._sizes[id(storage)] = 0


def _state_on_the_gpu(trainer: Trainer, config: Config) -> Iterator[UntypedStorage]:
    tensors: list[Tensor] = list(trainer.lm.buffers())
    if not config.actor.fsdp_config.offload_policy:
        tensors += trainer.lm.parameters()
        tensors += [tensor for state in trainer.optimizer_state().values() for tensor in state.values()]
    return map(storage_of, tensors)


@contextlib.contextmanager
def _fake_process_group(ranks: int) -> Iterator[None]:
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    new_group = dist.new_group
    try:
        with mock.patch.object(dist, "new_group", lambda *ranks, **options: new_group(*ranks)):
            yield
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def _without_weights(stack: contextlib.ExitStack) -> Iterator[None]:
    """Build a model without loading weights. Fake tensors begin as it is sharded, and last as long as `stack`."""
    shard = model_module.shard
    concatenate = DeviceMesh._concatenate

    def real_mesh(meshes: list[DeviceMesh]) -> DeviceMesh:
        """FSDP joins the two meshes of a split expert. A mesh keeps its ranks in a tensor, which it has to read."""
        with unset_fake_temporarily():
            return concatenate(meshes)

    def shard_fake_weights(root: Any, *arguments: Any, **options: Any) -> Any:
        stack.enter_context(fake_tensors())
        give_fake_weights(root)
        return shard(root, *arguments, **options)

    with (
        mock.patch.object(model_module, "shard", shard_fake_weights),
        mock.patch.object(DeviceMesh, "_concatenate", real_mesh),
        mock.patch.object(model_module, "load_shards"),
        mock.patch.object(ShardedModel, "_source"),
        mock.patch.object(ShardedModel, "logprobs"),
        mock.patch.object(ShardedModel, "_check_replay"),
    ):
        yield


def _announce_a_busy_rank(experts_a_rank: int, group: dist.ProcessGroup, chosen: Tensor) -> expert_parallel.Delivery:
    """Fake routes cannot be counted, so this rank's experts get as many tokens as the plan has room for."""
    sent = [len(part) for part in np.array_split(range(len(chosen)), group.size())]
    received = [int(EXPERT_IMBALANCE * count) for count in sent]
    return expert_parallel.Delivery(
        send=lambda tokens: exchange(tokens, sent, received, group),
        send_back=lambda tokens: exchange(tokens, received, sent, group),
        own_experts=chosen.new_zeros(sum(received)),
    )


@contextlib.contextmanager
def _as_on_a_gpu(live: _GpuBytes) -> Iterator[None]:
    """Make the trainer take its GPU paths, and tell `live` of the memory that it would not see otherwise."""
    resize = UntypedStorage.resize_
    reduce = _fsdp_param_group.foreach_reduce
    propagate = ShardingPropagator._propagate_tensor_meta_non_cached

    def resize_and_count(storage: UntypedStorage, size: int) -> None:
        """FSDP frees gathered weights by resizing their storage."""
        resize(storage, size)
        live.count(storage)

    def propagate_uncounted(*arguments: Any) -> Any:
        """DTensor finds the shape of a result by trying the operation on unsharded fake tensors."""
        with mock.patch.object(live, "is_paused", True):
            return propagate(*arguments)

    def reduce_and_offload(parameters: list[Any], *arguments: Any) -> Any:
        """Under offload_policy, a reduced gradient leaves the GPU."""
        result = reduce(parameters, *arguments)
        for parameter in parameters:
            if parameter.offload_to_cpu:
                live.stop_counting(storage_of(parameter.sharded_param.grad))
        return result

    def save_on_host(pin_memory: bool) -> Any:
        """The meta device stands for CPU memory."""
        return torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: tensor.to("meta"), lambda tensor: torch.empty_like(tensor, device=CPU)
        )

    ours = [module for name, module in sys.modules.items() if name.startswith("verl_lite.")]
    with contextlib.ExitStack() as stack:
        for module in ours:
            if hasattr(module, "compute_dtype"):
                stack.enter_context(mock.patch.object(module, "compute_dtype", return_value=torch.bfloat16))
        stack.enter_context(mock.patch.object(runs, "has_varlen_kernel", return_value=True))
        stack.enter_context(mock.patch.object(runs, "masks_take_grouped_heads", return_value=False))
        stack.enter_context(mock.patch.object(line, "delta_rule", stand_in_for_delta_rule))
        stack.enter_context(mock.patch.object(expert_parallel, "_announce", _announce_a_busy_rank))
        stack.enter_context(mock.patch.object(_fsdp_param_group, "foreach_reduce", reduce_and_offload))
        stack.enter_context(mock.patch.object(Policy, "_check_head"))
        stack.enter_context(mock.patch.object(torch.autograd.graph, "save_on_cpu", save_on_host))
        stack.enter_context(mock.patch.object(UntypedStorage, "resize_", resize_and_count))
        stack.enter_context(
            mock.patch.object(ShardingPropagator, "_propagate_tensor_meta_non_cached", propagate_uncounted)
        )
        yield
