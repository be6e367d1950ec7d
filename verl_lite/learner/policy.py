"""Computes the log-prob and the entropy of each trained token.

The logits of a whole micro-batch, [tokens, vocabulary] in fp32, would be the largest tensor of a step. So the head
runs only where a trained token is predicted, and on one chunk of those places at a time.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from verl_lite.core.errors import UsageError
from verl_lite.core.trajectory import Candidates
from verl_lite.learner.microbatch import MicroBatch
from verl_lite.models.heap import trim_heap
from verl_lite.models.line import Places, concat_indices
from verl_lite.models.loading import CausalLM
from verl_lite.models.vision import VisionEncoder


def through_backbone(lm: CausalLM, batch: MicroBatch) -> tuple[Tensor, Tensor]:
    """Run the model, and return the input of its head as [rows, tokens, hidden].

    Only the last position of the first row goes on through the head. Its logits are the second result.
    """
    captured: list[Tensor] = []

    def intercept(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        hidden = arguments[0]
        captured.append(hidden)
        return hidden[:1, -1:].detach()

    inputs = dict(batch.inputs)
    if batch.images:
        input_ids = inputs.pop("input_ids")
        counting_up = torch.arange(input_ids.shape[1], device=batch.device).expand_as(input_ids)
        inputs |= VisionEncoder(lm).inputs(input_ids, inputs.get("position_ids", counting_up), batch.images)
    with lm.get_output_embeddings().register_forward_pre_hook(intercept):
        logits = lm(**inputs, use_cache=False).logits
    return captured[0], logits


class Policy(nn.Module):
    """The distribution that the engine samples from: at the run's temperature, and over the recorded candidates."""

    def __init__(self, lm: CausalLM, temperature: float, chunk_bytes: int, *, entropy_has_gradient: bool) -> None:
        """`chunk_bytes` is the size of one chunk's logits."""
        super().__init__()
        self.lm = lm
        self._temperature = temperature
        self._entropy_has_gradient = entropy_has_gradient
        vocabulary = lm.get_output_embeddings().weight.shape[0]
        self._chunk_tokens = max(1, chunk_bytes // (torch.float32.itemsize * vocabulary))

        # Some families multiply, divide or cap their logits after the head.
        text_config = lm.config.get_text_config()
        multiplier = getattr(text_config, "logit_scale", None) or 1
        divisor = getattr(text_config, "logits_scaling", None) or 1
        self._logit_scale = multiplier / divisor
        self._logit_cap = getattr(text_config, "final_logit_softcapping", None)
        self._head_checked = False

    def forward(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """Return the log-prob of each target and the entropy at its position, both as [targets] in fp32."""
        plan = _plan_chunks(batch, self._chunk_tokens)
        hidden_chunks = self._hidden_states(batch).index_select(0, plan.sources).split(plan.source_counts)
        chunks = zip(hidden_chunks, plan.rows, plan.targets, plan.candidates, strict=True)
        logprobs = []
        entropies = []
        for number, (hidden, rows, targets, candidates) in enumerate(chunks, start=1):
            # The backward pass begins with the last chunk, so only that one keeps its logits. The rest recompute them.
            if number == len(hidden_chunks):
                chunk_logprobs, chunk_entropy = self._score_chunk(hidden, rows, targets, candidates)
            else:
                chunk_logprobs, chunk_entropy = checkpoint(
                    self._trim_and_score,
                    hidden,
                    rows,
                    targets,
                    candidates,
                    use_reentrant=False,
                    preserve_rng_state=False,
                )
            logprobs.append(chunk_logprobs)
            entropies.append(chunk_entropy)
        return torch.cat(logprobs)[plan.original_order], torch.cat(entropies)[plan.original_order]

    def score(self, hidden: Tensor, rows: Tensor, targets: Tensor, candidates: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the log-prob and the entropy of each target of one chunk, where `hidden[rows[i]]` predicts target i.

        `candidates` is [targets, most candidates], padded with −1. With them the distribution is renormalised over
        each target's candidate set C, so that the log-prob of x is log p(x) − log Σ_C p.
        """
        logits = self._logits(hidden)
        if self._temperature != 1:
            logits = logits / self._temperature
        if candidates is None:
            distributions = logits.log_softmax(-1)
            return distributions[rows, targets], self._entropy(distributions)[rows]

        token_ids = torch.cat([targets[:, None], candidates.clamp(min=0)], dim=1)
        picked = logits[rows[:, None], token_ids]  # The target's logit comes first, and then the candidates'.
        # The padding gets a finite logit, so that its term of the entropy is 0 and not NaN.
        candidate_logits = picked[:, 1:].masked_fill(candidates < 0, -1e30)
        logprobs = picked[:, 0] - candidate_logits.logsumexp(-1)
        return logprobs, self._entropy(candidate_logits.log_softmax(-1))

    @staticmethod
    def has_logprob_kernel(device: torch.device) -> bool:
        return device.type == "cuda"

    def _score_chunk(
        self, hidden: Tensor, rows: Tensor, targets: Tensor, candidates: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return what `score` does. Where it can, this uses a kernel that makes no fp32 copy of the logits."""
        if candidates is not None or self._logit_cap or not self.has_logprob_kernel(hidden.device):
            return self.score(hidden, rows, targets, candidates)

        from verl_lite.learner.logprob_kernel import logprobs_and_entropy  # Only a CUDA torch has Triton.

        logits = self.lm.get_output_embeddings()(hidden[rows])
        logprobs, entropy = logprobs_and_entropy(logits, targets, self._logit_scale / self._temperature)
        return logprobs, entropy if self._entropy_has_gradient else entropy.detach()

    def _trim_and_score(
        self, hidden: Tensor, rows: Tensor, targets: Tensor, candidates: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        # glibc puts small objects into the memory of freed logits. The next chunk's logits then do not fit there, so
        # without this the heap would grow with each chunk.
        if hidden.is_cpu:
            trim_heap()
        return self._score_chunk(hidden, rows, targets, candidates)

    def _hidden_states(self, batch: MicroBatch) -> Tensor:
        """Return the input of the head, as [inputs, hidden]."""
        hidden, last_logits = through_backbone(self.lm, batch)
        if not self._head_checked:
            self._check_head(hidden[:1, -1:], expected=last_logits)
        return hidden.flatten(0, 1)

    @torch.no_grad()
    def _check_head(self, hidden: Tensor, expected: Tensor) -> None:
        """Raise UsageError unless `_logits` gives what the model's own forward pass gave for this hidden state."""
        logits = self._logits(hidden)
        tolerance = 1e-4 if hidden.dtype == torch.float32 else 3e-2
        if logits.shape != expected.shape or (logits - expected).abs().max() > tolerance * logits.abs().max():
            raise UsageError(
                f"model.path: {self.lm.config.model_type} changes its logits after the head in a way that "
                "the trainer does not know, so its log-probs would be wrong"
            )
        self._head_checked = True

    def _logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.lm.get_output_embeddings()(hidden).float()
        if self._logit_scale != 1:
            logits = logits * self._logit_scale
        if self._logit_cap:
            logits = torch.tanh(logits / self._logit_cap) * self._logit_cap
        return logits

    def _entropy(self, logprobs: Tensor) -> Tensor:
        """Return −Σ p·log p over the last dimension, in nats."""
        if self._entropy_has_gradient:
            return -(logprobs.exp() * logprobs).sum(-1)
        logprobs = logprobs.detach()
        return -logprobs.exp().mul_(logprobs).sum(-1)  # Working in place saves one tensor of the logits' size.


@dataclass(frozen=True)
class _ChunkPlan:
    """The targets of a micro-batch, cut into chunks. A source is the index of a hidden state that predicts a target."""

    sources: Tensor  # the distinct sources of each chunk, one chunk after another
    source_counts: list[int]  # how many of those each chunk has
    rows: tuple[Tensor, ...]  # for each target of each chunk, the index of its source among the chunk's
    targets: tuple[Tensor, ...]
    candidates: list[Tensor | None]
    original_order: Tensor  # the indices that bring the chunks' targets back into the micro-batch's order


def _plan_chunks(batch: MicroBatch, chunk_tokens: int) -> _ChunkPlan:
    """Sort the targets by source and cut them into chunks. So targets after a shared prefix also share its logits."""
    order = np.argsort(batch.sources, kind="stable")
    chunks = np.split(order, range(chunk_tokens, len(order), chunk_tokens))
    sources = []
    rows = []
    for chunk in chunks:
        distinct_sources, chunk_rows = np.unique(batch.sources[chunk], return_inverse=True)
        sources.append(distinct_sources)
        rows.append(chunk_rows)
    return _ChunkPlan(
        sources=concat_indices(sources, batch.device),
        source_counts=[len(distinct_sources) for distinct_sources in sources],
        rows=concat_indices(rows, batch.device).split(chunk_tokens),
        targets=concat_indices([batch.targets[order]], batch.device).split(chunk_tokens),
        candidates=_padded_candidates(batch.candidates, chunks, batch.device),
        original_order=concat_indices([np.argsort(order)], batch.device),
    )


def _padded_candidates(
    candidates: Candidates | None, chunks: list[Places], device: torch.device
) -> list[Tensor | None]:
    """Return the candidate ids of each chunk's targets, as a matrix [targets, most candidates] padded with −1."""
    if candidates is None:
        return [None] * len(chunks)
    starts = np.cumsum(candidates.counts) - candidates.counts
    matrices: list[Tensor | None] = []
    for chunk in chunks:
        counts = candidates.counts[chunk]
        columns = np.arange(counts.max())
        ids = candidates.ids.take(starts[chunk, None] + columns, mode="clip")
        padded = np.where(columns < counts[:, None], ids, -1)
        matrices.append(concat_indices([padded], device))
    return matrices
