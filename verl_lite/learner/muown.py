"""Muown (arXiv 2605.10797), an optimizer that runs Muon on the directions of a matrix's rows and Adam on their lengths.

A weight matrix is written as W = g·V/n. For each row, g is its length (the gain) and n is the norm of V's row. Both
start as the norms of W's rows. With G the gradient of W, and μ the momentum, one step is:

    u = W/g                   the unit direction of each row
    dg = rowsum(G·u)          the gradient of the gain
    dV = (g/n)·(G − u·dg)     the gradient of V
    M ← μ·M + dV
    V ← u·n − lr · scale · √max(rows, columns) · NewtonSchulz(dV + μ·M)
    g ← an AdamW step on dg
    n ← rownorm(V)
    W ← g·V/n
"""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from verl_lite.config.schema import OptimizerConfig
from verl_lite.learner.meshes import SHARD
from verl_lite.models.loading import compute_dtype

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_BY_ROW = (Shard(0),)
_TINY = 1e-12  # It keeps a row of zeros from being divided by zero.
_ROW_STATE = ("gain", "norm", "gain_avg", "gain_avg_sq")  # g, n, and Adam's two moments of dg


def newton_schulz(matrices: Tensor, steps: int) -> Tensor:
    """Return matrices of the shape [..., rows, columns] with their singular values moved towards 1.

    Each is divided by its Frobenius norm. Then X ← a·X + (b·S + c·S²)·X is repeated, where S = X·Xᵀ.
    """
    if matrices.shape[-2] > matrices.shape[-1]:  # S is smaller for the transpose.
        return newton_schulz(matrices.mT, steps).mT
    a, b, c = _COEFFICIENTS
    x: Tensor = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=_TINY)
    x = x.to(compute_dtype(x.device))
    for _ in range(steps):
        s = x @ x.mT
        x = a * x + (b * s + c * s @ s) @ x
    return x.to(matrices.dtype)


class Muown(torch.optim.Optimizer):
    """Muown for matrices that are sharded by row, and for fused experts that are sharded by expert.

    Only Newton-Schulz needs a whole matrix. Everything else works on this rank's shard.
    """

    def __init__(self, input_dims: dict[nn.Parameter, int], config: OptimizerConfig, device: torch.device) -> None:
        """`input_dims` has each parameter with the index of its input dimension, along which a row runs."""
        super().__init__(list(input_dims), {"lr": config.lr})
        self._input_dims = input_dims
        self._config = config
        self._device = device
        # Under hybrid sharding, each copy of the model works by itself.
        first_parameter = cast(DTensor, next(iter(input_dims)))
        self._mesh = first_parameter.device_mesh[SHARD]
        for parameter, dimension in input_dims.items():
            column = parameter.detach().narrow(dimension, 0, 1)
            self.state[parameter] = {name: torch.zeros_like(column) for name in _ROW_STATE}
            self.state[parameter] |= {"momentum": torch.zeros_like(parameter), "updates": torch.zeros(())}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update the parameters, as many at a time as there are ranks, so that each rank orthogonalises one."""
        parameters = [parameter for parameter in self._input_dims if parameter.grad is not None]
        rank_count = self._mesh.size()
        for start in range(0, len(parameters), rank_count):
            batch = parameters[start : start + rank_count]
            directions = self._orthogonalise(batch, [self._direction(parameter) for parameter in batch])
            for parameter, direction in zip(batch, directions, strict=True):
                self._apply(parameter, direction)

    def _direction(self, parameter: Any) -> Tensor:
        """Update the momentum and the moments of the gain, and return this rank's shard of dV + μ·M."""
        state = self._local_state(parameter)
        dimension = self._input_dims[parameter]
        beta1, beta2 = self._config.betas
        mu = self._config.muown.momentum
        weights = parameter.to_local()
        gradient = parameter.grad.to_local()

        state["updates"].add_(1)
        if state["updates"].item() == 1:  # They are not set earlier, since a checkpoint may have replaced the weights.
            state["norm"].copy_(_row_norms(weights, dimension))
            state["gain"].copy_(state["norm"])

        unit = weights / state["gain"]
        d_gain = (gradient * unit).sum(dimension, keepdim=True)
        state["gain_avg"].lerp_(d_gain, 1 - beta1)
        state["gain_avg_sq"].lerp_(d_gain.square(), 1 - beta2)

        direction = (gradient - unit * d_gain).mul_(state["gain"] / state["norm"])  # This is dV.
        state["momentum"].mul_(mu).add_(direction)
        direction.add_(state["momentum"], alpha=mu)
        on_device: Tensor = direction.to(self._device)
        return on_device

    def _orthogonalise(self, parameters: list[nn.Parameter], directions: list[Tensor]) -> list[Tensor]:
        """Return this rank's shard of each parameter's direction after Newton-Schulz.

        A matrix is gathered, and rank i computes the i-th and deals the result out. Fused experts need no other rank,
        since each expert is a matrix of its own and lies whole on one rank.
        """
        steps = self._config.muown.newton_schulz_steps
        results = []
        for parameter, direction in zip(parameters, directions, strict=True):
            if direction.ndim == 2:
                shape, stride = parameter.shape, parameter.stride()
                results.append(
                    DTensor.from_local(direction, self._mesh, _BY_ROW, shape=shape, stride=stride).full_tensor()
                )
            else:
                results.append(newton_schulz(direction, steps))

        # All gathering is done before any rank begins, so that the ranks compute at the same time.
        rank = self._mesh.get_local_rank()
        if rank < len(results) and results[rank].ndim == 2:
            results[rank] = newton_schulz(results[rank], steps).contiguous()

        shards = []
        for owner, result in enumerate(results):
            if result.ndim == 2:
                shards.append(distribute_tensor(result, self._mesh, _BY_ROW, src_data_rank=owner).to_local())
            else:
                shards.append(result)
        return shards

    def _apply(self, parameter: Any, direction: Tensor) -> None:
        """Move V along the orthogonalised direction, take Adam's step on the gain, and rebuild W from the two."""
        config = self._config
        lr = self.param_groups[0]["lr"]
        state = self._local_state(parameter)
        gain = state["gain"]
        norm = state["norm"]
        weights = parameter.to_local()

        # To save memory, the weights hold V from here until the last line.
        step_scale = config.muown.scale * max(parameter.shape[-2:]) ** 0.5
        weights.mul_(norm / gain).sub_(direction.to(weights.device), alpha=lr * step_scale)
        norm.copy_(_row_norms(weights, self._input_dims[parameter]))

        bias_correction1, bias_correction2 = (1 - beta ** state["updates"].item() for beta in config.betas)
        denominator = (state["gain_avg_sq"] / bias_correction2).sqrt_().add_(config.eps)
        gain.mul_(1 - lr * config.weight_decay)
        gain.addcdiv_(state["gain_avg"], denominator, value=-lr / bias_correction1)
        gain.masked_fill_(gain.abs() < _TINY, _TINY)
        weights.mul_(gain / norm)

    def _local_state(self, parameter: nn.Parameter) -> dict[str, Tensor]:
        """Return this rank's shards of a parameter's state. Changing them in place changes the state."""
        state = self.state[parameter]
        return {name: tensor.to_local() if isinstance(tensor, DTensor) else tensor for name, tensor in state.items()}


def _row_norms(weights: Tensor, dimension: int) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(weights, dim=dimension, keepdim=True)
    return norms.clamp(min=_TINY)
