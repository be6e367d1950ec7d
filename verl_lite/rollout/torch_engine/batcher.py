"""Continuous batching: requests join and leave the batch between forward passes."""

import itertools
from collections import deque
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from verl_lite.core.seeds import derive_seed
from verl_lite.core.trajectory import Candidates, Completion, ImageSpan, Ints, Routes, Sampled, StopReason
from verl_lite.models.attention import decodes_with_layouts
from verl_lite.models.loading import CausalLM
from verl_lite.models.routing import Routing
from verl_lite.rollout.protocol import Request
from verl_lite.rollout.torch_engine.cohorts import CohortDecoder
from verl_lite.rollout.torch_engine.kv_cache import slots_for
from verl_lite.rollout.torch_engine.sampling import Choice, sample
from verl_lite.rollout.torch_engine.slots import SlotDecoder

_JOB_IDS = itertools.count()
# cuDNN's kernel is left out, since it plans anew for each shape and each step has another shape.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Decoder(Protocol):
    """Runs the model's forward passes and keeps its KV cache. A sequence is known by the id of its job.

    Both kinds of pass return the logits of the next tokens, [sequences, vocabulary], in the order of their argument.
    """

    def expect(self, sequences: int, longest: int) -> None:
        """Take note, before a prefill, of how many sequences will be live and how long the longest may become."""

    def prefill(self, prompts: dict[int, Ints], images: dict[int, tuple[ImageSpan, ...]] | None = None) -> Tensor:
        """Read the prompts of new sequences. `images` has an entry for each prompt that has any."""

    def decode(self, tokens: dict[int, int]) -> Tensor:
        """Append one token to every live sequence."""

    def routes(self, sequence: int) -> Tensor:
        """Return the routes of all tokens of a live sequence that have passed through the model."""

    def release(self, sequences: set[int], may_continue: set[int]) -> None:
        """End these sequences. A later prompt may begin with the tokens of those that are in `may_continue`."""

    def forget(self) -> None:
        """Drop what was kept of released sequences."""


@dataclass(eq=False)
class DecodeJob:
    """A request with the tokens that have been sampled for it so far."""

    request: Request
    id: int = field(default_factory=lambda: next(_JOB_IDS))
    choices: list[Choice] = field(default_factory=list)
    reason: StopReason | None = None  # None while the job goes on
    routes: Routes | None = None

    @property
    def max_length(self) -> int:
        """The number of tokens, with the prompt, if the job uses its whole budget."""
        return len(self.request.token_ids) + self.request.max_tokens

    def uniform(self) -> float:
        """Return the random number in [0, 1) that draws the next token.

        It depends on the seed and the position alone, so an interrupted request goes on as it would have.
        """
        position = len(self.request.token_ids) + len(self.choices)
        return (derive_seed(self.request.seed, position) >> 13) / 2**50  # the top 50 of the seed's 63 bits

    def append(self, choice: Choice) -> None:
        """Add a sampled token, and end the job if that is a stop token or the last of the budget."""
        self.choices.append(choice)
        if choice.token in self.request.stop_ids:
            self.reason = "stop"
        elif len(self.choices) >= self.request.max_tokens:
            self.reason = "length"

    def completion(self, version: int) -> Completion:
        """Return the tokens so far. A job that has not ended gives the reason "abort"."""
        candidates = None
        if self.request.sampling.record_candidates:
            candidates = Candidates.from_lists([choice.candidates or [] for choice in self.choices])
        sampled = Sampled(
            logprobs=np.array([choice.logprob for choice in self.choices], np.float32),
            versions=np.full(len(self.choices), version, np.int32),
            candidates=candidates,
        )
        token_ids = np.array([choice.token for choice in self.choices], np.int32)
        return Completion(token_ids, sampled, self.reason or "abort", self.routes)


@dataclass(frozen=True)
class BatchLimits:
    """How much a batcher may hold and compute at once."""

    sequences: int  # that run at the same time
    kv_tokens: int  # in the cache of the running sequences
    prefill_tokens: int  # in one forward pass over new prompts
    kept_tokens: int = 0  # in the cache of ended turns, which comes on top of `kv_tokens`


class Batcher:
    """Decides which jobs share each forward pass, runs the pass, and samples a token for each of those jobs."""

    def __init__(self, model: CausalLM, limits: BatchLimits, routing: Routing | None = None) -> None:
        self.running: list[DecodeJob] = []
        self._limits = limits
        self._decoder: Decoder
        if decodes_with_layouts(model.config):
            self._decoder = SlotDecoder(model, limits.kept_tokens, routing)
        else:
            self._decoder = CohortDecoder(model, routing)
        self._in_waves = True

    def admit(self, waiting: deque[DecodeJob]) -> list[DecodeJob]:
        """Take from `waiting` the first jobs that fit even if all use their whole budget. A lone job always fits."""
        longest = max((job.max_length for job in self.running), default=0)
        admitted: list[DecodeJob] = []
        prompts: set[object] = set()
        prefill_tokens = 0
        while waiting:
            job = waiting[0]
            prompt = (job.request.token_ids.tobytes(), job.request.images)
            if prompt not in prompts:  # Equal prompts are computed once.
                prefill_tokens += len(job.request.token_ids)
            longest = max(longest, job.max_length)
            count = len(self.running) + len(admitted) + 1

            fits_cache = count <= self._limits.sequences and slots_for(count) * longest <= self._limits.kv_tokens
            if count > 1 and not fits_cache:
                break
            if admitted and prefill_tokens > self._limits.prefill_tokens:
                break
            prompts.add(prompt)
            admitted.append(waiting.popleft())
        return admitted

    @torch.inference_mode()
    @sdpa_kernel(_KERNELS)
    def step(self, admitted: list[DecodeJob], cancelled: set[DecodeJob]) -> list[DecodeJob]:
        """Run one forward pass: for the admitted jobs if there are any, else for the running. Return those that end."""
        self._remove(cancelled)
        if admitted:
            self._prefill(admitted)
        elif self.running:
            last_tokens = {job.id: job.choices[-1].token for job in self.running}
            self._sample(self.running, self._decoder.decode(last_tokens))
        ended = [job for job in self.running if job.reason]
        self.collect_routes(ended)
        self._remove(set(ended))
        return ended

    def collect_routes(self, jobs: list[DecodeJob]) -> None:
        """Copy their routes from the decoder into those of these running jobs that asked for them."""
        for job in jobs:
            if job.request.sampling.record_routes:
                routes = self._decoder.routes(job.id)[job.request.routes_from :]
                job.routes = routes.cpu().numpy().copy()

    def _prefill(self, jobs: list[DecodeJob]) -> None:
        in_waves = jobs[0].request.wave > 1
        # What requests outside a wave have left in the cache depends on timing, and would change a wave's rounding.
        if in_waves and not self._in_waves:
            self._decoder.forget()
        self._in_waves = in_waves
        self.running = self.running + jobs
        self._decoder.expect(len(self.running), max(job.max_length for job in self.running))
        prompts = {job.id: job.request.token_ids for job in jobs}
        images = {job.id: job.request.images for job in jobs if job.request.images}
        self._sample(jobs, self._decoder.prefill(prompts, images))

    def _sample(self, jobs: list[DecodeJob], logits: Tensor) -> None:
        """Append a token to each job from its row of `logits`."""
        choices = sample(logits, [job.request.sampling for job in jobs], [job.uniform() for job in jobs])
        for job, choice in zip(jobs, choices, strict=True):
            job.append(choice)

    def _remove(self, jobs: set[DecodeJob]) -> None:
        if not jobs:
            return
        stopped = {job.id for job in jobs if job.reason == "stop"}
        self._decoder.release({job.id for job in jobs}, may_continue=stopped)
        self.running = [job for job in self.running if job not in jobs]
