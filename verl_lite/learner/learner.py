"""A sharded model with fp32 master weights, an optimizer and a checkpoint. The actor and the critic add the losses."""

import concurrent.futures
import logging
import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor

from verl_lite.algo.learning_rate import learning_rate
from verl_lite.config.schema import Config
from verl_lite.core.errors import RunError, UsageError
from verl_lite.core.seeds import derive_seed
from verl_lite.learner.microbatch import MicroBatch
from verl_lite.learner.model import ShardedModel
from verl_lite.learner.optimizers import build_optimizers
from verl_lite.learner.rows import Row
from verl_lite.learner.sharding import by_mesh
from verl_lite.learner.stored import HashingWriter, failing_to, load_weights
from verl_lite.learner.tally import Tally
from verl_lite.models.experts import experts_of, routers_of
from verl_lite.models.loading import compute_dtype
from verl_lite.models.lora import is_adapter
from verl_lite.models.state import weights_of

log = logging.getLogger(__name__)
# It takes a micro-batch and the two tensors that `forward` returned for it, and returns a scalar.
MicroBatchLoss = Callable[[MicroBatch, Tensor, Tensor], Tensor]
_WATCHED_ENTRIES = 1024  # of each tensor, to tell whether an update has changed it


class Learner(ShardedModel):
    """One rank of a model that is trained. It accumulates gradients, steps the optimizer, and saves and loads."""

    role = "actor"  # in the names of config keys and metrics

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device, trainable=True)
        self._config = config.actor
        self._total_steps = config.trainer.total_training_steps
        self.trained = {name: tensor for name, tensor in weights_of(self.lm).items() if tensor.requires_grad}
        self.optimizers = build_optimizers(self.lm, config.actor.optim, device)
        self._nonfinite_in_a_row = 0
        torch.manual_seed(derive_seed(config.trainer.seed, "rank", dist.get_rank()))
        # A save's collectives run beside those of training, so they need a group of their own.
        self._save_group = dist.new_group(backend="gloo", timeout=timedelta(seconds=config.trainer.stall_timeout_s))
        # These three describe the latest save, and exist from the first `start_save` on.
        self._save_url: str
        self._save_future: Any
        self._writer: HashingWriter

    def accumulate(self, rows: list[Row], loss_of: MicroBatchLoss, tallies: Sequence[Tally[Any]] = ()) -> None:
        """Replace the gradient by that of the loss over all ranks' rows. Under `no_grad`, only compute the loss.

        After an out-of-memory error `loss_of` sees rows again, so whatever it counts must be in `tallies`.
        """

        def add_gradient(indices: list[int], batch: MicroBatch) -> None:
            logprobs, entropy = self.forward(batch, counts_load=True)
            is_filler = not indices  # A filler adds nothing, but its backward pass must join the collectives.
            loss = logprobs.sum() * 0 if is_filler else loss_of(batch, logprobs, entropy)
            if torch.is_grad_enabled():
                # FSDP averages gradients over the ranks, and the loss weights are made for a sum.
                (loss * dist.get_world_size()).backward()

        self.lm.zero_grad()
        self._run_pass(rows, add_gradient, [self.expert_load.counts, *tallies])
        if self.meshes.expert:
            # A split expert has summed over the tokens of its whole group, where FSDP would have averaged.
            for experts in experts_of(self.lm).values():
                for parameter in experts.parameters():
                    if parameter.grad is not None:
                        parameter.grad.div_(self.meshes.sizes.expert)

    def optimise(self, backward: Callable[[int], None], steps: int, updates: int) -> dict[str, float]:
        """Take `steps` optimizer steps, each after a call of `backward` with its index, and return their metrics.

        `updates` counts the earlier calls of this method in the run, for the schedule of the learning rate.
        """
        lr = learning_rate(self._config.optim, updates, self._total_steps)
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = lr

        entries_before = self._watched_entries()
        norms = []  # of the steps that were not skipped
        for index in range(steps):
            backward(index)
            norm = self._step()
            if norm is not None:
                norms.append(norm)
        return {
            f"{self.role}/lr": lr,
            f"{self.role}/grad_norm": sum(norms) / len(norms) if norms else float("nan"),
            f"{self.role}/skipped_steps": steps - len(norms),
            f"{self.role}/weights_changed": self._share_changed(entries_before),
        }

    def save(self, url: str) -> None:
        """Write a checkpoint, and wait until it is complete."""
        self.start_save(url)
        self.has_saved(wait_s=None)

    def start_save(self, url: str) -> None:
        """Copy the state into CPU memory, from where a thread writes it while training goes on."""
        state = {"model": self._weights(), "optimizer": self.optimizer_state(), **self._progress()}
        with failing_to(f"write the checkpoint {url}"):
            self._writer = HashingWriter(url)
            self._save_future = dcp.async_save(state, storage_writer=self._writer, process_group=self._save_group)
            self._save_url = url

    def has_saved(self, wait_s: float | None = 0) -> bool:
        """Return whether the latest save is complete, after waiting up to `wait_s`. Raise RunError if it failed."""
        if not concurrent.futures.wait([self._save_future], wait_s).done:
            return False
        with failing_to(f"write the checkpoint {self._save_url}"):
            self._save_future.result()
        return True

    def saved_checksums(self) -> dict[str, str]:
        """Return the SHA-256 of this rank's files of the last save, by URL."""
        return self._writer.checksums

    def load(self, url: str, *, resumes: bool = True) -> None:
        """Load the weights and the optimizer from a checkpoint, and also the run's progress if this `resumes` it.

        A tensor that was frozen then, or had another optimizer, starts with a new optimizer state. Adapters that the
        checkpoint does not have keep their first values.
        """
        weights = self._weights()
        optimizer_state = self.optimizer_state()
        if self._config.restore_router:  # The routers are not loaded, so they stay as model.path has them.
            routers = tuple(f"{name}." for name in routers_of(self.lm))
            if not routers:
                raise UsageError("actor.restore_router: the routers of this model were not found")
            weights = {name: tensor for name, tensor in weights.items() if not name.startswith(routers)}
            optimizer_state = {name: state for name, state in optimizer_state.items() if not name.startswith(routers)}

        base = {name: tensor for name, tensor in weights.items() if not is_adapter(name)}
        adapters = {name: tensor for name, tensor in weights.items() if is_adapter(name)}
        progress = self._progress()
        optional: dict[str, Any] = {"model": adapters, "optimizer": optimizer_state}
        if resumes:
            optional |= progress
        load_weights(url, required=base, optional=optional)  # It writes into all these tensors in place.
        self._note_load()
        self._restore_progress(progress)

        # AdamW counts its steps in "step", and Muown in "updates".
        fresh_states = sum(not state.get("step", state.get("updates")) for state in optimizer_state.values())
        if fresh_states and dist.get_rank() == 0:
            log.warning(
                "The checkpoint has no state of this optimizer for %d tensors, so theirs starts afresh.", fresh_states
            )

    def optimizer_state(self) -> dict[str, dict[str, Any]]:
        """Return the optimizer's state of each trained parameter, by the parameter's name."""
        states = {parameter: state for optimizer in self.optimizers for parameter, state in optimizer.state.items()}
        return {name: states[parameter] for name, parameter in self.trained.items()}

    def _progress(self) -> dict[str, Any]:
        """Return what a checkpoint holds beside the weights and the optimizer's state.

        Settings such as the learning rate are not in it, since they always come from the config.
        """
        generators = {"cpu": torch.get_rng_state()}
        if self.device.type == "cuda":
            generators["cuda"] = torch.cuda.get_rng_state()
        # They are stored by rank, so a rank that the checkpoint does not have keeps the state that it has.
        return {"rng": {str(dist.get_rank()): generators}}

    def _restore_progress(self, progress: dict[str, Any]) -> None:
        """Apply a result of `_progress`, into which a checkpoint has been loaded."""
        generators = progress["rng"][str(dist.get_rank())]
        torch.set_rng_state(generators["cpu"])
        if self.device.type == "cuda":
            torch.cuda.set_rng_state(generators["cuda"])

    @torch.no_grad()
    def _watched_entries(self) -> Tensor:
        """Return evenly spaced entries of this rank's shards, rounded as the engine gets them."""
        entries = []
        for parameter in self.trained.values():
            shard = cast(DTensor, parameter).to_local().flatten()
            stride = len(shard) // _WATCHED_ENTRIES + 1
            entries.append(shard[::stride])
        return torch.cat(entries).to(compute_dtype(self.device))

    def _share_changed(self, entries_before: Tensor) -> float:
        """Return the share of all ranks' watched entries that have changed."""
        changed = int((self._watched_entries() != entries_before).sum())
        counts = torch.tensor([changed, len(entries_before)])
        dist.all_reduce(counts)
        return int(counts[0]) / int(counts[1])

    def _gradient_norm(self) -> float:
        """Return the norm over all shards, which is the same on all ranks."""
        gradients = [parameter.grad for parameter in self.trained.values() if parameter.grad is not None]
        norms = [cast(DTensor, torch.nn.utils.get_total_norm(group)).full_tensor() for group in by_mesh(gradients)]
        return math.hypot(*map(float, norms))

    def _step(self) -> float | None:
        """Step the optimizers and return the gradient's norm before clipping. If it is not finite, skip the step."""
        norm = self._gradient_norm()
        if not math.isfinite(norm):
            self._skip_step()
            return None
        if norm > self._config.grad_clip:
            for parameters in by_mesh(self.trained.values()):
                torch.nn.utils.clip_grads_with_norm_(parameters, self._config.grad_clip, torch.tensor(norm))
        for optimizer in self.optimizers:
            optimizer.step()
        self.lm.zero_grad()
        self._nonfinite_in_a_row = 0
        return norm

    def _skip_step(self) -> None:
        self.lm.zero_grad()
        self._nonfinite_in_a_row += 1
        if self._nonfinite_in_a_row >= self._config.max_nonfinite_steps:
            raise RunError(
                f"the gradient was not finite {self._nonfinite_in_a_row} times in a row (actor.max_nonfinite_steps). "
                f"Check the size of the rewards, or lower {self.role}.optim.lr"
            )

    def _optimizer_tensors(self) -> list[Tensor]:
        return [tensor for state in self.optimizer_state().values() for tensor in state.values()]
