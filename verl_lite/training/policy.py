"""Log-probs and entropy at the trained positions, a chunk of logits at a time."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from verl_lite.errors import UsageError
from verl_lite.modeling.loading import CausalLM
from verl_lite.training.microbatch import MicroBatch
from verl_lite.trajectory import Candidates


class Policy(nn.Module):
    """The distribution that the engine samples from: at the run's temperature, over the recorded candidates."""

    def __init__(self, lm: CausalLM, temperature: float, chunk_bytes: int, *, entropy_has_gradient: bool) -> None:
        super().__init__()
        self.lm = lm
        self._temperature, self._entropy_has_gradient = temperature, entropy_has_gradient
        self._chunk = max(1, chunk_bytes // (4 * lm.get_output_embeddings().weight.shape[0]))
        config = lm.config.get_text_config()
        self._scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self._cap = getattr(config, "final_logit_softcapping", None)
        self._head_checked = False

    def forward(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """Log-prob and entropy of each target, in fp32."""
        hidden = self._hidden_states(batch)[batch.sources].split(self._chunk)
        sets = _padded_sets(batch.candidates, self._chunk, batch.targets.device)
        chunks = zip(hidden, batch.targets.split(self._chunk), sets or [None] * len(hidden), strict=True)
        if len(hidden) > 1 and torch.is_grad_enabled():  # keep no chunk's logits for the backward pass
            results = [checkpoint(self._score, *chunk, use_reentrant=False) for chunk in chunks]
        else:
            results = [self._score(*chunk) for chunk in chunks]
        logprobs, entropy = zip(*results, strict=True)
        return torch.cat(logprobs), torch.cat(entropy)

    def _hidden_states(self, batch: MicroBatch) -> Tensor:
        """The input of the head, [positions, hidden]. The model itself runs its head on one position only."""
        captured: list[Tensor] = []

        def intercept(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            captured.append(arguments[0])
            return arguments[0][:1, -1:].detach()

        with self.lm.get_output_embeddings().register_forward_pre_hook(intercept):
            output = self.lm(**batch.inputs, use_cache=False)
        if not self._head_checked:
            self._check_head(captured[0][:1, -1:], output.logits)
        return captured[0].flatten(0, 1)

    @torch.no_grad()
    def _check_head(self, hidden: Tensor, expected: Tensor) -> None:
        ours = self._logits(hidden)
        tolerance = 1e-4 if hidden.dtype == torch.float32 else 3e-2
        if ours.shape != expected.shape or (ours - expected).abs().max() > tolerance * ours.abs().max():
            raise UsageError(
                f"model.path: {self.lm.config.model_type} changes its logits after the head in a way that "
                "the trainer does not know, so its log-probs would be wrong"
            )
        self._head_checked = True

    def _logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.lm.get_output_embeddings()(hidden).float()
        if self._scale != 1:
            logits = logits * self._scale
        return torch.tanh(logits / self._cap) * self._cap if self._cap else logits

    def _score(self, hidden: Tensor, targets: Tensor, candidates: Tensor | None) -> tuple[Tensor, Tensor]:
        logits = self._logits(hidden)
        if self._temperature != 1:
            logits = logits / self._temperature
        if candidates is None:
            all_logprobs = logits.log_softmax(-1)
            logprobs = all_logprobs.gather(-1, targets[:, None])[:, 0]
        else:  # log p(x) − log Σ_C p. The padding is finite so that its entropy term is 0, not NaN.
            kept = logits.gather(-1, candidates.clamp(min=0)).masked_fill(candidates < 0, -1e30)
            all_logprobs = kept.log_softmax(-1)
            logprobs = logits.gather(-1, targets[:, None])[:, 0] - kept.logsumexp(-1)
        if not self._entropy_has_gradient:
            all_logprobs = all_logprobs.detach()
        return logprobs, -torch.linalg.vecdot(all_logprobs.exp(), all_logprobs)


def _padded_sets(candidates: Candidates | None, chunk: int, device: torch.device) -> list[Any]:
    """For each chunk of tokens, their candidate ids as a matrix filled up with −1."""
    if candidates is None:
        return []
    starts = np.concatenate([[0], np.cumsum(candidates.counts)])
    matrices = []
    for first in range(0, len(candidates.counts), chunk):
        counts = candidates.counts[first : first + chunk]
        matrix = np.full((len(counts), counts.max()), -1, np.int64)
        matrix[np.arange(counts.max()) < counts[:, None]] = candidates.ids[starts[first] : starts[first + len(counts)]]
        matrices.append(torch.from_numpy(matrix).to(device))
    return matrices
