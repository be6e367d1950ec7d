"""The actor: a sharded model with fp32 masters, its optimizer, and the update."""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.tensor import DTensor

from verl_lite.config.schema import Config
from verl_lite.errors import RunError
from verl_lite.modeling.state import weights_of
from verl_lite.training.model import ShardedModel
from verl_lite.training.objective import ANCHOR, Objective
from verl_lite.training.rows import Row


class Trainer(ShardedModel):
    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device, trainable=True)
        self._config = config.actor
        optim = config.actor.optim
        self.trained = {name: p for name, p in self.lm.named_parameters() if p.requires_grad}
        self.optimizer = torch.optim.AdamW(
            self.trained.values(), optim.lr, (optim.betas[0], optim.betas[1]), optim.eps, optim.weight_decay, fused=True
        )
        # AdamW would make its state at the first step, too late for a checkpoint to be loaded into it.
        for parameter in self.trained.values():
            self.optimizer.state[parameter] = {
                "step": torch.zeros((), device=parameter.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
        self._nonfinite_in_a_row = 0

    def update(self, mini_batches: list[list[Row]], version: int) -> dict[str, float]:
        """One optimizer step for each list of this rank's rows. `version` counts the updates so far."""
        config = self._config
        if config.policy_loss.loss_mode == "vanilla":  # the first step anchors on its own forward pass
            mini_batches = mini_batches[:1] + [self._with_anchor(rows) for rows in mini_batches[1:]]
        lr = config.optim.lr * min(1.0, (version + 1) / max(config.optim.lr_warmup_steps, 1))
        self.optimizer.param_groups[0]["lr"] = lr

        objective = Objective(config, version, self.device)
        norms = []
        for index, rows in enumerate(mini_batches):
            self.backward(rows, objective, weights_unchanged=index == 0)
            norms.append(self._step())
        applied = [norm for norm in norms if norm is not None]
        return objective.metrics(len(norms)) | {
            "actor/lr": lr,
            "actor/grad_norm": sum(applied) / len(applied) if applied else float("nan"),
            "actor/skipped_steps": len(norms) - len(applied),
        }

    def backward(self, rows: list[Row], objective: Objective, *, weights_unchanged: bool = True) -> None:
        """Leaves the gradient of the loss over all ranks' rows."""
        for indices, batch in self.micro_batches(rows):
            logprobs, entropy = self.policy(batch)
            if indices:
                loss = objective.loss(batch, logprobs, entropy, weights_unchanged=weights_unchanged)
            else:
                loss = logprobs.sum() * 0
            (loss * dist.get_world_size()).backward()  # FSDP averages over ranks, and the weights want a sum

    def save(self, url: str) -> None:
        try:
            dcp.save(self._state(), checkpoint_id=url)
        except CheckpointException as error:
            raise RunError(f"cannot write the checkpoint {url}: {_first_cause(error)}") from None

    def load(self, url: str) -> None:
        try:
            dcp.load(self._state(), checkpoint_id=url)
        except CheckpointException as error:
            raise RunError(f"cannot load the checkpoint {url}: {_first_cause(error)}") from None

    def _state(self) -> dict[str, Any]:
        """Tensors by parameter name. Settings such as the learning rate come from the config, never from here."""
        return {
            "model": {name: tensor.detach() for name, tensor in weights_of(self.lm).items()},
            "optimizer": {name: self.optimizer.state[parameter] for name, parameter in self.trained.items()},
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
            self.optimizer.step()
        self.optimizer.zero_grad()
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
            for state in self.optimizer.state.values():
                state.update({name: tensor.to(device) for name, tensor in state.items()})


def _first_cause(error: CheckpointException) -> str:
    cause, _ = next(iter(error.failures.values()))
    return f"{type(cause).__name__}: {cause}"
