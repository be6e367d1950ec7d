"""Builds the optimizers. Their state exists from the start, so that a checkpoint can be loaded into it."""

import torch
from torch import nn

from verl_lite.config.schema import OptimizerConfig
from verl_lite.core.errors import UsageError
from verl_lite.learner.muown import Muown
from verl_lite.learner.sharding import by_mesh
from verl_lite.models.experts import experts_of, matrices_of, modules_of_routers
from verl_lite.models.layers import layers_of
from verl_lite.models.loading import CausalLM


def build_optimizers(lm: CausalLM, config: OptimizerConfig, device: torch.device) -> list[torch.optim.Optimizer]:
    """Return AdamW for all trained parameters, or Muown for the hidden matrices and AdamW for the rest."""
    matrices = _hidden_matrices(lm) if config.name == "muown" else {}
    others = [parameter for parameter in lm.parameters() if parameter.requires_grad and parameter not in matrices]
    optimizers: list[torch.optim.Optimizer] = [_build_adamw(parameters, config) for parameters in by_mesh(others)]
    for parameters in by_mesh(matrices):
        optimizers.append(Muown({parameter: matrices[parameter] for parameter in parameters}, config, device))
    return optimizers


def _build_adamw(parameters: list[nn.Parameter], config: OptimizerConfig) -> torch.optim.AdamW:
    adam = torch.optim.AdamW(
        parameters,
        lr=config.lr,
        betas=(config.betas[0], config.betas[1]),
        eps=config.eps,
        weight_decay=config.weight_decay,
        fused=True,
    )
    for parameter in parameters:
        adam.state[parameter] = {
            "step": torch.zeros((), device=parameter.device),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
    return adam


def _hidden_matrices(lm: CausalLM) -> dict[nn.Parameter, int]:
    """Return the trained matrices of the decoder layers, each with the index of its input dimension.

    Embeddings, the head, routers and vectors are not among them.
    """
    routers = modules_of_routers(lm)
    input_dims = {}
    for layer in layers_of(lm):
        for module in layer.modules():
            if isinstance(module, nn.Linear) and module not in routers and min(module.weight.shape) > 1:
                input_dims[module.get_parameter("weight")] = -1
    for experts in experts_of(lm).values():
        for name, dimension in matrices_of(experts).items():
            input_dims[experts.get_parameter(name)] = dimension
    if not input_dims:
        raise UsageError(f"actor.optim.name=muown: the layers of {lm.config.model_type} have no nn.Linear; use adamw")
    return {parameter: dimension for parameter, dimension in input_dims.items() if parameter.requires_grad}
