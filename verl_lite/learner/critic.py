"""PPO's critic, which is a language model's backbone under a head with one output."""

import functools
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from verl_lite.algo.method import Method
from verl_lite.algo.value_loss import value_loss
from verl_lite.config.schema import Config, ModelConfig
from verl_lite.core.trajectory import Floats
from verl_lite.learner.learner import Learner
from verl_lite.learner.microbatch import MicroBatch
from verl_lite.learner.policy import through_backbone
from verl_lite.learner.rows import Row
from verl_lite.learner.tally import Tally
from verl_lite.learner.token_credit import ScoredEpisode, moments_over_ranks, token_advantages
from verl_lite.models.loading import CausalLM

# The columns that the critic adds to its rows.
_VALUES = "values"
_RETURNS = "returns"
_SUMS = ("loss", "clipped", "tokens")


class Critic(Learner):
    """One rank of the critic. It predicts each token's return, and gives the actor an advantage for each token."""

    role = "critic"

    def __init__(self, config: Config, device: torch.device) -> None:
        self._value_clip_range = config.critic.cliprange_value
        self._method = Method(config)
        super().__init__(config.for_critic(), device)

    def update(
        self, mini_batches: list[list[ScoredEpisode]], version: int
    ) -> tuple[list[list[Floats]], dict[str, float]]:
        """Take one optimizer step for each list of this rank's episodes, and return the advantages and the metrics.

        The advantages are indexed by episode, row and trained token. They come from the values before the update, and
        are whitened over all ranks.
        """
        episodes: list[list[Row]] = []
        rows_of_steps: list[list[Row]] = []
        for mini_batch in mini_batches:
            with_returns = self._with_returns(mini_batch)
            episodes += with_returns
            rows_of_steps.append([row for rows in with_returns for row in rows])

        values = _concat_column(episodes, _VALUES)
        returns = _concat_column(episodes, _RETURNS)
        of_advantages, of_values, of_returns = (
            moments_over_ranks(numbers, self.context_parallel_size) for numbers in (returns - values, values, returns)
        )

        metrics = self._fit(rows_of_steps * self._config.ppo_epochs, version)
        metrics["critic/values/mean"] = of_values.mean
        metrics["critic/returns/mean"] = of_returns.mean
        metrics["critic/vf_explained_var"] = 1 - of_advantages.variance / (of_returns.variance + 1e-5)

        def whitened_advantages(row: Row) -> Floats:
            return of_advantages.whiten(row.columns[_RETURNS] - row.columns[_VALUES]).astype(np.float32)

        return [[whitened_advantages(row) for row in rows] for rows in episodes], metrics

    def _fit(self, rows_of_steps: list[list[Row]], version: int) -> dict[str, float]:
        """Move the values towards the returns, with one optimizer step for each list of rows. Return the metrics."""
        tally = Tally({name: torch.zeros((), dtype=torch.float64, device=self.device) for name in _SUMS})
        loss_of = functools.partial(self._loss, tally)

        def backward(index: int) -> None:
            self.accumulate(rows_of_steps[index], loss_of, [tally])

        metrics = self.optimise(backward, steps=len(rows_of_steps), updates=version)
        self.expert_load.take_metrics()  # This resets the counts. Only the actor's are logged.
        metrics |= self.micro_batch_limit.take_metrics("perf/critic")
        loss, clipped, tokens = _sum_over_ranks([tally.totals[name] for name in _SUMS])
        # The ranks that split a sequence among them have all counted its whole loss.
        metrics["critic/vf_loss"] = loss / self.context_parallel_size / len(rows_of_steps)
        metrics["critic/vf_clipfrac"] = clipped / tokens
        return metrics

    def _loss(self, tally: Tally[str], batch: MicroBatch, values: Tensor, _: Tensor) -> Tensor:
        """Return a micro-batch's share of the clipped value loss, and add its statistics to `tally`."""
        old_values = batch.per_token(lambda row: row.columns[_VALUES])
        returns = batch.per_token(lambda row: row.columns[_RETURNS])
        losses, is_clipped = value_loss(values, old_values, returns, self._value_clip_range)
        loss = (batch.per_token(lambda row: row.weight) * losses).sum()
        tally.add("loss", loss)
        tally.add("clipped", is_clipped.sum())
        tally.add("tokens", torch.ones_like(losses).sum())
        return loss

    def _with_returns(self, episodes: list[ScoredEpisode]) -> list[list[Row]]:
        """Return each episode's rows, with the value and the return of each trained token as their columns."""
        all_rows = [row for episode in episodes for row in episode.rows]
        remaining_values = iter(self.logprobs(all_rows))  # The critic's head gives values in the place of log-probs.
        with_returns = []
        for episode in episodes:
            values_of_rows = [next(remaining_values) for _ in episode.rows]
            advantages_of_rows = token_advantages(episode, self._method, values_of_rows)
            new_rows = []
            for row, values, advantages in zip(episode.rows, values_of_rows, advantages_of_rows, strict=True):
                new_rows.append(replace(row, columns={_VALUES: values, _RETURNS: values + advantages}))
            with_returns.append(new_rows)
        return with_returns

    def _add_modules(self, lm: CausalLM, model_config: ModelConfig) -> None:
        """Add a value head that starts at zero, and freeze the unused language head unless it is tied."""
        super()._add_modules(lm, model_config)
        language_head = lm.get_output_embeddings()
        if language_head.weight is not lm.get_input_embeddings().weight:
            language_head.requires_grad_(False)
        lm.value_head = nn.Linear(language_head.in_features, 1, dtype=torch.float32)
        for parameter in lm.value_head.parameters():
            nn.init.zeros_(parameter)

    def _with_head(self, config: Config) -> nn.Module:
        return _ValueModel(self.lm)


def _concat_column(episodes: list[list[Row]], name: str) -> np.ndarray:
    """Return a column of all rows as one array. The empty first piece makes it fp64, and serves a rank without rows."""
    columns = [row.columns[name] for rows in episodes for row in rows]
    return np.concatenate([np.zeros(0), *columns])


def _sum_over_ranks(scalars: list[Tensor]) -> list[float]:
    sums = torch.stack(scalars)
    dist.all_reduce(sums)
    return sums.tolist()


class _ValueModel(nn.Module):
    """Takes the place of Policy in a critic."""

    def __init__(self, lm: CausalLM) -> None:
        super().__init__()
        self.lm = lm

    def forward(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """Return the value of the state from which each target was sampled, and zeros in the place of the entropy."""
        all_hidden, _ = through_backbone(self.lm, batch)
        hidden = all_hidden.flatten(0, 1)[torch.from_numpy(batch.sources).to(batch.device)]
        head = self.lm.value_head
        # The head computes in fp32, since bf16 has only 128 values from 0.5 to 1.
        values = nn.functional.linear(hidden.float(), head.weight.float(), head.bias.float()).sum(1)
        return values, torch.zeros_like(values)
