"""The seam for policy losses: what actor.policy_loss.loss_mode may name, and how it is called.

A loss returns a tensor with one entry for each token. It may also return a dict of such tensors, whose means are
logged. Masks, loss weights, packing and sharding are the trainer's business; see learner/objective.py.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

from verl_lite.config.schema import ActorConfig
from verl_lite.core.errors import UsageError
from verl_lite.core.named_arguments import NamedFunction

KEY = "actor.policy_loss.loss_mode"
BUILT_IN_LOSSES = {
    "mimo": "verl_lite.algo.losses.mimo:mimo_loss",
    "vanilla": "verl_lite.algo.losses.ppo:ppo_loss",
    "gspo": "verl_lite.algo.losses.gspo:gspo_loss",
    "cispo": "verl_lite.algo.losses.cispo:cispo_loss",
    "sapo": "verl_lite.algo.losses.sapo:sapo_loss",
    "geo_mean": "verl_lite.algo.losses.geo_mean:geo_mean_loss",
    "gpg": "verl_lite.algo.losses.gpg:gpg_loss",
    "sft": "verl_lite.algo.losses.sft:sft_loss",
}
INPUTS = (
    "logprobs",  # under the weights that are being trained, with a gradient
    "sampler_logprobs",  # as the engine recorded them when it sampled each token
    "old_logprobs",  # under the trainer's weights at the start of this step
    "ref_logprobs",  # under the model that the run started from, and under LoRA without any adapters
    "advantages",
    "entropy",  # of the distribution at each token, with a gradient
    "lengths",  # a list with the number of tokens of each sequence
)
Function = TypeVar("Function", bound=Callable[..., Any])


class _Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


Tensor = TypeVar("Tensor", bound=_Shaped)  # It is torch's, but importing verl_lite must not import torch.


def zero_without_advantage(loss: Function) -> Function:
    """Declare that a loss has no gradient where the advantage is 0, so that the trainer may skip such episodes."""
    loss.zero_without_advantage = True  # type: ignore[attr-defined]
    return loss


class PolicyLoss(NamedFunction):
    """The run's loss, built-in or a user's, with its settings."""

    def __init__(self, actor: ActorConfig) -> None:
        config = actor.policy_loss
        shared_settings = {
            "actor.clip_ratio_low": actor.clip_ratio_low,
            "actor.clip_ratio_high": actor.clip_ratio_high,
            "actor.clip_ratio_c": actor.clip_ratio_c,
            "actor.policy_loss.positive_bounds": config.positive_bounds,
            "actor.policy_loss.negative_bounds": config.negative_bounds,
        }
        super().__init__(
            config.loss_mode,
            KEY,
            built_ins=BUILT_IN_LOSSES,
            inputs=INPUTS,
            shared_settings=shared_settings,
            kwargs=config.kwargs,
            kwargs_key="actor.policy_loss.kwargs",
        )
        self.is_zero_without_advantage: bool = getattr(self.function, "zero_without_advantage", False)

    def compute(self, *, logprobs: Tensor, **others: Any) -> tuple[Tensor, Mapping[str, Tensor]]:
        """Return the loss of each token, and the statistics that the loss reports."""
        result = self(logprobs=logprobs, **others)
        has_statistics = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
        losses, statistics = result if has_statistics else (result, {})
        wanted = logprobs.shape
        for name, value in [("loss", losses), *statistics.items()]:
            is_tensor = isinstance(value, type(logprobs))
            if not (is_tensor and value.shape == wanted):
                found = f"a tensor of the shape {list(value.shape)}" if is_tensor else f"a {type(value).__name__}"
                averager = "actor.loss_agg_mode" if value is losses else "The trainer"
                raise UsageError(
                    f"{KEY}: {self.name} must return a tensor with the {name} of each token, of the shape "
                    f"{list(wanted)}, and not {found}. {averager} takes the mean"
                )
        return losses, statistics
