"""The actor: a sharded model with fp32 masters, its optimizer, and the update."""

import concurrent.futures
import contextlib
import logging
from collections.abc import Iterator
from dataclasses import astuple, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.tensor import DTensor

from verl_lite.algo.bounds import Tuning
from verl_lite.config.schema import Config
from verl_lite.errors import RunError, UsageError
from verl_lite.modeling.experts import routers_of
from verl_lite.modeling.state import weights_of
from verl_lite.seeds import derive_seed
from verl_lite.training.model import ShardedModel
from verl_lite.training.objective import ANCHOR, Objective
from verl_lite.training.optimizers import build_optimizers
from verl_lite.training.rows import Row

log = logging.getLogger(__name__)


class Trainer(ShardedModel):
    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device, trainable=True)
        self._config = config.actor
        self.trained = {name: p for name, p in self.lm.named_parameters() if p.requires_grad}
        self.optimizers = build_optimizers(self.lm, config.actor.optim, device)
        self.tuning = Tuning()
        self._nonfinite_in_a_row = 0
        torch.manual_seed(derive_seed(config.trainer.seed, "rank", dist.get_rank()))
        # A save's collectives run beside those of training, so they need a group of their own.
        self._save_group = dist.new_group(backend="gloo", timeout=timedelta(seconds=config.trainer.stall_timeout_s))
        self._saving: tuple[str, Any]

    def update(self, mini_batches: list[list[Row]], version: int) -> dict[str, float]:
        """One optimizer step for each list of this rank's rows. `version` counts the updates so far."""
        config = self._config
        if config.policy_loss.loss_mode == "vanilla":  # the first step anchors on its own forward pass
            mini_batches = mini_batches[:1] + [self._with_anchor(rows) for rows in mini_batches[1:]]
        lr = config.optim.lr * min(1.0, (version + 1) / max(config.optim.lr_warmup_steps, 1))
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = lr

        objective = Objective(config, version, self.device, self.tuning)
        norms = []
        for index, rows in enumerate(mini_batches):
            self.backward(rows, objective, weights_unchanged=index == 0)
            norms.append(self._step())
        applied = [norm for norm in norms if norm is not None]
        metrics = objective.metrics(len(norms)) | self.expert_load.take_metrics()
        self.tuning = self.tuning.after(metrics["actor/entropy"], config.policy_loss.retune)
        return metrics | {
            "actor/lr": lr,
            "actor/grad_norm": sum(applied) / len(applied) if applied else float("nan"),
            "actor/skipped_steps": len(norms) - len(applied),
        }

    def backward(self, rows: list[Row], objective: Objective, *, weights_unchanged: bool = True) -> None:
        """Leaves the gradient of the loss over all ranks' rows."""
        for indices, batch in self.micro_batches(rows):
            logprobs, entropy = self.forward(batch)
            self.count_load(batch)
            if indices:
                loss = objective.loss(batch, logprobs, entropy, weights_unchanged=weights_unchanged)
            else:
                loss = logprobs.sum() * 0
            (loss * dist.get_world_size()).backward()  # FSDP averages over ranks, and the weights want a sum

    def save(self, url: str) -> None:
        self.start_save(url)
        self.has_saved(wait_s=None)

    def start_save(self, url: str) -> None:
        """Copies the state into CPU memory, from where a thread writes it while training goes on."""
        with _failing_to(f"write the checkpoint {url}"):
            self._saving = url, dcp.async_save(self._state(), checkpoint_id=url, process_group=self._save_group)

    def has_saved(self, wait_s: float | None = 0) -> bool:
        url, future = self._saving
        if not concurrent.futures.wait([future], wait_s).done:
            return False
        with _failing_to(f"write the checkpoint {url}"):
            future.result()
        return True

    def load(self, url: str) -> None:
        """A tensor that was frozen, or had another optimizer, starts with a new optimizer state."""
        state = self._state()
        if self._config.restore_router:  # they stay as model.path has them
            if not (routers := tuple(f"{name}." for name in routers_of(self.lm))):
                raise UsageError("actor.restore_router: the routers of this model were not found")
            for part in ("model", "optimizer"):
                state[part] = {name: value for name, value in state[part].items() if not name.startswith(routers)}
        moments = {part: state.pop(part) for part in ("optimizer", "tuning", "rng")}
        with _failing_to(f"load the checkpoint {url}"):
            dcp.load(state, checkpoint_id=url)
            dcp.load(moments, checkpoint_id=url, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
        _set_rng(moments["rng"][str(dist.get_rank())], self.device)
        self.tuning = Tuning(*moments["tuning"].tolist())
        new = sum(not own.get("step", own.get("updates")) for own in moments["optimizer"].values())
        if new and dist.get_rank() == 0:
            log.warning("The checkpoint has no state of this optimizer for %d tensors, so theirs starts afresh.", new)

    def optimizer_state(self) -> dict[str, dict[str, Any]]:
        states = {parameter: state for optimizer in self.optimizers for parameter, state in optimizer.state.items()}
        return {name: states[parameter] for name, parameter in self.trained.items()}

    def _state(self) -> dict[str, Any]:
        """Tensors by parameter name. Settings such as the learning rate come from the config, never from here."""
        return {
            "model": {name: tensor.detach() for name, tensor in weights_of(self.lm).items()},
            "optimizer": self.optimizer_state(),
            "tuning": torch.tensor(astuple(self.tuning), dtype=torch.float64),
            "rng": {str(dist.get_rank()): _get_rng(self.device)},  # a rank that is new keeps its own
        }

    def _with_anchor(self, rows: list[Row]) -> list[Row]:
        anchors = zip(rows, self.logprobs(rows), strict=True)
        return [replace(row, columns=row.columns | {ANCHOR: anchor}) for row, anchor in anchors]

    def _step(self) -> float | None:
        """The gradient norm before clipping, or None if it was not finite. All ranks see the same norm."""
        total = torch.nn.utils.get_total_norm([p.grad for p in self.trained.values() if p.grad is not None])
        norm = total.full_tensor() if isinstance(total, DTensor) else total
        finite = bool(norm.isfinite())
        if finite:
            if norm > self._config.grad_clip:
                torch.nn.utils.clip_grads_with_norm_(self.trained.values(), self._config.grad_clip, norm)
            for optimizer in self.optimizers:
                optimizer.step()
        self.lm.zero_grad()
        self._nonfinite_in_a_row = 0 if finite else self._nonfinite_in_a_row + 1
        if self._nonfinite_in_a_row >= self._config.max_nonfinite_steps:
            raise RunError(
                f"the gradient was not finite {self._nonfinite_in_a_row} times in a row (actor.max_nonfinite_steps). "
                "Check the size of the rewards, or lower actor.optim.lr"
            )
        return norm.item() if finite else None

    def _move(self, device: torch.device) -> None:
        super()._move(device)
        if not self._always_offloaded:
            for state in self.optimizer_state().values():
                state.update({name: tensor.to(device) for name, tensor in state.items()})


def _get_rng(device: torch.device) -> dict[str, Tensor]:
    return {"cpu": torch.get_rng_state()} | ({"cuda": torch.cuda.get_rng_state()} if device.type == "cuda" else {})


def _set_rng(states: dict[str, Tensor], device: torch.device) -> None:
    torch.set_rng_state(states["cpu"])
    if device.type == "cuda":
        torch.cuda.set_rng_state(states["cuda"])


@contextlib.contextmanager
def _failing_to(action: str) -> Iterator[None]:
    try:
        yield
    except (CheckpointException, Exception) as error:  # each store has its own exceptions
        cause = next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
        raise RunError(f"cannot {action}: {type(cause).__name__}: {cause}") from None
